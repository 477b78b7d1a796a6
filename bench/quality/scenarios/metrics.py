"""A gauge climbs, or rows pile up in one state."""

from datetime import timedelta

from bench.quality import otlp
from bench.quality.driver import Source
from bench.quality.scenarios.case import (
    SERVICES,
    START,
    Case,
    log,
    scenario,
    table,
)


def _memory(hour, leaking, since):
    """It grows fivefold, over up to 15 minutes."""
    climb, points = hour.uniform(1, min(15, 60 - since)), []
    for name in SERVICES:
        usual, noise = hour.uniform(2e8, 9e8), hour.uniform(0.01, 0.08)
        for minute in range(hour.since, 60):
            growth = 4 * min(max(minute - since, 0) / climb, 1) * (name == leaking)
            time, memory = START + timedelta(minutes=minute), usual * (1 + growth) * hour.gauss(1, noise)
            points.append(otlp.gauge(name, time, "process.memory.usage", round(memory)))
            points.append(
                otlp.gauge(name, time, "process.cpu.utilization", 0.3 * hour.lognormvariate(0, 0.25))
            )
    return Source("otel", points, connector="otlp")


@scenario
def climbing_gauge(hour):
    leaking = hour.choice(SERVICES)

    def check(reply):
        hour.assert_spike(reply, "metrics", slack=3)
        assert (reply["spike"]["measure"], reply["spike"]["where"]) == (
            "process.memory.usage",
            {"service": leaking},
        )

    return Case([_memory(hour, leaking, hour.onset)], check)


@scenario(ages=())
def growing_sawtooth(hour):
    """A heap that is collected every few minutes grows fivefold, over a quarter of an hour or more."""
    leaking, hour.onset, points = hour.choice(SERVICES), hour.uniform(15, 35), []
    for name in SERVICES:
        usual, period, height = hour.uniform(2e8, 9e8), hour.randrange(3, 15), hour.uniform(0.3, 1.5)
        phase, climb = hour.randrange(period), hour.uniform(15, 60 - hour.onset)
        for minute in range(60):
            growth = 4 * min(max(minute - hour.onset, 0) / climb, 1) * (name == leaking)
            used = usual * (1 + growth) * (1 + height * ((minute + phase) % period) / period)
            time = START + timedelta(minutes=minute)
            points.append(otlp.gauge(name, time, "jvm.memory.used", round(used * hour.gauss(1, 0.02))))

    def check(reply):
        # The foot of the growth is hidden by the first teeth.
        hour.assert_spike(reply, "metrics", slack=8)
        assert reply["spike"]["where"] == {"service": leaking}

    return Case([Source("otel", points, connector="otlp")], check)


@scenario(ages=["young", "older than the range"])
def gauge_before_errors(hour):
    leaking = hour.choice(SERVICES)
    events = [
        hour.line(minute, hour.fails(minute, name == leaking, "out of memory"), service=name)
        for name in SERVICES
        for minute in hour.minutes(15)
    ]

    def check(reply):
        hour.assert_spike(reply, "errors")
        assert f"process.memory.usage rose in service={leaking}" in reply["summary"]

    return Case([log("logs", events), _memory(hour, leaking, hour.onset - hour.uniform(5, 12))], check)


@scenario
def piling_rows(hour):
    changes, wait = [], hour.uniform(0.1, 1)
    for number, minute in enumerate(hour.minutes(hour.uniform(6, 30))):
        start = minute + hour.expovariate(1 / wait)
        start = hour.end + hour.random() if hour.during(start) else start
        steps = [(minute, "queued"), (start, "running"), (start + hour.uniform(0.01, 0.5), "done")]
        changes += [(time, {"id": number, "status": status}) for time, status in steps if time < 60]

    def check(reply):
        hour.assert_spike(reply, "metrics", slack=3)
        assert reply["spike"]["where"] == {"status": "queued"}

    return Case([table("jobs", changes)], check)
