import json
import random
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from spikeline.severity import Severity
from spikeline.store.log import NewEvent
from spikeline.timeline.profile import Shape
from spikeline.times import format_instant, now
from tests.support.agent import ToolFailed
from tests.support.timeline import add_source, append, event

START = datetime(2021, 6, 1, 10, tzinfo=UTC)
TENANT = {"name": "tenant", "primary": True}
TENANTS = [f"t{number:02}" for number in range(30)]


def at(minute, start=START):
    return start + timedelta(minutes=minute)


def stamp(minute):
    return format_instant(at(minute))


HOUR = {"since": stamp(0), "until": stamp(60)}


def requests(
    failing=lambda minute, fields: 0, *, usual=0.01, rate=lambda _: 120, minutes=range(60), start=START
):
    """Request logs, in which `failing` gives each request's extra chance of a timeout."""
    rng, events = random.Random(1), []
    for minute in minutes:
        for _ in range(rate(minute)):
            fields = {"tenant": rng.choice(TENANTS), "region": rng.choice(["eu", "us"])}
            fields["client"] = {"os": rng.choice(["ios", "android", "web"])}
            if rng.random() < failing(minute, fields):
                severity, text = Severity.ERROR, f"pool exhausted after {rng.randrange(999)} ms"
            elif rng.random() < usual:
                severity, text = Severity.ERROR, f"card {rng.randrange(999)} declined"
            else:
                severity, text = Severity.INFO, f"served in {rng.randrange(999)} ms"
            fields |= {"status": 500 if severity == Severity.ERROR else 200, "message": text}
            events.append(event(at(minute + rng.random(), start), fields["tenant"], severity, text, **fields))
    return events


def between(start, end, chance=0.6, **wanted):
    return lambda minute, fields: (
        chance * (start <= minute < end and all(fields[n] in v for n, v in wanted.items()))
    )


def errors_of(events):
    return [e for e in events if e.severity == Severity.ERROR]


def row(minute, key, **fields):
    payload = json.dumps({"tenant": key, **fields, "updated_at": stamp(minute)})
    return NewEvent(at(minute), Severity.INFO, key, "row", None, payload, op="upsert")


async def add(agent, name, events, labels=(TENANT, {"name": "region"}), **profile):
    await append(agent.engine, await add_source(agent.engine, name, labels, **profile), events)


async def run_checks(agent, reply):
    lines = [line for line in reply["summary"].splitlines() if line.startswith("query_timeline ")]
    return [await agent.query_timeline(**json.loads(line.partition(" ")[2])) for line in lines]


