"""Puts right the rows of a mirror's table that someone has changed or deleted.

Comparing takes long, so it runs beside the polls, and a row that differs may only be waiting for the next one.
Its key is handed to the reader, which looks at the row again after a poll, and writes it if it still differs.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field, replace

import anyio

from spikeline.sinks.batch import Batch, RowRun, unescaped
from spikeline.sinks.completeness.differences import Differences
from spikeline.sinks.mirror.key_pages import KeyPages, key_sql, values_sql
from spikeline.sinks.mirror.routes import Route
from spikeline.sources.postgres.database import BULK, Database
from spikeline.sources.postgres.plan import Plan
from spikeline.writer.copy import copy_out

MAX_WAITING_KEYS = 100_000
KEYS_PER_QUERY = 2000

Key = tuple[str, ...]


@dataclass
class Repair:
    """The keys that wait for the reader."""

    database: Database
    plan: Plan
    route: Route
    differences: Differences
    keys: list[Key] = field(default_factory=list)
    done: anyio.Event = field(default_factory=anyio.Event)

    async def suspects(self) -> AsyncGenerator["Repair", None]:
        """Goes through the source's table."""
        keys: list[Key] = []
        async with aclosing(KeyPages(self.database, self.plan, self.route.projection).after([])) as pages:
            async for page in pages:
                keys += await self._differing(await self.route.batch(page.rows, {}))
                if keys and (len(keys) >= MAX_WAITING_KEYS or page.last_key is None):
                    yield replace(self, keys=keys, done=anyio.Event())
                    keys = []

    async def batches(self) -> AsyncGenerator[Batch, None]:
        """The rows that still differ, as the source has them now."""
        for start in range(0, len(self.keys), KEYS_PER_QUERY):
            if keys := await self._differing(await self._read(self.keys[start : start + KEYS_PER_QUERY])):
                yield await self._read(keys)

    async def _read(self, keys: list[Key]) -> Batch:
        plan, projection = self.plan, self.route.projection
        listed = ", ".join(f"({values_sql(key)})" for key in keys)
        query = projection.over(f"{plan.rows_sql} WHERE ({key_sql(plan)}) IN ({listed})")
        async with self.database.reading(BULK) as connection:
            rows = await copy_out(connection, query, projection.format)
        return await self.route.batch(rows, {})

    async def _differing(self, batch: Batch) -> list[Key]:
        runs = [run for run in batch.runs if run.form.action != "delete"]
        return [
            self._key(run, run.lines[row.place])
            for run in runs
            for row in await self.differences.compare([run])
            if row.differs
        ]

    def _key(self, run: RowRun, line: bytes) -> Key:
        fields = dict(zip(run.form.columns, line.split(b"\t"), strict=True))
        return tuple(unescaped(fields[key.name]).decode() for key in self.plan.keys)
