import json
import logging
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spikeline.analysis import investigation
from spikeline.core.times import now
from spikeline.runtime.run import Run
from spikeline.store import jobs
from spikeline.store.log import Superseded
from spikeline.triggers import outbox
from spikeline.triggers.config import TriggerConfig
from spikeline.triggers.crossings import Crossing
from spikeline.triggers.firing import fire
from spikeline.triggers.messages import message_for
from tests.support.agent import ServerProcess, ToolFailed, admin_http, eventually, in_process
from tests.support.api import Answer
from tests.triggers.watched import ANY_EVENT, Watched, error, log

PER_KEY = {**ANY_EVENT, "per_key": True}


@pytest.mark.parametrize(("per_key", "usual"), [(False, 6), (True, 2)])
async def test_a_spike_reaches_both_receivers_with_its_cause(logs, receiver, per_key, usual):
    tenants = ["acme", "zeta", "nova"]
    await logs.add(*[(log if n % 50 else error)(tenants[n % 3], ago=n) for n in range(3600)])
    await logs.create(
        "spike",
        per_key=per_key,
        webhook_url=f"{receiver.url}/hook",
        slack_webhook_url=f"{receiver.url}/slack",
    )
    await logs.add(*[error("zeta", ago=n / 2) for n in range(200)])
    await eventually(logs.status, lambda status: status["firings"] and not status["pending"])
    hook, slack = (call.json for call in sorted(receiver.calls, key=lambda call: call.path))
    assert (hook["trigger"], hook["expected"]) == ("alarm", pytest.approx(usual, abs=1))
    assert hook["investigation"]["causes"][0]["segments"] == [{"tenant": "zeta"}]
    assert "zeta" in slack["text"]
    [firing] = (await logs.manage("firings"))["firings"]
    assert [delivery["state"] for delivery in firing["deliveries"]] == ["delivered"] * 2
    assert firing["investigation"] == {"summary": hook["investigation"]["summary"]}
    again = await logs.agent.investigate_spike(**firing["investigate"])
    assert (hook["investigate"], again["causes"]) == (firing["investigate"], hook["investigation"]["causes"])


async def test_a_filter_on_the_outcome_does_not_hide_the_traffic_from_the_investigation(logs, receiver):
    await logs.add(*[log(ago=n * 9, http={"status": 200}) for n in range(300)])
    await logs.add(*[error(ago=n, http={"status": 500}) for n in range(30)])
    await logs.create(where={"http.status": 500}, webhook_url=receiver.url)
    [call] = await eventually(lambda: receiver.calls)
    spike = call.json["investigation"]["spike"]
    assert spike["total"] > spike["errors"] == 30


async def test_a_firing_is_explained_by_what_it_measures(logs, receiver):
    def request(ago, route, status=200, ms=40):
        return log(ago=ago, route=route, status=status, duration_ms=ms)

    await logs.add(*[request(n, f"/{n % 3}") for n in range(3600)])
    await logs.add(
        *[request(n, "/1", status=429) for n in range(200)], *[request(n, "/2", ms=1500) for n in range(200)]
    )
    for name, config, signal, route in [
        ("limited", {"where": {"status": 429}, "condition": {"threshold": 100}}, "errors", "/1"),
        ("slow", {"condition": {"measure": "p95(duration_ms)", "threshold": 800}}, "latency", "/2"),
    ]:
        receiver.calls.clear()
        await logs.agent.manage_trigger(action="create", name=name, config={**config, "url": receiver.url})
        [call] = await eventually(lambda: receiver.calls)
        findings = call.json["investigation"]
        assert (findings["spike"]["signal"], findings["causes"][0]["segments"]) == (
            signal,
            [{"route": route}],
        )


async def test_a_firing_that_is_no_spike_is_investigated_too(logs, receiver):
    await logs.create(PER_KEY, webhook_url=receiver.url)
    await logs.add(log())
    [call] = await eventually(lambda: receiver.calls)
    assert (call.json["key"], call.json["investigation"].get("error")) == ("acme", None)


async def test_delivery_is_retried_across_a_restart_under_one_key(settings, receiver, caplog):
    caplog.set_level(logging.DEBUG)
    receiver.answer = lambda call: Answer(f"Cannot POST {call.path}".encode(), 500)
    async with in_process(settings) as agent:
        logs = await Watched.logs(agent)
        created = await logs.create(webhook_url=f"{receiver.url}/hooks/hush")
        await logs.add(log())
        failing = await eventually(logs.status, lambda status: status["state"] == "retrying")
        assert (failing["pending"], "500" in failing["last_error"]) == (1, True)
        assert "hush" not in str([created, failing, await logs.manage("firings"), caplog.text])
    receiver.answer = Answer()
    async with in_process(settings) as logs.agent:
        status = await eventually(
            logs.status, lambda status: status["state"] == "ok" and not status["pending"]
        )
    assert (status["firings"], status["last_error"]) == (1, None)
    assert len(receiver.calls) >= 2
    assert len({(call.headers["Idempotency-Key"], call.body) for call in receiver.calls}) == 1


