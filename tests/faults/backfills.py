"""Loads one table again and again, each time as a new source, so that faults strike first loads."""

import asyncio
import random

import anyio

from tests.faults.checker import Finding

ROWS = 3_000
PAUSE_SECONDS = 8
CALL_SECONDS = 30
MAX_WAIT_SECONDS = 600

_TABLE = f"""
    CREATE TABLE archive (id bigint PRIMARY KEY, amount int NOT NULL, at timestamptz NOT NULL UNIQUE);
    INSERT INTO archive SELECT n, n * 7 % 1000, now() - ({ROWS} - n) * interval '1 s' FROM generate_series(1, {ROWS}) n
"""
_FIGURES = "count(*), count(DISTINCT id), sum(id * amount)::bigint"
_LOADED = f"""
    SELECT source, {_FIGURES} FROM (
        SELECT source, (payload ->> 'id')::bigint AS id, (payload ->> 'amount')::bigint AS amount
        FROM events WHERE source LIKE 'archive%'
    ) GROUP BY source
"""


class Backfills:
    def __init__(self, stage, seed):
        self.names = []
        self._stage, self._dice = stage, random.Random(f"{seed} backfills")

    async def declare(self):
        async with self._stage.databases["source"].connection() as connection:
            await connection.execute(_TABLE)

    async def work(self, workload):
        while not workload.is_stopping:
            self.names.append(f"archive_{len(self.names)}")
            await self._until(self._create)
            # Deleting keeps the events, and spares each restart another job.
            await self._until(self._delete_if_loaded, unless=lambda: workload.is_stopping)
            await asyncio.sleep(0 if workload.is_stopping else PAUSE_SECONDS)

    async def _create(self, agent):
        url = self._stage.databases["source"].proxied_url
        config = {"dsn": url, "table": "archive", "cursor_column": "at", "limit": 250}
        return await agent.create_source(name=self.names[-1], connector="postgres", config=config)

    async def _delete_if_loaded(self, agent):
        name = self.names[-1]
        states = {
            each["name"]: each["state"] for each in (await agent.manage_source(action="list"))["sources"]
        }
        return name not in states or (
            states[name] == "ok" and await agent.manage_source(action="delete", name=name)
        )

    async def _until(self, call, unless=bool):
        """Any call may meet a fault."""
        deadline, error = anyio.current_time() + MAX_WAIT_SECONDS, None
        while not unless():
            assert anyio.current_time() < deadline, f"{self.names[-1]} is stuck. The last error: {error!r}"
            try:
                with anyio.fail_after(CALL_SECONDS):
                    async with self._dice.choice(self._stage.servers).agent() as agent:
                        if await call(agent):
                            return
            except Exception as failure:
                error = failure
            await asyncio.sleep(2)

    async def check(self, agent, source):
        """A source that said `ok` has each row once. `events` has every version, and so would show a repeat."""
        expected = list(await source.fetchrow(f"SELECT {_FIGURES} FROM archive"))
        rows = (await agent.query_sql(sql=_LOADED))["rows"]
        found = {name: [0, 0, 0] for name in self.names} | {name: figures for name, *figures in rows}
        return [
            Finding(
                f"timeline {name}",
                "doubled" if figures[0] > figures[1] else "lost",
                f"{figures}, not {expected}",
            )
            for name, figures in found.items()
            if figures != expected
        ]
