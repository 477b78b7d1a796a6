"""Queries along the cursor column. Values travel as text, and are compared in the column's own type."""

import re
import time
from dataclasses import dataclass
from typing import Any

import msgspec

from spikeline.postgres import Connection, finds_rows
from spikeline.postgres.sql import identifier, literal
from spikeline.sources.postgres.catalog import INTEGER_TYPES, TableColumn
from spikeline.sources.postgres.plan import Plan
from spikeline.sources.postgres.position import Ends, Position, Watermark

COUNTED_ROWS = 20_000
SAMPLED_ROWS = 1_000
"""A count from so many is within a tenth of the truth."""
MAX_SAMPLED_SHARE = 0.02
UNCOUNTED_SECONDS = 60

# A column with no zone may hold UTC or the server's local time, so only what is past in both is past.
_WALL_CLOCK = "least(localtimestamp, now() AT TIME ZONE current_setting('spikeline.usual_zone'))"
_PRESENT = {
    "timestamptz": "<= now()",
    "timestamp": f"<= {_WALL_CLOCK}",
    "date": f"<= {_WALL_CLOCK}::date",
    "float4": "< 'Infinity'",
    "float8": "< 'Infinity'",
    "numeric": "< 1e1000",
}
_FAMILY = """
    WITH RECURSIVE family AS (
        SELECT {oid}::oid AS oid UNION ALL SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = oid
    )
"""
_WRITES = "pg_stat_get_tuples_inserted(oid) + pg_stat_get_tuples_updated(oid)"
# A HOT update is one that changed no indexed column.
_REMOVALS = (
    "pg_stat_get_tuples_deleted(oid) + pg_stat_get_tuples_updated(oid) - pg_stat_get_tuples_hot_updated(oid)"
)
_KEYLESS_REMOVALS = "pg_stat_get_tuples_deleted(oid) + pg_stat_get_tuples_updated(oid)"


class _NoColumn(TableColumn):
    """Stands in where a table has no cursor. Rows whose cursor is NULL are compared whole, so then all are."""

    @property
    def sql(self) -> str:
        return "NULL::int"


_NO_COLUMN = _NoColumn("", "integer", "int4", "integer", "N", False, True, True, False, None, "")


@dataclass(frozen=True)
class Probe:
    """What one look at the two ends of the table shows."""

    ends: Ends
    has_unordered: bool
    """Whether any row's cursor is NULL or in the future."""
    is_ahead: bool
    is_behind: bool
    """These two compare the highest value with the high watermark."""
    ends_among_finalized: bool
    has_reached_former_end: bool
    """Whether a table that was emptied again has a value as high as it had."""
    starts_no_later: bool
    """Whether the lowest value is at or below that of the last poll."""
    former_last_row: str | None
    """A hash of the row that now has the last poll's highest value."""
    writes: str
    """Changes after each write to the table, if some seconds late."""
    removals: str
    """Likewise after a delete, and after an update that may have changed a key."""
    tables: list[int]
    """The table and its partitions."""
    is_altered: bool
    """Whether the columns have changed since the table was described."""
    oldest_xid: int
    next_xid: int
    """The oldest transaction that was still running on the server, and the first that had not begun."""

    @property
    def is_empty(self) -> bool:
        return self.ends.highest is None and not self.has_unordered

    def shows_other_rows(self, before: Ends) -> bool:
        """Whether both ends hold other rows than before, in a way that updates and deletes do not explain."""
        now = self.ends
        has_new_first = self.starts_no_later and before.first_row not in (None, now.first_row)
        has_new_last = self.former_last_row != before.last_row
        return has_new_first and has_new_last and (self.ends_among_finalized or now.storage != before.storage)


