"""Asks a table whether it holds some rows as the sink would write them."""

from collections.abc import Set
from dataclasses import dataclass
from typing import NamedTuple

import asyncpg

from spikeline.postgres.sql import identifier
from spikeline.sinks.batch import RowForm, RowRun, array_literal
from spikeline.sinks.tables import row_loop, statements
from spikeline.sinks.tables.destination import Destination
from spikeline.sinks.tables.target import Target
from spikeline.writer.copy import Rows

# They follow the source's options, so an old event may give other values now than it did.
_DERIVED = {"key", "type", "severity", "text", "labels"}


class Compared(NamedTuple):
    line: bytes
    identity: int
    """A hash of its key, or of all its values if it has none."""
    differs: bool


@dataclass(frozen=True)
class Differences:
    target: Target
    destination: Destination
    source_columns: Set[str]
    dead_keys: Set[int]
    """A dead letter is known to be missing."""
    allows_missing: bool = False
    identifying: Set[str] | None = None
    """For rows with no key that may be deleted: the columns that a row and its delete are sure to share."""

    async def compare(self, run: RowRun, *, looks: bool = True) -> list[Compared]:
        """Leaves out rows that cannot be judged. A delete never differs, and nor does any row without `looks`."""
        form = run.form
        if form.action not in ("insert", "update", "delete") or not self._identifying(form):
            return []
        if self.dead_keys:
            hashes = run.key_hashes(self.destination.keys)
            lines = [line for line, key in zip(run.lines, hashes, strict=True) if key not in self.dead_keys]
            run = RowRun(form, Rows(b"\n".join([*lines, b""]), len(lines)))
        return await self._narrowing(run, looks and form.action != "delete")

    async def _narrowing(self, run: RowRun, looks: bool) -> list[Compared]:
        """A value that does not fit its column fails the query, which is then tried on each half."""
        form, fields = run.form, run.fields()
        if not run.rows.count:
            return []
        arrays = (array_literal(fields[index :: form.width]) for index in range(form.width))
        async with self.target.transaction(keep=False) as connection:
            try:
                found = await connection.fetch(self._sql(form, looks), *arrays)
                return [Compared(run.lines[n], identity, differs) for n, identity, differs in found]
            except asyncpg.PostgresError as error:
                if not row_loop.is_row_error(str(error.sqlstate), str(error)):
                    raise
        if run.rows.count > 1:
            halves = run.cut((run.rows.count + 1) // 2)
            return [row for half in halves for row in await self._narrowing(half, looks)]
        # It became a dead letter. Those with no key are allowed for by their number.
        is_counted = looks and not statements.is_keyed(self.destination, form)
        return [Compared(run.lines[0], hash(run.lines[0]), True)] if is_counted else []

    def _identifying(self, form: RowForm) -> list[str]:
        destination = self.destination
        if statements.is_keyed(destination, form):
            # Another input may have replaced or deleted the row.
            return [] if destination.merges_inputs else destination.keys
        may_be_dropped = destination.on_conflict == "ignore" and destination.table.unique_keys
        if may_be_dropped or destination.table.rewrites_rows:
            return []
        return [name for name in self._stable(form) if self.identifying is None or name in self.identifying]

    def _stable(self, form: RowForm) -> list[str]:
        return [name for name in form.columns if name not in _DERIVED - self.source_columns]

    def _sql(self, form: RowForm, looks: bool) -> str:
        _, identity = statements.row_texts(self.destination, form, self._identifying(form))
        differs = self._differs_sql(form) if looks else "false"
        # In lower case, since a key may ignore case. Two keys with one identity can only hide a difference.
        return f"""
            WITH incoming AS (
                SELECT row_number() OVER () - 1 AS n, * FROM ({statements.from_arrays(self.destination, form)}) AS rows
            ) SELECT n, hashtextextended(lower({identity}), 0), {differs} FROM incoming ORDER BY n
        """

    def _differs_sql(self, form: RowForm) -> str:
        destination, table = self.destination, self.destination.table
        rows = f"FROM {table.place.sql} AS stored"
        if not statements.is_keyed(destination, form):
            stored, given = statements.row_texts(destination, form, self._stable(form))
            return f"n NOT IN (SELECT n FROM incoming WHERE {given} IN (SELECT {stored} {rows}))"
        same_key = " AND ".join(
            f"stored.{identifier(name)} = {statements.as_stored(destination, form, name)}"
            for name in destination.keys
        )
        has_last_values = destination.on_conflict == "update" and not table.rewrites_rows
        values = [name for name in self._stable(form) if has_last_values and name not in destination.keys]
        stored, given = statements.row_texts(destination, form, values)
        return f"coalesce((SELECT {stored} <> {given} {rows} WHERE {same_key} LIMIT 1), {not self.allows_missing})"
