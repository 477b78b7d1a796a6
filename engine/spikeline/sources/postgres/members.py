"""Checks the tables of a source with `tables`, each as a source of its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import anyio

from spikeline.core.errors import Conflict, SpikelineError
from spikeline.core.models import stored_form
from spikeline.postgres import Connection
from spikeline.secrets import explain
from spikeline.sources.connector import Checked, Context
from spikeline.sources.group_connector import Member, Members
from spikeline.sources.postgres import tables
from spikeline.sources.postgres.catalog import NoSuchTable, Table, describe
from spikeline.sources.postgres.caveats import Caveat, listed, summarized
from spikeline.sources.postgres.checking import NotReplicable, check_table, require_no_mixing
from spikeline.sources.postgres.completion import BadOptions, Completed, complete, refuse_unlimited_wal
from spikeline.sources.postgres.config import PostgresConfig
from spikeline.sources.postgres.database import Database
from spikeline.sources.postgres.plan import plan_for
from spikeline.sources.postgres.proposal import propose
from spikeline.sources.postgres.replication import lifecycle
from spikeline.sources.postgres.tables import TableEntry, TableSelection
from spikeline.store import jobs
from spikeline.store.jobs import Job

CHECK_SECONDS = 15
"""With many tables or a distant server, the rest are checked in the background."""

_PROPOSED = ("labels", "severity_field", "severity_map")
_REFUSALS = (BadOptions, NoSuchTable, NotReplicable, Conflict)
"""Faults of a declaration, as against those of one table, which stop no other."""


class MemberCheck:
    """`context.earlier` is the group's job, if it has been saved before."""

    def __init__(self, config: PostgresConfig, context: Context, members: Sequence[Job]) -> None:
        self._config = config
        self._context = context
        self._members = members
        self._database = Database(context.databases, config)
        self._caveats: dict[str, list[Caveat]] = {}

    async def run(self, *, is_declaring: bool) -> Members:
        """Checks the tables that are new, or whose options have changed. When declaring, a fault of that is raised."""
        group = self._context.earlier
        earlier = PostgresConfig.model_validate(group.spec["config"]) if group and not group.deleted else None
        if is_declaring and not self._context.by_person:
            refuse_unlimited_wal(self._config, earlier)
        selection, taken = await self.selection()
        found, deadline = Members(), anyio.current_time() + CHECK_SECONDS
        for entry, member in self._paired(selection):
            name = member.name if member else tables.source_name(self._context.name, entry.name, taken)
            taken.add(name.lower())
            found.selected.add(name)
            if member and not member.deleted and _is_checked(member, entry):
                continue
            if found.changed and anyio.current_time() > deadline:
                found.unchecked += 1
                continue
            try:
                found.changed.append(
                    await self._check(entry, replace(self._context, name=name, earlier=member))
                )
            except SpikelineError as error:
                # A table that was declared and has since been dropped must not block every later edit.
                was_declared = member is not None or (
                    earlier is not None and entry.name in (earlier.tables or ())
                )
                if (
                    is_declaring
                    and isinstance(error, _REFUSALS)
                    and not (isinstance(error, NoSuchTable) and was_declared)
                ):
                    raise type(error)(f"The table '{entry.name}': {error}") from None
                found.failures[entry.name] = explain(error)
        found.warnings = [*summarized(self._caveats), *selection_warnings(selection)]
        return found

    async def selection(self) -> tuple[TableSelection, set[str]]:
        """And the names that sources have."""
        assert self._context.store is not None
        async with self._context.store.control() as connection:
            declared = await jobs.everything(connection)
        sinks = [job.spec["config"] for job in declared if job.kind == "sink"]
        read = {job.facts["table_oid"]: job.facts["table_names"] for job in self._members if not job.deleted}
        async with self._database.reading() as connection:
            selection = await tables.select(connection, self._config, read, sinks)
        return selection, {job.name.lower() for job in declared if job.kind == "source"}

    def _paired(self, selection: TableSelection) -> list[tuple[TableEntry, Job | None]]:
        """Each table with its source. A table that was renamed keeps the source that it had."""
        by_table, present = (
            {_table_of(job): job for job in self._members},
            {each.name for each in selection.listed},
        )
        orphans = {job.facts["table_oid"]: job for name, job in by_table.items() if name not in present}
        return [(entry, by_table.get(entry.name) or orphans.get(entry.oid)) for entry in selection.entries]

    async def _check(self, entry: TableEntry, context: Context) -> Member:
        group = self._context.earlier
        database = Database(context.databases, self._config.model_copy(update={"table": entry.name}))
        async with database.reading() as connection:
            table = await describe(connection, entry.name)
            (config, plan, _), proposed, caveats = await completed(connection, entry, table, context)
            slot = lifecycle.slot_of(self._database, group, None) if group else None
            plan, more = await check_table(connection, config, plan, slot, context.earlier)
        await require_no_mixing(config, plan, context)
        self._caveats[entry.name] = [*caveats, *more]
        former = (
            [name for name in context.earlier.facts["table_names"] if name != entry.name]
            if context.earlier
            else []
        )
        facts = {
            "declared": entry.options,
            "proposed": proposed,
            "table_oid": table.oid,
            "table_names": [*former, entry.name],
        }
        return Member(context, Checked(config, plan.shape), facts)


def _is_checked(member: Job, entry: TableEntry) -> bool:
    """A table that was made again has a new oid, by which a later rename is followed."""
    return member.facts.get("declared") == entry.options and entry.oid in (None, member.facts["table_oid"])


async def completed(
    connection: Connection, entry: TableEntry, table: Table, context: Context
) -> tuple[Completed, dict[str, Any], list[Caveat]]:
    """A table's whole config, the part of it that discovery chose, and caveats about the options."""
    shared, lacking = tables.fitted(entry.shared, table)
    caveats = [
        Caveat.general(f"Options that name '{field}' do not apply where there is no such column.")
        for field in lacking
    ]
    given = PostgresConfig.model_validate(shared | entry.own | {"table": entry.name})
    may_fall_back = given.mode == "replication" and "mode" not in entry.own and given.timeline
    if may_fall_back and await lifecycle.is_unfit(connection, given, table):
        given.mode = "cursor"
        caveats.append(
            Caveat.general(
                "These cannot be replicated as they are, as with no primary key, so a cursor reads them, which "
                "misses versions between polls. discover_source with the table and mode: replication says why."
            )
        )
    # The group's own check has covered the waiver.
    config, plan, reasons = complete(given, table, context, may_waive=True)
    if context.earlier:  # Choosing anew could change the key of a source that has events.
        proposed, _ = tables.fitted(context.earlier.facts["proposed"], table)
    else:
        chosen = stored_form((await propose(connection, config, plan)).config)
        proposed = {name: chosen[name] for name in _PROPOSED if name in chosen and not getattr(config, name)}
    has_severity = config.severity_field or config.severity_map
    used = {name: value for name, value in proposed.items() if name == "labels" or not has_severity}
    config = PostgresConfig.model_validate(used | stored_form(config))
    return Completed(config, plan_for(config, table), reasons), proposed, caveats


def selection_warnings(selection: TableSelection) -> list[str]:
    if not selection.written_by_sinks:
        return []
    return [f"Sinks write these tables, so globs leave them out: {listed(selection.written_by_sinks, 15)}."]


def _table_of(member: Job) -> str:
    return str(member.spec["config"]["table"])
