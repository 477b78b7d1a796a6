"""The Postgres source: discovery, checks, and which way a source runs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from asyncpg import Record

from spikeline.core.errors import InvalidInput
from spikeline.core.models import stored_form
from spikeline.sources.connector import Checked, Discovery
from spikeline.sources.feed import Feed
from spikeline.sources.group_connector import GroupConnector, Members
from spikeline.sources.postgres import table_identity
from spikeline.sources.postgres.catalog import catalog_version, describe
from spikeline.sources.postgres.checking import check_table, require_no_mixing, with_caveats
from spikeline.sources.postgres.column_changes import ColumnChanges
from spikeline.sources.postgres.completion import complete
from spikeline.sources.postgres.config import PostgresConfig
from spikeline.sources.postgres.cursor import Cursor
from spikeline.sources.postgres.cursor_job import follow
from spikeline.sources.postgres.database import Database
from spikeline.sources.postgres.database_discovery import discover_database
from spikeline.sources.postgres.events import EventSql
from spikeline.sources.postgres.members import MemberCheck
from spikeline.sources.postgres.mirrored_job import watch
from spikeline.sources.postgres.plan import plan_for
from spikeline.sources.postgres.proposal import newest_rows_sql, propose
from spikeline.sources.postgres.replication import lifecycle
from spikeline.sources.postgres.replication.follower import Follower
from spikeline.sources.postgres.replication.shared_slot import SharedSlot
from spikeline.sources.postgres.replication.slot import Slot
from spikeline.sources.postgres.transactions import writers_of
from spikeline.store import jobs
from spikeline.store.jobs import Job
from spikeline.store.log import NewEvent, read_position
from spikeline.timeline.profile import Kind
from spikeline.validation import validate


class PostgresConnector(GroupConnector[PostgresConfig]):
    summary = "New and changed rows of a table, a view or a whole database: dsn, table or tables, mode."
    config_model = PostgresConfig
    catches_up = True

    @property
    def kind(self) -> Kind:
        return "table"

    @property
    def database(self) -> Database:
        return Database(self.context.databases, self.config)

    async def discover(self, cursor: str | None) -> Discovery:
        if self.config.table is None:
            return await discover_database(self.config, self.context, cursor)
        async with self.database.reading() as connection:
            config, plan, reasons = complete(
                self.config, await describe(connection, self.config.table), self.context
            )
            plan, caveats = await with_caveats(connection, config, plan)
            warnings, advice = [caveat.text for caveat in caveats], []
            if config.mode == "replication":
                _, lacking, notes = await lifecycle.assess(connection, config, plan)
                advice = [*lacking, *notes]
            elif offer := await lifecycle.offer(connection, config, plan):
                writers = await writers_of(connection, plan.table, Cursor(plan).column)
                if not writers.has_update_trigger or await lifecycle.has_deletes(connection, plan.table):
                    advice = [offer]
                else:
                    reasons["mode"] = f"A cursor suits this table, and changes nothing. {offer}"
            proposal = await propose(connection, config, plan)
        return Discovery(
            proposed_config=stored_form(proposal.config),
            reasons=reasons | proposal.reasons,
            roles=proposal.roles,
            warnings=warnings + proposal.warnings + advice,
        )

    async def check(self) -> Checked[PostgresConfig]:
        if self.config.table is None:
            raise InvalidInput(
                "config.table is required, or tables. discover_source with only dsn proposes them."
            )
        slot = await self._slot(self.context.earlier) if self.context.earlier else None
        async with self.database.reading() as connection:
            config, plan, _ = complete(
                self.config, await describe(connection, self.config.table), self.context
            )
            plan, caveats = await check_table(connection, config, plan, slot, self.context.earlier)
        await require_no_mixing(config, plan, self.context)
        return Checked(config, plan.shape, [caveat.text for caveat in caveats])

    async def sample(self, limit: int) -> list[NewEvent]:
        async with self.database.reading() as connection:
            plan = plan_for(self.config, await describe(connection, self.config.table or ""))
            plan, _ = await with_caveats(connection, self.config, plan)
            projection = EventSql(self.config, plan, self.context.name).projection
            rows: list[Record] = []
            for query in newest_rows_sql(plan, limit):
                rows = rows or await connection.fetch(projection.over(query))
        return [NewEvent(**dict(row)) for row in rows]

    @property
    def is_group(self) -> bool:
        return self.config.tables is not None

    async def check_members(self, earlier: Sequence[Job], *, is_declaring: bool) -> Members:
        for pattern, options in (self.config.tables or {}).items() if is_declaring else ():
            if options:
                validate(
                    PostgresConfig, {"dsn": self.config.dsn} | options, under=("config", "tables", pattern)
                )
        return await MemberCheck(self.config, self.context, earlier).run(is_declaring=is_declaring)

    async def listing(self) -> str:
        async with self.database.reading() as connection:
            return await catalog_version(connection)

    def with_member(self, member: Job, changes: dict[str, Any] | None) -> dict[str, Any]:
        table, tables = member.spec["config"]["table"], self.config.tables or {}
        own = False if changes is None else jobs.merged(tables.get(table) or {}, changes)
        return stored_form(self.config) | {"tables": {**tables, table: own}}

    async def serve_members(self, group: Job, poll_seconds: float) -> None:
        if self.config.replicates and (store := self.context.store):
            shared = SharedSlot.of(self.context.databases, group.uid)
            await shared.serve(await self._slot(group), store, group, poll_seconds)
        await lifecycle.clear_up_group(await self._slot(group))

    @property
    def sets_up_outside(self) -> bool:
        return self.config.replicates

    async def remove(self, source: Job) -> list[str]:
        return await lifecycle.remove(await self._slot(source))

    async def give_way(self, source: Job, successor: PostgresConfig) -> list[str]:
        slot = await self._slot(source)
        return await lifecycle.give_way(
            slot, replace(slot, database=Database(self.context.databases, successor))
        )

    async def inspect(self, source: Job) -> dict[str, Any]:
        return await lifecycle.retained_wal(await self._slot(source))

    async def run(self, feed: Feed) -> None:
        table, identity = await table_identity.record_table(self.database, feed)
        columns = ColumnChanges(self.database, feed, identity)
        if self.config.mode == "replication":
            await Follower(self.database, feed, table, columns).run()
            return
        await lifecycle.clear_up(self.database, feed)
        if self.config.timeline:
            await follow(self.database, feed, table, columns)
        else:
            await watch(self.database, feed, table)

    async def _slot(self, source: Job) -> Slot:
        position = None
        if self.context.store and self.config.mode == "replication" and source.kind == "source":
            position, _ = await read_position(self.context.store, source.id)
        return lifecycle.slot_of(self.database, source, position)
