"""Follows a cursor column, and gives each version of a row once. It knows nothing of where rows go.

A poll notes the highest cursor value, then the open transactions, and then reads three ranges: what may have
gained rows behind the last poll, what lies ahead of it, and the strays whose cursor is NULL or in the future.
"""

from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from itertools import compress
from typing import Any

import anyio
import msgspec
from xxhash import xxh3_64_hexdigest

from spikeline.errors import InvalidInput
from spikeline.postgres import Connection
from spikeline.sources.postgres.catalog import INTEGER_TYPES, describe
from spikeline.sources.postgres.cursor import Cursor, Probe
from spikeline.sources.postgres.database import ATTENDED, BULK, QUICK, Database, Lane, Stalled, TooSlow
from spikeline.sources.postgres.framing import BinaryFraming, Framing, TextFraming
from spikeline.sources.postgres.memory import KEYED_CONTENT_BITS, KEYLESS_CONTENT_BITS, Memory, Sieve
from spikeline.sources.postgres.pace import FEW_ROWS, RECONCILED_ROWS_PER_SECOND, Pace
from spikeline.sources.postgres.plan import Plan, plan_for
from spikeline.sources.postgres.position import PREPARED, START, Mark, Position
from spikeline.sources.postgres.projection import CONTENT, Projection
from spikeline.sources.postgres.transactions import Writers, writers_of
from spikeline.tasks import task_group
from spikeline.times import format_instant, now
from spikeline.writer.copy import Rows

RECENT_ROWS = 50_000
"""So many of the newest rows stay remembered, to be reconciled."""
FIRST_WAIT_SECONDS = 1
UNINDEXED_GROWTH = 4

Chunks = AsyncGenerator["Chunk", None]


@dataclass(frozen=True)
class Chunk:
    """Commit all three together, and in order. After a failure, make a new reader from what was committed."""

    rows: Rows
    position: dict[str, Any]
    memos: dict[str, bytes | None]
    """None deletes a memo."""


