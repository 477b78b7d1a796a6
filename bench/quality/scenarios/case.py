"""What the scenarios are built from: a seeded hour, its sources, and a test of the reply."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import partial

from bench.quality import otlp
from bench.quality.driver import Source, same_segments

START = datetime(2024, 3, 5, 10, tzinfo=UTC)
ROUTES = ["/cart", "/checkout", "/search", "/login", "/orders", "/items"]
SERVICES = ["gateway", "checkout", "inventory", "search", "mailer", "billing"]
LONG_AGO = -100_000
SCENARIOS = {}
# For an incident that goes on: the data's first minute, the earliest and latest onset, and a factor for the traffic.
AGES = {
    "young": (30, 55, 56.5, 2),
    "with little history": (40, 50, 54, 2),
    "most of the data": (0, 10, 15, 1),
    "older than the range": (-45, -20, -5, 1),
}
OTLP_SHARE = 0.25


def at(minute):
    return (START + timedelta(minutes=minute)).isoformat()


def minute_of(instant):
    return (datetime.fromisoformat(instant) - START) / timedelta(minutes=1)


@dataclass
class Case:
    sources: list[Source]
    check: Callable[[dict], None]
    """Asserts what the reply must hold."""
    arguments: dict = field(default_factory=dict)
    variant: str = ""
    """How it differs from the plain case of its kind."""

    @property
    def request(self):
        return {"since": at(0), "until": at(60)} | self.arguments


class Hour(random.Random):
    """The random choices of one case."""

    def __init__(self, seed):
        super().__init__(seed)
        self.onset = self.uniform(25, 48)
        self.end = 60 if self.random() < 0.5 else min(self.onset + self.uniform(6, 15), 60)
        self.usual = 10 ** self.uniform(-2.7, -1.7)
        self.since, self.busier = 0, 1

    def aged(self, age):
        self.since, earliest, latest, self.busier = AGES[age]
        self.onset, self.end = self.uniform(earliest, latest), 60

    def during(self, minute):
        return self.onset <= minute < self.end

    def minutes(self, per_minute, since=None, until=60):
        """Arrival times, at a rate that swings from minute to minute."""
        swing = self.uniform(0.03, 0.2)
        for minute in range(self.since if since is None else since, until):
            for _ in range(round(self.busier * per_minute * self.lognormvariate(0, swing))):
                yield minute + self.random()

    def line(self, minute, error=None, **fields):
        error = error or ("card declined" if self.random() < self.usual else None)
        level, message = ("error", error) if error else ("info", f"served in {self.randrange(9, 400)} ms")
        return {"time": at(minute), "level": level, "message": message, **fields}

    def fails(self, minute, is_hit, message="pool exhausted", chance=0.7):
        return message if is_hit and self.during(minute) and self.random() < chance else None

    def assert_spike(self, reply, signal, slack=1.5):
        assert reply["spike"], "no spike"
        assert reply["spike"]["signal"] == signal
        assert abs(minute_of(reply["spike"]["onset"]) - self.onset) <= slack, f"onset {self.onset:.1f}"


def scenario(build=None, *, ages=tuple(AGES)):
    """Adds a kind. Half of its cases have one of these ages, and some have their log sent as OTLP."""
    if not build:
        return partial(scenario, ages=ages)

    def case_of(seed):
        hour = Hour(f"{build.__name__} {seed}")
        age = hour.choice(ages) if ages and hour.random() < 0.5 else ""
        if age:
            hour.aged(age)
        case = replace(build(hour), variant=age)
        return _in_otlp(case) if hour.random() < OTLP_SHARE else case

    SCENARIOS[build.__name__.replace("_", " ")] = case_of
    return build


def _in_otlp(case):
    """The first log's fields become attributes, and its key the service."""
    first, *others = case.sources
    is_plain_log = first.connector == "webhook" and {"level", "message"} <= first.events[0].keys()
    if not is_plain_log or "count_field" in first.config or case.arguments.keys() & {"where", "bad"}:
        return case
    records = [
        otlp.log_record(**{"service": first.name} | each | {"time": datetime.fromisoformat(each["time"])})
        for each in first.events
    ]
    return Case(
        [Source(first.name, records, connector="otlp"), *others],
        lambda reply: case.check(json.loads(json.dumps(reply).replace("attributes.", ""))),
        case.arguments,
        f"{case.variant} OTLP".strip(),
    )


def log(name, events, key=None):
    return Source(name, events, {"labels": [{"name": key, "primary": True}]} if key else {})


def table(name, changes, key="id"):
    """Each change is a minute, and the row as it then became."""
    seen, events = set(), []
    for minute, row in sorted(changes, key=lambda change: change[0]):
        events.append({"update" if row["id"] in seen else "insert": row | {"updated_at": at(minute)}})
        seen.add(row["id"])
    labels = [{"name": key, "primary": True}]
    return Source(
        name,
        events,
        {"format": "changes", "id_field": "id", "event_time_field": "updated_at", "labels": labels},
    )


def assert_first_cause(reply, *choices):
    assert reply["causes"], "no cause"
    assert any(same_segments(reply["causes"][0]["segments"], [each]) for each in choices), "first cause"
