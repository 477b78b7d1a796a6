"""What holds for every reply: exact counts, a bounded size, and advice where there is no answer."""

import json
import random
import subprocess
import sys
from datetime import datetime

import pytest

from spikeline.analysis.models import Findings, RankedCause
from spikeline.analysis.report.size import cut_to_size
from spikeline.core.severity import Severity
from spikeline.timeline.profile import Shape
from tests.analysis.figures import run_checks
from tests.analysis.logs import HOUR, TENANT, add, at, between, errors_of, requests, row, stamp
from tests.support.agent import ToolFailed
from tests.support.timeline import event


async def test_counts_stay_exact_and_repeatable_when_the_search_is_sampled(agent, monkeypatch):
    monkeypatch.setattr("spikeline.analysis.cubes.MAX_UNSAMPLED_EVENTS", 1000)
    monkeypatch.setattr("spikeline.analysis.cubes.SAMPLE_EVENTS", 1000)
    logs = requests(between(40, 55, region=["eu"]))
    await add(agent, "logs", logs)

    reply = await agent.investigate_spike(**HOUR)

    assert reply["causes"][0]["segments"] == [{"region": "eu"}]
    assert reply["causes"][0]["errors"] == sum(
        at(40) <= e.time < at(55) and '"eu"' in e.payload for e in errors_of(logs)
    )
    assert reply["causes"][0]["expected"] == pytest.approx(reply["spike"]["expected"] / 2, rel=0.4)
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
    assert all(check.get("groups") or check.get("events") for _, check in await run_checks(agent, reply))


def test_a_cause_with_many_long_values_is_cut_and_says_so():
    segments = [{"url": f"/{number}/" + "x" * 200} for number in range(50)]
    cause = RankedCause(segments=segments, share=1, errors=900, expected=9, strength=20)

    reply = cut_to_size(Findings(summary="Errors spiked. " * 100, spike=None, causes=[cause])).as_json()

    [shown] = reply["causes"]
    assert len(json.dumps(reply)) < 10_000
    assert shown["segments_total"] == 50
    assert shown["segments"][:20] == segments[:20]


def test_a_summarys_calls_give_way_last():
    summary = "\n".join(
        ["Errors spiked.", "Check:", *[f"query_timeline {json.dumps(['source'] * 120)}"] * 12]
    )

    reply = cut_to_size(Findings(summary=summary, spike=None)).as_json()

    assert len(json.dumps(reply)) < 10_000
    assert reply["summary"].endswith('"]\n(Further calls did not fit.)')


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
    code = "import sys, spikeline.analysis.models; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


async def test_any_small_timeline_gets_an_answer_with_exact_counts(agent):
    spikes = 0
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
                spikes += 1
        for name in names:
            await agent.manage_source(action="delete", name=name, purge=True)
    assert spikes


async def test_events_that_stand_for_nothing_are_no_spike(agent):
    await add(agent, "counts", [event(at(minute))._replace(total=0, errors=0) for minute in range(60)])

    assert (await agent.investigate_spike(**HOUR))["spike"] is None
