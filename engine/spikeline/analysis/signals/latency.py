"""Finds rises in the share of slow events.

An event is slow if it takes several times as long as its operation usually does. So more traffic to a route that is
always slow is no rise, while a few very slow requests are one, though they move no percentile. One scan gives a
histogram for each operation and bucket, from which both the usual durations and the shares are read.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, log2
from statistics import geometric_mean, median
from typing import Any

import numpy as np

from spikeline.analysis.arrays import Floats
from spikeline.analysis.conventions import Duration, durations, operation_name, service_name
from spikeline.analysis.detection import Panel
from spikeline.analysis.parameters import PARAMETERS
from spikeline.analysis.periods import Grid
from spikeline.analysis.report.wording import counted
from spikeline.analysis.signals.sampling import sample_sql
from spikeline.analysis.signals.scan import Scan, Subject
from spikeline.analysis.signals.signal import Finding, Priority, Signal
from spikeline.analysis.views import View
from spikeline.timeline.relation import Relation
from spikeline.timeline.scope import RelationSql

MAX_FIELDS = 2
MAX_OPERATIONS = 1_000
"""For each field, the busiest."""
_BINS_PER_DOUBLING = 2


@dataclass(frozen=True)
class _Timed:
    """An operation, or the sum of several."""

    relation: Relation
    duration: Duration
    segment: dict[str, str]
    usual: float
    totals: Floats
    slow: Floats
    """A row for each of the `slow_factors`."""
    hash: int | None = None
    """DuckDB's, of its service and operation. A sum has none."""


