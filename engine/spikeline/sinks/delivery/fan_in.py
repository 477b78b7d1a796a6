"""Lets several readers feed one sink."""

from dataclasses import dataclass, field, replace

import anyio

from spikeline.core.tasks import task_group
from spikeline.postgres import Connection
from spikeline.sinks.batch import Batch, BatchConsumer, Reader
from spikeline.sinks.completeness.differences import Differences
from spikeline.sinks.progress import Position
from spikeline.sinks.tables.destination import Destination


@dataclass(frozen=True)
class FanIn:
    """A `Reader` of readers, each of which moves its own entries of the position."""

    readers: list[Reader]

    async def prepare(self) -> None:
        async with task_group() as tasks:
            for reader in self.readers:
                tasks.start_soon(reader.prepare)

    async def read(self, destination: Destination, position: Position, consumer: BatchConsumer) -> None:
        shared = _Shared(consumer, position)
        shared.busy = {_ReaderConsumer(shared, position) for _ in self.readers}
        async with task_group() as tasks:
            for reader, branch in zip(self.readers, shared.busy, strict=True):
                tasks.start_soon(reader.read, destination, position, branch)

    async def compare(self, position: Position, differences: Differences) -> dict[int, int]:
        counts: dict[int, int] = {}
        for reader in self.readers:
            counts |= await reader.compare(position, differences)
        return counts

    async def release(self, connection: Connection, position: Position) -> None:
        for reader in self.readers:
            await reader.release(connection, position)


@dataclass
class _Shared:
    consumer: BatchConsumer
    position: Position
    busy: set["_ReaderConsumer"] = field(default_factory=set)
    turns: anyio.Lock = field(default_factory=anyio.Lock)


@dataclass(eq=False)
class _ReaderConsumer:
    """One reader's `BatchConsumer`."""

    shared: _Shared
    position: Position

    @property
    def event_limit(self) -> int:
        return self.shared.consumer.event_limit

    @property
    def takes_binary(self) -> bool:
        return self.shared.consumer.takes_binary

    async def drain(self) -> None:
        await self.shared.consumer.drain()

    async def deliver(self, batch: Batch | None) -> None:
        shared = self.shared
        if batch is None:
            shared.busy.discard(self)
            if not shared.busy:
                async with shared.turns:
                    await shared.consumer.deliver(None)
            return
        shared.busy.add(self)
        moved = {name: value for name, value in batch.position.items() if value != self.position.get(name)}
        self.position = batch.position
        async with shared.turns:
            shared.position = shared.position | moved
            await shared.consumer.deliver(replace(batch, position=shared.position))
