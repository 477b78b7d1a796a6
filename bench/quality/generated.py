"""Planted incidents and quiet hours."""

import random
from functools import partial

from bench.quality.driver import COUNTED, Source, same_segments
from bench.quality.fleet import quiet_fleet
from bench.quality.scenarios import SCENARIOS, Case, at, minute_of
from bench.quality.shop import DIMENSIONS, KINDS, MINUTES, generate

TENANT = {"name": "tenant", "primary": True}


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


def shop_sources(hour, kind, seed):
    labels = [TENANT, *({"name": name} for name in DIMENSIONS)]
    config = {"labels": labels, "event_time_field": "at", **(COUNTED if hour.counted else {})}
    yield Source("requests", log_events(hour, seed), config)
    if kind == "row change":
        config = {"format": "changes", "id_field": "tenant", "labels": [TENANT], "event_time_field": "at"}
        yield Source("tenants", row_changes(hour, seed), config)


def shop_case(kind, seed):
    hour = generate(kind, seed)

    def check(reply):
        assert reply["spike"], "no spike"
        assert reply["spike"]["signal"] == "errors"
        assert same_segments(next(iter(reply["causes"]), {"segments": []})["segments"], hour.segments), (
            f"first cause {hour.segments}"
        )
        if kind == "row change":
            assert "plan" in reply["changes"][0]["diff"]
        # The foot of a ramp is lost in the noise.
        assert abs(minute_of(reply["spike"]["onset"]) - hour.onset) <= (4 if kind == "slow ramp" else 1), (
            f"onset {hour.onset}"
        )

    return Case(list(shop_sources(hour, kind, seed)), check)


CASES = {kind: partial(shop_case, kind) for kind in KINDS} | SCENARIOS


def assert_figures_bear_out(reply):
    if (spike := reply["spike"]) and spike["significant"] and spike.get("usual") is not None:
        headline = reply["summary"].partition(": ")[0]
        assert " fell" not in headline or spike["value"] < spike["usual"], "figures"
        assert not (" rose" in headline or " spiked" in headline) or spike["value"] > spike["usual"], (
            "figures"
        )


def fault_of(case, reply):
    """What is wrong with the reply, if anything."""
    try:
        case.check(reply)
        assert_figures_bear_out(reply)
    except (AssertionError, LookupError) as error:
        return f"{case.variant}, {error!r}: {reply['summary'].splitlines()[0][:400]}"
    return None


async def incidents(driver, seeds, kinds=(), verify=None):
    """The share of cases that are right, for each kind. `verify` gets the agent and each reply with a spike."""
    shares = {}
    for kind in kinds or CASES:
        right = 0
        for seed in seeds:
            case = CASES[kind](seed)
            async with driver.holding(*case.sources):
                reply = await driver.agent.investigate_spike(**case.request)
                if verify and reply["spike"]:
                    await verify(driver.agent, reply)
            if fault := fault_of(case, reply):
                print(f"  miss: {kind}, seed {seed} {fault}")
            right += not fault
        print(f"{kind}: {right} of {len(seeds)}", flush=True)
        shares[kind] = right / len(seeds)
    return shares


async def quiet_hours(driver, seeds):
    """The shop's traffic has surges, which are incidents of their own, so only its errors are asked about."""

    def shop(seed):
        return next(shop_sources(generate("quiet", seed), "quiet", seed))

    shares = {}
    for name, build, signal in (("a shop's errors", shop, "errors"), ("50 services", quiet_fleet, "auto")):
        claimed = 0
        for seed in seeds:
            async with driver.holding(build(seed)):
                reply = await driver.agent.investigate_spike(since=at(0), until=at(MINUTES), signal=signal)
            if reply["spike"]:
                claimed += 1
                print(f"  false alarm: seed {seed}: {reply['summary'].splitlines()[0][:300]}")
        print(f"quiet hours, {name}: a spike claimed in {claimed} of {len(seeds)}", flush=True)
        shares[name] = claimed / len(seeds)
    return shares
