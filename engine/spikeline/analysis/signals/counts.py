"""Each source's events, errors and rejected requests by service and bucket, from one query for all sources."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from spikeline.analysis.arrays import Floats
from spikeline.analysis.conventions import sender_name, status_field
from spikeline.analysis.detection.panel import logs_only_errors
from spikeline.analysis.periods import DAY, Grid
from spikeline.analysis.signals.scan import Subject
from spikeline.analysis.signals.signal import Priority, Signal
from spikeline.analysis.views import View
from spikeline.core.severity import Severity
from spikeline.store.columnar.part import Part
from spikeline.timeline.aggregates.minute_counts import known_counts
from spikeline.timeline.relation import TOTAL_SQL, Relation

MAX_SERVICES = 500
"""For each source. Of any more, those with the fewest errors are judged only as a part of their source."""


@dataclass(frozen=True)
class SourceCounts:
    """The first row of each array is the whole source, and each further one a service."""

    relation: Relation
    segments: list[dict[str, str]]
    has_every_service: bool
    totals: Floats
    errors: Floats
    warnings: Floats
    rejections: Floats

    @cached_property
    def only_errors(self) -> bool:
        return bool(logs_only_errors(self.errors[:1] + self.warnings[:1], self.totals[:1])[0])

    def subjects(self, signal: Signal) -> list[Subject]:
        view = signal.view.of([self.relation])
        return [(signal, view.in_segment(segment), segment) for segment in self.segments]


def rejections_of(view: View, relation: Relation) -> Signal | None:
    """HTTP's 4xx responses, which are seldom logged as errors."""
    if not (field := status_field(relation)):
        return None
    bad = {field: {"gte": 400, "lt": 500}}
    return Signal("errors", Priority.REJECTIONS, "4xx responses", view.of([relation]), bad)


async def count_sources(errors: Signal, grid: Grid) -> list[SourceCounts]:
    view, relations = errors.view, errors.view.relations
    events = view.during(grid.whole)
    known, counted, uncounted = {}, list[tuple[Relation, Part]](), list[tuple[Relation, Part]]()
    for relation in relations:
        own = view.of([relation]).during(grid.whole)
        # Files keep counts of their own, but only of all their events and errors.
        has_own_counts = not sender_name(relation) and errors.bad is None and grid.width <= DAY
        known[relation], rest = known_counts(own, grid.width) if has_own_counts else ({}, own)
        for _, part in own.files:
            is_counted = rest.seqs is not None and part.seqs not in rest.seqs.get(relation.stream.id, ())
            (counted if is_counted else uncounted).append((relation, part))

    def is_warning(relation: Relation) -> str:
        no_case = f"severity < {Severity.ERROR:d}"
        if errors.bad is not None:
            no_case = f"({errors.is_case_sql(relation)}) IS NOT TRUE"
        # An event that counts its own errors also stands for successes, whatever its severity.
        return f"severity >= {Severity.WARNING:d} AND {no_case} AND errors IS NULL"

    def is_rejection(relation: Relation) -> str:
        signal = rejections_of(view, relation)
        return signal.is_case_sql(relation) if signal else "false"

    def columns(relation: Relation, amounts: Sequence[str]) -> str:
        name = sender_name(relation)
        service = relation.value(name) if name else "NULL::VARCHAR"
        sums = ", ".join(f"sum({amount})::DOUBLE" for amount in amounts)
        return f"source_id, {service} AS service, {grid.bucket_sql} AS bucket, [{sums}] AS sums"

    def all_columns(relation: Relation) -> str:
        others = (
            f"CASE WHEN {test(relation)} THEN {TOTAL_SQL} ELSE 0 END" for test in (is_warning, is_rejection)
        )
        return columns(relation, [TOTAL_SQL, errors.cases_sql(relation), *others])

    scans = [
        events.in_files(uncounted).grouped(all_columns),
        # Apart, each condition is applied while the file is read, which is several times quicker.
        events.in_files(counted).grouped(partial(columns, amounts=["0", "0", TOTAL_SQL, "0"]), is_warning),
        events.in_files(counted).grouped(partial(columns, amounts=["0", "0", "0", TOTAL_SQL]), is_rejection),
    ]
    rows = defaultdict(list)
    if cells := " UNION ALL ".join(filter(None, scans)):
        for source_id, *row in await view.snapshot.fetch(
            f"""
            SELECT source_id, service, list(bucket), list(sums) FROM ({cells})
            GROUP BY source_id, service ORDER BY sum(sums[2]) DESC, sum(sums[1]) DESC, service
            """
        ):
            rows[source_id].append(row)
    sources = [_source_counts(relation, rows[relation.stream.id], grid) for relation in relations]
    for source in sources:
        for start, (_, total, failed) in known[source.relation].items():
            source.totals[0, grid.index(start)] += total
            source.errors[0, grid.index(start)] += failed
    return sources


def _source_counts(relation: Relation, services: Sequence[Sequence[Any]], grid: Grid) -> SourceCounts:
    name = sender_name(relation)
    segments: list[dict[str, str]] = [{}]
    counts = np.zeros((min(len(services), MAX_SERVICES) + 1, grid.size, 4))
    for value, buckets, values in services:
        np.add.at(counts[0], buckets, values)
        if name and value is not None and len(services) > 1 and len(segments) < len(counts):
            np.add.at(counts[len(segments)], buckets, values)
            segments.append({name: value})
    is_complete = sum(value is not None for value, *_ in services) <= MAX_SERVICES
    return SourceCounts(relation, segments, is_complete, *counts[: len(segments)].transpose(2, 0, 1))
