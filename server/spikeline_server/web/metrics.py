"""/metrics. The figures come from the store, so every copy gives the same ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from spikeline.engine import Engine
from spikeline.overview import FAILING_STATES, Overview, overview
from spikeline_server.web.responses import error_response

if TYPE_CHECKING:
    from prometheus_client import Metric

_SINK_METRICS = {
    "buffer_byte_size": "Bytes in a sink's backlog.",
    "buffer_events": "Events in a sink's backlog.",
    "buffer_discarded_events_total": "Events that a sink's full buffer skipped.",
    "component_errors_total": "Errors that a sink met.",
    "component_discarded_events_total": "Events that a sink gave up.",
    "component_received_events_total": "Events that a sink was given.",
    "component_sent_events_total": "Rows that a sink has committed.",
    "component_sent_bytes_total": "Bytes that a sink has committed.",
}


def metrics_route(engine: Engine) -> Route:
    return Route("/metrics", partial(_respond, engine))


async def _respond(engine: Engine, _: Request) -> Response:
    from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

    try:
        text = generate_latest(_Collector(await overview(engine)))
    except Exception as error:
        return error_response(error)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@dataclass(frozen=True)
class _Collector:
    seen: Overview

    def collect(self) -> Iterator["Metric"]:
        sources, sinks = self.seen.sources, self.seen.sinks
        for name, meaning in _SINK_METRICS.items():
            yield _family(name, meaning, [("sink", each.name, getattr(each.metrics, name)) for each in sinks])
        yield _family(
            "spikeline_dead_letters",
            "Rows that a sink's table refused, and that wait for a replay.",
            [("sink", sink.name, sink.dead_letters) for sink in sinks],
        )
        yield _family(
            "spikeline_source_events",
            "A source's events on the timeline.",
            [("source", source.name, source.events) for source in sources],
        )
        yield _family(
            "spikeline_source_lag_seconds",
            "Time since a source last had read everything.",
            [("source", source.name, source.lag_seconds) for source in sources],
        )
        kinds: dict[str, list[Any]] = {"source": sources, "sink": sinks, "trigger": self.seen.triggers}
        yield _family(
            "spikeline_failing",
            f"1 while the state is one of: {', '.join(FAILING_STATES)}.",
            [(kind, job.name, job.state in FAILING_STATES) for kind, jobs in kinds.items() for job in jobs],
        )


def _family(name: str, meaning: str, samples: list[tuple[str, str, float]]) -> "Metric":
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(name, meaning, labels=("component_kind", "component_id"))
    for *labels, value in samples:
        family.add_metric(labels, value)
    return family
