"""Writes several batches at once, and commits them in order."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import anyio
import asyncpg
from anyio.abc import TaskGroup, TaskStatus

from spikeline.postgres import Connection, finds_rows
from spikeline.runtime.run import Run
from spikeline.sinks.batch import Batch, Written
from spikeline.sinks.delivery import ledger
from spikeline.sinks.delivery.counters import progress_after
from spikeline.sinks.delivery.fast_path import FastPath
from spikeline.sinks.delivery.recorder import Recorder
from spikeline.sinks.delivery.writer import NeedsText, Writer
from spikeline.sinks.progress import Progress
from spikeline.sinks.tables.target import LOCK_SECONDS
from spikeline.writer.batch_size import BatchSize
from spikeline.writer.concurrency import Concurrency

# How often a batch that is ahead of its turn looks whether it is in the way.
WATCH_SECONDS = 0.03
# A batch takes five round trips. With one above this, they take longer than its rows usually do.
DISTANT_SECONDS = 0.01

_WAITERS_SQL = "SELECT FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid))"


@dataclass
class Pipeline:
    """A batch of plain inserts or upserts may be written ahead of its turn, and then waits, uncommitted.

    If it has touched a key that an earlier batch still has to write, that batch waits for its lock. It sees
    that, rolls back, and is written again in its turn. So changes to one key always stay in order.
    """

    tasks: TaskGroup
    run: Run
    writer: Writer
    recorder: Recorder
    concurrency: Concurrency
    batch_size: BatchSize
    progress: Progress
    notes: dict[str, Any]
    """For status."""
    has_worked: bool = False
    """Whether it has committed, or found nothing due."""
    is_retry: bool = False
    """Whether to write one batch alone first, as after a failure."""
    binary_works: bool = True
    _keys_are_apart: FastPath = field(default_factory=FastPath)
    _last_done: anyio.Event = field(default_factory=anyio.Event)
    _last_was_plain: bool = True
    _upkeep_error: str | None = None
    _quickest_round_trip: float = math.inf

    def __post_init__(self) -> None:
        self._last_done.set()
        self._move_to(self.progress)
        is_created = bool(self.progress.table and self.progress.table.is_created)
        self.writer.uses_lz4 = is_created and self.writer.destination.table.may_use_lz4

    @property
    def is_idle(self) -> bool:
        return self._last_done.is_set()

    @property
    def event_limit(self) -> int:
        return self.batch_size.limit

    @property
    def takes_binary(self) -> bool:
        return self.binary_works and not self.recorder.watches_keys

    async def drain(self) -> None:
        await self._last_done.wait()

    def note_upkeep(self, error: str | None) -> None:
        """Sets `upkeep_error` in status. A sink that has not yet worked is not reported as `ok` by this."""
        self._upkeep_error = error
        if self.has_worked:
            self._report_ok()

    async def deliver(self, batch: Batch | None) -> None:
        """Starts on a batch as soon as it may be written."""
        turn = self._last_done
        if batch is None:
            if turn.is_set():
                self._report_ok()
            return
        if self.recorder.watches_keys and not batch.is_binary:
            # The batch keeps them. They cost nothing now, while the target is busy with the last one.
            batch.key_hashes(self.writer.destination.keys)
        await self.concurrency.acquire()
        plain = batch.replays is None and all(part.form.action == "insert" for part in batch.runs)
        self._keys_are_apart.count_batch()
        if not (plain and self._last_was_plain and self._may_write_ahead(batch)):
            await turn.wait()
        self._last_was_plain, self._last_done = plain, anyio.Event()
        # Connections are taken in the batches' order, so none waits for one that a later batch holds.
        await self.tasks.start(self._deliver, batch, turn, self._last_done)

    def _may_write_ahead(self, batch: Batch) -> bool:
        writer = self.writer
        if self.is_retry or not (writer.keys_are_distinct and self._keys_are_apart):
            return False
        if writer.destination.partition_key:  # No index would make two batches with one key meet.
            return False
        return writer.rows_are_good or writer.rows_are_independent(batch)

    async def _deliver(
        self, batch: Batch, turn: anyio.Event, done: anyio.Event, task_status: TaskStatus[None]
    ) -> None:
        timeout = self.writer.target.config.request.timeout_secs
        async with self.writer.target.connection() as connection:
            task_status.started()
            ahead = None if turn.is_set() else await self._write_ahead(connection, batch, turn, timeout)
            await turn.wait()
            if batch.is_binary and not self.takes_binary:
                raise NeedsText
            with self._in_time(batch, timeout):
                started = anyio.current_time()
                written, seconds = ahead or (await self.writer.write(connection, batch), 0)
                progress = progress_after(
                    self.progress, batch, written, await self._has_rows(connection, batch, written)
                )
                if name := self.writer.destination.ledger:
                    asked = anyio.current_time()
                    await ledger.advance(connection, name, self.run, progress)
                    self._quickest_round_trip = min(self._quickest_round_trip, anyio.current_time() - asked)
                await self.recorder.before_commit(
                    batch, written.errors, self.writer.destination.keys, self.progress
                )
                await connection.execute("COMMIT")
        seconds += anyio.current_time() - started
        self.concurrency.succeeded(seconds, is_distant=DISTANT_SECONDS < self._quickest_round_trip < math.inf)
        self.batch_size.succeeded(batch.count, seconds / timeout)
        self._move_to(progress)
        self.is_retry = False
        self._report_ok()
        await self.recorder.after_commit(batch, progress)
        self.concurrency.release()
        done.set()

    async def _has_rows(self, connection: Connection, batch: Batch, written: Written) -> bool | None:
        destination = self.writer.destination
        if destination.counts_rows and written.added > 0:
            return True
        if self.progress.has_rows and not batch.does("delete", "truncate"):
            return True
        query = f"SELECT WHERE {destination.has_rows_sql}"
        return await finds_rows(connection, query) if destination.checks_emptiness else None

    def _move_to(self, progress: Progress) -> None:
        self.progress = progress
        self.writer.expects_rows = progress.has_rows
        self.writer.sums_keys = progress.sums_keys and self.writer.destination.counts_rows
        is_count_sure = self.writer.destination.counts_rows and not progress.has_lost_rows
        self.writer.own_rows = progress.rows if is_count_sure and len(progress.inputs) == 1 else None

    async def _write_ahead(
        self, connection: Connection, batch: Batch, turn: anyio.Event, timeout: float
    ) -> tuple[Written, float] | None:
        """What was written and how long that took, or None if it was rolled back."""
        started = anyio.current_time()
        # It gives up on a lock sooner than the batch whose turn it is, which settles a deadlock.
        lock_seconds = LOCK_SECONDS / 2
        try:
            written: Written | None
            with self._in_time(batch, timeout):
                if self.writer.rows_are_independent(batch):
                    written = await self.writer.write(connection, batch, lock_seconds)
                else:
                    written = await self.writer.write_all_or_nothing(connection, batch, lock_seconds)
            if written is None:
                return None  # An earlier batch may yet make the row good.
            seconds = anyio.current_time() - started
            if await self._waits_without_blocking(connection, turn):
                return written, seconds
        except (asyncpg.LockNotAvailableError, asyncpg.DeadlockDetectedError):
            pass
        self._keys_are_apart.failed()
        with anyio.fail_after(timeout):
            await connection.execute("ROLLBACK")
        return None

    async def _waits_without_blocking(self, connection: Connection, turn: anyio.Event) -> bool:
        while True:
            with anyio.move_on_after(WATCH_SECONDS):
                await turn.wait()
                return True
            with anyio.fail_after(self.writer.target.config.request.timeout_secs):
                if await finds_rows(connection, _WAITERS_SQL):
                    return False

    @contextmanager
    def _in_time(self, batch: Batch, timeout: float) -> Iterator[None]:
        try:
            with anyio.fail_after(timeout):
                yield
        except (TimeoutError, asyncpg.QueryCanceledError):
            self.batch_size.timed_out(batch.count)
            raise

    def _report_ok(self) -> None:
        self.has_worked = True
        self.run.report(
            "ok", concurrency=self.concurrency.limit, upkeep_error=self._upkeep_error, **self.notes
        )
