"""Checks that one table can be read as a config says, and completes the config. It changes nothing."""

from typing import NamedTuple

from spikeline.core.errors import InvalidInput
from spikeline.postgres import Connection
from spikeline.sources.connector import Context
from spikeline.sources.postgres import table_identity
from spikeline.sources.postgres.caveats import Caveat, caveats_of
from spikeline.sources.postgres.config import PostgresConfig
from spikeline.sources.postgres.cursor import Cursor
from spikeline.sources.postgres.database import Database
from spikeline.sources.postgres.events import EventSql
from spikeline.sources.postgres.mirrored_job import NEEDS_A_SINK
from spikeline.sources.postgres.plan import Plan
from spikeline.sources.postgres.replication import lifecycle
from spikeline.sources.postgres.replication.slot import Slot
from spikeline.sources.postgres.transactions import writers_of
from spikeline.sources.postgres.zones import with_zone
from spikeline.store.jobs import Job


class NotReplicable(InvalidInput):
    """The database or the role lacks something that replication needs."""


class CheckedTable(NamedTuple):
    plan: Plan
    caveats: list[Caveat]


async def check_table(
    connection: Connection, config: PostgresConfig, plan: Plan, slot: Slot | None, source: Job | None
) -> CheckedTable:
    """The config is complete. A `source` that was declared before may have a `slot`."""
    advice: list[str] = []
    if config.mode == "replication":
        plan, lacking, advice = await lifecycle.assess(connection, config, plan, slot, source)
        if lacking:
            raise NotReplicable(f"'{plan.table.name}' cannot be replicated. {' '.join(lacking)}")
    if not config.timeline and not plan.keys:
        raise InvalidInput(
            f"timeline: false needs a primary key that can be read, and '{plan.table.name}' has none."
        )
    if not config.timeline:
        advice.append(NEEDS_A_SINK)
    # Privileges behind a view, and a label's pattern, show only when the query runs.
    await connection.execute(EventSql(config, plan, "").projection.over(f"{plan.rows_sql} LIMIT 0"))
    plan, caveats = await with_caveats(connection, config, plan)
    return CheckedTable(plan, [*caveats, *map(Caveat.general, advice)])


async def with_caveats(connection: Connection, config: PostgresConfig, plan: Plan) -> CheckedTable:
    if plan.is_quick_to_search:
        plan, _ = await with_zone(connection, plan)
    writers = await writers_of(connection, plan.table, Cursor(plan).column)
    return CheckedTable(plan, caveats_of(config, plan, writers))


async def require_no_mixing(config: PostgresConfig, plan: Plan, context: Context) -> None:
    """Refuses a table other than the one whose rows the source of this name holds."""
    if (source := context.earlier) and (store := context.store):
        await table_identity.require_own_table(Database(context.databases, config), plan, store, source)
