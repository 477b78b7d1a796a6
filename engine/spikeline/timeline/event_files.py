"""Finds the local files that hold some sources' events, and fetches those that are missing."""

from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import TypeVar

import anyio
import asyncpg

from spikeline.core.tasks import task_group
from spikeline.store import blocks, log_heads, segments
from spikeline.store.blocks import Block
from spikeline.store.columnar.part import Part
from spikeline.store.database import Store
from spikeline.store.errors import StoreUnavailable
from spikeline.store.pushdown import EVERY_ROW, Pushdown
from spikeline.store.segments import Segment

MAX_RESTARTS = 200
CONCURRENT_FETCHES = 3
MAX_LOAD_SECONDS = 25
# Fewer are encoded in a tenth of a second, and then serve later questions too.
MIN_PUSHED_DOWN_EVENTS = 20_000
# Each takes 15 ms, however few its events. Where there are more, they are read as CSV.
MAX_SMALL_ENCODINGS = 8

_LIST_SQL = f"""
    SELECT source_id, last_seq, {blocks.listed_sql("heads.source_id", "$2", "$3", "$4")},
        {segments.listed_sql("heads.source_id", "heads.last_seq")}
    FROM {log_heads.HEADS_SQL} WHERE source_id = ANY($1) ORDER BY source_id
"""

T = TypeVar("T")
SeqRange = tuple[int, int | None]
"""`after < seq <= end`. With no end, it goes on to the end of the log."""


@dataclass
class EventFiles:
    """The files that hold one source's events with `after < seq <= end`. They may hold others too."""

    after: int = 0
    end: int = 0
    last_seq: int = 0
    parts: list[Part] = field(default_factory=list)

    def overlap(self, run: Block | Segment) -> range:
        """The wanted sequence numbers that a block or segment covers."""
        return _overlap(range(self.after + 1, self.end + 1), run)


@dataclass(frozen=True)
class Wanted:
    since: datetime | None
    until: datetime | None
    read_once: bool
    """Whether unsealed events are not worth encoding or keeping."""
    pushdowns: Mapping[int, Pushdown]

    def pushdown_for(self, source_id: int) -> Pushdown:
        pushdown = self.pushdowns[source_id]
        return replace(pushdown, since=pushdown.since or self.since, until=pushdown.until or self.until)


async def load_files(store: Store, wanted: Wanted, seqs: Mapping[int, SeqRange]) -> dict[int, EventFiles]:
    with anyio.move_on_after(MAX_LOAD_SECONDS):
        return await _retried(lambda: _load(store, wanted, seqs))
    raise StoreUnavailable(
        "These events are still being fetched from the store, or converted after an upgrade. "
        "Ask again, which goes on from here.",
        retry_after=1,
    )


async def first_times(store: Store, source_ids: Collection[int]) -> dict[int, datetime]:
    """The time of each source's earliest event, if it has any. No block is downloaded for it."""

    async def look() -> dict[int, datetime]:
        _, sealed, tail = await _list(store, source_ids)
        times = [(block.source_id, block.earliest) for block in sealed]
        async with store.reading() as connection:
            for segment in {segment.table_id: segment for segment in tail}.values():
                if time := await segments.first_time(connection, segment):
                    times.append((segment.source_id, time))
        return dict(sorted(times, reverse=True))

    return await _retried(look)


async def _retried(work: Callable[[], Awaitable[T]]) -> T:
    """A table that has gone was sealed, merged or expired meanwhile. What was fetched before that is kept."""
    for _ in range(MAX_RESTARTS):
        with suppress(asyncpg.UndefinedTableError):
            return await work()
    raise StoreUnavailable("Some of the store's tables of events are missing.")


async def _list(
    store: Store,
    source_ids: Collection[int],
    since: datetime | None = None,
    until: datetime | None = None,
    after: int = 0,
) -> tuple[dict[int, int], list[Block], list[Segment]]:
    """Each log's end, and where its events are, as of one instant."""
    async with store.listing() as connection:
        rows = await connection.fetch(_LIST_SQL, list(source_ids), since, until, after)
    return (
        {source_id: last_seq for source_id, last_seq, _, _ in rows},
        [Block(*fields) for _, _, sealed, _ in rows for fields in sealed],
        [Segment(*fields) for _, _, _, tail in rows for fields in tail],
    )


