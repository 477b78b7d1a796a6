"""Faults in a simulated system, in which gateway calls checkout, and checkout calls inventory and then payments."""

import random
import re
from collections import defaultdict
from datetime import UTC, datetime, timedelta

import pytest

from bench.quality.services import public_faults
from spikeline.analysis.metrics import Series
from spikeline.analysis.origins import traces
from spikeline.analysis.origins.metrics import kind_of

CALLS = {"gateway": ["checkout"], "checkout": ["inventory", "payments"], "inventory": [], "payments": []}
SINCE = datetime.now(UTC).replace(second=0, microsecond=0) - timedelta(minutes=30)
START, END = SINCE + timedelta(minutes=10), SINCE + timedelta(minutes=13)
WINDOW = {"since": SINCE.isoformat(), "spike_start": START.isoformat(), "spike_end": END.isoformat()}
MS = 1_000_000


class System:
    """Times are in nanoseconds."""

    def __init__(self, fault=None, origin=None, client_spans=True):
        self._chance, self._fault, self._client_spans = random.Random(1), (fault, origin), client_spans
        self.spans = defaultdict(list)
        for second in range(0, 13 * 60, 3):
            self._is_faulty, self._trace = second >= 600, self._chance.randbytes(16).hex()
            self._serve("gateway", "", int(SINCE.timestamp() + second) * 1000 * MS)

    def _has(self, fault, service):
        return self._is_faulty and self._fault == (fault, service)

    def _serve(self, service, parent, start):
        span, failed = self._chance.randbytes(8).hex(), self._has("exception", service)
        end = start + int(self._chance.lognormvariate(2, 0.3) * MS) + 400 * MS * self._has("delay", service)
        if not failed and not self._has("wrong return", service):
            end = self._add(
                service, "SELECT", 3, self._chance.randbytes(8).hex(), span, end, end + 2 * MS, False
            )
            for callee in CALLS[service]:
                end, failed = self._call(service, callee, span, end)
                if failed:
                    break
        return self._add(service, f"GET /{service}", 2, span, parent, start, end, failed), failed

    def _call(self, caller, callee, parent, start):
        if not self._client_spans:
            return (start, True) if self._has("dead", callee) else self._serve(callee, parent, start)
        span, lost = self._chance.randbytes(8).hex(), MS + 300 * MS * self._has("network", callee)
        end, failed = (start, True) if self._has("dead", callee) else self._serve(callee, span, start + lost)
        return self._add(caller, "GET", 3, span, parent, start, end + MS, failed), failed

    def _add(self, service, name, kind, span, parent, start, end, failed):
        ids = {"traceId": self._trace, "spanId": span, "parentSpanId": parent}
        times = {"startTimeUnixNano": str(start), "endTimeUnixNano": str(end)}
        self.spans[service].append(
            {"name": name, "kind": kind, "status": {"code": 2 * failed}, **ids, **times}
        )
        return end


def resource(service):
    return {"attributes": [{"key": "service.name", "value": {"stringValue": service}}]}


def line(service, second, level="info", text="served", **fields):
    at = SINCE + timedelta(seconds=second)
    return {"time": at.isoformat(), "service": service, "level": level, "message": text, **fields}


async def origins_of(agent, http, system):
    await agent.create_source(name="otel", connector="otlp")
    spans = [
        {"resource": resource(name), "scopeSpans": [{"spans": own}]} for name, own in system.spans.items()
    ]
    (await http.post("/v1/traces", json={"resourceSpans": spans})).raise_for_status()
    return (await agent.investigate_spike(**WINDOW))["origins"]


async def assert_reproducible(agent, origin):
    for sentence, query in zip(origin["evidence"], origin["queries"], strict=True):
        [measure] = query["measures"]
        stated = re.search(r" ([\d,.]*\d), against ([\d,.]*\d)", sentence.replace(measure, "")).groups()
        periods = ({}, dict(zip(("since", "until"), origin["baseline"], strict=True)))
        for figure, period in zip(stated, periods, strict=True):
            [group] = (await agent.query_timeline(**query | period))["groups"]
            assert float(figure.replace(",", "")) == pytest.approx(
                float(group["measures"][measure]), rel=0.01
            )


@pytest.mark.parametrize(
    ("fault", "origin", "signal"),
    [
        ("delay", "inventory", "latency"),
        ("delay", "checkout", "latency"),
        ("network", "payments", "latency"),
        ("exception", "inventory", "errors"),
        ("dead", "inventory", "errors"),
        ("dead", "payments", "errors"),
        ("wrong return", "payments", "errors"),
    ],
)
async def test_the_origin_is_named_rather_than_its_victims(agent, http, fault, origin, signal):
    first = (await origins_of(agent, http, System(fault, origin)))[0]

    assert (first["key"], first["signal"]) == (origin, signal)
    await assert_reproducible(agent, first)
    if fault != "wrong return":
        assert not first["weak"]
        assert (first["path"][0], first["path"][-1]) == (origin, "gateway")
        assert (await agent.query_timeline(trace=first["trace_ids"][0]))["spans"]


