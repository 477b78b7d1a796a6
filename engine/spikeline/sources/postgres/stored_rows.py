"""Looks up the rows that a source has stored, in its events and in the digests of those that have expired.

A reader remembers only its newest rows. When older ones are read again, as after a change of cursor or a reload of
the table, the events themselves are the record of what was stored. So this needs no state, and survives any crash.
"""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from spikeline.store.columnar.sql import quote
from spikeline.store.database import Store
from spikeline.store.jobs import Job
from spikeline.timeline import row_digests
from spikeline.timeline.profile import load_streams
from spikeline.timeline.relation import Relation, Snapshot, snapshot
from spikeline.timeline.row_digests import COLUMNS, DIGEST_TYPE

Row = dict[str, msgspec.Raw]

SEPARATOR, NULL = "\x01", "\x02"
"""A row's identity is the texts of its identifying columns, joined."""
IS_DIGEST = f"type = {quote(DIGEST_TYPE)}"

_NET_COUNT = "sum(CASE op WHEN 'delete' THEN -1 ELSE 1 END)"

decode_row = msgspec.json.Decoder(Row).decode


class Expired(NamedTuple):
    """What is left of a version whose event has expired."""

    columns: list[str]
    digest: int
    key: Row


Version = Row | Expired


class StoredEvents(NamedTuple):
    snapshot: Snapshot
    relation: Relation
    rows: str
    """A FROM and a WHERE clause for the changes to rows since the last truncate."""

    async def fetch(self, sql: str, *lists: Sequence[object]) -> list[tuple[Any, ...]]:
        """Each list is a parameter, as a JSON array. DuckDB takes a long list much faster as one text."""
        return await self.snapshot.fetch(sql, [msgspec.json.encode(values).decode() for values in lists])

    async def versions_at(self, seqs: Sequence[int]) -> dict[int, Version]:
        if not seqs:
            return {}
        found = await self.fetch(f"SELECT seq, {self.relation.payload}, {IS_DIGEST} {self.among(seqs)}", seqs)
        return {seq: _version(payload, is_digest) for seq, payload, is_digest in found}

    def among(self, seqs: Sequence[int]) -> str:
        """Like `rows`, for the events with these numbers, which must also be the parameter $1."""
        listed = """SELECT unnest(from_json($1, '["BIGINT"]'))"""
        return f"{self.rows} AND seq BETWEEN {min(seqs)} AND {max(seqs)} AND seq IN ({listed})"

    def with_identity(self, texts: list[str]) -> str:
        """A query for the events whose identity, made of these expressions, is in the JSON array $1."""
        identity = " || chr(1) || ".join(f"coalesce({text}, chr(2))" for text in texts) or "''"
        return f"""
            SELECT seq, op, type, {identity} AS identity {self.rows}
            AND {identity} IN (SELECT unnest(from_json($1, '["VARCHAR"]')))
        """


class StoredColumns(NamedTuple):
    first: set[str]
    """Those of the first stored row."""
    common: set[str]
    """Those that the last one has too."""
    events: int


