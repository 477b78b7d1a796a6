"""A signal's exact counts in a window and in its baseline."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from spikeline.analysis.periods import Period
from spikeline.analysis.signals.signal import Signal, bit_mask_sql
from spikeline.analysis.views import View
from spikeline.timeline.filter import any_of
from spikeline.timeline.relation import TOTAL_SQL, Relation
from spikeline.timeline.scope import RelationSql


class Counts(NamedTuple):
    events: int = 0
    total: int = 0
    """What the events stand for."""
    cases: int = 0


class Contrast(NamedTuple):
    during: Counts
    before: Counts
    expected: float
    """The cases that the baseline predicts for the window."""

    @property
    def excess(self) -> float:
        return self.during.cases - self.expected


@dataclass(frozen=True)
class Comparison:
    signal: Signal
    window: Period
    baseline: Period | None
    timed: Collection[str]
    """The sources whose cases are compared with time, since they show no other traffic."""
    time_ratio: float
    """How many times as long as the baseline the window is."""

    @property
    def view(self) -> View:
        return self.signal.view

    @property
    def periods(self) -> list[Period]:
        return [self.window, *([self.baseline] if self.baseline else [])]

    @property
    def shows_traffic(self) -> bool:
        return not any(source in self.timed for source in self.view.sources)

    def of(self, relations: Iterable[Relation]) -> "Comparison":
        return replace(self, signal=replace(self.signal, view=self.view.of(relations)))

    def grouped(self, columns: RelationSql, *conditions: str | RelationSql) -> str:
        """A query over the events of both periods. See `Selection.grouped`."""
        in_either = any_of(period.sql for period in self.periods)
        return self.view.during(*self.periods).grouped(columns, in_either, *conditions)

    async def by_source(
        self, conditions: Sequence[RelationSql] = (lambda _: "true",)
    ) -> list[dict[str, Contrast]]:
        """The counts of the events that meet each condition. It takes one scan."""

        def columns(relation: Relation) -> str:
            met = bit_mask_sql(condition(relation) for condition in conditions)
            sums = f"count(*), sum({TOTAL_SQL})::DOUBLE, sum({self.signal.cases_sql(relation)})::DOUBLE"
            return f"source_id, {self.window.sql}, {met}, {sums}"

        sql = self.grouped(columns)
        rows = defaultdict(list)
        for source_id, is_during, *rest in await self.view.snapshot.fetch(sql) if self.view.relations else ():
            rows[source_id, is_during].append(rest)

        def counts(relation: Relation, place: int, is_during: bool) -> Counts:
            own = [sums for met, *sums in rows[relation.stream.id, is_during] if met >> place & 1]
            return Counts(*(round(sum(column)) for column in zip(*own, strict=True)))

        def change(relation: Relation, place: int) -> Contrast:
            during, before = counts(relation, place, True), counts(relation, place, False)
            if relation.stream.name in self.timed and self.baseline:
                return Contrast(during, before, before.cases * self.time_ratio)
            usual = before if before.total else during
            return Contrast(during, before, during.total * usual.cases / max(usual.total, 1))

        return [
            {relation.stream.name: change(relation, place) for relation in self.view.relations}
            for place in range(len(conditions))
        ]


def added(changes: Collection[Contrast]) -> Contrast:
    during, before = (
        Counts(*map(sum, zip(*(each[side] for each in changes), strict=True))) for side in (0, 1)
    )
    return Contrast(during, before, sum(each.expected for each in changes))