class Reader:
    """Call `look`, then take all of `chunks`, once a poll."""

    position: Position
    writers: Writers
    _cursor: Cursor
    _probe: Probe
    _projection: Projection
    _framing: Framing

    def __init__(
        self, database: Database, position: dict[str, Any] | None, memos: Mapping[str, bytes]
    ) -> None:
        self._database = database
        self._committed = position
        self._memory = Memory(memos, KEYED_CONTENT_BITS)
        self._has_looked = False
        self._lane = QUICK
        self._looking, self._behind, self._strays, self._reconciling = Pace(), Pace(), Pace(), Pace()
        self._counted: str | None = None
        self.is_catching_up = False
        """Whether more than one fetch is waiting."""

    @property
    def warning(self) -> str | None:
        if self._probe.is_behind:
            return (
                f"The highest '{self._cursor.column.name}' is below what has been read: rows were deleted, or its "
                f"sequence was restarted. Rows below the newest {RECENT_ROWS:,} that were read are not followed."
            )
        return self.position.warning

    async def look(self) -> Plan:
        """Sees how the table and the transactions around it stand."""
        await anyio.sleep_until(self._looking.not_before)
        try:
            await self._look()
        except TooSlow as error:
            self._move_to_bulk_lane(error)
            await self._look()
        return self._cursor.plan

    async def waiting(self) -> int:
        """About how many rows lie ahead, after a look."""
        if not self._probe.is_ahead:
            return 0
        async with self._database.reading(ATTENDED if self._lane is QUICK else BULK) as connection:
            return await self._cursor.rows_above(connection, self.position.top.value)

    async def pass_settled(self) -> None:
        """Skips, after a look, the rows that are too old to be remembered."""
        if horizon := await self._horizon(BULK):
            self._settle_at(horizon)

    async def chunks(self, projection: Projection) -> Chunks:
        """What is new, as COPY bytes of the projection's fields."""
        self._projection = projection
        is_binary = projection.format == "binary"
        self._framing = BinaryFraming(len(projection.fields)) if is_binary else TextFraming()
        for read in (self._read_behind, self._read_settled, self._read_ahead, self._read_strays):
            while True:
                try:
                    async with aclosing(read()) as chunks:
                        async for chunk in chunks:
                            yield chunk
                    break
                except Stalled:
                    continue  # Its rows are being taken again, and those given so far are remembered.
                except TooSlow as error:
                    self._move_to_bulk_lane(error)
        self.is_catching_up = False
        chunk = self._chunk([])
        if chunk.memos or _lasting(chunk.position) != _lasting(self._committed or {}):
            self._committed = chunk.position
            yield chunk

    def _move_to_bulk_lane(self, error: TooSlow) -> None:
        if self._lane is BULK:
            raise error
        self._lane = BULK

    async def _look(self) -> None:
        config = self._database.config
        async with self._database.reading(self._lane) as connection:
            started = anyio.current_time()
            plan = plan_for(config, await describe(connection, config.table or ""))
            assert plan.cursor is not None
            if not self._has_looked or plan.cursor != self._cursor.column:
                self.writers = await writers_of(connection, plan.table, plan.cursor)
            self._cursor = Cursor(plan, plan.cursor)
            if not self._has_looked:
                await self._resume(connection)
            self._check_columns()
            self._probe = await self._cursor.probe(connection, self.position)
            if self._notice_restart():
                self._probe = await self._cursor.probe(connection, self.position)
            open_now = await self.writers.open_transactions(connection, self.position.floors)
            seconds = anyio.current_time() - started
        # A slow table waits in the other lane, and leaves that free for most of the time.
        self._lane = BULK if seconds > QUICK.statement_seconds / 2 else QUICK
        self._looking.rest(2 * seconds if self._lane is BULK else 0, None)
        if self.position.top != START:
            open_now |= self.writers.overlaps()
        elif self._probe.is_ahead:
            open_now = await self._outlasting(open_now)
        self.position.track(open_now)
        if not self._has_looked:
            self._rest_from_reconciling(self._probe.writes if self.position.top == START else None)
        self._has_looked = True

    async def _resume(self, connection: Connection) -> None:
        plan, dsn = self._cursor.plan, self._database.config.dsn
        origin = self._cursor.origin
        cluster = ""
        if await connection.fetchval("SELECT has_function_privilege('pg_control_system()', 'EXECUTE')"):
            cluster = await connection.fetchval("SELECT system_identifier::text FROM pg_control_system()")
        self.position = Position(origin, (dsn, cluster), self._cursor.type, [key.name for key in plan.keys])
        saved = self._committed or {}
        # A new password changes only the address, and an upgrade only the cluster.
        if saved.get("origin") == origin and {dsn, cluster} & set(saved["server"]):
            self.position = msgspec.convert(saved | {"server": (dsn, cluster)}, Position)
        else:
            self._memory.forget(lambda _: True)
        self._memory.content_bits = KEYED_CONTENT_BITS if self.position.keys else KEYLESS_CONTENT_BITS

    def _check_columns(self) -> None:
        plan, cursor = self._cursor.plan, self._cursor.column
        restart = "Change it back, or delete the source with purge and create it again."
        if self._cursor.type != self.position.cursor_type:
            raise InvalidInput(
                f"The cursor column '{cursor.name}' has been changed to {cursor.type}. {restart}"
            )
        for name in set(self.position.keys) - {column.name for column in plan.columns}:
            raise InvalidInput(f"The key column '{name}' can no longer be read. {restart}")
        types = [(c.name, "integer" if c.is_one_of(*INTEGER_TYPES) else c.type) for c in plan.columns]
        self._memory.layout = xxh3_64_hexdigest(repr(types).encode())

    def _notice_restart(self) -> bool:
        """Starts from the beginning again if the table has been emptied, whether or not a poll saw it empty."""
        position, probe = self.position, self._probe
        is_empty = probe.ends.highest is None and not probe.has_strays
        # Hashes of rows can be compared only while the columns are the same.
        is_comparable = all(block.layout == self._memory.layout for block in self._memory.blocks)
        is_refilled = is_comparable and probe.shows_other_rows(position.ends)
        if probe.is_behind and probe.ends.highest != position.ends.highest:
            position.owe(position.settled)
        position.ends = probe.ends
        if position.top == START or not (is_empty or is_refilled):
            return False
        position.rewind(
            f"The table was emptied, or its '{self._cursor.column.name}' restarted, before "
            f"{format_instant(now().replace(microsecond=0))}. It has been read from its start since."
        )
        self._memory.forget(lambda _: is_empty and self._cursor.plan.table.is_stored)
        self._memory.loosen()
        return True

    async def _outlasting(self, names: set[str]) -> set[str]:
        """Those still open after a moment. They have no floor, so each would cost a second read of the table."""
        deadline = anyio.current_time() + FIRST_WAIT_SECONDS
        while names and anyio.current_time() < deadline:
            await anyio.sleep(FIRST_WAIT_SECONDS / 20)
            async with self._database.reading() as connection:
                open_now = await self.writers.open_transactions(connection, names)
            names = {name for name in open_now if name in names or name.startswith(PREPARED)}
        return names

    async def _read_behind(self) -> Chunks:
        position, memory, writes = self.position, self._memory, self._probe.writes
        if position.top == START:
            position.owed = None
            return
        outdated = {block for block in memory.blocks if block.mark and block.layout != memory.layout}
        is_reconciling = bool(outdated) or self._reconciling.is_due(writes)
        start = position.settled if is_reconciling else max(position.owed or position.top, position.settled)
        condition = self._cursor.between(start, position.top, with_start=start != position.settled)
        if condition != self._counted:
            _, self._behind.rows = await self._reach(condition, FEW_ROWS + 1)
            self._counted = condition
        is_large = self._behind.rows > FEW_ROWS
        is_due = self._behind.is_due(writes) if start == position.top else self._behind.is_rested
        if is_large and not (is_due or is_reconciling):
            return
        started = anyio.current_time()
        sieve = Sieve(memory, memory.blocks, position.pending or position.top, rereads=True)

        def finish() -> None:
            position.owed = None
            memory.forget(lambda block: block in outdated and block.mark != position.pending)

        async with aclosing(self._read(condition, BULK if is_large else self._lane, sieve, finish)) as chunks:
            async for chunk in chunks:
                self._counted = None if chunk.rows.count else self._counted
                yield chunk
        self._behind.rest_after(started, writes)
        if is_reconciling:
            self._rest_from_reconciling(writes)

    async def _read_settled(self) -> Chunks:
        """Ranges that would be forgotten at once need no fingerprints, as long as each is committed whole."""
        position, cursor = self.position, self._cursor
        may_be_met = any(block.mark is None or block.mark > position.top for block in self._memory.blocks)
        if position.floors or position.owed or position.pending or may_be_met or not cursor.column.indexed:
            return
        if not (horizon := await self._horizon(self._lane)):
            return
        following: str | None = None

        async def find_end(start: Mark) -> None:
            nonlocal following
            ahead = cursor.between(start, Mark(0, horizon), with_start=False)
            async with self._database.reading(self._lane) as connection:
                following = await cursor.short_of(connection, ahead, self._database.config.limit, "ASC")

        await find_end(position.top)
        while (end := following) is not None:
            query = self._projection.over(
                cursor.rows(cursor.between(position.top, Mark(0, end), with_start=False))
            )
            # The next range is found meanwhile, since a distant server is mostly waited for.
            async with task_group() as tasks:
                tasks.start_soon(find_end, Mark(0, end))
                rows = await self._database.all_rows(query, self._projection.format)
            if not rows:
                return
            self.is_catching_up = True
            self._settle_at(end)
            yield self._chunk_of(rows)

    async def _horizon(self, lane: Lane) -> str | None:
        """The highest value ahead that has enough rows above it to be settled."""
        if not self._probe.is_ahead:
            return None
        ahead = self._cursor.between(self.position.top, Mark(0, self._probe.ends.highest), with_start=False)
        async with self._database.reading(lane) as connection:
            return await self._cursor.short_of(connection, ahead, RECENT_ROWS, "DESC")

    def _settle_at(self, value: str) -> None:
        self.position.top = self.position.settled = Mark(self.position.top.serial + 1, value)
        self._memory.forget(lambda block: block.mark is not None)

    async def _read_ahead(self) -> Chunks:
        position, probe, memory = self.position, self._probe, self._memory
        if not (probe.is_ahead or position.pending):
            return
        window = self._database.config.limit
        has_more = True
        while has_more:
            rows = window
            if position.pending is None:
                ahead = self._cursor.between(position.top, Mark(0, probe.ends.highest), with_start=False)
                end, rows = await self._reach(ahead, window) if probe.ends.highest else (None, 0)
                if end is None:
                    break
                # A range ends with a whole value, so it holds every row that ties with its last.
                position.pending = Mark(position.top.serial + 1, end)
            has_more = rows == window
            self.is_catching_up |= has_more
            condition = self._cursor.between(position.top, position.pending, with_start=False)
            met = [block for block in memory.blocks if block.mark is None or block.mark > position.top]
            lane = BULK if rows > FEW_ROWS else self._lane
            sieve = Sieve(memory, met, position.pending, rereads=False)
            async with aclosing(self._read(condition, lane, sieve, self._advance)) as chunks:
                async for chunk in chunks:
                    yield chunk
            # With no index each range costs a scan of the table, so they must be few.
            window *= 1 if self._cursor.column.indexed else UNINDEXED_GROWTH
        self._behind.writes = probe.writes
        if self.is_catching_up:
            self._rest_from_reconciling(self._reconciling.writes)

    async def _read_strays(self) -> Chunks:
        blocks = [block for block in self._memory.blocks if block.mark is None]
        top, writes = self.position.top, self._probe.writes
        is_large = sum(len(block.prints) for block in blocks) > FEW_ROWS // 10
        if not (blocks or self._probe.has_strays) or (is_large and not self._strays.is_due(writes)):
            return
        started = anyio.current_time()
        sieve = Sieve(self._memory, blocks, None, rereads=True)
        condition = self._cursor.strays(top)
        lane = BULK if is_large or (await self._reach(condition, FEW_ROWS))[1] == FEW_ROWS else self._lane

        def finish() -> None:
            if top != START:
                sieve.anchor_unmet(top)

        async with aclosing(self._read(condition, lane, sieve, finish)) as chunks:
            async for chunk in chunks:
                yield chunk
        self._strays.rest_after(started, writes)

    async def _read(self, condition: str, lane: Lane, sieve: Sieve, finish: Callable[[], None]) -> Chunks:
        """The new rows of one range. `finish` moves the position, in the same chunk as the last of them."""
        framing = self._framing
        query = self._projection.over(self._cursor.rows(condition), framing.first_field(self._fingerprint()))
        held: list[bytes] = []
        try:
            async with aclosing(self._database.rows(query, lane, framing)) as batches:
                async for rows in batches:
                    if held:
                        yield self._chunk(held)
                    held = list(compress(rows, sieve.sift(framing.prints(rows)).tolist()))
        except TooSlow:
            yield self._chunk(held)  # They are remembered already, so the next try will skip them.
            raise
        sieve.forget_overwritten()
        finish()
        if settled := self._memory.settle(self.position.low_water(), RECENT_ROWS):
            self.position.settled = max(self.position.settled, settled)
        if held:
            yield self._chunk(held)

    def _advance(self) -> None:
        assert self.position.pending is not None
        self.position.top, self.position.pending = self.position.pending, None

    def _chunk(self, new_rows: list[bytes]) -> Chunk:
        return self._chunk_of(self._framing.join(new_rows))

    def _chunk_of(self, rows: Rows) -> Chunk:
        chunk = Chunk(
            rows, msgspec.json.decode(msgspec.json.encode(self.position)), self._memory.take_changes()
        )
        self._committed = chunk.position if rows.count else self._committed
        return chunk

    def _fingerprint(self) -> str:
        """An expression for a row's fingerprint, as a bigint."""
        columns = self._cursor.plan.table.columns
        parts = [self._cursor.column.sql, *(columns[name].sql for name in self.position.keys)]
        texts = ", ".join(f'{part}::text COLLATE "C"' for part in parts)
        identity = f"hashtextextended(concat_ws(chr(1), {texts}), 0)"
        content = f'hashtextextended({CONTENT} COLLATE "C", 0)'
        mask = 2**self._memory.content_bits - 1
        return f"({identity} & ({~mask})::bigint) | ({content} & {mask})"

    async def _reach(self, condition: str, rows: int) -> tuple[str | None, int]:
        is_long = rows > FEW_ROWS and self.is_catching_up and not self._cursor.column.indexed
        async with self._database.reading(BULK if is_long else self._lane) as connection:
            return await self._cursor.reach(connection, condition, rows)

    def _rest_from_reconciling(self, writes: str | None) -> None:
        self._reconciling.rest(1 + len(self._memory) / RECONCILED_ROWS_PER_SECOND, writes)


def _lasting(position: dict[str, Any]) -> dict[str, Any]:
    """The part worth a commit of its own. While `top` stands still, a new reader works out the same floors."""
    return {name: value for name, value in position.items() if name not in ("floors", "owed")}
