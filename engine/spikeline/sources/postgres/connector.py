"""The Postgres source: discovery, checks, and the loop that joins a reader to the timeline."""

from functools import partial

from spikeline.errors import InvalidInput
from spikeline.models import stored_form
from spikeline.postgres import Connection
from spikeline.replies import page_of
from spikeline.sources.connector import Checked, Discovery, PullConnector
from spikeline.sources.feed import Feed
from spikeline.sources.postgres import discovery
from spikeline.sources.postgres.catalog import Table, describe, list_tables
from spikeline.sources.postgres.config import PostgresConfig
from spikeline.sources.postgres.cursor import Cursor
from spikeline.sources.postgres.database import Database
from spikeline.sources.postgres.events import EventSql
from spikeline.sources.postgres.plan import Plan, named_columns, plan_for
from spikeline.sources.postgres.position import START
from spikeline.sources.postgres.reader import Chunk, Reader
from spikeline.sources.postgres.transactions import writers_of
from spikeline.store.log import NewEvent
from spikeline.writer.pipeline import pipe

SORTABLE_ROWS = 1_000_000
# A range often ends in a small chunk, and storing that takes too little time to read the next.
SPARE_CHUNKS = 1


class PostgresConnector(PullConnector[PostgresConfig]):
    summary = "New and changed rows of a table or view: dsn, table, cursor_column, time_column, columns."
    config_model = PostgresConfig

    @property
    def database(self) -> Database:
        return Database(self.context.databases, self.config)

    async def discover(self, cursor: str | None) -> Discovery:
        async with self.database.reading() as connection:
            if self.config.table is None:
                tables, next_cursor = page_of(await list_tables(connection), cursor)
                warnings = (
                    [] if tables else ["The role can read no table here. Check the database, and its grants."]
                )
                return Discovery(tables=tables, next_cursor=next_cursor, warnings=warnings)
            config, plan, reasons = self._completed(await describe(connection, self.config.table))
            if plan.cursor is None:
                return Discovery(warnings=[discovery.no_cursor(plan.table), *discovery.column_warnings(plan)])
            if not config.labels:
                proposals = await discovery.choose_labels(connection, plan)
                config = config.model_copy(update={"labels": [label for label, _ in proposals]})
                reasons |= {f"labels.{label.name}": reason for label, reason in proposals}
            warnings = await _warnings(connection, plan)
        return Discovery(proposed_config=stored_form(config), reasons=reasons, warnings=warnings)

    async def check(self) -> Checked[PostgresConfig]:
        if self.config.table is None:
            raise InvalidInput(
                "config.table is required. Call discover_source with only dsn to list the tables."
            )
        async with self.database.reading() as connection:
            config, plan, _ = self._completed(await describe(connection, self.config.table))
            if plan.cursor is None:
                raise InvalidInput(discovery.no_cursor(plan.table))
            if not config.timeline and not plan.keys:
                raise InvalidInput(
                    f"timeline: false needs a primary key that can be read, and '{plan.table.name}' has none."
                )
            # Privileges behind a view, and a label's pattern, show only when the query runs.
            projection = EventSql(config, plan, self.context.name).projection
            await connection.execute(projection.over(f"{plan.rows_sql} LIMIT 0"))
            return Checked(config, plan.shape, await _warnings(connection, plan))

    async def sample(self, limit: int) -> list[NewEvent]:
        async with self.database.reading() as connection:
            plan = plan_for(self.config, await describe(connection, self.config.table or ""))
            assert plan.cursor is not None
            cursor, projection = (
                Cursor(plan, plan.cursor),
                EventSql(self.config, plan, self.context.name).projection,
            )
            # Finding the newest rows takes a sort where there is no index.
            can_sort = plan.cursor.indexed or (
                plan.table.is_stored and plan.table.estimated_rows < SORTABLE_ROWS
            )
            newest = cursor.rows(f"{plan.cursor.sql} IS NOT NULL" if can_sort else "false", "DESC")
            rows = await connection.fetch(projection.over(f"{newest} LIMIT {limit:d}"))
            rows = rows or await connection.fetch(projection.over(f"{plan.rows_sql} LIMIT {limit:d}"))
        return [NewEvent(**dict(row)) for row in rows]

    async def run(self, feed: Feed) -> None:
        while not self.config.timeline:
            await feed.rest()
        reader = Reader(self.database, feed.position, feed.memos)
        feed.memos.clear()  # They can be large, and the reader has its own copy.
        while True:
            plan = await reader.look()
            await feed.reshape(plan.shape)
            events = EventSql(self.config, plan, self.context.name)
            intake = _Intake(feed, reader, plan)
            await pipe(
                reader.chunks(events.projection),
                partial(intake.store, list(events.fields)),
                spare=SPARE_CHUNKS,
            )
            await feed.rest(guarantee=reader.writers.guarantee, warning=reader.warning, progress=None)

    def _completed(self, table: Table) -> tuple[PostgresConfig, Plan, dict[str, str]]:
        """The config with a cursor and a time column where it had none, its plan, and the reasons."""
        self._refuse_credentials(table)
        config, reasons = self.config, {}
        earlier = self._earlier_config()
        # A repeat must not choose anew because the table has gained a column or an index.
        if earlier and earlier.cursor_column in table.columns and config.cursor_column is None:
            config = config.model_copy(update={"cursor_column": earlier.cursor_column})
        if config.cursor_column is None and (choice := discovery.choose_cursor(table)):
            config = config.model_copy(update={"cursor_column": choice.column})
            reasons["cursor_column"] = choice.reason
        cursor = table.columns.get(config.cursor_column or "")
        if config.time_column is None and (choice := discovery.choose_time(table, cursor)):
            is_kept = earlier and earlier.cursor_column == config.cursor_column
            name = earlier.time_column if earlier and is_kept else choice.column
            config = config.model_copy(update={"time_column": name if name in table.columns else None})
            reasons["time_column"] = choice.reason
        return config, plan_for(config, table), reasons

    def _earlier_config(self) -> PostgresConfig | None:
        """The config of this source as it stands, if it reads the same table of the same database."""
        job = self.context.earlier
        earlier = PostgresConfig.model_validate(job.spec["config"]) if job and not job.deleted else None
        return (
            earlier
            if earlier and (earlier.dsn, earlier.table) == (self.config.dsn, self.config.table)
            else None
        )

    def _refuse_credentials(self, table: Table) -> None:
        """An agent may keep the credential-like columns that a person gave this source, and add none."""
        named = named_columns(self.config, table)
        if self.context.by_person:
            return
        earlier = self._earlier_config()
        fields = [*earlier.columns, *(field for _, field in earlier.named_fields())] if earlier else []
        allowed = {table.column_of(field) for field in fields}
        if refused := [
            column.name for column in named.values() if column.is_secret and column not in allowed
        ]:
            raise InvalidInput(
                f"These columns look like credentials: {', '.join(refused)}. Leave them out. Only a person can "
                "include one, from the command line, a catalog or the console."
            )


