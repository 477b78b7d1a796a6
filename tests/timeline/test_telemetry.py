"""Counters, histograms and traces."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from spikeline.core.severity import Severity
from spikeline.core.times import format_instant
from spikeline.store.log import NewEvent
from tests.support.agent import ToolFailed, every_page
from tests.support.commands import spikeline
from tests.support.timeline import add_source, append

START = datetime(2026, 3, 1, 12, tzinfo=UTC)
HOUR = {"since": format_instant(START), "until": format_instant(START + timedelta(hours=1))}
TRACE = "ab" * 16
DELTA, CUMULATIVE = 1, 2


def nanos(minutes=0, ms=0):
    return str((int(START.timestamp()) + minutes * 60) * 10**9 + ms * 10**6)


async def send(http, signal, records):
    field = {"Logs": "logRecords"}.get(signal, signal.lower())
    path = {"Spans": "traces"}.get(signal, signal.lower())
    reply = await http.post(
        f"/v1/{path}", json={f"resource{signal}": [{f"scope{signal}": [{field: records}]}]}
    )
    assert reply.json() == {}


def metric(name, kind, points, temporality=CUMULATIVE, host="a"):
    attributes = [{"key": "host", "value": {"stringValue": host}}]
    listed = [
        {"timeUnixNano": nanos(minute), "attributes": attributes, **point} for minute, point in points.items()
    ]
    monotonic = {"isMonotonic": True} if kind == "sum" else {}
    return {"name": name, kind: {"dataPoints": listed, "aggregationTemporality": temporality, **monotonic}}


def counter(name, values, **options):
    return metric(name, "sum", {minute: {"asInt": value} for minute, value in values.items()}, **options)


async def measured(agent, *measures, **asked):
    groups = (await agent.query_timeline(**HOUR | asked, measures=list(measures)))["groups"]
    return [value for group in groups for value in group["measures"].values()]


async def test_a_counter_counts_by_its_increase(agent, http):
    await agent.create_source(name="otel", connector="otlp", config={"count_field": "value"})
    metrics = [
        counter("idle", dict.fromkeys(range(30), 1000)),
        counter("sent", {-5: 90, 1: 100, 2: 110, 31: 4, 32: 9}),
        counter("sent", {1: 5000, 2: 5001}, host="b"),
        counter("deltas", {1: 3, 2: 3}, temporality=DELTA),
    ]
    await send(http, "Metrics", metrics)

    groups = (await agent.query_timeline(**HOUR, group_by=["name"], measures=["sum(value)"]))["groups"]

    assert {g["values"]["name"]: (g["total"], g["measures"]["sum(value)"]) for g in groups} == {
        "idle": (0, 0),
        "sent": (30, 30),
        "deltas": (6, 6),
    }
    assert await measured(agent, "increase(sent)", "increase(deltas)", "max(sent)") == [30, 6, 5001]
    assert await measured(agent, "rate(sent)", bucket="30m") == pytest.approx([21 / 1800, 9 / 1800])
    assert await measured(agent, "increase(value)", where={"name": "sent", "value": {"lt": 10}}) == [9]
    for measure in ("increase(sent)", "sum(sent)"):
        assert (
            "1 counter series had no point"
            in (await agent.query_timeline(**HOUR, measures=[measure]))["note"]
        )
    assert "note" not in await agent.query_timeline(**HOUR, measures=["increase(deltas)", "sum(deltas)"])
    with pytest.raises(ToolFailed, match="Did you mean 'deltas'"):
        await measured(agent, "increase(detlas)")


async def test_percentiles_of_otlp_histograms(agent, http):
    def explicit(*counts, total=0):
        return {"explicitBounds": [100, 200], "bucketCounts": counts, "count": sum(counts), "sum": total}

    def exponential(scale, offset, *counts):
        return {"scale": scale, "positive": {"offset": offset, "bucketCounts": counts}, "count": sum(counts)}

    await agent.create_source(name="otel", connector="otlp")
    restarting = {
        -1: explicit(900, 0, 0, total=9),
        1: explicit(940, 20, 0, total=5009),
        2: explicit(10, 30, 0, total=5000),
    }
    metrics = [
        metric("latency", "histogram", restarting),
        metric("overflowing", "histogram", {1: explicit(1, 0, 9)}, DELTA),
        metric(
            "slow",
            "histogram",
            {1: explicit(0, 0, 5) | {"max": 900}, 2: explicit(0, 0, 5) | {"max": 1200}},
            DELTA,
        ),
        metric(
            "rescaled",
            "exponentialHistogram",
            {-1: exponential(1, 0, 500, 500), 1: exponential(0, 0, 1000, 0, 0, 10)},
        ),
    ]
    await send(http, "Metrics", metrics)

    assert await measured(agent, "p25(latency)", "p95(latency)", "avg(latency)") == [50, 190, 100]
    assert await measured(agent, "p95(value)", where={"name": "latency"}) == [190]
    assert await measured(agent, "p99(overflowing)", "p50(rescaled)") == [200, 12]
    assert await measured(agent, "p90(slow)") == [1100]
    assert "last bound" in (await agent.query_timeline(**HOUR, measures=["p99(overflowing)"]))["note"]
    assert "note" not in await agent.query_timeline(**HOUR, measures=["p5(overflowing)", "p90(slow)"])


async def test_prometheus_counters_and_histograms(agent):
    def sample(minute, name, **fields):
        payload = json.dumps({"__name__": name, "job": "api", **fields})
        return NewEvent(START + timedelta(minutes=minute), Severity.INFO, "api", "metric", name, payload)

    totals = {1: (100, 100, 100), 2: (150, 200, 200)}
    samples = [
        sample(minute, "took_bucket", le=le, value=value)
        for minute, values in totals.items()
        for le, value in zip(("0.1", "0.5", "+Inf"), values, strict=True)
    ]
    samples += [sample(minute, "took_count", value=value) for minute, value in ((1, 100), (2, 200))]
    samples += [sample(minute, "took_sum", value=value) for minute, value in ((1, 5), (2, 25))]
    samples += [sample(minute, "memory_bytes", value=7) for minute in (1, 2)]
    samples += [
        sample(minute, "native", histogram={"count": str(n), "sum": "1", "buckets": [[0, "2", "4", str(n)]]})
        for minute, n in ((1, 5), (2, 9))
    ]
    await append(agent.engine, await add_source(agent.engine, "prom", kind="metric"), samples)

    assert await measured(agent, "p75(took)", "avg(took)", "sum(took_count)") == [0.3, 0.2, 100]
    assert await measured(agent, "p50(native)", "sum(memory_bytes)", "p50(memory_bytes)") == [3, 14, 7]
    assert await measured(agent, "p75(value)", where={"__name__": "took_bucket"}, group_by=["job"]) == [0.3]


async def test_a_trace_is_a_tree_with_own_times_and_logs(agent, http):
    def span(number, parent, name, start, end, **more):
        ids = {
            "traceId": TRACE,
            "spanId": f"{number:016x}",
            "parentSpanId": f"{parent:016x}" if parent else "",
        }
        return {
            **ids,
            "name": name,
            "startTimeUnixNano": nanos(ms=start),
            "endTimeUnixNano": nanos(ms=end),
            **more,
        }

    await agent.create_source(name="otel", connector="otlp")
    spans = [
        span(4, 2, "select", 20, 30),
        span(3, 1, "charge", 40, 150, status={"code": 2}),
        span(2, 1, "reserve", 10, 60),
        span(2, 1, "reserve", 10, 60),
        span(1, 0, "checkout", 0, 100),
        span(5, 6, "circular", 200, 201),
        span(6, 5, "too", 201, 202),
        span(7, 0, "another trace", 0, 1, traceId="cd" * 16),
    ]
    await send(http, "Spans", spans)
    log = {"timeUnixNano": nanos(ms=50), "traceId": TRACE, "body": {"stringValue": "declined"}}
    await send(http, "Logs", [log | {"spanId": f"{3:016x}"}, log])

    answer = await agent.query_timeline(trace=TRACE.upper())

    assert [(s["name"], s["depth"], s["duration_ms"], s["self_ms"]) for s in answer["spans"]] == [
        ("checkout", 0, 100, 10),
        ("reserve", 1, 50, 40),
        ("select", 2, 10, 10),
        ("charge", 1, 110, 110),
        ("circular", 0, 1, 1),
        ("too", 1, 1, 1),
    ]
    charge = answer["spans"][3]
    assert (charge["severity"], [log["text"] for log in charge["logs"]]) == ("error", ["declined"])
    assert len(answer["events"]) == 1
    assert await every_page(agent.query_timeline, "spans", trace=TRACE, limit=2) == answer["spans"]
    assert (await agent.query_timeline(trace=TRACE, min_severity="error"))["spans"] == [charge]
    assert (await agent.query_timeline(trace=TRACE, group_by=["type"]))["groups"][0]["count"] == 7
    assert "No event" in (await agent.query_timeline(trace="0f" * 16))["note"]
    assert "    select" in (await spikeline("query", "--trace", TRACE)).stdout
