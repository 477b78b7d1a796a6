"""Evidence from traces: a span's own time, time lost between two services, and the deepest failure.

gateway   |---------- 830 ms ----------|     own time 5 ms
  call     |--------- 825 ms ---------|      5 ms are lost between gateway and checkout
checkout    |-------- 820 ms --------|       own time 820 ms: the evidence is against checkout
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from spikeline.analysis.origins.evidence import (
    Durations,
    Evidence,
    Figure,
    Share,
    share_z_squared,
    slowdown_z_squared,
    surprise,
)
from spikeline.analysis.origins.traces import ANY_ID, Traces
from spikeline.analysis.parameters import OriginParameters

MAX_OPERATIONS = 20_000
MEAN_DURATION = "avg(duration_ms)"


class Operation(NamedTuple):
    service: str
    name: str
    under: str | None
    """Its parent's name, if that is a span of the same service. It tells apart calls all named `GET`."""
    peer: str | None
    """What it calls, by its own attributes."""
    callee: str | None
    """The service of its only child, if it is a call. Its own time is then the time lost on the way."""


class Totals(NamedTuple):
    own: Durations = Durations()
    failed_first: int = 0
    """The spans that failed though no child did."""
    unanswered: int = 0
    """Those that failed and have no child."""
    delay_ms: float = 0
    """How long after its parent it starts."""
    failed: int = 0
    whole_ms: float = 0
    """The mean duration, waiting included."""
    slowest: Sequence[str] = ()
    failing: Sequence[str] = ()


Operations = dict[Operation, list[Totals]]
"""Each operation's totals before and during the window."""

Calls = set[tuple[str, str]]
"""Callers with their callees."""


async def read_operations(traces: Traces, parameters: OriginParameters) -> tuple[Operations, Calls]:
    rows = await traces.events.selection.snapshot.fetch(
        f"""
        WITH spans AS MATERIALIZED ({traces.spans_sql}), children AS (
            SELECT parent_id AS span_id, count(*) AS number, bool_or(failures > 0) AS failed,
                any_value(service) AS service,
                least(sum(duration_ms), max(start_ms + duration_ms) - min(start_ms)) AS waited_ms
            FROM spans WHERE parent_id IS NOT NULL GROUP BY ALL
        ), usual AS (
            SELECT {parameters.negligible_time} * greatest(avg(duration_ms), 1) AS negligible_ms
            FROM spans WHERE parent_id IS NULL AND NOT during
        ), measured AS (
            SELECT span.service, span.name, span.peer, span.during, span.trace_id, parent.service AS caller,
                CASE WHEN parent.service = span.service THEN parent.name END AS under,
                CASE WHEN (under IS NOT NULL OR span.is_client) AND children.number = 1
                    AND children.service <> span.service THEN children.service END AS callee,
                span.failures, span.duration_ms, coalesce(span.start_ms - parent.start_ms, 0) AS delay_ms,
                span.failures > 0 AND children.failed IS NOT TRUE AS failed_first,
                span.failures > 0 AND children.number IS NULL AS unanswered,
                greatest(span.duration_ms - coalesce(children.waited_ms, 0), 0) AS own_ms
            FROM spans AS span
            LEFT JOIN children USING (span_id)
            LEFT JOIN (SELECT DISTINCT ON (span_id) span_id, service, name, start_ms FROM spans) AS parent
                ON parent.span_id = span.parent_id
        )
        SELECT service, name, under, peer, callee, during, list(DISTINCT caller) FILTER (caller <> service),
            {Durations.sql("own_ms", "negligible_ms")}, count_if(failed_first), count_if(unanswered), avg(delay_ms),
            count_if(failures > 0), avg(duration_ms),
            arg_max(trace_id, own_ms, 2), min(trace_id, 2) FILTER (failed_first)
        FROM measured, usual WHERE own_ms < 1e12 GROUP BY ALL ORDER BY count(*) DESC, 1, 2 LIMIT {MAX_OPERATIONS}
        """
    )
    operations: Operations = defaultdict(lambda: [Totals(), Totals()])
    calls = set()
    for row in rows:
        operation, (during, callers) = Operation(*row[:5]), row[5:7]
        operations[operation][during] = Totals(
            Durations(*row[7:11]), *row[11:16], *(ids or () for ids in row[16:])
        )
        calls |= {(caller, operation.service) for caller in callers or ()}
    return dict(operations), calls


def span_evidence(operations: Operations, parameters: OriginParameters) -> Iterator[Evidence]:
    for test in (_own_time, _lost_time, _failures):
        yield from test(operations, parameters)


