"""The same work with no product around it."""

import asyncio
from datetime import datetime

import msgspec

from bench.tables import ORDER_COLUMNS, check_same_orders

EVENT_TABLE = (
    "CREATE TABLE events (time timestamptz, key text, payload json); CREATE INDEX ON events (key, time)"
)


async def _piped(source, query, format):
    pieces = asyncio.Queue(64)

    async def read():
        await source.copy_from_query(query, output=pieces.put, format=format)
        await pieces.put(None)

    reading = asyncio.create_task(read())
    while (piece := await pieces.get()) is not None:
        yield piece
    await reading


async def copy_pipe(rig, source, rows, table="orders"):
    """Rows a second, piped as JSON by binary COPY into a table indexed on (key, time)."""
    async with rig.database() as (_, target):
        await target.execute(EVENT_TABLE)
        query = f"SELECT updated_at, tenant_id::text, to_json(row) FROM {table} AS row"
        with rig.stopwatch() as watch:
            status = await target.copy_to_table(
                "events", source=_piped(source, query, "binary"), format="binary"
            )
        assert status == f"COPY {rows}"
    return rows / watch.seconds


class _Envelope(msgspec.Struct):
    time: datetime
    tenant_id: str


async def decode_and_copy(rig, bodies):
    """Events a second, from JSON arrays to the same table, with a commit for each array."""
    split, read = msgspec.json.Decoder(list[msgspec.Raw]).decode, msgspec.json.Decoder(_Envelope).decode
    async with rig.database() as (_, target):
        await target.execute(EVENT_TABLE)
        with rig.stopwatch() as watch:
            for body in bodies:
                records = [
                    ((event := read(raw)).time, event.tenant_id, str(raw, "utf-8")) for raw in split(body)
                ]
                await target.copy_records_to_table("events", records=records)
        return await target.fetchval("SELECT count(*) FROM events") / watch.seconds


async def vectors_method(rig, source):
    """Rows a second: decode each event, encode a JSON array, and insert it with jsonb_populate_recordset."""
    events = [row[0] for row in await source.fetch("SELECT to_json(orders)::text FROM orders")]
    insert = "INSERT INTO orders SELECT * FROM jsonb_populate_recordset(NULL::orders, $1)"
    async with rig.database() as (_, target):
        await target.execute(f"CREATE TABLE orders ({ORDER_COLUMNS})")
        with rig.stopwatch() as watch:
            for start in range(0, len(events), 10_000):
                batch = [msgspec.json.decode(event) for event in events[start : start + 10_000]]
                await target.execute(insert, msgspec.json.encode(batch).decode())
        await check_same_orders(source, target)
    return len(events) / watch.seconds


async def one_upsert_a_row(rig, source, rows):
    """Rows a second, with a prepared statement and one commit for them all."""
    records = await source.fetch("SELECT * FROM orders LIMIT $1", rows)
    async with rig.database() as (_, target):
        await target.execute(f"CREATE TABLE orders ({ORDER_COLUMNS})")
        upsert = await target.prepare(
            """
            INSERT INTO orders VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (id) DO UPDATE
            SET tenant_id = $2, status = $3, amount = $4, region = $5, updated_at = $6
            """
        )
        with rig.stopwatch() as watch:
            async with target.transaction():
                for record in records:
                    await upsert.fetch(*record)
    return rows / watch.seconds
