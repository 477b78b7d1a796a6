"""Copies the table in the order of its rows' identities, noting the snapshot that each range was read with."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import NamedTuple

import anyio
from msgspec.structs import replace as amend

from spikeline.postgres.sql import literal
from spikeline.sources.postgres.database import BULK, Database
from spikeline.sources.postgres.events import EventSql
from spikeline.sources.postgres.framing import TextFraming
from spikeline.sources.postgres.replication.casting import Lines, line_fields
from spikeline.sources.postgres.replication.identity import Identity, unescaped
from spikeline.sources.postgres.replication.layout import TableLayout
from spikeline.sources.postgres.replication.position import Range

_SNAPSHOT = "txid_current_snapshot()::text || ':' || (pg_current_wal_insert_lsn() - '0/0')"


class SnapshotChunk(NamedTuple):
    events: Lines
    ranges: list[Range]
    """All that has been copied, with these events."""


@dataclass(frozen=True)
class InitialSnapshot:
    database: Database
    layout: TableLayout
    identity: Identity
    source_name: str

    async def chunks(self, ranges: list[Range]) -> AsyncGenerator[SnapshotChunk, None]:
        """The rest of the table, after these ranges."""
        events = EventSql(self.database.config, self.layout.plan, self.source_name)
        fields = line_fields(events, without={"op"})
        projection = replace(events.projection, fields=[self.identity.sql, *fields.values()])
        while not ranges or ranges[-1].last is not None:
            # Ranges grow, so that the position stays small. With no key, each would cost a sort of the table.
            limit = self.database.config.limit * (len(ranges) + 1) if self.layout.plan.keys else None
            query = (
                f"SELECT {_SNAPSHOT}{', NULL' * len(fields)} UNION ALL "
                f"({projection.over(self._rows(ranges[-1].last if ranges else None, limit))})"
            )
            held: list[bytes] = []
            snapshot, count = None, 0
            async with aclosing(
                self.database.rows(query, BULK, TextFraming(), unaltered=self.layout.plan.table)
            ) as batches:
                async for lines in batches:
                    snapshot = snapshot or await self._durable(lines.pop(0))
                    count += len(lines)
                    ready, held = _without_last_ties(held + lines)
                    if ready:
                        yield SnapshotChunk(
                            Lines(list(fields), ready), [*ranges, _up_to(snapshot, ready[-1])]
                        )
            assert snapshot is not None
            ranges = [*ranges, _up_to(snapshot, held[-1]) if count == limit else snapshot]
            yield SnapshotChunk(Lines(list(fields), held), ranges)

    def _rows(self, after: str | None, limit: int | None) -> str:
        condition = self.identity.is_above(literal(after)) if after else "true"
        order = ", ".join(self.identity.order)
        return f"{self.layout.plan.rows_sql} WHERE {condition} ORDER BY {order} LIMIT {limit or 'ALL'}"

    async def _durable(self, line: bytes) -> Range:
        """Reads the snapshot, and waits until no crash can undo an asynchronous commit that it saw."""
        oldest, upcoming, running, lsn = line.partition(b"\t")[0].decode().split(":")
        while True:
            async with self.database.reading() as connection:
                # The commit of a transaction that has an id makes Postgres flush what lies before it.
                if await connection.fetchval(
                    "SELECT pg_current_wal_flush_lsn() - '0/0' >= $1 OR txid_current() < 0", int(lsn)
                ):
                    xids = frozenset(int(xid) for xid in running.split(",") if xid)
                    return Range(int(oldest), int(upcoming), xids, int(lsn), None)
            await anyio.sleep(0.02)


def _without_last_ties(lines: list[bytes]) -> tuple[list[bytes], list[bytes]]:
    """Equal rows share an identity, so a copy could not go on from among them."""
    end = len(lines)
    while end and lines[end - 1].startswith(lines[-1][: lines[-1].index(b"\t") + 1]):
        end -= 1
    return lines[:end], lines[end:]


def _up_to(snapshot: Range, line: bytes) -> Range:
    return amend(snapshot, last=unescaped(line.partition(b"\t")[0]))
