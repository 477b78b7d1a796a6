"""The `segments` table, and the tables that hold unsealed events. No other module queries them.

A source appends to its one open segment. A closed one never changes, and is discarded in the transaction that
stores its block. Each has a table of its own, since dropping a table gives its space back and deleting rows does not.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta

from spikeline.postgres import Connection, copy_query, rows_affected
from spikeline.postgres.sql import timestamp
from spikeline.store.columnar.part import CSV_DELIMITER, CSV_QUOTE

FULL_EVENTS = 250_000
FULL_BYTES = 128 << 20

_COLUMNS = """
    time     timestamptz NOT NULL,
    seq      bigint NOT NULL,
    severity smallint NOT NULL,
    key      text NOT NULL,
    type     text NOT NULL,
    op       text,
    text     text,
    payload  json NOT NULL,
    previous json,
    total    bigint,
    errors   bigint,
    mark     text
"""


@dataclass(frozen=True)
class Segment:
    """A source's unsealed events with `after < seq <= last_seq`."""

    id: int
    source_id: int
    table_id: int
    after: int
    last_seq: int
    is_open: bool
    age: timedelta
    version: str
    """Changes if the store is restored or replaced by a standby, after which a number may name another event."""

    @property
    def table(self) -> str:
        return f"spikeline.{table_name(self.table_id)}"


def table_name(table_id: int) -> str:
    return f"events_{table_id}"


def ready_table_sql(source_id: str, last_seq: str, log_bytes: str) -> str:
    """A subquery for the id of the open segment's table if it has room, which it sets to number the next events.

    The caller holds the log's lock.
    """
    return f"""(
        SELECT table_id FROM spikeline.segments
        WHERE segments.source_id = {source_id} AND segments.last_seq IS NULL AND CASE
            WHEN {last_seq} + 1 - first_seq < {FULL_EVENTS} AND {log_bytes} - first_bytes < {FULL_BYTES}
            THEN setval(format('spikeline.events_%s_seq', table_id), {last_seq} + 1, false) > 0
        END
    )"""


async def open_for_append(connection: Connection, source_id: int, last_seq: int, log_bytes: int) -> str:
    """The name of the table that takes the next events, set to number them. The caller holds the log's lock."""
    table_id: int | None = await connection.fetchval(
        f"SELECT {ready_table_sql('$1', '$2::bigint', '$3::bigint')}", source_id, last_seq, log_bytes
    )
    if table_id is None:
        await close(connection, source_id, last_seq)
        table_id = await _create(connection, source_id, last_seq + 1, log_bytes)
    return table_name(table_id)


async def close(connection: Connection, source_id: int, last_seq: int) -> None:
    """Ends the open segment, if there is one. The caller holds the log's lock."""
    await connection.execute(
        "UPDATE spikeline.segments SET last_seq = $2 WHERE source_id = $1 AND last_seq IS NULL",
        source_id,
        last_seq,
    )


async def _create(connection: Connection, source_id: int, first_seq: int, first_bytes: int) -> int:
    table_id: int = await connection.fetchval(
        """
        INSERT INTO spikeline.segments (id, table_id, source_id, first_seq, first_bytes) OVERRIDING SYSTEM VALUE
        SELECT id, id, $1, $2, $3 FROM nextval('spikeline.segments_id_seq') AS id RETURNING id
        """,
        *(source_id, first_seq, first_bytes),
    )
    table = f"spikeline.{table_name(table_id)}"
    # A default numbers the events, so COPY bytes need not know where they will land.
    # The index lets a follower read the newest few events without a scan.
    await connection.execute(
        f"""
        CREATE TABLE {table} ({_COLUMNS}) WITH (autovacuum_enabled = off);
        CREATE SEQUENCE {table}_seq START {first_seq} CACHE 100000 OWNED BY {table}.seq;
        ALTER TABLE {table} ALTER seq SET DEFAULT nextval('{table}_seq');
        CREATE INDEX ON {table} (seq);
        """
    )
    return table_id


async def of_sources(connection: Connection, last_seqs: Mapping[int, int]) -> list[Segment]:
    """In log order. `last_seqs` gives the end of each source's log."""
    rows = await connection.fetch(
        f"SELECT {listed_sql('logs.source_id', 'log_end')} "
        "FROM unnest($1::int[], $2::bigint[]) AS logs(source_id, log_end) ORDER BY source_id",
        *(list(last_seqs), list(last_seqs.values())),
    )
    return [Segment(*row) for (listed,) in rows for row in listed]