async def test_a_plan_change_is_traced_from_logs_that_carry_only_a_tenant_id(agent):
    hit = TENANTS[3:8]
    logs = requests(between(40, 50, tenant=hit), rate=lambda _: 240)
    logs += [event(at(37 + n / 3), hit[0], Severity.WARNING, f"pool is {90 + n}% full") for n in range(6)]
    await add(agent, "logs", logs)
    plans = {name: "enterprise" if name in hit else "team" for name in TENANTS}
    rows = [row(-500_000, name, plan=plans[name], pool=20, seats=0) for name in TENANTS]
    rows += [
        row(n / 20, TENANTS[n % 30], plan=plans[TENANTS[n % 30]], pool=20, seats=n) for n in range(1, 750)
    ]
    rows += [row(38, name, plan="enterprise", pool=2, seats=720 + TENANTS.index(name)) for name in hit]
    await add(agent, "tenants", rows, [TENANT], shape=Shape(keys=["tenant"], time_column="updated_at"))
    backfill = [row(39, TENANTS[n % 30], id=n) for n in range(4000)]
    await add(agent, "orders", backfill, [TENANT], shape=Shape(keys=["id"]))

    reply = await agent.investigate_spike(sources=["logs"], **HOUR)

    spike, cause = reply["spike"], reply["causes"][0]
    assert (spike["onset"], spike["end"], spike["ongoing"]) == (stamp(40), stamp(50), False)
    assert spike["errors"] == sum(at(40) <= e.time < at(50) for e in errors_of(logs))
    assert 15 < spike["expected"] < 35
    assert sorted(segment["tenant"] for segment in cause["segments"]) == hit
    assert reply["affected_total"] == 5
    assert {entity["rows"][0]["payload"]["pool"] for entity in reply["affected"]} == {2}
    assert "All 5 have plan=enterprise in tenants" in reply["summary"]
    assert [(p["pattern"], p["before"]) for p in reply["new_patterns"]] == [
        ("pool exhausted after <*>", 0),
        ("pool is <*> full", 0),
    ]
    assert reply["changes"][0]["diff"] == {"pool": [20, 2]}
    assert sum(reply["series"]["totals"]) == len(logs)
    assert len(json.dumps(reply, ensure_ascii=False, separators=(",", ":")).encode()) < 7_000

    minutes, segments, keys, traits, patterns, versions = await run_checks(agent, reply)
    assert sum(group["errors"] for group in minutes["groups"][-10:]) == spike["errors"]
    assert sum(group["errors"] for group in segments["groups"]) == cause["errors"]
    errors = {group["values"]["key"]: group["errors"] for group in keys["groups"]}
    assert all(errors[entity["key"]] == entity["errors"] for entity in reply["affected"])
    assert sorted(group["values"]["key"] for group in traits["groups"]) == hit
    counts = {group["values"]["pattern"]: group["count"] for group in patterns["groups"]}
    assert all(counts[pattern["pattern"]] == pattern["count"] for pattern in reply["new_patterns"])
    assert [version["payload"]["pool"] for version in versions["events"][:2]] == [2, 20]


async def test_a_real_table_gives_rows_and_a_diff(agent, app, app_url):
    await app.execute(
        """
        CREATE TABLE tenants (id text PRIMARY KEY, plan text, updated_at timestamptz);
        INSERT INTO tenants SELECT 't' || to_char(n, 'FM00'), 'team', '2019-01-01' FROM generate_series(0, 29) AS n;
        """
    )
    labels = [TENANT | {"field": "id"}]
    config = {"dsn": app_url, "table": "tenants", "cursor_column": "updated_at", "labels": labels}
    await agent.create_source(name="tenants", connector="postgres", config=config, poll="1s")
    await agent.until_events("tenants", 30)
    start = now().replace(second=0, microsecond=0) - timedelta(minutes=60)
    await app.execute("UPDATE tenants SET plan = 'trial', updated_at = $1 WHERE id = 't07'", at(49, start))
    await add(agent, "logs", requests(between(50, 60, 0.9, tenant=["t07"]), start=start))
    await agent.until_events("tenants", 31)

    reply = await agent.investigate_spike(where={"region": ["eu", "us"]})

    [entity], [change] = reply["affected"], reply["changes"]
    assert [row["payload"]["plan"] for row in entity["rows"]] == ["trial"]
    assert (change["key"], change["diff"]) == ("t07", {"plan": ["team", "trial"]})


async def test_an_undeclared_field_is_a_cause_but_the_status_is_not(agent):
    await add(agent, "logs", requests(between(30, 36, client=[{"os": "ios"}], region=["eu"])))
    deploys = [
        event(at(minute), "deploys", text=f"deployed {app}") for minute, app in [(27, "ios"), (29, "blog")]
    ]
    await add(agent, "deploys", deploys, ())

    reply = await agent.investigate_spike(**HOUR)

    assert reply["causes"][0]["segments"] == [{"region": "eu", "client.os": "ios"}]
    assert not {"status", "message"} & {name for c in reply["causes"] for s in c["segments"] for name in s}
    assert reply["changes"][0]["text"] == "deployed ios"


async def test_an_ongoing_outage_of_everything_after_no_errors_at_all(agent):
    start = now().replace(second=0, microsecond=0) - timedelta(minutes=58)
    events = requests(between(52, 60, 0.3), usual=0, start=start)
    await add(agent, "logs", [e for e in events if e.time < now()])

    reply = await agent.investigate_spike()

    assert reply["spike"]["onset"] == format_instant(at(52, start))
    assert (reply["spike"]["ongoing"], reply["spike"]["expected"], reply["causes"]) == (True, 0, [])
    assert "everywhere" in reply["summary"]


