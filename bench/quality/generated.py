"""Planted incidents and quiet hours."""

import random
from collections import Counter, defaultdict
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta

from bench.quality.driver import COUNTED, same_segments
from bench.quality.shop import DIMENSIONS, KINDS, MINUTES, generate

START = datetime(2024, 3, 5, 10, tzinfo=UTC)
TENANT = {"name": "tenant", "primary": True}


def at(minute):
    return (START + timedelta(minutes=minute)).isoformat()


def log_events(hour, seed):
    rng = random.Random(seed)
    if hour.counted:
        return [
            {"at": at(minute), **labels, "n": n, "failed": failed}
            for minute, labels, n, failed in hour.cells()
        ]
    return [
        {
            "at": at(minute + rng.random() * 0.999),
            **labels,
            "status": 500 if index < failed else 200,
            "message": f"request {rng.getrandbits(32):x} {'failed' if index < failed else 'served'}",
            "browser": rng.choice(["firefox", "chrome", "safari"]),
            "took": rng.randrange(900) + 1000 * (index < failed),
        }
        for minute, labels, n, failed in hour.cells()
        for index in range(n)
    ]


def row_changes(hour, seed):
    """A tenants table whose seats change all the time. The incident's tenants change plan just before it."""
    rng = random.Random(seed)
    rows = {name: {"tenant": name, "plan": rng.choice(["free", "team"]), "seats": 1} for name in hour.tenants}
    edits = [(-100_000, name, {}) for name in rows]
    edits += [
        (rng.uniform(0, MINUTES), rng.choice(hour.tenants), {"seats": seats}) for seats in range(2, 600)
    ]
    edits += [(hour.onset - rng.uniform(0.2, 5), s["tenant"], {"plan": "enterprise"}) for s in hour.segments]
    changes = []
    for minute, name, edit in sorted(edits, key=lambda edit: edit[0]):
        rows[name] = rows[name] | edit | {"at": at(minute)}
        changes.append({"update" if edit else "insert": rows[name]})
    return changes


async def investigate(driver, kind, seed):
    hour = generate(kind, seed)
    labels = [TENANT, *({"name": name} for name in DIMENSIONS)]
    async with AsyncExitStack() as sources:
        config = {"labels": labels, "event_time_field": "at", **(COUNTED if hour.counted else {})}
        await sources.enter_async_context(driver.source(log_events(hour, seed), **config))
        if kind == "row change":
            config = {"format": "changes", "id_field": "tenant", "labels": [TENANT], "event_time_field": "at"}
            await sources.enter_async_context(driver.source(row_changes(hour, seed), **config))
        return hour, await driver.agent.investigate_spike(since=at(0), until=at(MINUTES))


async def incidents(driver, seeds):
    marks = defaultdict(Counter)
    for seed in seeds:
        kind = KINDS[seed % len(KINDS)]
        hour, reply = await investigate(driver, kind, seed)
        spike, first = reply["spike"], next(iter(reply["causes"]), {"segments": []})
        late = spike and (datetime.fromisoformat(spike["onset"]) - START) / timedelta(minutes=1) - hour.onset
        mark = {
            "cases": True,
            "found": bool(spike),
            "first cause": bool(spike) and same_segments(first["segments"], hour.segments),
            "onset": bool(spike) and abs(late) <= 1,
        }
        if kind == "row change":
            mark["first change"] = any("plan" in change.get("diff", ()) for change in reply["changes"][:1])
        for name in (kind, "all"):
            marks[name].update({what: int(right) for what, right in mark.items()})
        if not all(mark.values()):
            print(
                f"  miss: {kind}, seed {seed}, {late} min late, {first['segments'][:6]} for {hour.segments}"
            )
    for kind in [*KINDS, "all"]:
        print(f"{kind}: " + ", ".join(f"{what} {number}" for what, number in marks[kind].items()))


async def quiet_hours(driver, seeds):
    claimed = [seed for seed in seeds if (await investigate(driver, "quiet", seed))[1]["spike"]]
    print(f"quiet hours: a spike claimed in {len(claimed)} of {len(seeds)} (seeds {claimed})")
