"""Measures, order, comparisons with earlier, empty buckets, current rows and kinds of entity."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from spikeline.core.severity import Severity
from spikeline.core.times import format_instant, now
from spikeline.store.log import NewEvent
from tests.support.agent import ToolFailed, every_page
from tests.support.commands import spikeline
from tests.support.timeline import add_source, append, event
from tests.timeline.rows import add_table

START = datetime(2026, 3, 1, 12, tzinfo=UTC)


def at(minutes):
    return START + timedelta(minutes=minutes)


def between(start, end):
    return {"since": format_instant(at(start)), "until": format_instant(at(end))}


async def test_measures_order_and_the_time_before(agent):
    logs = await add_source(agent.engine, "logs")
    earlier = [event(at(-30), route=route, ms=10, user=1) for route in ("/pay", "/gone")]
    slow = [event(at(1), route="/pay", ms=ms, user=ms % 2) for ms in (100, 200, 600)]
    quick = [event(at(2), severity=Severity.ERROR, route="/", ms=1, user=user) for user in range(5)]
    await append(agent.engine, logs, earlier + slow + quick)
    asked = {"group_by": ["route"], "measures": ["p50(ms)", "distinct(user)"], **between(0, 60)}

    groups = (await agent.query_timeline(**asked, order_by="max(ms)", compare="1h"))["groups"]

    assert [(g["values"]["route"], g["count"], g["before"]["count"]) for g in groups] == [
        ("/pay", 3, 1),
        ("/", 5, 0),
        ("/gone", 0, 1),
    ]
    assert groups[0]["measures"] == {"p50(ms)": 200, "distinct(user)": 1, "max(ms)": 600}
    assert groups[0]["before"]["measures"]["p50(ms)"] == 10
    assert groups[2]["measures"] == {"p50(ms)": None, "distinct(user)": 0, "max(ms)": None}
    assert (await agent.query_timeline(**asked, order_by="errors"))["groups"][0]["errors"] == 5
    assert (await agent.query_timeline(measures=["sum(ms)"], **between(50, 60)))["groups"] == [
        {"values": {}, "count": 0, "errors": 0, "measures": {"sum(ms)": 0}}
    ]
    by_time = (await agent.query_timeline(bucket="30m", compare="45m", **between(0, 60)))["groups"]
    assert [(g["count"], g["before"]["count"]) for g in by_time] == [(8, 2), (0, 8)]

    flags = ["--since", asked["since"], "--until", asked["until"], "--group-by", "route", "--compare", "1h"]
    printed = await spikeline(
        "query", *flags, "--measure", "sum(ms)", "--where", "ms>=200", "--where", "user?"
    )
    assert printed.stdout.split("\n")[1].split() == ["/pay", "2", "0", "800", "0", "0", "0"]


async def test_a_sum_keeps_its_digits_and_says_what_it_left_out(agent):
    orders = await add_source(agent.engine, "orders")
    prices = ["0.10", "0.20", "12345678901234567890.05", "1e-3", '"n/a"']
    rows = [
        NewEvent(now(), Severity.INFO, "a", "row", None, f'{{"price":{each},"n":0.10,"s":"x"}}')
        for each in prices
    ]
    await append(agent.engine, orders, rows)

    answer = await agent.query_timeline(measures=["sum(price)", "sum(n)"])

    assert answer["groups"][0]["measures"] == {"sum(price)": "12345678901234567890.351", "sum(n)": 0.5}
    assert "no numbers: 1" in answer["note"]
    for asked, refusal in [
        ({"measures": ["sum(prise)"]}, "Did you mean 'price'"),
        ({"measures": ["avg(s)"]}, "'s' holds none"),
        ({"measures": ["distinct(pattern)"]}, "group_by"),
        ({"measures": ["summ(price)"]}, "Did you mean 'sum'"),
        ({"where": {"price": ">500"}}, '{"gt": 500}'),
        ({"where": {"price": {"gt": "much"}}}, "needs a number"),
        ({"where": {"price": {"in": "1, 2"}}}, "takes a list"),
        ({"where": {"prise": {"neq": 1}}}, "Did you mean 'price'"),
    ]:
        with pytest.raises(ToolFailed, match=refusal):
            await agent.query_timeline(**asked)


async def test_buckets_without_events_are_zero(agent):
    logs = await add_source(agent.engine, "logs")
    await append(agent.engine, logs, [event(at(1), "api"), event(at(1), "db"), event(at(3), "api")])

    async def counts(**asked):
        return [group["count"] for group in await every_page(agent.query_timeline, "groups", **asked)]

    assert await counts(bucket="1m", limit=2, **between(0, 5)) == [0, 2, 0, 1, 0]
    assert await counts(bucket="1m", since="99y") == [2, 0, 1]
    assert await counts(bucket="1m", group_by=["key"], **between(0, 5)) == [1, 1, 0, 0, 1, 0]
    await append(agent.engine, logs, [event(at(10**5))])
    sparse = await agent.query_timeline(bucket="1m", since="99y")
    assert len(sparse["groups"]) == 3
    assert "left out" in sparse["note"]


async def test_a_pattern_selects_the_events_that_it_counted(agent):
    logs = await add_source(agent.engine, "logs")
    texts = [f"card {n} declined" for n in range(3)] + ["card 1 declined twice", "served in 5 ms"]
    await append(agent.engine, logs, [event(now(), text=text) for text in texts])

    for group in (await agent.query_timeline(group_by=["pattern"]))["groups"]:
        assert len((await agent.query_timeline(where=group["values"]))["events"]) == group["count"]
    assert len((await agent.query_timeline(where={"pattern": "card <*> declined"}))["events"]) == 3
    assert len((await agent.query_timeline(where={"pattern": {"neq": "card <*>"}}))["events"]) == 1


async def test_current_counts_rows_and_not_their_versions(agent):
    changes = [(600, "insert", {"id": 99, "state": "queued"}), (500, "truncate", {})]
    changes += [(300, "insert", {"id": n, "state": "queued"}) for n in range(46)]
    changes += [(30, "update", {"id": n, "state": "done"}) for n in range(20)]
    changes += [(20, "delete", {"id": n, "state": "queued"}) for n in (20, 21)]
    await add_table(agent, "jobs", {"id": "integer", "state": "text"}, changes)
    queued = {"where": {"state": "queued"}, "group_by": ["state"]}

    [group] = (await agent.query_timeline(**queued, current=True, compare="1h"))["groups"]

    assert (group["count"], group["before"]["count"]) == (24, 46)
    assert (await agent.query_timeline(**queued, as_of="25m"))["groups"][0]["count"] == 26
    assert len((await agent.query_timeline(current=True, since="1h"))["events"]) == 20
    assert "version" in (await agent.query_timeline(**queued, since="1d"))["note"]

    created = now() - timedelta(days=2)
    versions = [event(created, id=1, state=state)._replace(op="upsert") for state in ("open", "paid")]
    await append(agent.engine, await add_table(agent, "orders", {"id": "integer"}, []), versions)
    for as_of, state in (("1d", "open"), (format_instant(now() + timedelta(seconds=1)), "paid")):
        [group] = (await agent.query_timeline(sources=["orders"], as_of=as_of, group_by=["state"]))["groups"]
        assert group["values"] == {"state": state}, (
            "a change that keeps its row's time counts from its arrival"
        )


async def test_equal_numbers_of_different_kinds_never_mix(agent):
    await add_table(agent, "customers", {"id": "integer"}, [(1, "insert", {"id": 5})])
    await add_table(agent, "albums", {"id": "integer"}, [(1, "insert", {"id": n}) for n in (5, 6)])
    invoices = [(1, "insert", {"id": 1, "buyer": 5, "shop_id": 3})]
    columns = {"id": "integer", "buyer": "integer", "shop_id": "integer"}
    await add_table(agent, "invoices", columns, invoices, key="buyer", foreign_keys=[("buyer", "customers")])

    async def sources(**asked):
        return sorted(each["source"] for each in (await agent.query_timeline(**asked))["events"])

    with pytest.raises(ToolFailed, match=r"album \(in albums\), customer \(in customers, invoices\)"):
        await sources(key=5)
    assert await sources(key=5, entity="Customers") == ["customers", "invoices"]
    assert await sources(key=6) == ["albums"]
    assert await sources(key=3, entity="shop") == ["invoices"]
    with pytest.raises(ToolFailed, match="Did you mean 'album'"):
        await sources(key=5, entity="albun")
    groups = (await agent.query_timeline(group_by=["key"]))["groups"]
    assert [(*g["values"].values(), g["count"]) for g in groups] == [
        ("5", "customer", 2),
        ("5", "album", 1),
        ("6", "album", 1),
    ]


async def test_edited_options_reach_old_events(agent, http):
    await agent.create_source(name="payments", connector="webhook")
    await http.post("/ingest/payments", json=[{"tenant": "acme", "outcome": "bounced"}, {"tenant": "b"}])

    config = {
        "labels": [{"name": "tenant", "primary": True}],
        "severity_field": "outcome",
        "severity_map": {"bounced": "error"},
        "text_template": "payment {outcome}",
    }
    await agent.manage_source(action="update", name="payments", config=config)

    [found] = (await agent.query_timeline(key="acme", min_severity="error"))["events"]
    assert found["text"] == "payment bounced"
    assert json.dumps((await agent.query_timeline(group_by=["key"]))["groups"][0]) == json.dumps(
        {"values": {"key": "acme"}, "count": 1, "errors": 1}
    )
