"""Evidence from the failures and durations in logs that are part of no trace."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from spikeline.analysis.arrays import Mask
from spikeline.analysis.conventions import duration_ms_sql, durations, operation_name
from spikeline.analysis.detection.panel import logs_only_errors
from spikeline.analysis.origins.activity import Activity
from spikeline.analysis.origins.events import Events, is_log_sql
from spikeline.analysis.origins.evidence import (
    Durations,
    Evidence,
    Figure,
    Share,
    rate_z_squared,
    share_z_squared,
    slowdown_z_squared,
    surprise,
)
from spikeline.analysis.parameters import OriginParameters
from spikeline.store.columnar.sql import quote
from spikeline.timeline.relation import Relation

MAX_OPERATIONS = 5_000


class Timed(NamedTuple):
    service: str
    field: str
    """The one that holds the duration."""
    operation_field: str | None
    operation: str | None
    """None stands for all of the service's work."""


Timings = dict[Timed, list[Durations]]
"""Durations before and during the window."""


async def read_timings(events: Events) -> Timings:
    def columns(relation: Relation) -> str:
        fields = durations(relation)
        operation = operation_name(relation, fields[0]) if fields else None
        return f"""
            {events.columns(relation)}, {duration_ms_sql(relation)} AS ms,
            {quote(fields[0].field) if fields else "NULL"} AS field,
            {quote(operation) if operation else "NULL"} AS operation_field,
            {relation.value(operation) if operation else "NULL"} AS operation
        """

    logs = events.where(lambda relation: is_log_sql(relation) if durations(relation) else "false")
    rows = await logs.snapshot.fetch(
        f"""
        SELECT service, field, operation_field, operation, during, {Durations.sql("ms", "1")}
        FROM ({logs.union(columns, row_wise=True)}) WHERE ms BETWEEN 0 AND 1e12
        GROUP BY ALL ORDER BY count(*) DESC, 1, 4
        LIMIT {MAX_OPERATIONS}
        """
    )
    parts: dict[Timed, list[list[Durations]]] = defaultdict(lambda: [[], []])
    for row in rows:
        for timed in {Timed(*row[:4]), Timed(row[0], row[1], row[2], None)}:
            parts[timed][row[4]].append(Durations(*row[5:]))
    return {timed: [Durations.pooled(period) for period in periods] for timed, periods in parts.items()}


def timing_evidence(timings: Timings, parameters: OriginParameters) -> Iterator[Evidence]:
    comparisons = Counter(timed.service for timed in timings)
    for (service, field, operation_field, operation), (before, during) in timings.items():
        if z2 := slowdown_z_squared(before, during, parameters):
            where = {operation_field: operation} if operation_field and operation else {}
            yield Evidence(
                service,
                "latency",
                surprise(z2, comparisons[service], parameters),
                f"'{operation}' got slower" if operation else "It got slower",
                Figure(service, "log", f"avg({field})", where),
                during.mean_ms - before.mean_ms,
                "ms",
            )


def failure_evidence(
    activity: list[Activity], during: Mask, seconds: tuple[float, float], parameters: OriginParameters
) -> Iterator[Evidence]:
    """`seconds` are the lengths of the baseline and the window."""
    for logs in (each for each in activity if each.type == "log"):
        before, now = (
            Share(logs.failures[part].sum(), logs.totals[part].sum()) for part in (~during, during)
        )
        test = share_z_squared
        # A service that logs little but its failures has no traffic to be judged against.
        if not before.total or logs_only_errors(logs.failures[None], logs.totals[None])[0]:
            test = rate_z_squared
            before, now = map(Share, (before.number, now.number), seconds)
        if now.rate > before.rate:
            evidence = surprise(test(before, now, parameters), 1, parameters)
            yield Evidence(
                logs.service,
                "errors",
                evidence,
                "It logged more errors",
                Figure(logs.service, "log", "errors"),
            )
