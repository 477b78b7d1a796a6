"""The `logs` table: a row for each source, with the end of its log and how far its connector has read.

That row's lock makes appends take turns.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from spikeline.postgres import Connection

HEADS_SQL = "(SELECT source_id, last_seq, expired_seq FROM spikeline.logs) AS heads"
"""For other tables' queries to join."""


class Extent(NamedTuple):
    last_seq: int
    bytes: int
    """All that were ever appended."""
    events: int
    """Those that retention has not removed."""
    expired_seq: int
    """Retention leaves gaps only up to here."""


async def create(connection: Connection, source_id: int) -> None:
    await connection.execute("INSERT INTO spikeline.logs VALUES ($1) ON CONFLICT DO NOTHING", source_id)


async def delete(connection: Connection, source_id: int) -> None:
    """Waits for an append or a new block in flight, and stops any later one."""
    await connection.execute("DELETE FROM spikeline.logs WHERE source_id = $1", source_id)


def locked_sql(columns: str, source_id: str = "$1") -> str:
    """Reads a source's row once any append in flight has ended, and holds off others."""
    return f"SELECT {columns} FROM spikeline.logs WHERE source_id = {source_id} FOR NO KEY UPDATE"


async def wait_for_append(connection: Connection, source_id: int) -> None:
    await connection.execute("SELECT FROM spikeline.logs WHERE source_id = $1 FOR SHARE", source_id)


async def hold_off_purge(connection: Connection, source_id: int) -> None:
    """Until the transaction ends. Appends go on."""
    await connection.execute("SELECT FROM spikeline.logs WHERE source_id = $1 FOR KEY SHARE", source_id)


async def extents(connection: Connection, source_ids: Iterable[int]) -> dict[int, Extent]:
    rows = await connection.fetch(
        """
        SELECT source_id, last_seq, bytes, last_seq - removed, expired_seq
        FROM spikeline.logs WHERE source_id = ANY($1)
        """,
        list(source_ids),
    )
    return {source_id: Extent(*extent) for source_id, *extent in rows}


async def last_seqs(connection: Connection, source_ids: Iterable[int]) -> dict[int, int]:
    """The end of each source's log."""
    return {
        source_id: extent.last_seq for source_id, extent in (await extents(connection, source_ids)).items()
    }


async def record_expiry(connection: Connection, source_id: int, events: int, last_seq: int) -> None:
    await connection.execute(
        """
        UPDATE spikeline.logs SET removed = removed + $2, expired_seq = greatest(expired_seq, $3)
        WHERE source_id = $1
        """,
        *(source_id, events, last_seq),
    )


async def positions_of(connection: Connection, source_ids: Iterable[int]) -> dict[int, dict[str, Any]]:
    rows = await connection.fetch(
        "SELECT source_id, position FROM spikeline.logs WHERE source_id = ANY($1) AND position IS NOT NULL",
        list(source_ids),
    )
    return {row["source_id"]: row["position"] for row in rows}


async def patch_positions(
    connection: Connection, expected: dict[int, dict[str, Any]], changes: dict[str, Any]
) -> None:
    """Moves many sources on with no events. A position is changed only if it still has the entries expected of it."""
    await connection.execute(
        """
        UPDATE spikeline.logs SET position = position || $2
        FROM jsonb_each($1) AS expected WHERE source_id = expected.key::int AND position @> expected.value
        """,
        *({str(source_id): entries for source_id, entries in expected.items()}, changes),
    )