async def test_a_receiver_that_hangs_holds_up_neither_ingest_nor_evaluation(logs, receiver):
    receiver.answer = receiver.hang
    await logs.create(PER_KEY, webhook_url=receiver.url)
    await logs.add(log())
    await eventually(lambda: receiver.calls)
    assert len(await logs.add_and_wait(log("zeta"), log("nova"))) == 3
    assert (len(receiver.calls), (await logs.status())["pending"]) == (1, 3)
    receiver.released.set()
    await eventually(logs.status, lambda status: not status["pending"])
    assert sorted(call.json["key"] for call in receiver.calls) == ["acme", "nova", "zeta"]


async def test_a_kill_during_a_delivery_neither_loses_nor_doubles_the_firing(environment, receiver):
    receiver.answer = receiver.hang
    async with ServerProcess(environment) as server:
        async with server.agent() as agent, admin_http(server.url) as http:
            await agent.create_source(name="logs", connector="webhook", config={})
            await Watched(agent, None).create(webhook_url=receiver.url, cooldown=0)
            (await http.post("/ingest/logs", json={"level": "error"})).raise_for_status()
            await eventually(lambda: receiver.calls)
        server.kill()
        receiver.answer = Answer()
        await server.start()
        async with server.agent() as agent:
            status = await eventually(Watched(agent, None).status, lambda status: not status["pending"])
    first, second = receiver.calls
    assert (status["firings"], second.body) == (1, first.body)


async def test_a_failed_investigation_does_not_block_the_delivery(logs, receiver, monkeypatch):
    async def fail(*_):
        raise TimeoutError

    monkeypatch.setattr(investigation, "investigate", fail)
    await logs.create(webhook_url=receiver.url)
    await logs.add(log())
    [call] = await eventually(lambda: receiver.calls)
    assert "The investigation failed" in call.json["investigation"]["error"]


async def test_a_delivery_that_is_given_up_shows_in_status_until_it_is_sent_after_all(
    logs, receiver, monkeypatch
):
    monkeypatch.setattr(outbox, "GIVE_UP_AFTER", timedelta(0))
    monkeypatch.setattr(outbox, "MIN_RETRIES", 0)
    receiver.answer = Answer(status=410)
    await logs.create(ANY_EVENT | {"group_by": ["key"]}, webhook_url=receiver.url)
    await logs.add(log())
    status = await eventually(logs.status, lambda status: status["failed"])
    assert (status["state"], "410" in status["last_error"]) == ("error", True)

    receiver.answer = b""
    await logs.add(log("other"))
    await eventually(logs.status, lambda status: status["state"] == "ok" and not status["pending"])
    assert [call.json["key"] for call in receiver.calls] == ["acme", "other", "acme"]


async def test_a_mended_url_gets_what_was_waiting(logs, receiver):
    receiver.answer = lambda call: (
        Answer(status=429, headers={"Retry-After": 3600}) if call.path == "/" else b""
    )
    await logs.create(webhook_url=receiver.url)
    await logs.add(log())
    await eventually(logs.status, lambda status: status.get("retry_in_seconds", 0) > 3000)
    await logs.manage("update", config={"webhook": f"{receiver.url}/mended"})
    await eventually(logs.status, lambda status: not status["pending"])
    assert [call.path for call in receiver.calls] == ["/", "/mended"]


async def test_a_run_that_lost_its_lease_records_nothing(logs):
    created, store = await logs.create(), logs.agent.engine.store
    async with store.control() as connection:
        stale = Run(await jobs.get(connection, "trigger", "alarm"), epoch=0, publish=print)
    with pytest.raises(Superseded):
        await fire(
            store,
            stale,
            TriggerConfig(**created["config"]),
            None,
            now(),
            [Crossing((), 1, now())],
            {},
        )
    assert ((await logs.status())["firings"], await logs.agent.all_events()) == (0, [])


async def test_only_a_stored_trigger_sends_a_test_message(logs, receiver):
    await logs.would_fire(webhook_url=receiver.url)
    await logs.create(webhook_url=receiver.url)
    await logs.manage("test")
    assert [call.json["test"] for call in receiver.calls] == [True]
    receiver.answer = Answer(status=404)
    with pytest.raises(ToolFailed, match="404"):
        await logs.manage("test")


@given(st.text("<>&@!a|", min_size=1), st.integers(1, 1000))
def test_ingested_text_is_neither_markup_nor_too_long_for_slack(text, times):
    message = json.loads(message_for("slack", {"text": text * times}, {"summary": "<!channel>"}))
    for shown in [message["text"], *(block["text"]["text"] for block in message["blocks"])]:
        assert len(shown) <= 3000
        assert not set("<>&") & set(shown.replace("&amp;", "").replace("&lt;", "").replace("&gt;", ""))
