"""Replication's part in discovering, checking, changing and deleting a source."""

from contextlib import suppress
from typing import Any, NamedTuple

import anyio
import asyncpg

from spikeline.core.errors import InvalidInput, SpikelineError
from spikeline.postgres import Connection
from spikeline.secrets import explain
from spikeline.sources.feed import Feed
from spikeline.sources.postgres.catalog import Table
from spikeline.sources.postgres.config import PostgresConfig
from spikeline.sources.postgres.database import Database
from spikeline.sources.postgres.plan import Plan, plan_for
from spikeline.sources.postgres.replication import readiness
from spikeline.sources.postgres.replication.layout import TableLayout, layout_of
from spikeline.sources.postgres.replication.member_slot import MemberSlot
from spikeline.sources.postgres.replication.readiness import impossibility, obstacles
from spikeline.sources.postgres.replication.slot import Slot
from spikeline.store.jobs import Job

STATUS_SECONDS = 2
DROP_SECONDS = 30

_FAILURES = (SpikelineError, OSError, asyncpg.PostgresError, asyncpg.InterfaceError)
_SIDE_EFFECTS = (
    "makes a publication and a replication slot in this database. The slot holds WAL while Spikeline is off "
    "or the source is paused. Deleting the source drops both."
)


class Assessment(NamedTuple):
    plan: Plan
    """With the key that replication goes by."""
    lacking: list[str]
    warnings: list[str]


async def offer(connection: Connection, config: PostgresConfig, plan: Plan) -> str | None:
    """For discovery in cursor mode: what replication would add, and what it lacks."""
    if impossibility(connection, plan.table):
        return None
    layout = await layout_of(connection, plan)
    lacking = await obstacles(connection, layout, is_waived=False)
    readiness = f"It needs this first. {' '.join(lacking)}" if lacking else "The database is ready for it."
    offer = "mode: replication would show every change and delete as it commits."
    return f"{offer} It needs the consent of the database's owner: it {_SIDE_EFFECTS} {readiness}"


async def is_unfit(connection: Connection, config: PostgresConfig, table: Table) -> bool:
    if impossibility(connection, table):
        return True
    plan = plan_for(PostgresConfig(dsn=config.dsn), table)
    return await readiness.is_unfit(connection, await layout_of(connection, plan))


async def has_deletes(connection: Connection, table: Table) -> bool:
    family = "SELECT $1::oid UNION SELECT relid FROM pg_partition_tree($1::oid::regclass)"
    counted = f"SELECT sum(pg_stat_get_tuples_deleted(oid)) FROM ({family}) AS family(oid)"
    return bool(await connection.fetchval(counted, table.oid))


async def assess(
    connection: Connection,
    config: PostgresConfig,
    plan: Plan,
    slot: Slot | None = None,
    source: Job | None = None,
) -> Assessment:
    """A `source` that was declared before may have a `slot`."""
    if not config.timeline:
        raise InvalidInput(
            "timeline: false works only with mode: cursor. Set a short retention instead, such as 1h: "
            "events stay until the sinks have them."
        )
    if reason := impossibility(connection, plan.table):
        raise InvalidInput(reason)
    layout = await layout_of(connection, plan, source)
    state = await slot.state(connection) if slot else None
    lacking = await obstacles(connection, layout, is_waived=config.allow_unlimited_wal, slot=state)
    return Assessment(layout.plan, lacking, _warnings(layout))


def slot_of(database: Database, source: Job, position: dict[str, Any] | None) -> Slot:
    if source.group_uid:
        return MemberSlot(database, source.group_uid, source.id)
    return Slot(database, source.uid, (position or {}).get("slot"), is_shared=source.kind == "group")


async def retained_wal(slot: Slot) -> dict[str, Any]:
    """Nothing if the database does not answer soon, since a status has to."""
    if slot.database.config.replicates:
        with anyio.move_on_after(STATUS_SECONDS), suppress(*_FAILURES):
            async with slot.database.reading() as connection:
                if state := await slot.state(connection):
                    return {"slot": slot.name, **state.status}
    return {}


async def remove(slot: Slot) -> list[str]:
    try:
        if slot.database.config.replicates:
            # If a caller that gives up ended this, the slot would stay with nothing to read it.
            with anyio.fail_after(DROP_SECONDS, shield=True):
                await slot.drop()
    except _FAILURES as error:
        return [
            f"Its replication slot or publication could not be dropped, and a slot goes on holding WAL. "
            f"Run in the source's database: {slot.drop_sql} The cause: {explain(error)}"
        ]
    return []


async def give_way(slot: Slot, successor: Slot) -> list[str]:
    """Drops the slot, unless the new config reads the same one."""
    before, after = slot.database.config, successor.database.config
    if after.replicates == before.replicates and (
        after.dsn == before.dsn or await _is_same_database(slot, successor)
    ):
        return []
    return await remove(slot)


async def clear_up(database: Database, feed: Feed) -> None:
    """Before cursor mode runs: a crash may have come between a change of mode and `give_way`."""
    if "slot" in (feed.position or {}):
        await slot_of(database, feed.source, feed.position).drop()
        feed.report("starting", slot=None, retained_wal_bytes=None, wal_bytes_until_lost=None)


async def clear_up_group(slot: Slot) -> None:
    """Likewise, for a group that replicates none of its tables."""
    async with slot.database.reading() as connection:
        has_slot = await connection.fetchval(
            "SELECT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = $1)", slot.name
        )
    if has_slot:
        await slot.drop()


async def _is_same_database(slot: Slot, successor: Slot) -> bool:
    """Whether two addresses lead to one database. After a change of password the old one leads nowhere."""
    places = []
    for each in (successor, slot):
        with suppress(*_FAILURES):
            async with each.database.reading() as connection:
                places.append(
                    await connection.fetchval("SELECT current_database() || pg_postmaster_start_time()")
                )
    return places[0] == places[1] if len(places) == 2 else bool(await retained_wal(successor))


def _warnings(layout: TableLayout) -> list[str]:
    found = [f"Replication {_SIDE_EFFECTS}"]
    if not layout.has_old_rows:
        found.append(
            "Updates and deletes carry no old values but the key's. To have them all, at the cost of more WAL, "
            "set REPLICA IDENTITY FULL on the table and on any partitions."
        )
    return found
