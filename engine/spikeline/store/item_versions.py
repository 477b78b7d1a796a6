"""The `item_versions` table: a hash of the last content stored under each id of a pushed source.

Callers that read or write it hold the log's lock.
"""

from collections.abc import Iterable, Mapping
from datetime import timedelta

from xxhash import xxh3_128_digest

from spikeline.postgres import Connection
from spikeline.store.version_lookup import versions_of


async def has_any(connection: Connection, source_id: int) -> bool:
    query = "SELECT true FROM spikeline.item_versions WHERE source_id = $1 ORDER BY item LIMIT 1"
    return bool(await connection.fetchval(query, source_id))


async def read(connection: Connection, source_id: int, item_ids: Iterable[str]) -> dict[str, int]:
    """Those of the ids that have a version."""
    query = "SELECT version FROM spikeline.item_versions WHERE source_id = $1 AND item = given.hash"
    return await versions_of(connection, source_id, item_ids, query)


async def write(connection: Connection, source_id: int, versions: Mapping[str, int]) -> None:
    await connection.execute(
        """
        INSERT INTO spikeline.item_versions SELECT $1, * FROM unnest($2::bytea[], $3::bigint[])
        ON CONFLICT (source_id, item) DO UPDATE SET version = excluded.version, stored_at = now()
        """,
        *(source_id, [xxh3_128_digest(item_id.encode()) for item_id in versions], list(versions.values())),
    )


async def expire(connection: Connection, source_id: int, age: timedelta) -> None:
    await connection.execute(
        "DELETE FROM spikeline.item_versions WHERE source_id = $1 AND stored_at < now() - $2::interval",
        *(source_id, age),
    )


async def delete_all(connection: Connection, source_id: int) -> None:
    await connection.execute("DELETE FROM spikeline.item_versions WHERE source_id = $1", source_id)
