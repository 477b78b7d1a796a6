"""Counts the rows of one input that a table lacks or has other values in, by going through the input's log.

An old version of a row differs from the table, so it is only a suspect, until a later event of its key clears it:

    seq 1  id=1 queued   differs, suspect     seq 3  id=1 done   equal, cleared
    seq 2  id=2 queued   differs, suspect     The end: id=2 has been changed by someone else.

The sink goes on delivering meanwhile. So the events that came during the comparison clear their keys too.
"""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial

from spikeline.sinks.batch import RowRun
from spikeline.sinks.completeness.differences import Differences
from spikeline.sinks.inputs import Input
from spikeline.sinks.mapping.events import Events, unsealed_chunks
from spikeline.sinks.mapping.rows import RowMapper
from spikeline.store import log_heads
from spikeline.store.database import Store
from spikeline.timeline import following
from spikeline.timeline.relation import snapshot

SLICE_EVENTS = 20_000
SLICE_BYTES = 10_000_000
MAX_SUSPECTS = 1_000_000
"""With more, the keys are taken in parts, each with a pass of its own."""


@dataclass(frozen=True)
class LogComparison:
    store: Store
    input: Input
    differences: Differences

    async def count(self, after: int, delivered: int, parts: int = 1, part: int = 0) -> int:
        """Of the events in this range that retention has left."""
        suspects = set[int]()
        async for runs in self._slices(after, delivered):
            await self._judge(runs, suspects, parts, part, looks=True)
            if len(suspects) > MAX_SUSPECTS:
                suspects.clear()
                return sum(
                    [await self.count(after, delivered, 2 * parts, each) for each in (part, part + parts)]
                )
        if suspects:
            async with self.store.writing() as connection:
                last_seq = (await log_heads.extents(connection, [self.input.id]))[self.input.id].last_seq
            async for runs in self._slices(delivered, last_seq):
                await self._judge(runs, suspects, parts, part, looks=False)
        return len(suspects)

    async def _judge(
        self, runs: list[RowRun], suspects: set[int], parts: int, part: int, *, looks: bool
    ) -> None:
        if truncates := [index for index, run in enumerate(runs) if run.form.action == "truncate"]:
            suspects.clear()
            runs = runs[truncates[-1] :]
        for _, identity, differs in await self.differences.compare(runs, looks=looks):
            if differs and identity % parts == part:
                suspects.add(identity)
            else:
                suspects.discard(identity)

    async def _slices(self, after: int, end: int) -> AsyncIterator[list[RowRun]]:
        """Where retention has removed events, the earlier ones count as truncated, since they may be outdated."""
        input, destination = self.input, self.differences.destination
        while after < end:
            async with self.store.writing() as connection:
                part = await following.next_slice(
                    connection,
                    input.id,
                    after,
                    max_events=min(SLICE_EVENTS, end - after),
                    max_bytes=SLICE_BYTES,
                )
                if not part:
                    return
                seqs = after, min(part.end, end)
                chunks = await unsealed_chunks(connection, input.stream, *seqs, destination)
            after = seqs[1]
            if not part.gapless:
                yield [RowRun.without_values("truncate")]
                continue
            if chunks is None:
                opened = partial(snapshot, self.store, [input.stream], seqs={input.id: seqs})
                chunks = await Events(opened, destination).chunks()
            yield await RowMapper(destination, input.shape, input.zone).runs(chunks)
