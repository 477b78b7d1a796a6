"""Which transactions may still commit a row behind those already read. Any role can ask."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from spikeline.postgres import Connection, catalog_rows
from spikeline.postgres.sql import literal, text_array
from spikeline.sources.postgres.catalog import Table, TableColumn
from spikeline.sources.postgres.database import BULK, QUICK
from spikeline.sources.postgres.plan import Plan
from spikeline.sources.postgres.position import PREPARED

OVERLAP_SECONDS = 5

_REPLAYED = "replayed before "
_READERS = text_array([QUICK.application_name, BULK.application_name])

# now() is fixed before a transaction has an id, so virtual ids count. Autovacuum has no user.
_VIRTUAL = f"""
    SELECT virtualxid FROM pg_locks LEFT JOIN pg_stat_activity AS session USING (pid)
    WHERE locktype = 'virtualxid' AND virtualxid = virtualtransaction AND pid <> pg_backend_pid()
      AND (session.pid IS NULL OR (datname = current_database() AND usesysid IS NOT NULL AND NOT (
          usename = session_user AND application_name = ANY({_READERS})
      )))
"""


@dataclass(frozen=True)
class CursorWriters:
    """How cursor values come about, which decides what can be promised."""

    on_standby: bool
    has_update_trigger: bool
    disorder_reason: str | None
    """Why a row may commit below the floors, if it may."""

    def guarantee(self, plan: Plan, *, misses_old_rows: bool = False) -> str:
        table = plan.table
        if table.hides_rows:
            return "best effort: row-level security applies to the role, so rows that no policy shows are not read."
        deletes = "Deletes are found within minutes."
        if not plan.keys:
            deletes += " With no key, a changed row is a new row, and its old version is then deleted."
        if plan.cursor is None:
            return (
                "snapshots: the table has no cursor, so after a write all its rows are compared with those last "
                f"read. Each new or changed row is stored once. {deletes}"
            )
        if misses_old_rows:
            return (
                "best effort: the role may read only some columns, and the oldest rows were copied without "
                "fingerprints, so a change among them that leaves the cursor alone is missed. Grant SELECT on the "
                "table."
            )
        if not table.shows_writers:
            cause = "the role may read only some columns" if table.is_stored else f"this is a {table.kind}"
            return (
                f"best effort: {cause}, so a row that is written far behind the cursor, such as a backdated one, is "
                f"found only by comparing all rows, which can be slow. {deletes}"
            )
        if self.disorder_reason:
            return (
                f"best effort: {self.disorder_reason}. Each new or changed row is stored once, but one that lands "
                f"behind the cursor can come minutes late. {deletes}"
            )
        return (
            "exact: each new or changed row that a poll can see is stored once, however late it commits. One that is "
            f"written behind the cursor, such as a backdated row, can come minutes late. {deletes}"
        )

    async def open_transactions(self, connection: Connection, known: Iterable[str]) -> set[str]:
        """A name for each. Where they cannot all be seen, stand-ins hold the low-water mark back."""
        if self.on_standby:
            return await _being_replayed(connection, known)
        # The prepared ones come second, because a transaction is listed there before it gives up its virtual id.
        prepared = (
            f"SELECT '{PREPARED}' || transaction FROM pg_prepared_xacts WHERE database = current_database()"
        )
        return {
            row["virtualxid"] for row in await catalog_rows(connection, f"{_VIRTUAL} UNION ALL {prepared}")
        }

    def overlaps(self) -> set[str]:
        """Two staggered stand-ins for transactions, so that one always reaches OVERLAP_SECONDS back."""
        period = int(time.time() / OVERLAP_SECONDS)
        return {f"overlap {period}", f"overlap {period + 1}"} if self.disorder_reason else set()


async def writers_of(connection: Connection, table: Table, cursor: TableColumn) -> CursorWriters:
    oid, column = f"{table.oid}::oid", literal(cursor.name)
    [row] = await catalog_rows(
        connection,
        f"""
        SELECT pg_is_in_recovery(),
            EXISTS (  -- 19 is ROW | BEFORE | UPDATE.
                SELECT FROM pg_trigger JOIN pg_proc ON pg_proc.oid = tgfoid
                WHERE tgrelid = {oid} AND tgtype & 19 = 19 AND tgenabled <> 'D'
                  AND strpos(lower(prosrc || encode(tgargs, 'escape')), lower({column})) > 0
            ) AS has_trigger,
            EXISTS (
                SELECT FROM pg_sequence WHERE seqcache > 1 AND seqrelid IN (
                    SELECT objid FROM pg_depend JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid)
                    WHERE refobjid = {oid} AND attname = {column}
                    UNION ALL
                    SELECT refobjid FROM pg_depend JOIN pg_attrdef ON pg_attrdef.oid = objid
                    JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
                    WHERE adrelid = {oid} AND attname = {column}
                )
            ) AS is_cached
        """,
    )
    on_standby, has_trigger, is_cached = row.values()
    disorder_reason = None
    if on_standby:
        disorder_reason = (
            "this is a standby, which cannot see all the transactions that are open on its primary"
        )
    elif is_cached:
        disorder_reason = (
            f"the sequence behind '{cursor.name}' caches values, so sessions use them out of order"
        )
    elif cursor.name and not (cursor.is_serial or cursor.is_stamped or has_trigger):
        disorder_reason = (
            f"no default or trigger sets '{cursor.name}', so its values may come from outside the database"
        )
    return CursorWriters(on_standby, has_trigger, disorder_reason)


async def _being_replayed(connection: Connection, known: Iterable[str]) -> set[str]:
    """A standby knows only the range of ids that are still running. Each name stands for all below one id."""
    oldest, upcoming, _ = (await connection.fetchval("SELECT txid_current_snapshot()::text")).split(":")
    ends = {int(name.removeprefix(_REPLAYED)) for name in known if name.startswith(_REPLAYED)}
    return {f"{_REPLAYED}{end}" for end in (*ends, int(upcoming)) if end > int(oldest)}
