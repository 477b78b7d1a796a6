from unittest.mock import ANY

from spikeline.core.times import now
from tests.analysis.logs import HOUR, add, at, errors_of, requests, stamp
from tests.support.timeline import add_source, append, event


async def test_patterns_are_counted_exactly_beside_other_names_and_buckets(agent):
    logs = requests(usual=0.2, minutes=range(4))
    await add(agent, "logs", logs)
    query = {"group_by": ["region", "pattern"], "bucket": "2m", "limit": 5, **HOUR}

    first = await agent.query_timeline(**query)
    groups = first["groups"] + (await agent.query_timeline(**query, cursor=first["next_cursor"]))["groups"]

    counts = {tuple(group["values"].values()): group["count"] for group in groups}
    assert len(counts) == 8
    for order in ("count", "errors"):
        alone = {"group_by": ["pattern"], "order_by": order, **HOUR}
        measured = (await agent.query_timeline(**alone, measures=["count"]))["groups"]
        assert [
            group | {"measures": ANY} for group in (await agent.query_timeline(**alone))["groups"]
        ] == measured
    assert sum(counts.values()) == len(logs)
    declined = [e for e in errors_of(logs) if e.time >= at(2) and '"us"' in e.payload]
    assert counts["us", "card <*> declined", stamp(2)] == len(declined)

    calls = [event(now(), text=f"upstream gave HTTP {status}") for status in (200, 204, 404, 500, 503)]
    await append(agent.engine, await add_source(agent.engine, "calls"), calls)
    groups = (await agent.query_timeline(sources=["calls"], group_by=["pattern"]))["groups"]
    counts = {group["values"]["pattern"]: group["count"] for group in groups}
    assert counts == {"upstream gave HTTP <*>": 3, "upstream gave HTTP <*> [5xx]": 2}
    for pattern in ("upstream gave HTTP <*> [5xx]", "upstream <*> [5xx]"):
        assert len((await agent.query_timeline(sources=["calls"], where={"pattern": pattern}))["events"]) == 2
