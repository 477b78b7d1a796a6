"""What can move, and a finding that it did."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache
from typing import Literal

import numpy as np

from spikeline.analysis.arrays import Floats, Mask
from spikeline.analysis.detection import Anomaly, Panel
from spikeline.analysis.detection.windows import between
from spikeline.analysis.models import SignalKind
from spikeline.analysis.periods import Grid, Period
from spikeline.analysis.views import View, WhereClause
from spikeline.timeline.filter import Filter, any_of
from spikeline.timeline.relation import ERRORS_SQL, TOTAL_SQL, Relation, Snapshot
from spikeline.timeline.scope import RelationSql


class Priority(IntEnum):
    """Of signals that move together, the first of these is the incident, and the others go with it."""

    ERRORS = 0
    FAILED_ROWS = 1
    LATENCY = 2
    REJECTIONS = 3
    SILENCE = 4
    BACKLOG = 5
    TRAFFIC = 6
    METRIC = 7
    END_OF_DATA = 8


@dataclass(frozen=True)
class Signal:
    """Some of a view's events, its *cases*, counted among all of them or over time. Or else a metric's level."""

    kind: SignalKind
    priority: Priority
    noun: str
    """What the cases are called, or the metric's name."""
    view: View
    bad: WhereClause | None = None
    """Selects the cases. None stands for the errors, and an empty one for all events."""
    direction: Literal[1, -1] = 1
    measure: str | None = None
    """What query_timeline measures it by, if not by counting cases."""
    condition: RelationSql | None = None
    """Selects the cases in place of `bad`. No query can reproduce their count, so it is never stated."""

    @property
    def is_errors(self) -> bool:
        """Whether its cases are the errors, or what `bad` names in their place."""
        return self.priority <= Priority.FAILED_ROWS

    def in_snapshot(self, snapshot: Snapshot) -> "Signal":
        return replace(self, view=self.view.in_snapshot(snapshot))

    def cases_sql(self, relation: Relation) -> str:
        """How many cases an event stands for."""
        if self.bad is None:
            return ERRORS_SQL
        return f"CASE WHEN {self.is_case_sql(relation)} THEN {TOTAL_SQL} ELSE 0 END"

    def is_case_sql(self, relation: Relation) -> str:
        if self.condition:
            return self.condition(relation)
        if self.bad is None:
            return f"{ERRORS_SQL} > 0"
        return replace(Filter.of(self.bad), templates=self.view.selection.filter.templates).sql(relation)


@dataclass(frozen=True, eq=False)
class Finding:
    signal: Signal
    part: View
    """The events in which it was found: all of the signal's, or a source, a service or a segment."""
    segment: dict[str, str]
    """What sets the part apart within its sources."""
    grid: Grid
    series: Panel
    anomaly: Anomaly
    window: Period
    condition: RelationSql | None = None
    """The cases as they were judged, where the signal's `bad` only comes close to that."""

    @property
    def buckets(self) -> Mask:
        return between(self.anomaly.start, self.anomaly.end, self.grid.size)

    @property
    def level(self) -> float:
        return float(self.series.level(self.buckets)[0])

    @property
    def usual(self) -> float:
        return float(self.series.level(self.anomaly.baseline[None])[0])

    @property
    def excess(self) -> float:
        return (self.level - self.usual) * float(self.series.sums(self.buckets)[1][0])

    def in_snapshot(self, snapshot: Snapshot) -> "Finding":
        return replace(self, signal=self.signal.in_snapshot(snapshot), part=self.part.in_snapshot(snapshot))

    def rose_by(self, lift: float) -> bool:
        """For a proportion, in odds."""
        if self.series.distribution == "binomial":
            return self.level * (1 - self.usual) >= lift * self.usual * (1 - self.level)
        return self.level >= lift * self.usual


async def count_by_bucket(
    signal: Signal, view: View, grid: Grid, segments: Sequence[WhereClause] = ({},)
) -> tuple[Floats, Floats]:
    """The cases and the totals, with a row for each segment. It takes one scan."""

    filters = list(map(Filter.as_stored, segments))

    @cache
    def is_in_each(relation: Relation) -> list[str]:
        return [each.sql(relation) for each in filters]

    def columns(relation: Relation) -> str:
        return f"""
            {grid.bucket_sql} AS bucket, {bit_mask_sql(is_in_each(relation))} AS met,
            sum({signal.cases_sql(relation)})::DOUBLE AS cases, sum({TOTAL_SQL})::DOUBLE AS events
        """

    sql = view.during(grid.whole).grouped(columns, lambda each: any_of(is_in_each(each)))
    buckets, met, *sums = (await view.snapshot.fetch_arrays(sql)).values()
    cases, totals = (
        np.array(
            [np.bincount(buckets, own * (met >> bit & 1), grid.size) for bit in range(len(segments))], float
        )
        for own in sums
    )
    return cases, totals


def bit_mask_sql(conditions: Iterable[str]) -> str:
    """A number with a bit for each condition. Grouping by it is several times quicker than a FILTER for each."""
    return " + ".join(f"CASE WHEN {each} THEN {1 << bit} ELSE 0 END" for bit, each in enumerate(conditions))
