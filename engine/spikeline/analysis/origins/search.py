"""Reads the telemetry of the baseline and the window, weighs it, and ranks the services."""

import asyncio
from dataclasses import dataclass, field, replace
from itertools import pairwise, product, takewhile
from typing import NamedTuple

from spikeline.analysis.arrays import Mask
from spikeline.analysis.conventions import service_name
from spikeline.analysis.metrics import Metrics, read_metrics
from spikeline.analysis.models import Origin
from spikeline.analysis.origins import logs
from spikeline.analysis.origins.activity import Activity, read_activity, silence_evidence, traffic_evidence
from spikeline.analysis.origins.behaviour import Step, behaviour_evidence, possibly_dead, read_steps
from spikeline.analysis.origins.events import Events
from spikeline.analysis.origins.evidence import Evidence, Kind
from spikeline.analysis.origins.metrics import metric_evidence, service_graph
from spikeline.analysis.origins.ranking import RankedService, is_notable, rank
from spikeline.analysis.origins.report import describe
from spikeline.analysis.origins.spans import Calls, Operations, read_operations, span_evidence, suffering
from spikeline.analysis.origins.spread import Failures, read_failures, spread
from spikeline.analysis.origins.traces import Traces
from spikeline.analysis.parameters import PARAMETERS, OriginParameters
from spikeline.analysis.periods import Period
from spikeline.analysis.roles import role_of
from spikeline.timeline.filter import Where
from spikeline.timeline.relation import Relation, Snapshot
from spikeline.timeline.scope import Selection

MAX_ORIGINS = 5


class Question(NamedTuple):
    baseline: Period
    window: Period
    bad: Where
    """What counts as a failure. If it is empty, errors do."""
    is_about_traffic: bool
    """Unless it is, more or less traffic is taken for a side effect."""


@dataclass
class Telemetry:
    during: Mask
    """Which buckets are in the window."""
    bucket_seconds: float
    seconds: tuple[float, float]
    """The lengths of the baseline and the window."""
    activity: list[Activity]
    metrics: Metrics
    timings: logs.Timings
    failures: Failures
    metrics_during: Mask
    """Like `during`, for the metrics' own buckets."""
    operations: Operations = field(default_factory=dict)
    calls: Calls = field(default_factory=set)
    steps: list[Step] = field(default_factory=list)
    is_about_traffic: bool = False

    @property
    def known_calls(self) -> Calls:
        return self.calls | service_graph(self.metrics)


class Origins(NamedTuple):
    ranked: list[Origin]
    calls: Calls


async def find_origins(
    snapshot: Snapshot, question: Question, metrics: Metrics | None, *, with_unlikely: bool
) -> Origins:
    """The services in which the window's trouble may have begun, best first. `metrics` may have been read already.

    Those with next to no evidence are left out, unless `with_unlikely` is set and none is beyond doubt.
    """
    baseline, window, bad, is_about_traffic = question
    source_ids = [relation.stream.id for relation in snapshot.relations if _is_from_services(relation)]
    if not source_ids or baseline.since >= min(baseline.until, window.since):
        return Origins([], set())
    parameters = PARAMETERS.origins
    events = Events(Selection(snapshot, source_ids=source_ids), baseline, window, bad)
    telemetry = replace(await read_telemetry(events, parameters, metrics), is_about_traffic=is_about_traffic)
    suspects, is_sure = await asyncio.to_thread(judge, telemetry, parameters)
    least = 0 if with_unlikely and not is_sure else parameters.notable
    shown = [suspect for suspect in suspects[:MAX_ORIGINS] if suspect.score >= least]
    described = await describe(events, telemetry.activity, telemetry.metrics, shown, is_sure)
    return Origins(described, telemetry.known_calls)


def _is_from_services(relation: Relation) -> bool:
    """A table is a service's log only if a column names the service."""
    role = role_of(relation.stream)
    return role in ("log", "metric") or (role == "table" and service_name(relation) is not None)


