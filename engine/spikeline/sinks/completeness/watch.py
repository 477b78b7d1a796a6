"""Notices, also while no batch is due, that someone else has emptied, replaced or altered a sink's table."""

from collections.abc import Sized
from contextlib import suppress
from uuid import UUID

import anyio
import asyncpg

from spikeline.core.errors import SpikelineError
from spikeline.core.retry import DATABASE_FAULTS
from spikeline.core.tasks import Notifier, task_group
from spikeline.postgres import Connection, catalog_rows
from spikeline.sinks.completeness.comparison import Comparison
from spikeline.sinks.completeness.row_count import MAX_COUNTED_ROWS, surplus_rows
from spikeline.sinks.delivery import ledger
from spikeline.sinks.delivery.pipeline import Pipeline
from spikeline.sinks.delivery.writer import SCHEMA_ERRORS, TableChanged

CHECK_SECONDS = 3.0
CHECKS_PER_SECOND = 4
"""Of all the sinks in a process. With many, each is checked less often."""
COMPARE_SECONDS = 5.0
COMPARES_PER_SECOND = 1
"""Likewise, for looks at whether a comparison is due."""
LOCK_SECONDS = 0.1
SMALL_TABLE_ROWS = 100_000
"""Such a table is counted whenever someone asks for the sink's status."""
COUNT_REST_FACTOR = 100
"""After a count, the next waits this many times as long as it took."""


class RowsMissing(TableChanged):
    """The table seems to have fewer rows than its sinks have put there."""


class CheckRequests:
    """Lets a status call have one sink's table checked at once. It outlives the restarts of delivery."""

    def __init__(self) -> None:
        self.asked = anyio.Event()
        self.passed = Notifier()

    async def check_now(self) -> None:
        """Returns once a check that began after this call has found the table as the sink remembers it."""
        self.asked.set()
        while True:
            await self.passed.next.wait()
            if not self.asked.is_set():
                return


class TableWatch:
    def __init__(
        self,
        pipeline: Pipeline,
        comparison: Comparison,
        sinks: set[UUID],
        requests: CheckRequests,
        running: Sized,
    ) -> None:
        """`sinks` are the live sinks that may write to the table. `running` holds all the sinks of this process."""
        self._pipeline = pipeline
        self._destination = pipeline.writer.destination
        self._comparison = comparison
        self._sinks = sinks
        self._requests = requests
        self._running = running
        self._counted_at_deletes = 0
        self._next_count = 0.0

    async def run(self) -> None:
        """Raises `TableChanged` when the table needs reconciling."""
        async with task_group() as tasks:
            tasks.start_soon(self._keep_comparing)
            await self._keep_checking()

    async def _keep_comparing(self) -> None:
        """Apart from the checks, since one comparison can take minutes."""
        while True:
            await anyio.sleep(max(COMPARE_SECONDS, len(self._running) / COMPARES_PER_SECOND))
            await self._compare(is_asked=False)

    async def _compare(self, *, is_asked: bool) -> None:
        try:
            await self._comparison.run_if_due(
                self._pipeline, is_asked=is_asked, sinks_running=len(self._running)
            )
        except TableChanged:
            raise
        except (*DATABASE_FAULTS, SpikelineError):
            pass  # It is still due. A lasting fault is left to the next batch or poll to report.

    async def _keep_checking(self) -> None:
        requests = self._requests
        while True:
            with anyio.move_on_after(max(CHECK_SECONDS, len(self._running) / CHECKS_PER_SECOND)):
                await requests.asked.wait()
            is_asked, requests.asked = requests.asked.is_set(), anyio.Event()
            try:
                await self._check(is_asked)
                if is_asked and self._comparison.is_quick(self._pipeline):
                    await self._compare(is_asked=True)
            except TableChanged:
                if is_asked:
                    requests.asked.set()
                raise
            requests.passed.send()

    async def _check(self, is_asked: bool) -> None:
        change: TableChanged | None = None
        # A database that is down or busy is left to the next batch to report, so no retries are used up here.
        with suppress(*DATABASE_FAULTS, SpikelineError):
            try:
                target = self._pipeline.writer.target
                async with target.transaction(keep=False, lock_seconds=LOCK_SECONDS) as connection:
                    change = await self._look(connection, is_asked)
            except (*SCHEMA_ERRORS, asyncpg.InvalidCatalogNameError):
                change = TableChanged()
        if change:
            raise change

    async def _look(self, connection: Connection, is_asked: bool) -> TableChanged | None:
        destination, before = self._destination, self._pipeline.progress
        own_row = "SELECT NULL::bigint AS commits, false AS has_notices"
        if destination.ledger:
            own_row = ledger.summary_sql(destination.ledger, self._pipeline.run.job)
        found = await catalog_rows(
            connection,
            f"""
            SELECT own.*, {destination.has_rows_sql} AS has_rows, {destination.table.deletes_sql} AS deletes
            FROM ({own_row}) AS own WHERE EXISTS ({destination.table.if_unchanged_sql})
            """,
        )
        if not found:
            return TableChanged()
        [seen] = found
        was_restored = destination.ledger and seen["commits"] < before.commits
        # The sink's own deletes may have emptied the table since `before`.
        is_quiet = self._pipeline.is_idle and self._pipeline.progress is before
        if was_restored or seen["has_notices"] or (is_quiet and before.has_rows and not seen["has_rows"]):
            return TableChanged()
        if not (destination.counts_rows and 0 < before.rows <= MAX_COUNTED_ROWS):
            return None
        # Postgres publishes its statistics up to 10 s late, so they cannot answer for this very moment.
        is_due = seen["deletes"] != self._counted_at_deletes and anyio.current_time() >= self._next_count
        if not (is_due or (is_asked and before.rows <= SMALL_TABLE_ROWS)):
            return None
        started = anyio.current_time()
        try:
            surplus = await surplus_rows(connection, destination, self._sinks)
        finally:
            self._next_count = started + COUNT_REST_FACTOR * (anyio.current_time() - started)
        self._counted_at_deletes = seen["deletes"]
        return RowsMissing() if surplus < 0 else None