async def test_without_client_spans_a_dead_callee_comes_first_but_is_weak(agent, http):
    first = (await origins_of(agent, http, System("dead", "inventory", client_spans=False)))[0]

    assert (first["key"], first["weak"]) == ("inventory", True)


async def test_a_log_outside_the_traces_does_not_outrank_them(agent, http):
    times = [(SINCE + timedelta(seconds=second / 4), second >= 2400) for second in range(3120)]
    for name in ("proxy", "app"):
        await agent.create_source(name=name, connector="webhook")
        lines = [{"time": at.isoformat(), "level": "error" if failed else "info"} for at, failed in times]
        (await http.post(f"/ingest/{name}", json=lines)).raise_for_status()

    first = (await origins_of(agent, http, System("exception", "payments")))[0]

    assert (first["key"], first["path"]) == ("payments", ["payments", "checkout", "gateway"])


async def test_a_healthy_system_has_no_sure_origin(agent, http):
    assert all(origin["weak"] for origin in await origins_of(agent, http, System()))


async def test_a_sample_of_traces_gives_the_origin_with_exact_figures(agent, http, monkeypatch):
    monkeypatch.setattr(traces, "MAX_EVENTS", 250)

    first = (await origins_of(agent, http, System("exception", "payments")))[0]

    assert first["key"] == "payments" and "errors 60," in first["evidence"][0]


@pytest.mark.parametrize(
    ("gap", "message", "is_weak"),
    [(40, "call failed", False), (0.01, "call failed", True), (-0.01, "inventory is down", False)],
    ids=["clearly first", "barely first", "named by its caller"],
)
async def test_logs_alone_are_ordered_by_onset_and_by_who_names_whom(agent, http, gap, message, is_weak):
    lines = [line(service, second) for service in CALLS for second in range(0, 780, 2)]
    for second in range(610, 730, 2):
        lines += [
            line("inventory", second, "error", "no stock"),
            line("checkout", second + gap, "error", message),
        ]
        lines += [line("gateway", second + gap + 1, "error", "retrying")] * 3
    await agent.create_source(name="logs", connector="webhook")
    (await http.post("/ingest/logs", json=lines)).raise_for_status()

    first = (await agent.investigate_spike(**WINDOW))["origins"][0]

    assert (first["key"], first["weak"]) == ("inventory", is_weak)
    await assert_reproducible(agent, first)


async def test_in_logs_a_slow_service_explains_those_whose_errors_name_it(agent, http):
    lines = []
    for second in range(0, 780, 2):
        is_slow = second >= 600
        lines += [line(service, second, duration_ms=40 + second % 7) for service in ("inventory", "search")]
        lines[-2]["duration_ms"] += 1500 * is_slow
        for service in ("checkout", "cart"):
            failure = ("error", "timeout calling inventory") if is_slow else ()
            lines.append(line(service, second, *failure, duration_ms=60 + 1000 * is_slow))
    await agent.create_source(name="logs", connector="webhook")
    (await http.post("/ingest/logs", json=lines)).raise_for_status()

    first = (await agent.investigate_spike(**WINDOW))["origins"][0]

    assert first["key"] == "inventory"
    assert first["path"] in (["inventory", "cart"], ["inventory", "checkout"])


@pytest.mark.parametrize(
    ("name", "reading", "attributes", "kind"),
    [
        ("http_requests_total", "rate", {"code": "200"}, "traffic"),
        ("http_requests_total", "rate", {"code": "503"}, "errors"),
        ("calls", "rate", {"attributes.status.code": "STATUS_CODE_ERROR"}, "errors"),
        ("jobs_success_total", "rate", {}, "traffic"),
        ("success_rate", "level", {}, "errors"),
        ("http.server.request.duration", "mean", {"status": "500"}, "latency"),
    ],
)
def test_a_series_is_known_by_its_name_and_its_outcome(name, reading, attributes, kind):
    assert kind_of(Series("otel", name, "api", attributes, reading, {"name": name})) == kind


async def test_a_part_of_the_public_faults(agent, http, public_data):
    marks = await public_faults(agent, http, public_data / "services", every=14)

    assert sum(each["first"] for each in marks.values()) >= 3
    assert not any(each["wrong and not called weak"] for each in marks.values())
