"""The `item_versions` table: a hash of the last content stored under each id of a pushed source.

Callers that read or write it hold the log's lock.
"""

from collections.abc import Iterable, Mapping
from datetime import timedelta

from spikeline.postgres import Connection
from spikeline.store.version_lookup import ROWS_SQL, packed, versions_of


async def read(connection: Connection, source_id: int, item_ids: Iterable[str]) -> dict[str, int]:
    """Those of the ids that have a version."""
    query = "SELECT version FROM spikeline.item_versions WHERE source_id = $1 AND item = given.hash"
    return await versions_of(connection, source_id, item_ids, query)


async def write(connection: Connection, source_id: int, versions: Mapping[str, int]) -> None:
    if versions:
        await connection.execute(
            f"""
            INSERT INTO spikeline.item_versions {ROWS_SQL}
            ON CONFLICT (source_id, item) DO UPDATE SET version = excluded.version, stored_at = now()
            """,
            *(source_id, *packed(versions)),
        )


async def expire(connection: Connection, source_id: int, age: timedelta) -> None:
    await connection.execute(
        "DELETE FROM spikeline.item_versions WHERE source_id = $1 AND stored_at < now() - $2::interval",
        *(source_id, age),
    )


async def delete_all(connection: Connection, source_id: int) -> None:
    await connection.execute("DELETE FROM spikeline.item_versions WHERE source_id = $1", source_id)