def suffering(operations: Operations, parameters: OriginParameters) -> set[str]:
    """The services in which an operation fails more often or takes longer, whoever is at fault."""
    return {
        operation.service
        for operation, (before, during) in operations.items()
        if before.own.number
        and during.own.number
        and (
            during.whole_ms > parameters.victim_slowdown * before.whole_ms
            or during.failed / during.own.number
            > parameters.victim_failures * (before.failed + 1) / before.own.number
        )
    }


def span_figure(service: str, name: str | None, measure: str) -> Figure:
    """A name from which ids were taken out matches no span, so the figure is then for the whole service."""
    return Figure(service, "span", measure, {"name": name} if name and ANY_ID not in name else {})


def _own_time(operations: Operations, parameters: OriginParameters) -> Iterator[Evidence]:
    comparisons = Counter(operation.service for operation in operations)
    for (service, name, _, peer, callee), (before, during) in operations.items():
        if callee is None and (z2 := slowdown_z_squared(before.own, during.own, parameters)):
            yield Evidence(
                service,
                "latency",
                surprise(z2, comparisons[service], parameters),
                f"'{name}' waited longer for {peer}"
                if peer
                else f"It spent more time of its own in '{name}'",
                span_figure(service, name, MEAN_DURATION),
                during.own.mean_ms - before.own.mean_ms,
                "ms",
                during.slowest,
            )


def _lost_time(operations: Operations, parameters: OriginParameters) -> Iterator[Evidence]:
    """A slow link counts against the callee, unless the other links of the two point to the caller."""
    links: dict[tuple[str, str], list[Operation]] = defaultdict(list)
    for operation in operations:
        if operation.callee:
            links[operation.service, operation.callee].append(operation)
    pooled = {
        link: [Durations.pooled([operations[call][period].own for call in calls]) for period in (0, 1)]
        for link, calls in links.items()
    }
    added = {
        link: now.mean_ms - then.mean_ms for link, (then, now) in pooled.items() if then.number and now.number
    }
    for link, excess in added.items():
        before, during = pooled[link]
        if excess <= 0 or not (z2 := slowdown_z_squared(before, during, parameters)):
            continue
        # Any other slow link of an end points to it. A healthy link clears it only in the same direction.
        votes = [
            sum(
                1 if other_excess * parameters.fan_out > excess else -(other[side] == end)
                for other, other_excess in added.items()
                if end in other
            )
            for side, end in enumerate(link)
        ]
        caller, callee = link
        worst = max(links[link], key=lambda call: operations[call][1].own.mean_ms)
        yield Evidence(
            caller if votes[0] > votes[1] else callee,
            "network",
            surprise(z2, 1, parameters),
            f"More time was lost between {caller}'s '{worst.name}' and {callee}'s answer",
            span_figure(caller, worst.name, MEAN_DURATION),
            excess,
            "ms",
            operations[worst][1].slowest,
        )


def _failures(operations: Operations, parameters: OriginParameters) -> Iterator[Evidence]:
    """A failure counts against the deepest span that failed, or against the callee that usually answers it."""
    alike: dict[Operation, dict[str | None, list[Totals]]] = defaultdict(dict)
    for operation, periods in operations.items():
        alike[operation._replace(callee=None)][operation.callee] = periods
    comparisons = Counter(operation.service for operation in alike)
    for (service, name, *_), by_callee in alike.items():
        then, now = zip(*by_callee.values(), strict=True)
        before, during = (
            Share(sum(part.failed_first for part in period), sum(part.own.number for part in period))
            for period in (then, now)
        )
        # An operation that is new is compared with as many runs that did not fail.
        usual = before if before.total else Share(0, during.total)
        if during.rate <= usual.rate:
            continue
        blamed, claim = service, f"'{name}' was the deepest span to fail"
        if 2 * sum(part.unanswered for part in now) > during.number and (callee := _missing(by_callee)):
            blamed, claim = callee, f"Calls from {service} ('{name}') failed with no answer from it"
        yield Evidence(
            blamed,
            "errors",
            surprise(share_z_squared(usual, during, parameters), comparisons[service], parameters),
            claim,
            span_figure(service, name, "errors"),
            trace_ids=max(now, key=lambda part: part.failed_first).failing,
        )


def _missing(by_callee: dict[str | None, list[Totals]]) -> str | None:
    """Of the services that answered most such calls before, the first to be called of those that answer least now.

    The later ones also get fewer calls, since a request ends at its first failure.
    """
    answered = {callee: periods for callee, periods in by_callee.items() if callee and periods[0].own.number}
    calls_before = sum(before.own.number for before, _ in by_callee.values())
    if 2 * sum(before.own.number for before, _ in answered.values()) <= calls_before:
        return None
    kept = {callee: now.own.number / before.own.number for callee, (before, now) in answered.items()}
    middle = (min(kept.values()) + max(kept.values())) / 2
    return min(
        (callee for callee in kept if kept[callee] <= middle), key=lambda each: answered[each][0].delay_ms
    )
