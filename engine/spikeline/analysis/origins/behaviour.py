"""Evidence from what a service does in its part of a trace: the steps that it takes and the messages that it logs.

Each is counted for each run of the span that it belongs to, so a different mix of requests changes nothing. A wrong
result often raises no error at all, and shows only as a step that stopped or a message that is new.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from spikeline.analysis.origins.evidence import (
    Evidence,
    Figure,
    Share,
    mix_z_squared,
    share_z_squared,
    surprise,
)
from spikeline.analysis.origins.spans import Operations, span_figure
from spikeline.analysis.origins.traces import Traces
from spikeline.analysis.parameters import OriginParameters
from spikeline.timeline.templates import template_sql, templates_of

MAX_STEPS = 20_000

# Runs within one trace tend to go the same way, so they count once.
_TRACES = (
    "count(DISTINCT trace_id) FILTER (NOT during) AS before, count(DISTINCT trace_id) FILTER (during) AS now"
)


class Step(NamedTuple):
    service: str
    span: str
    what: Literal["span", "message", "error"]
    owner: str
    """The service of the child span or of the message."""
    text: str
    """The child's name, or the message's template."""
    before: Share
    """The traces that took the step, of those that ran the span."""
    during: Share
    trace_ids: Sequence[str]


async def read_steps(traces: Traces) -> list[Step]:
    templates = await templates_of(traces.logs)
    logs = traces.logs.union(
        lambda relation: (
            f"{traces.events.columns(relation)}, {traces.ids_sql(relation)}, "
            f"{template_sql(relation, templates)} AS pattern"
        )
    )
    rows = await traces.logs.snapshot.fetch(
        f"""
        WITH spans AS MATERIALIZED ({traces.spans_sql}), steps AS (
            SELECT parent_id AS span_id, 'span' AS what, service AS owner, name AS text FROM spans
            UNION ALL
            SELECT span_id, CASE WHEN failures > 0 THEN 'error' ELSE 'message' END, service, pattern FROM ({logs})
        ), runs AS (
            SELECT service, name, {_TRACES} FROM spans GROUP BY ALL
        ), taken AS (
            SELECT service, name, what, owner, text, {_TRACES}, min(trace_id) FILTER (during) AS trace_id
            FROM spans JOIN steps USING (span_id) WHERE text IS NOT NULL GROUP BY ALL
        )
        SELECT service, name, what, owner, text, taken.before, runs.before, taken.now, runs.now, trace_id
        FROM taken JOIN runs USING (service, name) ORDER BY taken.before + taken.now DESC, 1, 2, 5 LIMIT {MAX_STEPS}
        """
    )
    return [
        Step._make((*row[:5], Share(*row[5:7]), Share(*row[7:9]), [row[9]] if row[9] else [])) for row in rows
    ]


def behaviour_evidence(steps: list[Step], parameters: OriginParameters) -> Iterator[Evidence]:
    # Steps that always come together are one comparison.
    distinct = {
        (step.service, step.before, step.during) for step in steps if step.before.total and step.during.total
    }
    comparisons = Counter(service for service, _, _ in distinct)
    for service, span, what, owner, text, before, during, trace_ids in steps:
        rose = during.rate > before.rate
        test = share_z_squared if what == "error" else mix_z_squared
        if (what == "error" and not rose) or not (z2 := test(before, during, parameters)):
            continue
        if what == "span":
            did, figure = f"led to {owner}'s '{text}'", span_figure(owner, text, "count")
        else:
            did, figure = f"logged '{text}'", Figure(owner, "log", "count", {"pattern": text})
        yield Evidence(
            service,
            "errors" if what == "error" else "behaviour",
            surprise(z2, comparisons[service], parameters),
            f"'{span}' {'more' if rose else 'less'} often {did}",
            figure,
            trace_ids=trace_ids if rose else (),
        )


def possibly_dead(steps: list[Step], operations: Operations, parameters: OriginParameters) -> set[str]:
    """The callees that a span no longer leads to, where no client span shows whether they are still called.

    Of several, only the first to be called counts, since a request ends at its first failure.
    """
    client_spans = {(each.service, each.name) for each in operations if each.callee}
    delays = {(each.service, each.name): before.delay_ms for each, (before, _) in operations.items()}
    vanished: dict[tuple[str, str], list[Step]] = defaultdict(list)
    for step in steps:
        is_call = step.what == "span" and step.owner != step.service and step[:2] not in client_spans
        if not is_call or step.during.rate >= step.before.rate:
            continue
        z2 = mix_z_squared(step.before, step.during, parameters)
        if surprise(z2, 1, parameters) > parameters.prior_cost:
            vanished[step.service, step.span].append(step)
    return {
        min(calls, key=lambda step: delays.get((step.owner, step.text), 0)).owner
        for calls in vanished.values()
    }