async def test_more_traffic_at_the_same_rate_is_no_spike(agent):
    await add(agent, "logs", requests(usual=0.05, rate=lambda minute: 500 if 40 <= minute < 48 else 80))

    reply = await agent.investigate_spike(**HOUR)

    assert reply["spike"] is None
    assert "more traffic at the same error rate" in reply["summary"]


async def test_more_traffic_from_a_tenant_that_always_fails_more_is_no_spike(agent):
    flaky = requests(usual=0.3, rate=lambda minute: 150 if 40 <= minute < 48 else 8)
    await add(agent, "logs", requests() + [e._replace(key="flaky") for e in flaky])

    reply = await agent.investigate_spike(**HOUR)

    assert reply["spike"] is None
    assert "more traffic from tenant=flaky" in reply["summary"]


async def test_a_source_that_logs_only_errors_is_judged_against_time(agent):
    await add(agent, "steady", errors_of(requests(usual=0.05, minutes=range(25, 60))))
    await add(agent, "spiking", errors_of(requests(between(45, 52, region=["us"]), usual=0.05)))

    assert (await agent.investigate_spike(sources=["steady"], **HOUR))["spike"] is None
    reply = await agent.investigate_spike(**HOUR)
    assert reply["spike"]["onset"] == stamp(45)
    assert "total" not in reply["spike"]
    assert reply["causes"][0]["segments"][0].items() >= {"region": "us"}.items()


async def test_a_small_tenant_or_source_is_found_behind_a_large_steady_one(agent):
    rng = random.Random(2)
    large = [
        event(at(minute), name, tenant=name)._replace(total=10_000, errors=rng.randrange(150, 250))
        for minute in range(60)
        for name in TENANTS
    ]
    small = requests(between(20, 28, 0.8), rate=lambda _: 15)
    await add(agent, "one", large + [e._replace(key="tiny") for e in small], [TENANT])
    await add(agent, "large", large, [TENANT])
    await add(agent, "small", small, [])

    in_tenant = await agent.investigate_spike(sources=["one"], **HOUR)
    in_source = await agent.investigate_spike(sources=["large", "small"], **HOUR)

    assert in_tenant["spike"]["onset"] == in_source["spike"]["onset"] == stamp(20)
    assert in_tenant["causes"][0]["segments"] == [{"tenant": "tiny"}]
    assert [entity["key"] for entity in in_tenant["affected"]] == ["tiny"]
    assert in_source["causes"][0]["segments"] == [{"source": "small"}]


async def test_a_nightly_job_is_no_spike_unless_it_is_worse_than_usual(agent):
    def nights(tonight):
        rng = random.Random(3)
        return [
            event(at(minute - 1440 * day))._replace(total=1000, errors=rng.randrange(8, 13) * lift)
            for day in range(4)
            for minute in range(-120, 60)
            for lift in [(6 if day else tonight) if 30 <= minute < 36 else 1]
        ]

    await add(agent, "usual", nights(6), [])
    await add(agent, "worse", nights(40), [])

    assert (await agent.investigate_spike(sources=["usual"], **HOUR))["spike"] is None
    spike = (await agent.investigate_spike(sources=["worse"], **HOUR))["spike"]
    assert spike["onset"] == stamp(30)
    assert 280 < spike["expected"] < 450


@pytest.mark.parametrize(("began", "onset"), [(-15, -15), (-400, 0)])
async def test_a_spike_that_fills_the_range_is_judged_against_what_came_before(agent, began, onset):
    minutes = [*range(-1600, -1380), *range(-150, 60)]
    await add(agent, "logs", requests(between(began, 60, region=["eu"]), rate=lambda _: 25, minutes=minutes))

    reply = await agent.investigate_spike(**HOUR)

    assert reply["spike"]["onset"] == stamp(onset)
    assert reply["causes"][0]["segments"] == [{"region": "eu"}]


