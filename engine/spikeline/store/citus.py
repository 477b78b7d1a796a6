"""Spreads the events over the nodes of a Citus cluster, by key. Every other table stays on the coordinator."""

from spikeline.postgres import Connection

IS_CITUS_SQL = "to_regclass('pg_catalog.pg_dist_partition') IS NOT NULL"

# What queries over the events call, and so every node must have.
_FUNCTIONS = ("spikeline.describe(json)", "spikeline.clip(text, int)")


async def keep_new_objects_local(connection: Connection) -> None:
    """Sending each to the nodes at once fails for an ordinary role. Plain Postgres ignores the setting."""
    await connection.execute("SET LOCAL citus.create_object_propagation = 'deferred'")


async def distribute(connection: Connection) -> None:
    """Events that are already stored move to their shards, and appends wait meanwhile."""
    if not await connection.fetchval(f"SELECT {IS_CITUS_SQL}") or await connection.fetchval(
        "SELECT count(*) FROM pg_dist_partition WHERE logicalrelid = 'spikeline.events'::regclass"
    ):
        return
    # Functions can be sent only while a transaction has one connection to each node.
    await connection.execute("SET LOCAL citus.multi_shard_modify_mode = 'sequential'")
    for function in _FUNCTIONS:
        await connection.execute(f"SELECT create_distributed_function('{function}')")
    await connection.execute("SELECT create_distributed_table('spikeline.events', 'key')")
    await connection.execute("SELECT truncate_local_data_after_distributing_table('spikeline.events')")