async def read_telemetry(
    events: Events, parameters: OriginParameters, metrics: Metrics | None = None
) -> Telemetry:
    grid = events.grid
    during = grid.since(events.window.since)
    activity = await read_activity(events)
    metrics = (metrics or await read_metrics(events.selection, grid)).within(events.baseline, events.window)
    logging = [each for each in activity if each.type == "log"]
    timings = await logs.read_timings(events) if logging else {}
    may_blame = len(logging) > 1 and any(each.failures[during].any() for each in logging)
    failures = await read_failures(events, parameters) if may_blame else Failures({}, {})
    telemetry = Telemetry(
        during,
        grid.width.total_seconds(),
        (events.baseline.length.total_seconds(), events.window.length.total_seconds()),
        activity,
        metrics,
        timings,
        failures,
        metrics.grid.since(events.window.since),
    )
    if not any(each.type == "span" for each in activity):
        return telemetry
    traces = Traces(events, activity, during)
    operations, calls = await read_operations(traces, parameters)
    return replace(telemetry, operations=operations, calls=calls, steps=await read_steps(traces))


def judge(telemetry: Telemetry, parameters: OriginParameters) -> tuple[list[RankedService], bool]:
    """The suspects, and whether the first is beyond doubt."""
    during, activity, seconds = telemetry.during, telemetry.activity, telemetry.seconds
    calls = telemetry.known_calls
    traced = {operation.service for operation in telemetry.operations}
    callees = {callee for _, callee in calls}
    unanswering = possibly_dead(telemetry.steps, telemetry.operations, parameters)
    silences = list(silence_evidence(activity, during, callees - unanswering, parameters))
    # A caller that stopped calling leaves the same spans as a callee that died, but not the same metrics.
    stopped = {each.service for each in silences if each.figure.type == "metric"}
    doubtful = (unanswering & {each.service for each in silences}) - stopped
    # A callee's traffic follows its callers'.
    entries = [each for each in activity if each.service not in callees and telemetry.is_about_traffic]
    untraced = [
        *silences,
        *traffic_evidence(entries, during, seconds, parameters),
        *logs.failure_evidence(activity, during, seconds, parameters),
        *logs.timing_evidence(telemetry.timings, parameters),
    ]
    evidence = [
        *span_evidence(telemetry.operations, parameters),
        *behaviour_evidence(telemetry.steps, parameters),
        *metric_evidence(telemetry.metrics, telemetry.metrics_during, traced, parameters),
        *untraced,
    ]
    connected = callees | {caller for caller, _ in calls} | traced

    def having(kind: Kind, pieces: list[Evidence]) -> set[str]:
        return {each.service for each in pieces if each.kind == kind and is_notable(each, parameters)}

    failing, silent, slow = (having(kind, untraced) - connected for kind in ("errors", "silence", "latency"))
    failing_logs = [each for each in activity if each.type == "log" and each.service in failing]
    troubled = silent | (slow - failing)
    guessed = spread(failing_logs, troubled, telemetry.failures, during, telemetry.bucket_seconds, parameters)
    # A silent service may be dead and the cause of the failures, or idle and their victim.
    if not guessed.is_clear or silent - failing:
        doubtful |= failing
    # A log outside the traces, such as a proxy's, most likely repeats the failures that the traces show.
    outside = set(product(failing | silent, having("errors", evidence) & traced))

    victims = suffering(telemetry.operations, parameters)
    suspects = [
        replace(suspect, path=_known_part(suspect.path, calls | guessed.clear))
        for suspect in rank(evidence, calls | guessed.calls | outside, victims, parameters)
    ]
    if not suspects:
        return [], False
    first, runner_up = suspects[0], suspects[1].score if suspects[1:] else 0
    is_ahead = first.score >= parameters.strong and first.score - runner_up >= parameters.margin
    return suspects, bool(is_ahead and first.service not in doubtful)


def _known_part(path: list[str], calls: Calls) -> list[str]:
    known = list(takewhile(lambda link: link[::-1] in calls, pairwise(path)))
    return path[: len(known) + 1] if known else []
