"""Each tool through MCP, REST and the command line, on a small timeline and a large one, and the polling connectors."""

import time

import anyio
import msgspec

from bench.rig import milliseconds, until_stored
from bench.senders import post_all, requests
from bench.suites.questions import LABELS, load_logs
from bench.tables import make_table
from tests.support.agent import ADMIN_TOKEN, SPIKELINE, admin_http
from tests.support.api import MockApi

REPEATS = 3


def _calls(table):
    """By tool: its arguments, its REST route, and its command where it has one."""
    return {
        "discover_source": (table, "POST /api/sources/discover", None),
        "test_source": (table, "POST /api/sources/test", None),
        "create_source": ({"name": "orders", **table}, "POST /api/sources", None),
        "query_timeline": (
            {"key": "tenant-7", "since": "2d"},
            "POST /api/query",
            "query --key tenant-7 --since 2d",
        ),
        "investigate_spike": ({}, "POST /api/investigate", "investigate"),
        "manage_source": (
            {"action": "fields", "name": "logs"},
            "GET /api/sources/logs/fields",
            "status logs",
        ),
        "manage_sink": ({"action": "list"}, "GET /api/sinks", None),
        "manage_trigger": ({"action": "list"}, "GET /api/triggers", None),
    }


async def _time_tools(rig, report, events):
    async with (
        rig.spikeline() as spikeline,
        rig.database() as (url, source),
        admin_http(spikeline.server.url) as http,
    ):
        await load_logs(rig, spikeline, events)
        await make_table(source, 1000, updated_at="now() - interval '1 year'")
        table = {"connector": "postgres", "config": {"dsn": url, "table": "orders"}}
        for tool, (arguments, route, command) in _calls(table).items():
            method, path = route.split()

            async def by_mcp(_, tool=tool, arguments=arguments):
                await getattr(spikeline.agent, tool)(**arguments)

            async def by_rest(_, method=method, path=path, arguments=arguments):
                (
                    await http.request(method, path, json=arguments if method == "POST" else None)
                ).raise_for_status()

            async def by_command(_, command=command):
                await anyio.run_process([*SPIKELINE, *command.split()], env=spikeline.server.environment)

            for way, call in {"MCP": by_mcp, "REST": by_rest, "command": command and by_command}.items():
                if call:
                    report.add(f"{tool} by {way}, {events:,} events", await milliseconds(call, REPEATS), "ms")


async def _time_connector(report, spikeline, connector, config, events, send=None):
    start = time.perf_counter()
    await spikeline.agent.create_source(name=connector, connector=connector, config=config)
    if send:
        await send()
    await until_stored(spikeline.agent, connector, events)
    report.add(f"{connector}, {events:,} events", events / (time.perf_counter() - start), "events/s")


async def _time_connectors(rig, report, events):
    items = [{"id": number, **item} for number, item in enumerate(requests(events))]
    series = [{"metric": {"job": str(number)}, "value": [time.time(), "1"]} for number in range(events)]
    alerts = [
        {
            "status": "firing",
            "labels": {"alertname": "Down", "instance": str(item["id"])},
            "startsAt": item["time"],
        }
        for item in items
    ]
    bodies = [msgspec.json.encode({"alerts": alerts[start : start + 100]}) for start in range(0, events, 100)]
    async with rig.spikeline() as spikeline:
        with MockApi(msgspec.json.encode(items)) as api:
            config = {"url": api.url, "id_field": "id", "labels": LABELS[:1]}
            await _time_connector(report, spikeline, "http_poll", config, events)
        with MockApi({"status": "success", "data": {"resultType": "vector", "result": series}}) as api:
            await _time_connector(
                report, spikeline, "prometheus", {"url": api.url, "queries": [{"promql": "up"}]}, events
            )
        port, headers = (
            spikeline.server.environment["SPIKELINE_PORT"],
            {"Authorization": f"Bearer {ADMIN_TOKEN}"},
        )
        await _time_connector(
            report,
            spikeline,
            "alertmanager",
            {},
            events,
            lambda: post_all(port, "/ingest/alertmanager", headers, bodies, 4),
        )


async def run(rig, report):
    for events in (1000, rig.sizes.rows):
        await _time_tools(rig, report, events)
    for events in (1000, rig.sizes.rows // 20):
        await _time_connectors(rig, report, events)
