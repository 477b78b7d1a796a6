"""Removes the events that a source's retention lets go, once every sink has read them."""

from datetime import datetime, timedelta

from spikeline.postgres import Connection
from spikeline.store import batches, blocks, item_versions, log_heads, seen, segments
from spikeline.store.blocks import Block
from spikeline.store.columnar.part import scan_sql
from spikeline.store.columnar.sql import instant
from spikeline.store.database import Store
from spikeline.timeline import row_digests
from spikeline.timeline.following import slowest_sink_seq
from spikeline.timeline.sealing import has_room_for, replace

STEPS_PER_RETENTION = 8
"""Segments close, and events expire, this many times in one retention."""


async def expire(store: Store, source_id: int, retention: timedelta) -> None:
    """Writing a block again without some of its events takes disk space, so without room only whole ones go."""
    async with store.upkeep() as connection:
        cutoff: datetime = await connection.fetchval("SELECT now() - $1::interval", retention)
        overdue = cutoff - retention / STEPS_PER_RETENTION
        releasable = await _releasable_seq(connection, source_id, cutoff)
        overdue_seq = await _releasable_seq(connection, source_id, overdue)
        tail = await segments.of_sources(connection, await log_heads.last_seqs(connection, [source_id]))
        sealed = [
            block for block in await blocks.of_sources(connection, [source_id]) if block.earliest < cutoff
        ]

    async def has_digests(up_to: int) -> bool:
        """Records those that are missing, if there is room. Each removal may have made some."""
        if has_room_for(store, row_digests.ROOM_BYTES):
            await row_digests.record(store, source_id, releasable)
            return True
        return not await row_digests.are_missing(store, source_id, up_to)

    async def may_remove(up_to: int) -> bool:
        # Overdue events go even with no digest, or a disk too full for digests would stay full.
        return await has_digests(up_to) or up_to <= overdue_seq

    await has_digests(releasable)  # Early, while there may still be room.
    for segment in tail:
        if not segment.is_open and segment.last_seq <= releasable:
            async with store.upkeep() as connection:
                events = await segments.count_if_older(connection, segment, cutoff)
            if events is not None and await may_remove(segment.last_seq):
                await replace(store, source_id, old_segments=[segment], expired=(events, segment.last_seq))
    for block in sealed:
        if block.last_seq <= releasable and block.latest < cutoff:
            if await may_remove(block.last_seq):
                await replace(store, source_id, old_blocks=[block], expired=(block.events, block.last_seq))
        elif (
            has_room_for(store, block.text_bytes)
            and await _has_older(store, block, overdue_seq, overdue)
            and await has_digests(min(releasable, block.last_seq))
        ):
            await _remove_from(store, block, releasable, cutoff)
    if overdue_seq and store.disk.has_room():
        async with store.upkeep() as connection:
            await batches.delete_up_to(connection, source_id, overdue_seq)
            await seen.expire(connection, source_id, max(retention, seen.RETRY_PERIOD))
            await item_versions.expire(connection, source_id, max(retention, seen.RETRY_PERIOD))


async def _releasable_seq(connection: Connection, source_id: int, cutoff: datetime) -> int:
    """The last event that arrived before the cutoff, and that no sink still needs."""
    arrived = await batches.last_seq_before(connection, source_id, cutoff)
    needed_after = await slowest_sink_seq(connection, source_id)
    return arrived if needed_after is None else min(arrived, needed_after)


def _older(seq: int, time: datetime) -> str:
    return f"seq <= {seq:d} AND time < {instant(time)}"


async def _has_older(store: Store, block: Block, seq: int, time: datetime) -> bool:
    if block.after >= seq or block.earliest >= time:
        return False
    part = await store.local.block(store.upkeep, block)
    query = f"SELECT 1 FROM {scan_sql([part])} WHERE {_older(seq, time)} LIMIT 1"
    return bool(await store.local.ask(lambda connection: connection.execute(query).fetchall(), [part]))


async def _remove_from(store: Store, block: Block, releasable: int, cutoff: datetime) -> None:
    whole = await store.local.block(store.upkeep, block)
    kept = await store.local.encoded([whole], keep=f"NOT ({_older(releasable, cutoff)})")
    expired = block.events - kept.events, min(releasable, block.last_seq)
    await replace(store, block.source_id, kept, old_blocks=[block], expired=expired)