async def latency_findings(scan: Scan, view: View) -> list[Finding]:
    fields = {relation: durations(relation) for relation in view.relations}
    timed: list[_Timed] = []
    for place in range(MAX_FIELDS):
        timed += await _timed(scan, view, {each: own[place] for each, own in fields.items() if own[place:]})
    scan.unchecked += [
        f"latency by {counted(len(own) - MAX_FIELDS, 'more fields')} of {relation.stream.name}"
        for relation, own in fields.items()
        if len(own) > MAX_FIELDS
    ]
    if not timed:
        reason = "no duration is a number" if any(fields.values()) else "no event has a duration"
        scan.unchecked.append(f"latency ({reason})")
        return []
    factors = PARAMETERS.slow_factors
    totals = np.repeat([each.totals for each in timed], len(factors), axis=0)
    panel = Panel(np.vstack([each.slow for each in timed]), totals, "binomial", may_lead=False)
    if judged := int(scan.judgeable(panel).sum()) // len(factors):
        scan.checked.append(f"latency ({judged:,} series)")
    else:
        scan.unchecked.append("latency (too little history)")

    # Many operations have too few slow events to matter, though they count as tests.
    rows = np.flatnonzero(panel.values.sum(axis=1) >= PARAMETERS.min_excess)

    def subject(index: int) -> Subject:
        row = int(rows[index])
        each, factor = timed[row // len(factors)], factors[row % len(factors)]
        field, limit = each.duration.field, float(f"{each.usual * factor:.2g}")
        bad = {field: {"gte": int(limit) if limit.is_integer() else limit}}
        own = view.of([each.relation]).within({field: {"gte": 0}})
        signal = Signal("latency", Priority.LATENCY, "slow events", own, bad, measure=field)
        return signal, own.in_segment(each.segment), each.segment

    def with_condition(finding: Finding) -> Finding:
        place, factor = divmod(int(rows[finding.anomaly.row]), len(factors))
        own = timed[place].relation, timed[place].duration
        operations = [
            each for each in timed if each.hash is not None and (each.relation, each.duration) == own
        ]
        return replace(finding, condition=_is_slow_for_its_operation(operations, factors[factor]))

    findings = await scan.findings(panel.rows(rows), subject, len(panel.values))
    return [with_condition(each) for each in findings if each.rose_by(PARAMETERS.part_lift)]


def _is_slow_for_its_operation(operations: list[_Timed], factor: float) -> RelationSql | None:
    """One limit for all would blame the operations that are usually just below it. None if they take about as long."""
    limits = [2 ** (_first_slow_bin(each.usual * factor) / _BINS_PER_DOUBLING) for each in operations]
    if max(limits) < min(PARAMETERS.slow_factors) * min(limits):
        return None
    duration, hashes = operations[0].duration, ", ".join(str(each.hash) for each in operations)
    service, operation = _names(operations[0].relation, duration)

    def sql(relation: Relation) -> str:
        number, own = relation.number(duration.field), f"hash({_values_sql(relation, service, operation)})"
        limit = f"[{', '.join(f'{each:e}' for each in limits)}][list_position([{hashes}]::UBIGINT[], {own})]"
        # Most events are quicker than any limit, and need no look-up.
        return f"CASE WHEN {number} >= {min(limits):e} THEN {number} >= {limit} END"

    return sql


def _names(relation: Relation, duration: Duration) -> tuple[str | None, str | None]:
    return service_name(relation), operation_name(relation, duration)


def _values_sql(relation: Relation, *names: str | None) -> str:
    return ", ".join(relation.value(name) if name else "NULL::VARCHAR" for name in names)


def _first_slow_bin(limit: float) -> int:
    return ceil(log2(limit) * _BINS_PER_DOUBLING - 0.5)


async def _timed(scan: Scan, view: View, fields: dict[Relation, Duration]) -> list[_Timed]:
    """Each source's operations by one of its durations, and their sums by service and in all."""
    grid, rows = scan.grid, defaultdict(list)

    def columns(relation: Relation) -> str:
        duration = fields[relation]
        service, operation = (_values_sql(relation, name) for name in _names(relation, duration))
        # A duration that was rounded to 0 is taken as half of the last digit's unit.
        scale = relation.scale(duration.field)
        number = (
            f"greatest({relation.number(duration.field)}, {1e-6 if scale is None else 0.5 / 10**scale:e})"
        )
        return f"""
            source_id, {service} AS service, {operation} AS operation, {grid.bucket_sql} AS bucket,
            floor(log2({number}) * {_BINS_PER_DOUBLING})::INTEGER AS bin, count(*) AS events
        """

    if not fields:
        return []
    cells = (view.of(fields).during(grid.whole)).grouped(
        columns,
        lambda each: f"{each.number(fields[each].field)} >= 0",
        lambda each: sample_sql(each, grid.whole),
    )
    fetched = await view.snapshot.fetch_arrays(
        f"""
        SELECT source_id, service, operation, hash(service, operation) AS hash,
            list(bucket) AS buckets, list(bin) AS bins, list(events) AS counts
        FROM ({cells}) GROUP BY source_id, service, operation
        QUALIFY row_number() OVER (PARTITION BY source_id ORDER BY sum(events) DESC, service, operation)
            <= {MAX_OPERATIONS + 1}
        ORDER BY sum(events) DESC, service, operation
        """
    )
    for source_id, *row in zip(*(column.tolist() for column in fetched.values()), strict=True):
        rows[source_id].append(row)
    timed = []
    for relation, duration in fields.items():
        own, names = rows[relation.stream.id], _names(relation, duration)
        if len(own) > MAX_OPERATIONS:
            scan.unchecked.append(
                f"latency past the {MAX_OPERATIONS:,} busiest operations of {relation.stream.name}"
            )
        operations = [_operation(relation, duration, names, grid, row) for row in own[:MAX_OPERATIONS]]
        timed += operations + _sums(operations, names[0])
    return timed


def _operation(
    relation: Relation, duration: Duration, names: Sequence[str | None], grid: Grid, row: Sequence[Any]
) -> _Timed:
    *values, hashed, buckets, bins, events = row
    totals = np.bincount(buckets, events, grid.size)
    means = np.bincount(buckets, events * (bins + 0.5), grid.size)[totals > 0] / totals[totals > 0]
    # An incident may fill most of the range, or all but its first few buckets.
    low = sorted(means)[int(PARAMETERS.usual_quantile * (len(means) - 1))]
    usual = 2 ** (min(low, median(means[: PARAMETERS.min_buckets])) / _BINS_PER_DOUBLING)
    limits = (_first_slow_bin(usual * factor) for factor in PARAMETERS.slow_factors)
    slow = np.array([np.bincount(buckets, events * (bins >= limit), grid.size) for limit in limits], float)
    segment = {name: value for name, value in zip(names, values, strict=True) if name and value is not None}
    return _Timed(relation, duration, segment, usual, totals.astype(float), slow, hashed)


def _sums(operations: list[_Timed], service: str | None) -> list[_Timed]:
    """Operations that are each too quiet to judge may show a rise together."""
    groups: dict[tuple[tuple[str, str], ...], list[_Timed]] = {(): operations}
    for each in operations:
        if service in each.segment:
            groups.setdefault(((service, each.segment[service]),), []).append(each)
    return [
        _Timed(
            members[0].relation,
            members[0].duration,
            dict(segment),
            geometric_mean([each.usual for each in members]),
            np.sum([each.totals for each in members], axis=0),
            np.sum([each.slow for each in members], axis=0),
        )
        for segment, members in groups.items()
        if len(members) > 1 and (not segment or len(members) < len(operations))
    ]