def listed_sql(source_id: str, log_end: str) -> str:
    """An array with the fields of each of a source's segments, in log order."""
    return f"""ARRAY(
        SELECT (
            id, source_id, table_id, first_seq - 1, coalesce(last_seq, {log_end}), last_seq IS NULL,
            now() - created_at, concat(pg_postmaster_start_time(), to_regclass('spikeline.events_' || table_id)::oid)
        ) FROM spikeline.segments WHERE source_id = {source_id} ORDER BY first_seq
    )"""


def first_seq_sql(source_id: str) -> str:
    """A subquery for where a source's earliest segment begins."""
    return f"(SELECT min(first_seq) FROM spikeline.segments WHERE source_id = {source_id})"


async def live_ids(connection: Connection) -> set[int]:
    return {
        row["id"]
        for row in await connection.fetch("SELECT id FROM spikeline.segments WHERE source_id IS NOT NULL")
    }


async def first_time(connection: Connection, segment: Segment) -> datetime | None:
    """The earliest time in the segment's table."""
    time: datetime | None = await connection.fetchval(f"SELECT min(time) FROM {segment.table}")
    return time


async def seqs_between(
    connection: Connection, segment: Segment, since: datetime | None, until: datetime | None
) -> range:
    """Spans the numbers of all events in the segment's table with `since <= time < until`."""
    bounds = [f"time {sign} {timestamp(time)}" for sign, time in ((">=", since), ("<", until)) if time]
    # Adding 0 keeps Postgres from walking the index on seq in search of a time.
    [(first, last)] = await connection.fetch(
        f"SELECT min(seq + 0), max(seq + 0) FROM {segment.table} WHERE {' AND '.join(bounds) or 'true'}"
    )
    return range(first, last + 1) if first else range(0)


async def count_if_older(connection: Connection, segment: Segment, cutoff: datetime) -> int | None:
    """How many events it has, if all are from before the cutoff."""
    count: int | None = await connection.fetchval(
        f"""
        SELECT count(*) FROM {segment.table} WHERE seq > $1 AND seq <= $2 HAVING coalesce(max(time) < $3, true)
        """,
        *(segment.after, segment.last_seq, cutoff),
    )
    return count


async def copy_out(connection: Connection, query: str, write: Callable[[bytes], None]) -> None:
    """Gives the rows of a query on a segment's table as CSV, in chunks of whole rows."""

    async def output(chunk: bytes) -> None:
        write(chunk)

    await copy_query(connection, query, output, format="csv", delimiter=CSV_DELIMITER, quote=CSV_QUOTE)


async def rows_sql(connection: Connection, source_id: int, after: int, end: int) -> str | None:
    """A query for the events with `after < seq <= end`. None unless all of them are unsealed.

    It fails with UndefinedTableError if some have been sealed since.
    """
    queries = []
    for segment in await of_sources(connection, {source_id: end}):
        if segment.after <= after < (last := min(end, segment.last_seq)):
            queries.append(f"SELECT * FROM {segment.table} WHERE seq > {after:d} AND seq <= {last:d}")
            after = last
    return " UNION ALL ".join(queries) if queries and after == end else None


async def discard(connection: Connection, segment_ids: Collection[int]) -> int:
    """Hides segments from new queries, and returns how many were not hidden already."""
    return rows_affected(
        await connection.execute(
            "UPDATE spikeline.segments SET source_id = NULL WHERE id = ANY($1) AND source_id IS NOT NULL",
            list(segment_ids),
        )
    )


async def discard_all(connection: Connection, source_id: int) -> None:
    await connection.execute("UPDATE spikeline.segments SET source_id = NULL WHERE source_id = $1", source_id)


async def discarded(connection: Connection) -> list[int]:
    """The ids of the tables that no segment needs any more."""
    rows = await connection.fetch(
        "SELECT table_id FROM spikeline.segments GROUP BY table_id HAVING count(source_id) = 0"
    )
    return [row["table_id"] for row in rows]


async def drop(connection: Connection, table_id: int) -> None:
    await connection.execute(f"DROP TABLE IF EXISTS spikeline.{table_name(table_id)}")
    await connection.execute("DELETE FROM spikeline.segments WHERE table_id = $1", table_id)
