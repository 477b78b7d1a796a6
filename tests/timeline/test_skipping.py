"""Questions leave files unread by what was noted of them at sealing. That must never change an answer."""

import hashlib
import json
import random
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from spikeline.core.times import format_instant
from spikeline.store.columnar import encode, statistics
from spikeline.store.local_events import LocalEvents
from spikeline.store.log import NewEvent
from spikeline.timeline import event_files, shown_events
from spikeline.timeline.filter import Filter
from spikeline.timeline.scope import select
from tests.support.agent import every_page
from tests.support.timeline import add_source, append, event, seal, streams_of


def trace_id(number):
    return hashlib.md5(str(number).encode()).hexdigest()


@pytest.mark.parametrize(
    "start", [datetime(2026, 3, 1, tzinfo=UTC), datetime(1969, 12, 31, 23, 30, tzinfo=UTC)]
)
async def test_counts_by_time_are_the_same_from_minutes_and_from_a_scan(agent, monkeypatch, start):
    monkeypatch.setattr(statistics, "MIN_EVENTS_PER_MINUTE", 1)
    chance, source, events = random.Random(1), await add_source(agent.engine, "logs"), []
    for run in range(4):
        times = [start + timedelta(seconds=run * 900 + chance.uniform(0, 1000)) for _ in range(100)]
        more = [
            NewEvent(
                time, chance.choice([9, 17]), "a", "event", None, "{}", total=chance.choice([None, 1 + run])
            )
            for time in times
        ]
        await append(agent.engine, source, more)
        events += more
        if run < 3:
            await seal(agent.engine)

    for _ in range(12):
        width = timedelta(seconds=chance.choice([60, 90, 600, 3600]))
        since, until = (
            start + timedelta(seconds=s) for s in (chance.randrange(-900, 1000), chance.randrange(2000, 5000))
        )
        counts, totals, errors = Counter(), Counter(), Counter()
        for kept in (each for each in events if since <= each.time < until):
            bucket = format_instant(kept.time - (kept.time - start.replace(minute=0)) % width)
            counts[bucket] += 1
            totals[bucket] += kept.total or 1
            errors[bucket] += (kept.total or 1) * (kept.severity == 17)
        window = {"since": format_instant(since), "until": format_instant(until)}

        groups = await every_page(agent.query_timeline, "groups", **window, bucket=f"{width.seconds}s")

        assert {
            each["values"]["bucket"]: (each["count"], each.get("total", each["count"]), each["errors"])
            for each in groups
            if each["count"]
        } == {bucket: (counts[bucket], totals[bucket], errors[bucket]) for bucket in counts}


