"""Follows a table that was renamed, since the ledger and the claims on keys know a table by its name."""

import msgspec
from msgspec.structs import replace

from spikeline.postgres import Connection, catalog_rows
from spikeline.postgres.sql import literal
from spikeline.sinks.completeness import key_owners
from spikeline.sinks.delivery import ledger
from spikeline.sinks.progress import Progress
from spikeline.sinks.tables.destination import Destination


async def follow_rename(connection: Connection, destination: Destination, own: Progress) -> Progress:
    """Puts the table's present name in each sink's progress that has a former one. Returns this sink's."""
    table = destination.table
    if not destination.ledger:
        return own
    # After a restore, a table's number may have gone to another. That one's name then still exists.
    renamed = await catalog_rows(
        connection,
        f"""
        SELECT sink, progress FROM {destination.ledger},
            json_to_record(json_strip_nulls(progress) -> 'table') AS was(name text, oid bigint)
        WHERE was.oid = {table.oid} AND was.name <> {literal(table.full_name)}
          AND CASE WHEN starts_with(was.name, {literal(f'{table.database} "')})
                   THEN to_regclass(substr(was.name, {len(table.database) + 2})) IS NULL END
        FOR UPDATE
        """,
    )
    for row in renamed:
        progress = msgspec.convert(row["progress"], Progress)
        assert progress.table
        if progress.table.is_shared:
            await key_owners.move_claims(connection, destination, progress.table.name)
        progress = replace(progress, table=replace(progress.table, name=table.full_name))
        await ledger.save(connection, destination.ledger, row["sink"], progress)
        if own.table and own.table.oid == table.oid:
            own = replace(own, table=replace(own.table, name=table.full_name))
    return own
