"""Asks in one round trip. Statements on users' databases are not cached, so a `fetch` there takes two."""

from collections.abc import Callable, Coroutine
from typing import Any

import asyncpg
import msgspec

from spikeline.postgres.connection import Connection

# In a binary COPY of one value: after the header, the field count and the length, and before the trailer.
_ONLY_VALUE = slice(19 + 2 + 4, -2)


def rows_affected(status: str) -> int:
    """The count in a command's status, such as `COPY 12` or `INSERT 0 12`."""
    return int(status.rpartition(" ")[2])


async def finds_rows(connection: Connection, sql: str) -> bool:
    """Whether the last statement selects or changes a row."""
    return rows_affected(await connection.execute(sql)) > 0


async def copy_query(
    connection: Connection, query: str, output: Callable[[bytes], Coroutine[Any, Any, None]], **options: Any
) -> int:
    """Returns the number of rows. If the copy is broken off, the connection is closed.

    asyncpg would go on reading with nobody to give the rows to, and crash on the next piece that arrives.
    """
    try:
        return rows_affected(await connection.copy_from_query(query, output=output, **options))
    except asyncpg.PostgresError:
        raise
    except BaseException:
        connection.terminate()
        raise


async def catalog_rows(connection: Connection, query: str) -> list[dict[str, Any]]:
    """The rows as JSON has them, in which an oid is a string unless it is cast to bigint.

    It is not for a query whose text changes from poll to poll: pg_stat_statements keeps each COPY's own text.
    """
    data = bytearray()

    async def collect(piece: bytes) -> None:
        data.extend(piece)

    as_json = f"SELECT coalesce(json_agg(found.*), '[]') FROM ({query}) AS found"
    await copy_query(connection, as_json, collect, format="binary")
    return msgspec.json.decode(data[_ONLY_VALUE], type=list[dict[str, Any]])
