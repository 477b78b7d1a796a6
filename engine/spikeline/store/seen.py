"""The last version stored of each identity. Callers hold the log's lock, so nobody else adds one meanwhile.

Identities are stored as hashes, and lie all over the index. In order, a batch visits each of its pages once.
"""

from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from operator import attrgetter
from typing import Protocol, TypeVar

from spikeline.postgres import Connection
from spikeline.store.version_lookup import ROWS_SQL, packed, versions_of

RETRY_PERIOD = timedelta(days=3)
"""As long as the most persistent of the well-known senders keep trying."""
_OR_REPLACE = "ON CONFLICT (source_id, identity) DO UPDATE SET version = excluded.version, seen_at = now()"


class Identified(Protocol):
    @property
    def identity(self) -> str | None: ...

    @property
    def version(self) -> int: ...


Event = TypeVar("Event", bound=Identified)

_IDENTITY, _IDENTITY_AND_VERSION = attrgetter("identity"), attrgetter("identity", "version")


async def without_repeats(connection: Connection, source_id: int, events: Sequence[Event]) -> list[Event]:
    """The events whose version is not the last one of their identity. They are recorded as seen."""
    identified = list(filter(_IDENTITY, events))
    if not identified:
        return list(events)
    latest: dict[str, int] = dict(map(_IDENTITY_AND_VERSION, identified))
    # Most batches are all new. To try that costs half as much as to look first.
    if len(latest) == len(identified) and await connection.fetchval(
        "SELECT spikeline.add_if_all_unseen($1, $2, $3::text::bigint[])", source_id, *packed(latest)
    ):
        return list(events)
    stored = await _versions(connection, source_id, latest)
    changed: dict[str, int] = {}
    fresh = []
    for event in events:
        if identity := event.identity:
            if changed.get(identity, stored.get(identity)) == event.version:
                continue
            changed[identity] = event.version
        fresh.append(event)
    if changed:
        await _insert(connection, source_id, changed, may_exist=not stored.keys().isdisjoint(changed))
    return fresh


async def _versions(connection: Connection, source_id: int, identities: Iterable[str]) -> dict[str, int]:
    """Those of the identities that have one."""
    query = "SELECT version FROM spikeline.seen WHERE source_id = $1 AND identity = given.hash"
    return await versions_of(connection, source_id, identities, query)


async def past_retrying(connection: Connection, source_id: int, identities: Iterable[str]) -> set[str]:
    """Those of the identities that were stored so long ago that no sender would still be trying."""
    query = f"""
        SELECT version FROM spikeline.seen WHERE source_id = $1 AND identity = given.hash
        AND seen_at + interval '{RETRY_PERIOD.total_seconds()} s' < now()
    """
    return set(await versions_of(connection, source_id, identities, query))


async def renew(connection: Connection, source_id: int, identities: Sequence[str]) -> None:
    """Has identities that guard against resends count as stored just now."""
    if identities:
        await _insert(connection, source_id, dict.fromkeys(identities, 0), may_exist=True)


async def _insert(
    connection: Connection, source_id: int, versions: Mapping[str, int], *, may_exist: bool
) -> None:
    # Looking for a conflict costs half as much again, so it is left out where there can be none.
    await connection.execute(
        f"""
        INSERT INTO spikeline.seen (source_id, identity, version) {ROWS_SQL} {_OR_REPLACE if may_exist else ""}
        """,
        *(source_id, *packed(versions)),
    )


async def expire(connection: Connection, source_id: int, age: timedelta) -> None:
    """Deletes the identities that only guard against resends, once they are this old."""
    await connection.execute(
        "DELETE FROM spikeline.seen WHERE source_id = $1 AND version = 0 AND seen_at < now() - $2::interval",
        *(source_id, age),
    )


async def delete_all(connection: Connection, source_id: int) -> None:
    await connection.execute("DELETE FROM spikeline.seen WHERE source_id = $1", source_id)