class _Intake:
    """Stores the chunks of one poll, and reports how a backfill is going."""

    def __init__(self, feed: Feed, reader: Reader, plan: Plan) -> None:
        self._feed = feed
        self._reader = reader
        self._estimate = plan.table.estimated_rows
        self._is_first = reader.position.top == START and reader.position.ends.highest is not None
        if self._is_first:
            self._report(0)

    async def store(self, fields: list[str], chunk: Chunk) -> None:
        async with self._feed.appending() as append:
            await append.copy(fields, chunk.rows)
            append.position = chunk.position
            for name, data in chunk.memos.items():
                if data is not None:
                    await append.remember(name, data)
            if gone := [name for name, data in chunk.memos.items() if data is None]:
                await append.forget(gone)
        if self._is_first or self._reader.is_catching_up:
            self._report(append.start_seq + append.rows)

    def _report(self, rows: int) -> None:
        progress = {"rows": rows} | (
            {"estimated_rows": self._estimate} if self._estimate >= max(rows, 1) else {}
        )
        self._feed.report("backfilling", guarantee=self._reader.writers.guarantee, progress=progress)


async def _warnings(connection: Connection, plan: Plan) -> list[str]:
    assert plan.cursor is not None
    writers = await writers_of(connection, plan.table, plan.cursor)
    return [*discovery.cursor_warnings(plan.table, plan.cursor, writers), *discovery.column_warnings(plan)]
