"""Each feature through MCP, REST, the command line and the console, on stores of several shapes."""

import shutil
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import anyio
import msgspec
from playwright.async_api import async_playwright

from bench.rig import BY_TENANT, until_upkeep_rests
from bench.senders import requests
from bench.tables import make_table
from tests.console.conftest import OFFLINE
from tests.support.agent import SPIKELINE, admin_http
from tests.support.proxy import Proxy

MAX_REPEATS = 5
REPEAT_SECONDS = 0.3
"""A call is repeated only until this much time has gone into it."""
BATCH = 500
NETWORK_IDLE_MILLISECONDS = 500
"""How long Playwright waits after a page's last request before it calls the page idle."""
SQL = "SELECT route, count(*) FROM logs GROUP BY route"


@dataclass(frozen=True)
class Store:
    name: str
    share: float
    """Of the usual number of rows, over all sources."""
    sources: int = 1
    added_fields: int = 0
    """Of each event."""
    field_names: int = 1
    """How many names those are taken from."""
    round_trip_seconds: float = 0

    def events(self, count):
        for number, event in enumerate(requests(count)):
            names = (f"field_{(number * 7 + each) % self.field_names}" for each in range(self.added_fields))
            yield event | {name: f"value {(number * 31 + len(name)) % 997}" for name in names}


STORES = [
    Store("small", 0.001),
    Store("large", 1),
    Store("300 fields an event", 0.03, added_fields=300, field_names=300),
    Store("5,000 field names", 0.1, added_fields=10, field_names=5000),
    Store("200 sources", 0.1, sources=200),
    Store("20 ms away", 0.1, round_trip_seconds=0.02),
]


class Feature(NamedTuple):
    tool: str
    arguments: dict
    route: str
    command: list[str] | None = None
    page: str | None = None


def features(table):
    p95 = {"group_by": ["route"], "measures": ["p95(status)"]}
    return {
        "Discovery": Feature("discover_source", table, "POST /api/sources/discover"),
        "Status": Feature("manage_source", {"action": "list"}, "GET /api/sources", ["status"], "sources"),
        "Fields": Feature(
            "manage_source",
            {"action": "fields", "name": "logs"},
            "GET /api/sources/logs/fields",
            ["status", "logs"],
            "sources/logs",
        ),
        "One entity": Feature(
            "query_timeline",
            {"key": "tenant-7"},
            "POST /api/query",
            ["query", "--key", "tenant-7"],
            "timeline?key=tenant-7",
        ),
        "A measure": Feature(
            "query_timeline", p95, "POST /api/query", ["query", "--group-by=route", "--measure=p95(status)"]
        ),
        "SQL": Feature("query_sql", {"sql": SQL}, "POST /api/sql", ["sql", SQL], "sql"),
        "Investigation": Feature("investigate_spike", {}, "POST /api/investigate", ["investigate"]),
    }


async def load(rig, spikeline, http, store):
    names = ["logs", *(f"logs_{number}" for number in range(1, store.sources))]
    events = store.events(int(rig.sizes.rows * store.share))
    for name in names:
        await spikeline.agent.create_source(name=name, connector="webhook", config={"labels": BY_TENANT})
    for name in names:
        for first in range(0, count := int(rig.sizes.rows * store.share) // store.sources, BATCH):
            body = msgspec.json.encode([next(events) for _ in range(min(BATCH, count - first))])
            (await http.post(f"/ingest/{name}", content=body)).raise_for_status()
    await until_upkeep_rests(spikeline.store_url)


@asynccontextmanager
async def console(browser, spikeline):
    """A browser tab that is signed in."""
    printed = await anyio.run_process(
        [*SPIKELINE, "console", "--no-browser"], env=spikeline.server.environment
    )
    [link] = (word for word in printed.stdout.decode().split() if word.startswith("http"))
    async with await browser.new_page() as tab:
        await tab.goto(link, wait_until="networkidle")
        yield tab


async def milliseconds(call, max_repeats=MAX_REPEATS):
    times = []
    while len(times) < max_repeats and sum(times) < REPEAT_SECONDS:
        start = time.perf_counter()
        await call()
        times.append(time.perf_counter() - start)
    return median(times) * 1000


async def time_each_way(spikeline, http, tab, feature):
    """The first call fills the caches, for the other interfaces too."""
    method, path = feature.route.split()

    async def by_mcp():
        await getattr(spikeline.agent, feature.tool)(**feature.arguments)

    async def by_rest():
        body = feature.arguments if method == "POST" else None
        (await http.request(method, path, json=body)).raise_for_status()

    async def by_command():
        await anyio.run_process([*SPIKELINE, *feature.command], env=spikeline.server.environment)

    async def in_console():
        await tab.goto(f"{spikeline.server.url}/#/{feature.page}", wait_until="networkidle")

    yield "first call", await milliseconds(by_mcp, 1)
    yield "MCP", await milliseconds(by_mcp)
    yield "REST", await milliseconds(by_rest)
    if feature.command:
        yield "command", await milliseconds(by_command)
    if feature.page:
        await tab.goto("about:blank")
        yield "console", await milliseconds(in_console, 1) - NETWORK_IDLE_MILLISECONDS
        await tab.goto("about:blank")  # An open page goes on polling.


async def time_store(rig, report, browser, store):
    async with (
        Proxy(rig.postgres.port) as proxy,
        rig.spikeline(proxy if store.round_trip_seconds else None) as spikeline,
        rig.database() as (url, source),
        admin_http(spikeline.server.url) as http,
    ):
        await load(rig, spikeline, http, store)
        await make_table(source, 1000, updated_at="now() - interval '1 year'")
        table = {"connector": "postgres", "config": {"dsn": url, "table": "orders"}}
        async with console(browser, spikeline) as tab:
            await tab.goto("about:blank")
            proxy.delay = store.round_trip_seconds / 2
            for title, feature in features(table).items():
                async for way, taken in time_each_way(spikeline, http, tab, feature):
                    report.add(f"{title}, {store.name}, {way}", taken, "ms")


async def run(rig, report):
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE) as browser,
    ):
        for store in STORES:
            await time_store(rig, report, browser, store)
