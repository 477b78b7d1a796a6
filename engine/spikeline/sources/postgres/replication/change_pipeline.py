"""Takes the changes of one peek to the store. Decoding, casting and storing each work on a batch of their own."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

import anyio

from spikeline.core.tasks import task_group
from spikeline.sources.feed import Feed
from spikeline.sources.postgres.replication.casting import Caster
from spikeline.sources.postgres.replication.change_block import (
    ChangeBlock,
    as_csv,
    has_plain_changes,
    is_backlog,
)
from spikeline.sources.postgres.replication.change_writer import ChangeWriter
from spikeline.sources.postgres.replication.large_values import fill_large_values
from spikeline.sources.postgres.replication.pgoutput import Changes, Decoder
from spikeline.sources.postgres.stored_rows import Version
from spikeline.writer.pipeline import pipe

BATCH_ROWS = 12_000
TURNS_PER_BATCH = 6
"""Decoding pauses about this often, so that neither database waits long for its next statement."""
REPORT_DELAY_SECONDS = 1

Commit = Callable[[], Awaitable[None]]


@dataclass(frozen=True)
class ChangePipeline:
    feed: Feed
    writer: ChangeWriter
    caster: Caster

    async def store(self, messages: AsyncGenerator[list[bytes], None]) -> None:
        is_late_at = anyio.current_time() + REPORT_DELAY_SECONDS + self.feed.poll_seconds
        send, receive = anyio.create_memory_object_stream[Commit](1)
        block: ChangeBlock | None = None
        config, layout = self.caster.database.config, self.caster.layout
        is_plain = has_plain_changes(config, layout)

        async def end_block() -> None:
            nonlocal block
            if block:
                await send.send(partial(block.store, self.writer))
            block = None

        async def stored_versions(keys: list[str], identities: list[str]) -> dict[str, list[Version]]:
            are_all_stored = anyio.Event()

            async def tell() -> None:
                are_all_stored.set()

            await send.send(tell)
            await are_all_stored.wait()
            return await self.writer.stored.versions(keys, identities, newest_only=True)

        async def prepare(changes: Changes) -> None:
            nonlocal block
            csv = as_csv(changes, layout) if is_plain else None
            if csv and (block or is_backlog(changes, csv)):
                block = block or ChangeBlock(self.feed, config, layout)
                block.add(changes, csv)
                if await block.is_full():
                    await end_block()
            else:
                await end_block()
                await fill_large_values(changes, self.caster, stored_versions)
                await send.send(partial(self.writer.store_changes, changes, await self.caster.cast(changes)))

        async def prepare_all() -> None:
            with send:
                await pipe(self._decoded(messages), prepare, spare=1)
                await end_block()

        with receive:
            async with task_group() as tasks:
                tasks.start_soon(prepare_all)
                async for commit in receive:
                    await commit()
                    if anyio.current_time() > is_late_at:
                        self.feed.report("backfilling")

    async def _decoded(self, batches: AsyncGenerator[list[bytes], None]) -> AsyncGenerator[Changes, None]:
        batch_rows = min(self.caster.database.config.limit, BATCH_ROWS)
        decoder = Decoder(self.caster.layout, self.writer.position, batch_rows)
        step = batch_rows // TURNS_PER_BATCH + 1
        async with aclosing(batches):
            async for messages in batches:
                for start in range(0, len(messages), step):
                    for changes in decoder.decode(messages[start : start + step]):
                        yield changes
                    await anyio.lowlevel.checkpoint()
                for changes in decoder.rest():
                    yield changes
