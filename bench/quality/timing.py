"""How long an investigation takes, once its events are sealed.

python -m bench.quality.timing [--keep FOLDER] [WORKLOAD ...]

Loading takes minutes. With --keep, each workload's store stays in that folder, and a later run only times it.
"""

import argparse
import logging
import os
import random
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import anyio
import duckdb
import numpy as np

from bench.quality import otlp
from bench.quality.driver import Driver, Source
from bench.quality.fleet import SERVICES, fleet_metrics
from bench.quality.scenarios import START, at
from spikeline.core.settings import Settings
from tests.support.agent import ADMIN_TOKEN, admin_http, free_port, in_process
from tests.support.keyring import isolated_environment
from tests.support.timeline import seal

LOG_EVENTS = 10_000_000
SPANS = 1_000_000
SMALL_SOURCES = 200
BATCH = 5_000
DEPTH = 5
REPEATS = 5
ONSET = 50
LABELS = {"labels": [{"name": "tenant_id", "primary": True}, {"name": "region"}]}


def requests_sql(count, hours, seed=0):
    """One request in a hundred fails. For the last ten minutes, a third do in one region."""

    def uniform(name):
        return f"(hash(hash(i, {seed}), '{name}') % 1000000 + 0.5) / 1e6"

    return f"""
        SELECT round({START.timestamp()} + second, 3) AS time,
            'tenant-' || floor(1000 * {uniform("tenant")})::INT AS tenant_id,
            region, '/route/' || floor(20 * {uniform("route")})::INT AS route, if(failed, 503, 200) AS status,
            took AS duration_ms, concat('request ', if(failed, 'failed', 'served'), ' in ', took, ' ms') AS message
        FROM (
            SELECT i, 3600 * (1 - {hours} * (1 - i / {count})) AS second,
                ['eu', 'us', 'apac'][1 + floor(3 * {uniform("region")})::INT] AS region,
                round(-80 * ln({uniform("took")}), 1) AS took,
                {uniform("failed")} < if(second >= {60 * ONSET} AND region = 'eu', 0.33, 0.01) AS failed
            FROM range({count}) AS numbers(i)
        )
    """


async def load_logs(driver, scale, hours):
    """From a file, which is the quickest way in."""
    count, path = round(LOG_EVENTS * scale), Path(os.environ["SPIKELINE_FILES"], "requests.jsonl")
    duckdb.sql(requests_sql(count, hours)).query("requests", f"COPY requests TO '{path}' (FORMAT json)")
    await driver.agent.create_source(name="logs", connector="file", config={"path": str(path), **LABELS})
    await driver.agent.until_events("logs", count, timeout=900)
    await driver.agent.manage_source(action="pause", name="logs")


async def load_small_sources(driver, scale):
    for number in range(max(round(SMALL_SOURCES * scale), 20)):
        rows = duckdb.sql(requests_sql(100, 1, number))
        source = Source(f"logs-{number}", [])
        await driver.agent.create_source(name=source.name, connector="webhook", config=LABELS)
        await driver.push(source, [dict(zip(rows.columns, row, strict=True)) for row in rows.fetchall()])


async def load_spans(driver, scale):
    """Each trace passes through five services. For the last ten minutes, one of the innermost is slow."""
    source, count = Source("otel", [], connector="otlp"), round(SPANS * scale)
    await driver.agent.create_source(name=source.name, connector="otlp", config={})
    rng, records = random.Random(1), fleet_metrics(np.random.default_rng(1))
    for number in range(count // DEPTH):
        while len(records) >= BATCH:
            await driver.push(source, records[:BATCH])
            del records[:BATCH]
        minute, trace = 60 * DEPTH * number / count, rng.randbytes(16).hex()
        chain, start = rng.randrange(SERVICES // DEPTH), START + timedelta(minutes=minute)
        ids, took = (
            ["", *(rng.randbytes(8).hex() for _ in range(DEPTH))],
            400 * (chain == 0 and minute >= ONSET),
        )
        for level in reversed(range(DEPTH)):
            took += 8 * rng.lognormvariate(0, 0.4)
            service, name = f"service-{DEPTH * chain + level}", f"operation {number % 4}"
            records.append(
                otlp.span(service, start, trace, ids[level + 1], ids[level], took, rng.random() < 0.002, name)
            )
    await driver.push(source, records)


class Workload(NamedTuple):
    load: Callable[[Driver, float], Awaitable[None]]
    answer: str
    """Words that a right summary holds."""
    questions: dict[str, int]
    """For each title, how many hours are asked about."""


WORKLOADS = {
    "day": Workload(
        partial(load_logs, hours=24),
        "region=eu",
        {"An hour of a day of 10,000,000 events (target 0.4 s)": 1, "That whole day": 24},
    ),
    "spans": Workload(
        load_spans, f"It began in service-{DEPTH - 1}.", {"1,000,000 spans and 1,000 series (target 2 s)": 1}
    ),
    "hour": Workload(partial(load_logs, hours=1), "region=eu", {"10,000,000 events within one hour": 1}),
    "sources": Workload(load_small_sources, "region=eu", {"200 sources of 100 events": 1}),
}


@asynccontextmanager
async def loaded(name, folder, scale=1):
    """An agent whose store, in a folder of the workload's name, holds that workload."""
    home, marker = folder / name, folder / f"{name}.loaded"
    with tempfile.TemporaryDirectory() as files:
        os.environ.pop("SPIKELINE_STORE", None)
        os.environ.update(SPIKELINE_FILES=files, **isolated_environment(home))
        settings = Settings(home=home, port=free_port(), grpc_port=0, token=ADMIN_TOKEN)
        async with in_process(settings) as agent, admin_http(settings.url) as http:
            if not marker.exists():
                await WORKLOADS[name].load(Driver(agent, http), scale)
                await seal(agent.engine)
                marker.touch()
            yield agent


async def measure(scale=1, names=(), keep=None):
    if scale != 1:
        print(f"The data is {scale:.0%} of what the titles say.")
    with tempfile.TemporaryDirectory() as temporary:
        folder = keep or Path(temporary)
        # Under root, Postgres runs as another user.
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)
        for name in names or WORKLOADS:
            async with loaded(name, folder, scale) as agent:
                for title, hours in WORKLOADS[name].questions.items():
                    print(f"{title}: {await _timed(agent, hours, WORKLOADS[name].answer)}", flush=True)


async def _timed(agent, hours, answer):
    seconds = []
    for _ in range(1 + REPEATS):
        began, used = time.perf_counter(), time.process_time()
        reply = await agent.investigate_spike(since=at(60 - 60 * hours), until=at(60))
        seconds.append((time.perf_counter() - began, time.process_time() - used))
    assert answer in reply["summary"], reply["summary"]
    wall, cpu = map(median, zip(*seconds[1:], strict=True))
    return f"{wall:.2f} s ({cpu:.2f} s of CPU), the first time {seconds[0][0]:.2f} s"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Times investigate_spike.")
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"among {', '.join(WORKLOADS)}")
    parser.add_argument("--keep", type=Path, help="a folder for the stores")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    anyio.run(measure, 1, options.names, options.keep)