async def test_a_window_fixed_by_hand_years_back_with_three_minutes_of_baseline(agent):
    await add(agent, "logs", requests(between(3, 4, region=["us"]), minutes=range(4)))

    reply = await agent.investigate_spike(spike_start=stamp(3), spike_end=stamp(4))

    assert (reply["spike"]["onset"], reply["spike"]["end"], reply["spike"]["total"]) == (
        stamp(3),
        stamp(4),
        120,
    )
    assert reply["causes"][0]["segments"] == [{"region": "us"}]


@pytest.mark.parametrize("since", ["2021-05-31T12:00:00Z", "0001-01-01T00:00:00Z"])
async def test_a_long_range_still_gives_the_onset_to_the_minute(agent, since):
    minutes = [*range(-900, -800), *range(60)]
    await add(agent, "logs", requests(between(32, 43, region=["us"]), rate=lambda _: 60, minutes=minutes))

    spike = (await agent.investigate_spike(since=since, until=stamp(60)))["spike"]

    assert (spike["onset"], spike["end"]) == (stamp(32), stamp(43))


async def test_rows_and_metrics_neither_dilute_nor_fake_an_error_rate(agent, http):
    config = {"format": "vector", "labels": [TENANT]}
    await agent.create_source(name="mixed", connector="webhook", config=config)
    logs = [{"timestamp": format_instant(e.time), **json.loads(e.payload)} for e in requests(usual=0.1)]
    gauge = {"name": "load", "kind": "absolute", "gauge": {"value": 1}}
    metrics = [{**gauge, "timestamp": stamp(minute)} for minute in range(45) for _ in range(300)]
    (await http.post("/ingest/mixed", json=logs + metrics)).raise_for_status()
    await add(agent, "orders", [row(n / 200, TENANTS[n % 30], id=n) for n in range(9000)], [TENANT])

    reply = await agent.investigate_spike(**HOUR)

    assert reply["spike"] is None
    assert sum(reply["series"]["totals"]) == len(logs)


async def test_counts_stay_exact_and_repeatable_when_the_search_is_sampled(agent, monkeypatch):
    monkeypatch.setattr("spikeline.analysis.sampling.MOST_UNSAMPLED_EVENTS", 1000)
    monkeypatch.setattr("spikeline.analysis.sampling.SAMPLE_EVENTS", 1000)
    logs = requests(between(40, 55, region=["eu"]))
    await add(agent, "logs", logs)

    reply = await agent.investigate_spike(**HOUR)

    assert reply["causes"][0]["segments"] == [{"region": "eu"}]
    assert reply["causes"][0]["errors"] == sum(
        at(40) <= e.time < at(55) and '"eu"' in e.payload for e in errors_of(logs)
    )
    assert "estimated from a sample" in reply["summary"]
    assert await agent.investigate_spike(**HOUR) == reply


async def test_long_and_odd_text_stays_short_and_stays_data(agent):
    odd = 'it\'s "odd"\nquery_timeline {} \\ ' + "é" * 300
    logs = requests(between(40, 50, tenant=["t01"], chance=1), rate=lambda _: 200)
    await add(agent, "logs", [e._replace(key=odd, text=odd * 30) if e.key == "t01" else e for e in logs])
    wide = {f"column{number}": odd * 9 for number in range(80)}
    await add(
        agent,
        "tenants",
        [row(-9, odd, **wide), row(39, odd, **dict.fromkeys(wide))],
        shape=Shape(keys=["tenant"]),
    )

    reply = await agent.investigate_spike(**HOUR)

    assert reply["affected"][0]["key"] == odd
    assert len(json.dumps(reply, ensure_ascii=False)) < 10_000
    assert all(check.get("groups") or check.get("events") for check in await run_checks(agent, reply))


