"""Asks a table which of some keys it no longer has."""

from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing

from spikeline.core.errors import InvalidInput
from spikeline.postgres import Connection, finds_rows
from spikeline.sources.postgres.catalog import TableColumn
from spikeline.sources.postgres.database import BULK, Database
from spikeline.sources.postgres.payload import from_json_sql
from spikeline.sources.postgres.plan import Plan

Page = list[tuple[str, ...]]
"""Rows that begin with the text of each key column. Whatever follows is passed along."""
KnownKeys = Callable[[], AsyncGenerator[Page, None]]
"""Gives the keys that were delivered and not deleted. It may leave out those that it knows the table to have."""


async def missing_keys(
    database: Database, plan: Plan, known: KnownKeys, earlier: Iterable[Page] | None
) -> AsyncGenerator[Page, None]:
    """Those of the known keys that the table lacks, or only those among an earlier search's."""
    if earlier is not None:
        for page in earlier:
            yield await absent(database, plan, page)
        return
    async with aclosing(known()) as pages:
        async for page in pages:
            yield await absent(database, plan, page)


async def absent(database: Database, plan: Plan, page: Page) -> Page:
    """Keys are compared in their own types, so their spelling does not matter."""
    if not page:
        return []
    places = range(len(plan.keys))
    same = " AND ".join(
        f"{key.sql} = {_value(key, f'given.key{place}')}" for place, key in enumerate(plan.keys)
    )
    async with database.reading(BULK) as connection:
        # With OFFSET, each key is looked up in the index. A join could scan the table for each page.
        numbers = await connection.fetchval(
            f"""
            SELECT array_agg(number) FROM unnest({", ".join(f"${place + 1}::text[]" for place in places)})
                WITH ORDINALITY AS given({", ".join(f"key{place}" for place in places)}, number)
            WHERE NOT EXISTS (SELECT FROM {plan.table.sql} AS t WHERE {same} OFFSET 0)
            """,
            *([row[place] for row in page] for place in places),
        )
        if numbers:
            await require_all_rows_visible(connection, plan)
    return [page[number - 1] for number in numbers or ()]


async def require_all_rows_visible(connection: Connection, plan: Plan) -> None:
    if await finds_rows(connection, f"SELECT WHERE row_security_active({plan.table.oid}::oid)"):
        raise InvalidInput("Row-level security has begun to apply to the role.")


def _value(key: TableColumn, text: str) -> str:
    """A composite is given as JSON, and an array as JSON or in Postgres's own spelling."""
    if not (key.is_array or key.base == "record"):
        return f"{text}::{key.base_spelling}"
    if key.is_array:
        text = f"CASE WHEN {text} ~ '^([{{]|[[]-?[0-9]+:)' THEN to_json({text})::text ELSE {text} END"
    return from_json_sql(key, text)
