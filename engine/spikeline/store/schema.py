"""Brings a store up to this release's schema, from the numbered files in migrations/."""

from importlib.resources import files

from spikeline.core.errors import SpikelineError
from spikeline.postgres import Connection, rows_affected
from spikeline.store import citus

MIN_POSTGRES_VERSION = 15


async def migrate(connection: Connection) -> None:
    scripts = {script.name: script for script in (files("spikeline.store") / "migrations").iterdir()}
    if connection.get_server_version().major < MIN_POSTGRES_VERSION:
        raise SpikelineError(f"The store must be Postgres {MIN_POSTGRES_VERSION} or later.")
    if connection.get_settings().server_encoding != "UTF8":
        raise SpikelineError("The store's database must have the UTF8 encoding. Create one that does.")
    # Each command opens the store, and the transaction below takes eleven round trips.
    if await _is_current(connection, set(scripts)):
        return
    async with connection.transaction():
        # Copies that start together take turns.
        await connection.execute("SELECT pg_advisory_xact_lock(hashtext('spikeline.migrations'))")
        await citus.prepare_for_migrations(connection)
        applied = await _applied(connection)
        if applied - scripts.keys():
            raise SpikelineError("The store was written by a newer Spikeline. Upgrade this one to open it.")
        for name in sorted(scripts.keys() - applied):
            await connection.execute(scripts[name].read_text(encoding="utf-8"))
            await connection.execute("INSERT INTO spikeline.migrations (name) VALUES ($1)", name)


async def _is_current(connection: Connection, names: set[str]) -> bool:
    exists = "SELECT FROM pg_tables WHERE schemaname = 'spikeline' AND tablename = 'migrations'"
    if not rows_affected(await connection.execute(exists)):
        return False
    return names == {row["name"] for row in await connection.fetch("SELECT name FROM spikeline.migrations")}


async def _applied(connection: Connection) -> set[str]:
    # Look before creating: IF NOT EXISTS would still ask for the privilege to create.
    if not await connection.fetchval("SELECT count(*) FROM pg_namespace WHERE nspname = 'spikeline'"):
        await connection.execute("CREATE SCHEMA spikeline")
    await connection.execute("CREATE TABLE IF NOT EXISTS spikeline.migrations (name text PRIMARY KEY)")
    return {row["name"] for row in await connection.fetch("SELECT name FROM spikeline.migrations")}