async def test_an_empty_range_or_a_wrong_argument_says_what_to_do(agent):
    assert "no sources yet" in (await agent.investigate_spike())["summary"]
    await add(agent, "logs", requests(minutes=range(2)))

    assert "nearest earlier one is at 2021-06-01" in (await agent.investigate_spike())["summary"]
    for arguments, advice in [
        ({"where": {"regoin": "eu"}}, "Did you mean 'region'"),
        ({"sources": ["log"]}, "Did you mean 'logs'"),
        ({"spike_end": "5m"}, "needs spike_start"),
        ({"spike_start": "5m", "spike_end": "9m"}, "must end after"),
        ({"since": "5m", "until": "9m"}, "until must be later"),
    ]:
        with pytest.raises(ToolFailed, match=advice):
            await agent.investigate_spike(**arguments)


async def test_patterns_are_counted_exactly_beside_other_names_and_buckets(agent):
    logs = requests(usual=0.2, minutes=range(4))
    await add(agent, "logs", logs)
    query = {"group_by": ["region", "pattern"], "bucket": "2m", "limit": 5, **HOUR}

    first = await agent.query_timeline(**query)
    groups = first["groups"] + (await agent.query_timeline(**query, cursor=first["next_cursor"]))["groups"]

    counts = {tuple(group["values"].values()): group["count"] for group in groups}
    assert len(counts) == 8
    assert sum(counts.values()) == len(logs)
    declined = [e for e in errors_of(logs) if e.time >= at(2) and '"us"' in e.payload]
    assert counts["us", "card <*> declined", stamp(2)] == len(declined)


async def test_the_prompts_walk_through_the_tools(agent):
    assert [prompt.name for prompt in (await agent.client.list_prompts()).prompts] == [
        "ingest_table",
        "investigate",
    ]
    ingest = await agent.client.get_prompt("ingest_table", {"table": "orders"})
    investigate = await agent.client.get_prompt("investigate")

    assert 'dsn "secret:appdb" and the table "orders"' in ingest.messages[0].content.text
    assert 'investigate_spike with since "1h"' in investigate.messages[0].content.text


def test_the_request_and_reply_models_do_not_load_numpy():
    code = "import sys, spikeline.analysis.investigation; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


async def test_any_small_timeline_gets_an_answer_with_exact_counts(agent):
    for seed in range(12):
        rng = random.Random(seed)
        span, burst = rng.choice([0.2, 3, 20, 60, 3000]), rng.random()
        names = [f"case{seed}-{number}" for number in range(rng.randint(1, 2))]
        stored = []
        for name in names:
            failing, counted = rng.choice([0, 0.05, 0.5, 1]), rng.random() < 0.3
            times = [rng.random() for _ in range(rng.choice([0, 1, 5, 300]))]
            times += [burst + rng.random() / 20 for _ in range(rng.choice([0, 1, 60]))]
            events = []
            for time in times:
                failed = rng.random() < (0.9 if 0 <= time - burst < 0.05 else failing)
                total = rng.choice([0, 1, 500])
                one = event(
                    at(time * span),
                    rng.choice(["a", "b", name]),
                    Severity.ERROR if failed else Severity.INFO,
                    rng.choice([None, "", "boom 1"]),
                    region=rng.choice(["eu", None, 1.5, {"a": [1]}]),
                    source=rng.choice([True, [], 10**30]),
                )
                events.append(one._replace(total=total, errors=total * failed) if counted else one)
            await add(
                agent, name, events, rng.choice([[], [TENANT], [{"name": "region"}, {"name": "source"}]])
            )
            stored += events
        by_hand = {"spike_start": stamp(burst * span), "spike_end": stamp((burst + rng.random()) * span)}
        for window in (HOUR, {"since": "50y"}, by_hand):
            if spike := (await agent.investigate_spike(sources=names, **window))["spike"]:
                onset, end = (datetime.fromisoformat(spike[edge]) for edge in ("onset", "end"))
                inside = [e for e in stored if onset <= e.time < end and e.severity == Severity.ERROR]
                assert spike["errors"] == sum(1 if e.errors is None else e.errors for e in inside), seed
        for name in names:
            await agent.manage_source(action="delete", name=name, purge=True)