@dataclass(frozen=True)
class StoredRows:
    store: Store
    source: Job

    @asynccontextmanager
    async def events(self) -> AsyncIterator[StoredEvents]:
        async with self.store.control() as connection:
            streams = await load_streams(connection, [self.source.name])
        stream = next(stream for stream in streams if stream.id == self.source.id)
        async with snapshot(self.store, [stream]) as events:
            [relation] = events.relations
            rows = f"FROM {relation.table} WHERE op IN ('upsert', 'insert', 'update', 'delete')"
            # Listed second, so that they cover whatever had expired before the events were listed.
            if digests := await row_digests.parts_of(self.store, stream.id):
                relation.files.parts[:0] = digests
                events = Snapshot(self.store, [relation])
                rows += f" AND (seq > {digests[-1].last_seq} OR {IS_DIGEST})"
            rows += f" AND seq > (SELECT coalesce(max(seq), 0) FROM {relation.table} WHERE op = 'truncate')"
            yield StoredEvents(events, relation, rows)

    async def columns(self) -> StoredColumns | None:
        """None if no row is stored."""
        async with self.events() as events:
            [(*ends, count)] = await events.fetch(
                f"SELECT min(seq), max(seq), count(*) {events.rows} AND op <> 'delete'"
            )
            if ends[0] is None:
                return None
            versions = await events.versions_at(ends)
        first, last = (
            set(version.columns if isinstance(version, Expired) else version)
            for version in map(versions.__getitem__, ends)
        )
        return StoredColumns(first, first & last, count)

    async def versions(
        self, keys: list[str], wanted: list[str], *, newest_only: bool
    ) -> dict[str, list[Version]]:
        """The stored versions of rows, by identity. With `newest_only`, a deleted row has none."""
        async with self.events() as events:
            found = events.with_identity([events.relation.text(name) for name in keys])
            query = f"SELECT identity, seq FROM ({found}) WHERE op <> 'delete'"
            if newest_only:
                query = (
                    f"SELECT identity, max(seq) FROM ({found}) GROUP BY 1 HAVING arg_max(op, seq) <> 'delete'"
                )
            places = await events.fetch(query, wanted)
            rows = await events.versions_at([seq for _, seq in places])
        versions = defaultdict(list)
        for identity, seq in places:
            versions[identity].append(rows[seq])
        return versions

    async def late_versions(self, cursor: str, values: list[str]) -> dict[str, Version]:
        """For each of these cursor values whose rows did not all come together: the one that came last."""
        async with self.events() as events:
            found = events.with_identity([events.relation.text(cursor)])
            places = await events.fetch(
                f"SELECT identity, max(seq) FROM ({found}) GROUP BY 1 HAVING max(seq) - min(seq) >= count(*)",
                values,
            )
            rows = await events.versions_at([seq for _, seq in places])
        return {value: rows[seq] for value, seq in places}

    async def copies(self, columns: list[str], initial: Mapping[str, str], wanted: list[str]) -> Counter[str]:
        """For a table with no key: how many rows with these values are stored and have not expired.

        `initial` has the text that stands in for a column in the rows that were stored before it was added.
        """
        async with self.events() as events:
            relation = events.relation
            texts = [
                f"CASE WHEN {relation.json(name)} IS NULL THEN {quote(initial[name])} ELSE {relation.text(name)} END"
                if initial.get(name, NULL) != NULL
                else relation.text(name)
                for name in columns
            ]
            counts = await events.fetch(
                f"SELECT identity, {_NET_COUNT} FROM ({events.with_identity(texts)}) WHERE NOT {IS_DIGEST} GROUP BY 1",
                wanted,
            )
        return Counter(dict(counts))

    async def expired_columns(self) -> list[list[str]]:
        """Each list of columns that some expired row had."""
        async with self.events() as events:
            columns = events.relation.text(COLUMNS)
            found = await events.fetch(f"SELECT DISTINCT {columns} {events.rows} AND {IS_DIGEST}")
        return [msgspec.json.decode(listed) for (listed,) in found]

    async def expired_copies(self, digests: list[int]) -> Counter[int]:
        async with self.events() as events:
            found = events.with_identity([events.relation.text(DIGEST_TYPE)])
            counts = await events.fetch(
                f"SELECT identity::BIGINT, {_NET_COUNT} FROM ({found}) GROUP BY 1", list(map(str, digests))
            )
        return Counter(dict(counts))

    async def has_expired(self) -> bool:
        """Whether it has had events, given that it has none now."""
        async with self.events() as events:
            return events.relation.last_seq > 0


def text_of(value: msgspec.Raw) -> str:
    """As `Relation.text` gives it."""
    data = bytes(value)
    if data.startswith(b'"'):
        return msgspec.json.decode(data, type=str)
    if data.startswith((b"[", b"{")):
        return msgspec.json.format(data, indent=-1).decode()
    return NULL if data == b"null" else data.decode()


def _version(payload: str, is_digest: bool) -> Version:
    row = decode_row(payload)
    if not is_digest:
        return row
    return Expired(msgspec.json.decode(row[COLUMNS]), int(bytes(row[DIGEST_TYPE])), row)
