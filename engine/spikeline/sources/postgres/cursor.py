"""Queries along the cursor column. Values travel as text, and are compared in the column's own type."""

from dataclasses import dataclass

from spikeline.postgres import Connection
from spikeline.postgres.sql import literal
from spikeline.sources.postgres.catalog import INTEGER_TYPES, TableColumn
from spikeline.sources.postgres.plan import Plan
from spikeline.sources.postgres.position import Mark, Position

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


@dataclass(frozen=True)
class Probe:
    """What one look at the two ends of the table shows."""

    highest: str | None
    """The highest cursor value that is not in the future."""
    lowest: str | None
    first_row: str | None
    """A hash of the row with the lowest value."""
    has_strays: bool
    """Whether any row's cursor is NULL or in the future."""
    is_ahead: bool
    is_behind: bool
    """These two compare `highest` with the position's `top`."""
    has_fallen: bool
    """Whether `highest` is lower than at the last poll."""
    starts_no_later: bool
    storage: str | None
    """Changes when the table is truncated, replaced or rewritten."""
    writes: str
    """Changes after each write to the table, if some seconds late."""


@dataclass(frozen=True)
class Cursor:
    plan: Plan
    column: TableColumn

    @property
    def type(self) -> str:
        """A name that stays the same for as long as values keep their text and their order."""
        if self.column.base in INTEGER_TYPES:
            return "integer"
        return "text" if self.column.category == "S" else self.column.base

    def compare(self, operator: str, value: str | None) -> str:
        """A condition on the cursor, which any value meets when there is none to compare with."""
        sql = self.column.sql
        return f"{sql} IS NOT NULL" if value is None else f"{sql} {operator} {literal(value)}"

    def between(self, start: Mark, end: Mark, *, with_start: bool) -> str:
        return f"{self.compare('>=' if with_start else '>', start.value)} AND {self.compare('<=', end.value)}"

    def strays(self, top: Mark) -> str:
        return self.compare(">", top.value) + (f" OR {self.column.sql} IS NULL" * self.column.nullable)

    def rows(self, condition: str, direction: str = "ASC") -> str:
        columns = ", ".join(column.sql for column in self.plan.columns)
        return f"SELECT {columns} {self._where(condition)} ORDER BY {self.column.sql} {direction}"

    async def reach(self, connection: Connection, condition: str, rows: int) -> tuple[str | None, int]:
        """The cursor value at which so many rows end, and their number, which is less if they run out."""
        value = self.column.sql
        row = await connection.fetchrow(
            f"SELECT {value}::text, count(*) OVER () "
            f"FROM (SELECT {value} {self._where(condition)} ORDER BY 1 LIMIT {rows:d}) AS t "
            f"ORDER BY {value} DESC LIMIT 1"
        )
        return (row[0], row[1]) if row else (None, 0)

    async def probe(self, connection: Connection, position: Position) -> Probe:
        value, table = self.column.sql, self.plan.table
        present = f"{value} {_PRESENT.get(self.column.base, 'IS NOT NULL')}"
        known = f"{value} IS NOT NULL"
        whole_row = f"ROW({', '.join(column.sql for column in self.plan.columns)})::text"
        # A clock does not start again, so only other cursors need their first row watched.
        first = f"{self.rows('false' if self.column.is_time else known)} LIMIT 1"
        # NULL sorts last, so the very last row is a stray if any is.
        last = f"SELECT ({present}) IS NOT TRUE {self._where('true')} ORDER BY {value} DESC LIMIT 1"
        row = await connection.fetchrow(
            f"""
            {_FAMILY.format(oid=table.oid)}
            SELECT high.value, low.value, low.hash, coalesce(({last}), false), coalesce(is_ahead, false),
                coalesce(is_behind, false), coalesce(has_fallen, false), coalesce(starts_no_later, false),
                (SELECT sum(pg_relation_filenode(oid)::bigint)::text FROM family),
                CASE WHEN {table.is_stored} AND current_setting('track_counts')::bool AND NOT pg_is_in_recovery()
                     THEN (SELECT sum(pg_stat_get_tuples_inserted(oid) + pg_stat_get_tuples_updated(oid))::text
                           FROM family)
                     ELSE txid_current_snapshot()::text END
            FROM (SELECT) AS always
            LEFT JOIN (
                SELECT {value}::text AS value, {self.compare(">", position.top.value)} AS is_ahead,
                       NOT {self.compare(">=", position.top.value)} AS is_behind,
                       NOT {self.compare(">=", position.highest)} AS has_fallen
                FROM (SELECT {value} {self._where(present)} ORDER BY 1 DESC LIMIT 1) AS t
            ) AS high ON true
            LEFT JOIN (
                SELECT {value}::text AS value, hashtextextended({whole_row}, 0)::text AS hash,
                       {self.compare("<=", position.lowest)} AS starts_no_later
                FROM ({first}) AS t
            ) AS low ON true
            """
        )
        assert row is not None
        return Probe(*row)

    def _where(self, condition: str) -> str:
        return f"FROM {self.plan.table.sql} AS t WHERE {condition}"
