"""What every suite runs on: one durable Postgres, and fresh Spikeline processes with default settings."""

import compileall
import tempfile
import time
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import anyio
import asyncpg

from spikeline.store.private.tuning import SETTINGS
from spikeline.timeline.upkeep import MIN_QUIET_EVENTS
from tests.support.agent import ADMIN_TOKEN, ServerProcess, free_port
from tests.support.keyring import isolated_environment
from tests.support.postgres import Postgres

BY_TENANT = [{"name": "tenant_id", "primary": True}, {"name": "status"}]


@dataclass(frozen=True)
class Sizes:
    rows: int
    day_of_events: int
    slow_rows: int
    """For what manages only thousands of rows a second."""
    tares_timeline: int
    repeats: int
    only_targets: bool = False
    """Whether to leave out the figures that have no target and take time of their own."""
    skipped: tuple[str, ...] = ()
    """The parts of the suite `questions` to leave out."""


FULL = Sizes(rows=1_000_000, day_of_events=5_000_000, slow_rows=10_000, tares_timeline=50_000, repeats=5)
QUICK = Sizes(
    rows=20_000, day_of_events=200_000, slow_rows=500, tares_timeline=500, repeats=2, only_targets=True
)


@dataclass
class Running:
    agent: object
    server: ServerProcess
    store_url: str
    home: Path


class Rig:
    def __init__(self, postgres, sizes):
        self.postgres = postgres
        self.sizes = sizes

    @asynccontextmanager
    async def database(self):
        """An empty database: its URL and a connection."""
        with self.postgres.database() as url:
            connection = await asyncpg.connect(url)
            try:
                yield url, connection
            finally:
                connection.terminate()

    @asynccontextmanager
    async def spikeline(self, store_proxy=None):
        async with self.database() as (store_url, _):
            with tempfile.TemporaryDirectory() as folder:
                home = Path(folder, "home")
                environment = isolated_environment(home) | {
                    "SPIKELINE_HOME": str(home),
                    "SPIKELINE_STORE": store_proxy.url(store_url) if store_proxy else store_url,
                    "SPIKELINE_TOKEN": ADMIN_TOKEN,
                    "SPIKELINE_GRPC_PORT": str(free_port()),
                }
                with Path(folder, "log").open("w") as log:
                    async with ServerProcess(environment, log=log) as server, server.agent() as agent:
                        await agent.manage_source(action="list")
                        yield Running(agent, server, store_url, home)

    @contextmanager
    def stopwatch(self):
        """Times a block, after a checkpoint so that nobody pays for an earlier contestant's writes."""
        self.postgres.psql(self.postgres.url(), "CHECKPOINT")
        watch = Stopwatch()
        yield watch
        watch.seconds = time.perf_counter() - watch.start


class Stopwatch:
    def __init__(self):
        self.start = time.perf_counter()
        self.seconds = None


@contextmanager
def open_rig(sizes):
    # An installed copy has its bytecode, which PYTHONDONTWRITEBYTECODE would have each process make again.
    for folder in ("engine", "server", "tools"):
        compileall.compile_dir(Path(__file__).parents[1] / folder, quiet=1)
    # The source, the store and the sinks share one server, tuned as the private store is.
    tuning = {
        name: SETTINGS[name]
        for name in ("max_wal_size", "wal_buffers", "checkpoint_timeout")
        if name in SETTINGS
    }
    settings = {**tuning, "fsync": True, "shared_buffers": "1GB", "max_slot_wal_keep_size": "20GB"}
    with Postgres(settings) as postgres:
        yield Rig(postgres, sizes)


async def until(read, holds, timeout=1200, pause=0.03):
    """Polls seldom enough to leave the cores to the work that is being timed."""
    start = time.perf_counter()
    while not holds(value := await read()):
        waited = time.perf_counter() - start
        assert waited < timeout, f"still {value!r}"
        await anyio.sleep(min(0.25, pause + waited / 200))
    return value


async def until_stored(agent, source, events):
    await until(lambda: agent.source(source), lambda status: status["events"] >= events)


async def until_delivered(target, rows):
    """Asks the target's ledger, which commits with the rows. A tool call would take CPU from what is timed."""
    received = "SELECT coalesce(sum((progress ->> 'received')::bigint), 0) FROM spikeline_ledger"
    await until(lambda: target.fetchval(received), lambda count: count >= rows, pause=0.01)


async def check_timeline(agent, source, events):
    count = await agent.count(source)
    assert count == events, f"{source} holds {count} of {events} events"


async def until_upkeep_rests(store_url):
    """Waits until what a load has brought is sealed, and its rows are dropped."""
    connection = await asyncpg.connect(store_url)
    behind = f"""
        SELECT count(*) FROM spikeline.segments LEFT JOIN spikeline.logs USING (source_id)
        WHERE segments.last_seq IS NOT NULL OR logs.last_seq - first_seq >= {MIN_QUIET_EVENTS}
    """
    await until(lambda: connection.fetchval(behind), lambda count: count == 0)
    await connection.close()


async def milliseconds(call, repeats):
    """The median time of a call, after one to warm up. The call is given the number of its turn."""
    times = []
    for turn in range(repeats + 1):
        start = time.perf_counter()
        await call(turn)
        times.append(time.perf_counter() - start)
    return median(times[1:]) * 1000


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024