@dataclass(frozen=True)
class Cursor:
    plan: Plan

    @property
    def column(self) -> TableColumn:
        return self.plan.cursor or _NO_COLUMN

    @property
    def type(self) -> str:
        """A name that stays the same for as long as values keep their text and their order."""
        if self.column.base in INTEGER_TYPES:
            return "integer"
        return "text" if self.column.category == "S" else self.column.base

    @property
    def origin(self) -> list[str]:
        table = self.plan.table
        return [table.database, table.schema, table.name, self.column.name]

    def compare(self, operator: str, value: str | None) -> str:
        """A condition on the cursor, which any value meets when there is none to compare with."""
        sql = self.column.sql
        return f"{sql} IS NOT NULL" if value is None else f"{sql} {operator} {literal(value)}"

    def above(self, start: str | None, end: str | None, *, with_start: bool = False) -> str:
        return f"{self.compare('>=' if with_start else '>', start)} AND {self.compare('<=', end)}"

    def unread(self, saved_position: dict[str, Any]) -> str:
        """A condition that only rows meet which a reader at this position has yet to deliver, and will."""
        if not self.plan.cursor or saved_position.get("origin") != self.origin:
            return "false"
        position = msgspec.convert(saved_position, Position)
        reached = (position.pending or position.high_watermark).value
        if (
            reached is None
            or position.is_rereading
            or position.has_unordered
            or position.cursor_type != self.type
        ):
            return "false"
        return f"{self.compare('>', reached)} AND {self._present}"

    def reached(self, top: Watermark) -> str:
        """A condition for all rows but those that lie ahead."""
        return f"({self.compare('>', top.value)} AND {self._present}) IS NOT TRUE"

    def unordered(self, top: Watermark) -> str:
        above = self.compare(">", top.value)
        return f"{above} OR {self.column.sql} IS NULL" if self.column.nullable else above

    def rows(self, condition: str, direction: str = "ASC") -> str:
        return f"{self.plan.rows_sql} WHERE {condition} ORDER BY {self.column.sql} {direction}"

    async def reach(self, connection: Connection, condition: str, rows: int) -> tuple[str | None, int]:
        """The cursor value at which so many rows end, and their number, which is less if they run out."""
        value = self.column.sql
        ordered = f"SELECT {value} {self._where(condition)} ORDER BY 1"
        query = (
            f"SELECT {value}::text, count(*) OVER () FROM ({ordered} LIMIT {rows:d}) AS t "
            f"ORDER BY {value} DESC LIMIT 1"
        )
        if self.column.indexed:  # Where the rows do not run out, stepping over them is much cheaper.
            stepping = f"SELECT {value}::text, {rows:d} FROM ({ordered} OFFSET {rows - 1:d} LIMIT 1) AS t"
            query = f"{stepping} UNION ALL ({query}) LIMIT 1"
        row = await connection.fetchrow(query)
        return (row[0], row[1]) if row else (None, 0)

    async def steps(
        self, connection: Connection, start: str | None, end: str, rows: int, most: int
    ) -> list[str]:
        """The values between two others at which each further so many rows end."""
        value = self.column.sql

        def step(condition: str) -> str:
            within = self._where(f"{condition} AND {self.compare('<', end)}")
            return f"(SELECT {value} {within} ORDER BY 1 OFFSET {rows - 1:d} LIMIT 1)"

        found = await connection.fetch(
            f"""
            WITH RECURSIVE steps(value) AS (
                {step(self.compare(">", start))}
                UNION ALL SELECT next.* FROM steps, LATERAL {step(f"{value} > steps.value")} AS next
            ) SELECT value::text FROM steps LIMIT {most:d}
            """
        )
        return [row[0] for row in found]

    async def short_of(self, connection: Connection, condition: str, rows: int, direction: str) -> str | None:
        """The highest value below that of the row which comes after so many, if there is such a row."""
        value, where = self.column.sql, self._where(condition)
        short: str | None = await connection.fetchval(
            f"SELECT {value}::text {where} "
            f"AND {value} < (SELECT {value} {where} ORDER BY 1 {direction} OFFSET {rows:d} LIMIT 1) "
            f"ORDER BY {value} DESC LIMIT 1"
        )
        return short

    async def has_more_than(self, connection: Connection, rows: int, value: str) -> bool:
        return await finds_rows(
            connection, f"SELECT {self._where(self.compare('=', value))} OFFSET {rows:d} LIMIT 1"
        )

    async def near_top(self, connection: Connection, condition: str, rows: int) -> str | None:
        """A value with about so many rows above it, from a sample. With no index, `short_of` would sort them all."""
        value = self.column.sql
        sampled = min(SAMPLED_ROWS, round(rows * MAX_SAMPLED_SHARE))
        sample = f"{self.plan.table.sql} AS t TABLESAMPLE BERNOULLI ({100 * sampled / rows:f})"
        near: str | None = await connection.fetchval(
            f"""
            WITH sample AS (SELECT {value} FROM {sample} WHERE {condition})
            SELECT {value}::text FROM sample AS t
            WHERE {value} < (SELECT {value} FROM sample AS t ORDER BY 1 DESC OFFSET {sampled} LIMIT 1)
            ORDER BY {value} DESC LIMIT 1
            """
        )
        return near

    async def rows_above(self, connection: Connection, value: str | None) -> int:
        """How many rows lie between a value and the present. A large number is the planner's estimate."""
        rows = "SELECT " + self._where(f"{self.compare('>', value)} AND {self._present}")
        order = f"ORDER BY {self.column.sql}" if self.column.indexed else ""
        count: int = await connection.fetchval(
            f"SELECT count(*) FROM ({rows} {order} LIMIT {COUNTED_ROWS}) AS t"
        )
        if count < COUNTED_ROWS:
            return count
        estimate = re.search(r"rows=(\d+)", await connection.fetchval(f"EXPLAIN {rows}"))
        return max(count, int(estimate[1]) if estimate else 0)

    async def probe(self, connection: Connection, position: Position) -> Probe:
        value, table, before = self.column.sql, self.plan.table, position.ends
        present = self._present
        # NULL sorts last, so the very last row is unordered if any is.
        last = f"SELECT ({present}) IS NOT TRUE {self._where('true')} ORDER BY {value} DESC LIMIT 1"
        counts_rows = self.column.is_serial or (self.plan.keys == [self.column] and not self.column.is_time)
        highest = f"{self.rows(present, 'DESC')} LIMIT 1"
        # With no index, a scan is quicker without a sort.
        if not self.column.indexed and self.column.is_time and not counts_rows:
            last = f"SELECT true {self._where(f'({present}) IS NOT TRUE')} LIMIT 1"
            greatest = f"max({value}) AS {identifier(self.column.name)}"
            highest = f"SELECT {greatest} {self._where(present)} HAVING count(*) > 0"
        whole_row = f"ROW({', '.join(column.sql for column in self.plan.columns)})::text"
        row_hash = f"hashtextextended({whole_row}, 0)::text" if counts_rows else "NULL"
        removals = _REMOVALS if self.plan.keys else _KEYLESS_REMOVALS
        former_last = f"{counts_rows} AND {self.compare('=', before.highest)}"
        row = await connection.fetchrow(
            f"""
            {_FAMILY.format(oid=table.oid)}
            SELECT high.value AS highest, low.value AS lowest, low.hash AS first_row, high.hash AS last_row,
                (SELECT sum(pg_relation_filenode(oid)::bigint)::text FROM family) AS storage,
                ({last}) IS TRUE AS has_unordered,
                is_ahead IS TRUE AS is_ahead,
                is_behind IS TRUE AS is_behind,
                is_finalized IS TRUE AS ends_among_finalized,
                has_reached IS TRUE AS has_reached_former_end,
                ARRAY(SELECT oid FROM family ORDER BY 1) AS tables,  -- For bigint[], asyncpg would ask the catalog.
                NOT EXISTS ({table.unaltered_sql}) AS is_altered,
                txid_snapshot_xmin(txid_current_snapshot()) AS oldest_xid,
                txid_snapshot_xmax(txid_current_snapshot()) AS next_xid,
                starts_no_later IS TRUE AS starts_no_later,
                (SELECT {row_hash} {self._where(former_last)} LIMIT 1) AS former_last_row,
                {self._counter(_WRITES)} AS writes, {self._counter(removals)} AS removals
            FROM (SELECT) AS always
            LEFT JOIN (
                SELECT {value}::text AS value, {row_hash} AS hash,
                       {self.compare(">", position.high_watermark.value)} AS is_ahead,
                       NOT {self.compare(">=", position.high_watermark.value)} AS is_behind,
                       {self.compare(">=", position.rereading_up_to)} AS has_reached,
                       NOT {self.compare(">", position.finalized_up_to.value)} AS is_finalized
                FROM ({highest}) AS t
            ) AS high ON true
            LEFT JOIN (
                SELECT {value}::text AS value, {row_hash} AS hash,
                       {self.compare("<=", before.lowest)} AS starts_no_later
                FROM ({self.rows(str(counts_rows))} LIMIT 1) AS t
            ) AS low ON true
            """
        )
        assert row is not None
        found = dict(row)
        ends = Ends(**{name: found.pop(name) for name in Ends.__struct_fields__})
        # Rows can also appear with no write: in a table that is swapped or attached, or as row security ends.
        found["writes"] += f" {ends.storage} {table.hides_rows}"
        # A crash resets the counters.
        found["removals"] += f" {ends.storage} {table.server_start}"
        if not table.is_stored:  # Rows can leave a view as time passes, and a foreign table unseen.
            found["removals"] += f" {time.time() // UNCOUNTED_SECONDS}"
        return Probe(ends, **found)

    def _counter(self, of_table: str) -> str:
        """Where the server keeps no counts for the table, any transaction may have written to it."""
        return f"""
            CASE WHEN {self.plan.table.is_stored} AND current_setting('track_counts')::bool AND NOT pg_is_in_recovery()
                 THEN (SELECT sum({of_table})::text FROM family) ELSE txid_current_snapshot()::text END
        """

    @property
    def _present(self) -> str:
        return f"{self.column.sql} {_PRESENT.get(self.column.base, 'IS NOT NULL')}"

    def _where(self, condition: str) -> str:
        return f"FROM {self.plan.table.sql} AS t WHERE {condition}"
