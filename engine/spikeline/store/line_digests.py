"""The `line_digests` table: eight bytes for each line that was read from a file, under its position's name."""

from collections.abc import Iterable
from typing import NamedTuple

from spikeline.postgres import Connection
from spikeline.store.database import Store


class DigestRun(NamedTuple):
    """Of consecutive lines."""

    position: str
    first_line: int
    digests: bytes


async def put(connection: Connection, source_id: int, runs: Iterable[DigestRun]) -> None:
    await connection.executemany(
        """
        INSERT INTO spikeline.line_digests VALUES ($1, $2, $3, $4)
        ON CONFLICT (source_id, position, first_line) DO UPDATE SET digests = excluded.digests
        """,
        [(source_id, *run) for run in runs],
    )


async def delete(connection: Connection, source_id: int, positions: list[str]) -> None:
    query = "DELETE FROM spikeline.line_digests WHERE source_id = $1 AND position = ANY($2)"
    await connection.execute(query, source_id, positions)


async def read(store: Store, source_id: int, position: str, lines: range) -> bytes:
    """The runs that begin among the lines, joined."""
    query = """
        SELECT string_agg(digests, '' ORDER BY first_line) FROM spikeline.line_digests
        WHERE source_id = $1 AND position = $2 AND first_line >= $3 AND first_line < $4
    """
    async with store.writing() as connection:
        return await connection.fetchval(query, source_id, position, lines.start, lines.stop) or b""
