"""The table `spikeline_ledger`: each sink's `Progress`, kept in the target database so that it commits with the rows.

A deleted sink's row stays, so that a sink which takes its place knows which rows the table has already.
"""

import json
from uuid import UUID

import msgspec

from spikeline.postgres import Connection, catalog_rows, finds_rows
from spikeline.postgres.sql import literal
from spikeline.runtime.run import Run
from spikeline.sinks.progress import Notice, Progress
from spikeline.sinks.tables.target import turn_sql
from spikeline.store.jobs import Job
from spikeline.store.log import Superseded

LEDGER_TABLE = "spikeline_ledger"
OWNERS_TABLE = "spikeline_key_owners"
"""It lies beside the ledger. See `KeyOwners`."""

_HAS_NOTICES = "coalesce(json_array_length(progress -> 'notices') > 0, false)"


class StaleEpoch(Superseded):
    """A run with a higher epoch has claimed the ledger."""

    def __init__(self, sink: Job, epoch: int) -> None:
        super().__init__(sink)
        self.epoch = epoch


def ddl(name: str) -> str:
    return (
        f"CREATE TABLE {name} (sink uuid PRIMARY KEY, name text NOT NULL, epoch bigint NOT NULL, "
        "commits bigint NOT NULL, progress json NOT NULL)"
    )


async def claim(
    connection: Connection, name: str, table: str, run: Run, known: Progress, ledger_id: str
) -> Progress:
    """Fences out earlier runs, and returns what is truly committed. It waits for any commit still under way.

    `known` is the store's copy. A ledger that is behind it was restored from a backup along with the rows, and is
    believed, at any address, unless the sink has meanwhile written without it. The sinks of one `table` take turns
    from here.
    """
    is_copy = f"ledger.progress ->> 'ledger' = {literal(known.ledger or '')}"
    is_believed = f"{known.ledger == ledger_id} OR {is_copy} OR ledger.commits >= excluded.commits"
    await connection.execute(
        f"""
        {turn_sql(table)};
        INSERT INTO {name} AS ledger
        VALUES ('{run.job.uid}', {literal(run.job.name)}, {run.epoch}, {known.commits}, {literal(_encode(known))})
        ON CONFLICT (sink) DO UPDATE SET epoch = excluded.epoch,
            commits = CASE WHEN {is_believed} THEN ledger.commits ELSE excluded.commits END,
            progress = CASE WHEN {is_believed} THEN ledger.progress ELSE excluded.progress END
        WHERE ledger.epoch <= excluded.epoch
        """
    )
    [row] = await catalog_rows(connection, f"SELECT epoch, progress FROM {name} WHERE sink = '{run.job.uid}'")
    if row["epoch"] != run.epoch:
        raise StaleEpoch(run.job, row["epoch"])
    return msgspec.convert(row["progress"], Progress)


async def advance(connection: Connection, name: str, run: Run, progress: Progress) -> None:
    """Records a batch, unless another run or another sink has changed the row. The row stays locked until COMMIT."""
    move = f"""
        UPDATE {name} SET commits = {progress.commits}, progress = {literal(_encode(progress))}
        WHERE sink = '{run.job.uid}' AND epoch = {run.epoch} AND commits = {progress.commits - 1}
          AND NOT {_HAS_NOTICES}
    """
    if not await finds_rows(connection, move):
        raise Superseded(run.job)


async def save(connection: Connection, name: str, sink: UUID, progress: Progress) -> None:
    """Replaces a row's progress. The transaction must have locked the row."""
    await connection.execute(
        f"UPDATE {name} SET progress = {literal(_encode(progress))} WHERE sink = '{sink}'"
    )


def summary_sql(name: str, sink: Job) -> str:
    return f"SELECT commits, {_HAS_NOTICES} AS has_notices FROM {name} WHERE sink = '{sink.uid}'"


def of_table_sql(name: str, table: str) -> str:
    """Selects the rows whose progress names a table: as the sink's own, or among its former ones."""
    return f"SELECT sink, progress FROM {name} WHERE strpos(progress::text, {literal(json.dumps(table))}) > 0"


async def of_table(connection: Connection, name: str, table: str) -> dict[UUID, Progress]:
    rows = await catalog_rows(connection, of_table_sql(name, table))
    return {UUID(row["sink"]): msgspec.convert(row["progress"], Progress) for row in rows}


async def fence_out(connection: Connection, name: str, sinks: list[UUID]) -> None:
    """Waits for any commit of these deleted sinks' last runs, and fails their later ones."""
    await connection.execute(f"UPDATE {name} SET epoch = epoch + 1 WHERE sink = ANY($1)", sinks)


async def notify(connection: Connection, name: str, sinks: list[UUID], notice: Notice) -> None:
    """Waits for these sinks' commits, and fails their next ones until they have read the notice."""
    rows = await connection.fetch(f"SELECT sink, progress FROM {name} WHERE sink = ANY($1) FOR UPDATE", sinks)
    for sink, text in rows:
        await save(connection, name, sink, msgspec.json.decode(text, type=Progress).with_notice(notice))


async def remove(connection: Connection, name: str, sinks: list[UUID]) -> None:
    """Erases deleted sinks' progress. A role that may not delete still blanks it."""
    if await finds_rows(connection, f"SELECT WHERE has_table_privilege({literal(name)}, 'DELETE')"):
        await connection.execute(f"DELETE FROM {name} WHERE sink = ANY($1)", sinks)
    else:
        await connection.execute(
            f"UPDATE {name} SET commits = -1, progress = '{{}}' WHERE sink = ANY($1)", sinks
        )


def _encode(progress: Progress) -> str:
    # As ASCII, which a database of any encoding can hold.
    return json.dumps(msgspec.to_builtins(progress))
