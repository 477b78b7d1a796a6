"""Rows as COPY bytes, which Python moves without reading."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import anyio

from spikeline.postgres import Connection, copy_query

CopyFormat = Literal["text", "binary", "csv"]

# As the store's CSV files have them.
_CSV_OPTIONS: dict[str, Any] = {"delimiter": "\x02", "quote": "\x01"}

# Postgres sends 8 KB at a time. A much smaller piece is the last, and a much larger one has gathered already.
_TRICKLE_BYTES = range(4_000, 32_000)
_GATHERING_SECONDS = 0.001


@dataclass(frozen=True, slots=True)
class Rows:
    data: bytes
    count: int
    format: CopyFormat = "text"


class TooLarge(Exception):
    """A copy was broken off, and its connection is of no more use."""


async def stream_out(
    connection: Connection, query: str, format: CopyFormat, take: Callable[[bytes], Awaitable[None]]
) -> int:
    """Hands over pieces of whole rows, and returns the number of rows."""

    async def take_and_let_gather(piece: bytes) -> None:
        await take(piece)
        # To wake for every packet costs more than its rows do.
        if len(piece) in _TRICKLE_BYTES:
            await anyio.sleep(_GATHERING_SECONDS)

    options = _CSV_OPTIONS if format == "csv" else {}
    return await copy_query(connection, query, take_and_let_gather, format=format, **options)


async def copy_out(
    connection: Connection, query: str, format: CopyFormat = "text", most_bytes: float = math.inf
) -> Rows:
    pieces: list[bytes] = []

    async def collect(piece: bytes) -> None:
        nonlocal most_bytes
        if (most_bytes := most_bytes - len(piece)) < 0:
            raise TooLarge
        pieces.append(piece)

    count = await stream_out(connection, query, format, collect)
    return Rows(b"".join(pieces), count, format)


async def copy_in(
    connection: Connection, schema: str | None, table: str, columns: Sequence[str], rows: Rows
) -> None:
    # A memoryview, because asyncpg takes plain bytes for a file's name.
    source: Any = memoryview(rows.data)
    await connection.copy_to_table(
        table, schema_name=schema, columns=list(columns), source=source, format=rows.format
    )
