"""Reads a sink's inputs from the timeline, and cuts them into batches."""

from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass, replace

import anyio

from spikeline.labels import field_sql
from spikeline.postgres import Connection
from spikeline.postgres.sql import literal
from spikeline.sinks.batch import Batch, Original, Position
from spikeline.sinks.destination import Destination
from spikeline.sinks.options import SinkOptions
from spikeline.sinks.shaping import Shaper
from spikeline.store import buffers
from spikeline.store.database import Store
from spikeline.timeline import following
from spikeline.timeline.following import Span
from spikeline.timeline.profile import SEVERITY_NAME_SQL, TEXT_SQL, Stream

# Bounds the memory that a batch of tiny events takes.
MAX_BATCH_EVENTS = 200_000
# While a batch fills, the log is looked at no more often than this.
GLANCE_SECONDS = 0.02


def own_values(stream: Stream, destination: Destination) -> dict[str, str]:
    """SQL for the values that fill a column whose name the payload lacks."""
    source = f"{literal(stream.name)}::text"
    if destination.template:
        topic = f"coalesce(payload ->> 'topic', {source})"
        device = f"coalesce(payload ->> 'device_id', {topic})"
        return {"time": "time", "device_id": device, "topic": topic, "payload": "payload"}
    nested = [name for name in (*destination.keys, destination.time_column) if "." in name]
    return {
        "time": "time",
        "source": source,
        "key": "key",
        "type": "type",
        "severity": SEVERITY_NAME_SQL,
        "text": TEXT_SQL,
        "labels": stream.labels_sql,
        "payload": "payload",
    } | {name: field_sql(name, as_json=True) for name in nested}


@dataclass(frozen=True)
class Inputs:
    """A `Reader` whose position holds the number of each source's last delivered event."""

    store: Store
    job_id: int
    config: SinkOptions
    streams: list[Stream]

    async def batches(
        self, destination: Destination, position: Position
    ) -> AsyncGenerator[Batch | None, None]:
        async with self.store.writing() as connection:
            followed = await following.positions(connection, self.job_id)
        streams = {stream.id: stream for stream in self.streams if stream.id in followed}
        read = {source_id: position.get(str(source_id), followed[source_id]) for source_id in streams}
        timeout = self.config.batch.timeout_secs
        while True:
            seen = {source_id: max(seq, self.store.heads[source_id]) for source_id, seq in read.items()}
            spans = [span for source_id, seq in read.items() if (span := await self._span(source_id, seq))]
            if due := [span for span in spans if span.full or span.age.total_seconds() >= timeout]:
                span = max(due, key=lambda span: span.age)
                read[span.source_id] = span.end
                position = position | {str(span.source_id): span.end}
                yield await self._batch(destination, streams[span.source_id], span, position)
                continue
            yield None
            with anyio.move_on_after(
                min((timeout - span.age.total_seconds() for span in spans), default=None)
            ):
                await anyio.sleep(GLANCE_SECONDS if spans else 0)
                await self.store.heads.wait_past(seen)

    async def release(self, connection: Connection, position: Position) -> None:
        await buffers.release(connection, self.job_id, {int(source): seq for source, seq in position.items()})

    async def _span(self, source_id: int, after: int) -> Span | None:
        if self.store.heads[source_id] <= after:
            return None
        batch, buffer = self.config.batch, self.config.buffer
        # A batch that waited to grow past the buffer would wait in vain.
        max_events = min(filter(None, (batch.max_events, buffer.most_events, MAX_BATCH_EVENTS)))
        max_bytes = min(filter(None, (batch.max_bytes, buffer.max_size)))
        async with self.store.writing() as connection:
            span = await following.next_span(
                connection, source_id, after, max_events=max_events, max_bytes=max_bytes
            )
            skip = await buffers.next_skip(connection, self.job_id, source_id, after)
        if not span or not skip or skip.after >= span.end:
            return span
        if skip.after > after:
            return replace(span, end=skip.after, full=True)
        return replace(span, after=skip.end, end=skip.end, full=True)

    async def _batch(self, destination: Destination, stream: Stream, span: Span, position: Position) -> Batch:
        own = own_values(stream, destination)
        filled = {column.name for column in stream.profile.shape.columns if not destination.template}
        wanted = _object(
            (name, sql) for name, sql in own.items() if name in destination.types.keys() - filled
        )
        # A gap is a notice and no row. A table with no key holds a history, which a truncate does not undo.
        notices = ["gap"] if destination.keys else ["gap", "truncate"]
        async with self.store.writing() as connection:
            events = await connection.fetch(
                f"SELECT op, payload, {wanted} FROM spikeline.events WHERE {span.condition} ORDER BY seq"
            )
        span.check(len(events))
        shaper = Shaper(destination, stream.profile.shape)
        stretches = await shaper.stretches([event for event in events if event[0] not in notices])

        async def originals(indexes: list[int]) -> list[Original]:
            async with self.store.writing() as connection:
                numbers: range | list[int] = range(span.after + 1, span.end + 1)
                if sum(stretch.rows.count for stretch in stretches) != len(numbers):
                    numbers = await connection.fetchval(
                        f"""
                        SELECT array_agg(seq ORDER BY seq) FROM spikeline.events
                        WHERE {span.condition} AND coalesce(op, '') <> ALL($1)
                        """,
                        notices,
                    )
                rows = await connection.fetch(
                    f"""
                    SELECT op, payload, {_object(own.items())} FROM spikeline.events
                    WHERE {span.condition} AND seq IN (SELECT unnest($1::bigint[])) ORDER BY seq
                    """,
                    [numbers[index] for index in indexes],
                )
            return [Original(*row) for row in rows]

        return Batch(stream.name, stretches, position, originals, shaper.unmapped)


def _object(values: Iterable[tuple[str, str]]) -> str:
    pairs = ", ".join(f"{literal(name)}, {sql}" for name, sql in values)
    return f"json_build_object({pairs})" if pairs else "NULL"