async def _load(store: Store, wanted: Wanted, seqs: Mapping[int, SeqRange]) -> dict[int, EventFiles]:
    since, until = wanted.since, wanted.until
    lowest = min((after for after, _ in seqs.values()), default=0)
    last_seqs, sealed, tail = await _list(store, seqs, since, until, lowest)
    found = {source_id: EventFiles() for source_id in seqs}
    for source_id, last_seq in last_seqs.items():
        after, end = seqs[source_id]
        found[source_id] = EventFiles(after, last_seq if end is None else min(end, last_seq), last_seq)
    for block in sealed:
        if found[block.source_id].overlap(block):
            found[block.source_id].parts.append(await store.local.block(store.listing, block))
    if tail := [segment for segment in tail if found[segment.source_id].overlap(segment)]:
        await _add_unsealed(store, wanted, tail, found)
    for files in found.values():
        in_range = (part for part in files.parts if part.may_hold(files.after, files.end, since, until))
        files.parts = sorted(in_range, key=lambda part: part.after)
    return found


async def _add_unsealed(
    store: Store, wanted: Wanted, tail: list[Segment], found: Mapping[int, EventFiles]
) -> None:
    pushed_down, others = _split_off_backlogs(store, tail, wanted.pushdowns)
    searched: dict[int, list[Part]] = defaultdict(list)
    # A snapshot with pushdowns serves one question. One that is asked many does better to encode everything.
    small = {each.id for each in others if wanted.pushdowns and store.local.has_few_to_encode(each)}

    async def fetch(pending: Iterator[Segment]) -> None:
        for segment in pending:
            files = found[segment.source_id]
            if segment in pushed_down:
                pushdown = wanted.pushdown_for(segment.source_id)
                rows = await store.local.rows(store.listing, segment, files.overlap(segment), pushdown)
                (files.parts if pushdown.is_rollup else searched[segment.source_id]).extend(rows)
            elif wanted.read_once:
                files.parts.extend(await store.local.rows(store.listing, segment, files.overlap(segment)))
            else:
                may_be_csv = segment.id in small and len(small) > MAX_SMALL_ENCODINGS
                files.parts.extend(await store.local.tail(store.listing, segment, may_be_csv=may_be_csv))

    # In sealing's order, so that the two share their work and no table is dropped before its turn.
    pending = reversed([*await _within(store, others, wanted.since, wanted.until), *pushed_down])
    async with task_group() as tasks:
        for _ in range(min(len(tail), CONCURRENT_FETCHES)):
            tasks.start_soon(fetch, pending)
    # Encoding finds their fields, which names and masks are checked against.
    for source_id, parts in searched.items():
        found[source_id].parts += [await store.local.encoded(run) for run in _consecutive(parts)]


def _consecutive(parts: list[Part]) -> list[list[Part]]:
    runs: list[list[Part]] = []
    for part in sorted(parts, key=lambda part: part.after):
        if runs and part.after <= runs[-1][-1].last_seq:
            runs[-1].append(part)
        else:
            runs.append([part])
    return runs


def _split_off_backlogs(
    store: Store, tail: list[Segment], pushdowns: Mapping[int, Pushdown]
) -> tuple[list[Segment], list[Segment]]:
    """The segments that Postgres should search, with neighbours in one table joined, and then the others."""
    unfetched = Counter[int]()
    for segment in tail:
        unfetched[segment.source_id] += store.local.unfetched(segment)
    backlogs: list[Segment] = []
    others = []
    for segment in tail:
        is_long = unfetched[segment.source_id] >= MIN_PUSHED_DOWN_EVENTS and store.local.unfetched(segment)
        if not (is_long and pushdowns.get(segment.source_id, EVERY_ROW).is_selective):
            others.append(segment)
        elif backlogs and (backlogs[-1].table_id, backlogs[-1].last_seq) == (segment.table_id, segment.after):
            backlogs[-1] = replace(backlogs[-1], last_seq=segment.last_seq)
        else:
            backlogs.append(segment)
    return backlogs, others


async def _within(
    store: Store, tail: list[Segment], since: datetime | None, until: datetime | None
) -> list[Segment]:
    """Leaves out closed segments with no event in the time range, which is far quicker to find out than to fetch them.

    There are many while a store from before blocks is being converted, or sealing trails a bulk load.
    """
    backlog = [segment for segment in tail if not segment.is_open and store.local.unfetched(segment)]
    if not backlog or not (since or until):
        return tail
    async with store.reading() as connection:
        tables = {segment.table_id: segment for segment in backlog}
        seqs = {id: await segments.seqs_between(connection, one, since, until) for id, one in tables.items()}
    outside = {segment.id for segment in backlog if not _overlap(seqs[segment.table_id], segment)}
    return [segment for segment in tail if segment.id not in outside]


def _overlap(seqs: range, run: Block | Segment) -> range:
    return range(max(seqs.start, run.after + 1), min(seqs.stop, run.last_seq + 1))