async def test_ids_and_the_newest_are_found_in_any_row_group_of_any_file(agent, monkeypatch):
    monkeypatch.setattr(encode, "MAX_ROW_GROUP_EVENTS", 2048)
    monkeypatch.setattr(statistics, "MIN_FILTERED_VALUES", 1)
    monkeypatch.setattr(shown_events, "_FIRST_SEARCHED_EVENTS", 1)
    chance, source = random.Random(2), await add_source(agent.engine, "logs")
    start = datetime(2026, 3, 1, tzinfo=UTC)
    events = [
        NewEvent(
            # Files overlap in time, and many events share an instant.
            start + timedelta(seconds=(number + chance.randrange(3000)) // 100),
            *(9, f"t{number % 97}", "event", str(number), json.dumps({"trace_id": trace_id(number)})),
        )
        for number in range(15_000)
    ]
    for first in range(0, len(events), 5000):
        await append(agent.engine, source, events[first : first + 5000])
        await seal(agent.engine)

    for number in [0, 2047, 2048, 4999, 5000, 14_999, *chance.sample(range(15_000), 10)]:
        found = await agent.query_timeline(since="100y", where={"trace_id": trace_id(number)})
        assert [each["text"] for each in found["events"]] == [str(number)]
    found = await agent.query_timeline(
        since="100y", where={"trace_id": [trace_id(3).upper(), trace_id(12_000), None]}
    )
    assert [each["text"] for each in found["events"]] == ["12000", "3"]
    found = await every_page(agent.query_timeline, "events", since="100y", key="t5", limit=20)
    newest = sorted(
        (each for each in events if each.key == "t5"), key=lambda each: (each.time, int(each.text))
    )
    assert [each["text"] for each in found] == [each.text for each in reversed(newest)]


async def test_a_phrase_is_found_in_any_row_group_and_a_rare_one_skips_the_others(agent, monkeypatch):
    monkeypatch.setattr(encode, "MAX_ROW_GROUP_EVENTS", 2048)
    monkeypatch.setattr(statistics, "MIN_FILTERED_VALUES", 1)
    chance, source = random.Random(3), await add_source(agent.engine, "logs")
    start = datetime(2026, 3, 1, tzinfo=UTC)
    texts = [f"Request {chance.getrandbits(40):x} served" for _ in range(15_000)]
    rare = {0: "Deadlock", 4095: "ÄRGER im Büro 100%_done", 4999: "300 \u212aelvin", 5000: "two\nlines here"}
    rare |= {7000: None, 14_999: "login with password=hunter2hunter2 refused"}
    texts = [rare.get(number, text) for number, text in enumerate(texts)]
    events = [event(start + timedelta(seconds=n), text=text, n=n) for n, text in enumerate(texts)]
    events[7000] = event(events[7000].time, n=7000, cause="no message")
    for first in range(0, len(events), 5000):
        await append(agent.engine, source, events[first : first + 5000])
        await seal(agent.engine)

    phrases = {"dEADLOCK": [0], "ärger IM büro 100%_": [4095], "0 kelvin": [4999], "two\nlines": [5000]}
    phrases |= {"cause=no mess": [7000], "password=*** refused": [14_999], "hunter2hunter2": []}
    for number in chance.sample(range(1, 4000), 6) + chance.sample(range(7001, 14_999), 6):
        phrase = texts[number][chance.randrange(10) : chance.randrange(15, 25)]
        phrases[phrase.upper()] = [
            n for n, text in enumerate(texts) if phrase.lower() in (text or "").lower()
        ]
    for phrase, numbers in phrases.items():
        found = await agent.query_timeline(since="100y", contains=phrase, include_payload=True)
        assert [each["payload"]["n"] for each in found["events"]] == numbers[::-1], phrase
        counted = await agent.query_timeline(
            since="100y", where={"text": {"contains": phrase}}, measures=["count"]
        )
        assert counted["groups"][0]["count"] == len(numbers), phrase
    async with select(
        agent.engine.store, await streams_of(agent.engine), Filter.of(contains="deadlock")
    ) as selection:
        assert [part.after for _, part in selection.files] == [0]


async def test_postgres_searches_a_long_backlog_and_the_answers_are_the_same(agent, monkeypatch):
    chance, start = random.Random(4), datetime(2026, 3, 1, tzinfo=UTC)
    for name, label in (("logs", "tenant_id"), ("jobs", "job_id")):
        source = await add_source(agent.engine, name, [{"name": label, "primary": True}])
        for is_sealed in (True, False):
            events = [
                event(
                    start + timedelta(minutes=chance.randrange(60)), key, chance.choice([9, 13, 17]), n=n
                )._replace(
                    type=chance.choice("ab"), total=chance.choice([None, 5]), errors=chance.choice([None, 2])
                )
                for n, key in enumerate(chance.choices(["1", "2", "it's\\"], k=120))
            ]
            await append(agent.engine, source, events)
            if is_sealed:
                await seal(agent.engine, name)
    filters = [
        {},
        {"key": "it's\\"},
        {"min_severity": "error"},
        {"key": "1", "entity": "job", "min_severity": "warning"},
    ]
    shapes = [{"limit": 45}, {"bucket": "7m"}, {"group_by": ["source", "severity", "type", "key", "op"]}]
    window = {"since": "2026-03-01T00:10:30Z", "until": "2026-03-01T00:50:00Z"}
    questions = [window | each | shape for each in filters for shape in shapes]
    questions += [
        window | {"key": "2", "entity": "tenant", "where": {"n": {"gt": 50}}, "measures": ["sum(n)"]}
    ]

    async def answers():
        return [
            await every_page(agent.query_timeline, "events" if "limit" in q else "groups", **q)
            for q in questions
        ]

    with monkeypatch.context() as patch:
        patch.setattr(event_files, "MIN_PUSHED_DOWN_EVENTS", 1)
        patch.delattr(LocalEvents, "tail")
        from_postgres = await answers()

    assert all(from_postgres)
    assert from_postgres == await answers()


async def test_sources_that_share_a_scan_keep_their_own_events(agent, monkeypatch):
    monkeypatch.setattr(event_files, "MAX_SMALL_ENCODINGS", 2)  # So the unsealed ones are read as CSV.
    start, expected, totals = datetime(2026, 3, 1, tzinfo=UTC), [], Counter()
    for number in range(8):
        source = await add_source(agent.engine, f"s{number}")
        for run in range(2):
            fields = [{"route": "/a", "ms": 2}, {"ms": 3, f"own{number}": 1}, {"route": 7, "ms": "4"}][
                number % 3
            ]
            time = start + timedelta(seconds=run * 8 + number)
            await append(agent.engine, source, [event(time, text=f"{number} {run}", **fields)] * 2)
            expected += [(format_instant(time), source.name, f"{number} {run}")] * 2
            totals[fields.get("route") and str(fields["route"])] += 2 * int(fields["ms"])
            if not run:
                await seal(agent.engine, source.name)

    events = await every_page(agent.query_timeline, "events", since="100y", key="acme", limit=11)
    groups = (await agent.query_timeline(since="100y", group_by=["route"], measures=["sum(ms)"]))["groups"]

    assert [(each["time"], each["source"], each["text"]) for each in events] == sorted(expected, reverse=True)
    assert {each["values"]["route"]: each["measures"]["sum(ms)"] for each in groups} == totals
    await seal(agent.engine, "s0")
    assert await every_page(agent.query_timeline, "events", since="100y", key="acme") == events


async def test_a_prefixed_name_keeps_its_decimals(agent):
    source, time = await add_source(agent.engine, "orders"), datetime(2026, 3, 1, tzinfo=UTC)
    await append(agent.engine, source, [event(time, total=total) for total in (1.25, 2.25, 0.25)])
    await seal(agent.engine)

    found = await agent.query_timeline(
        since="100y", where={"payload.total": {"gt": 1}}, measures=["sum(payload.total)"]
    )

    assert found["groups"][0]["measures"] == {"sum(payload.total)": 3.5}
