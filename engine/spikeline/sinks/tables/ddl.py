"""The table that a sink creates when there is none."""

from dataclasses import dataclass, field

from spikeline.core.errors import InvalidInput, suggest
from spikeline.postgres import Connection, catalog_rows, finds_rows
from spikeline.postgres.sql import identifier, literal, text_array
from spikeline.sinks.options import SinkOptions
from spikeline.sinks.tables.catalog import MAX_NAME_BYTES, QualifiedName
from spikeline.sinks.tables.destination import EVENT_COLUMNS
from spikeline.sinks.tables.indexes import PendingIndex
from spikeline.sinks.tables.partitions import Schedule, derived
from spikeline.timeline.profile import Shape, Stream

OWN_TABLE = "Made by Spikeline, which drops its expired rows while a sink with a ttl writes to it."
"""The comment that allows upkeep. Any other table is never altered."""
OWN_MOVING_TABLE = f"{OWN_TABLE} A row moves when its partition key changes."
"""A table with the shorter comment may hold a row for each version, as all did up to 0.3.0."""

COPY_FILLFACTOR = 50
"""For a mirror's table that has no index but its key. With room in each page for a second version of every
row, an update writes no index entry."""

_TEMPLATE_COLUMNS = {"time": "timestamptz", "device_id": "text", "topic": "text", "metrics": "jsonb"}


def time_column(config: SinkOptions, streams: list[Stream], columns: list[str]) -> str:
    of_sources = (stream.profile.shape.time_column for stream in streams if not config.sql_template)
    return config.time_column or next((name for name in of_sources if name and name in columns), "time")


async def column_types(connection: Connection, shapes: list[Shape], warnings: list[str]) -> dict[str, str]:
    """A type in the target database for each column of these source tables."""
    given = [column for shape in shapes for column in shape.columns]
    types = text_array(column.type for column in given)
    unknown = f"SELECT type FROM unnest({types}) AS type WHERE to_regtype(type) IS NULL"
    missing = {row["type"] for row in await catalog_rows(connection, unknown)}
    columns: dict[str, str] = {}
    for column in given:
        type = column.type
        if type in missing:
            type = column.portable_type or "text"
            warnings.append(f"The target has no type {column.type}, so the column '{column.name}' is {type}.")
        columns[column.name] = type if columns.get(column.name, type) == type else "text"
    return columns


@dataclass
class NewTable:
    config: SinkOptions
    streams: list[Stream]
    cursors: list[str]
    """The cursor column of each input that is mirrored."""
    place: QualifiedName
    warnings: list[str]
    columns: dict[str, str] = field(default_factory=dict)
    pending_index: PendingIndex | None = None
    """The index that `statements` leaves for after the first load."""

    async def statements(self, connection: Connection) -> list[str]:
        config = self.config
        self.columns = await self._columns(connection)
        time = time_column(config, self.streams, list(self.columns))
        partition_key = (config.partition_key or time) if config.ttl or config.hypertable else None
        for option, name in (("time_column", config.time_column), ("partition_key", partition_key)):
            if name:
                self._need(name, "timestamptz", option)
        keys = self._keys(time, partition_key)
        entity = self._entity()
        # Such a table is looked up by its key alone.
        is_copy = self._is_only_mirrored and not (entity or partition_key) and config.table_type != "stream"
        statements = await self._prerequisites(connection)
        if partition_key:
            statements += self._partitioned_table(keys, partition_key)
        elif is_copy and config.conflict_rule != "ignore" and not set(self.cursors) <= set(keys):
            statements.append(f"{self._table(keys)} WITH (fillfactor = {COPY_FILLFACTOR})")
        else:
            statements.append(self._table(keys))
        indexed = [name for name in dict.fromkeys((entity, time)) if name and name in self.columns]
        if indexed and indexed != keys[: len(indexed)] and not is_copy:
            index = PendingIndex(self.place, indexed)
            if partition_key:
                statements.append(index.sql)
            else:
                self.pending_index = index
        if config.table_type == "stream" and time in self.columns:
            statements += self._latest_view(keys, entity, time, partition_key)
        return statements

    async def _prerequisites(self, connection: Connection) -> list[str]:
        statements = await _timescale(connection) if self.config.hypertable else []
        schema = self.place.schema
        if not await finds_rows(connection, f"SELECT FROM pg_namespace WHERE nspname = {literal(schema)}"):
            statements.append(f"CREATE SCHEMA {identifier(schema)}")
        return statements

    def _table(self, keys: list[str]) -> str:
        lines = [f"{identifier(name)} {type}" for name, type in self.columns.items()]
        lines += [f"PRIMARY KEY ({_listed(keys)})"] if keys else []
        return f"CREATE TABLE {self.place.sql} ({', '.join(lines)})"

    def _partitioned_table(self, keys: list[str], partition_key: str) -> list[str]:
        moves_rows = self.config.may_move_rows and keys != self._source_keys()
        text = OWN_MOVING_TABLE if moves_rows else OWN_TABLE
        comment = f"COMMENT ON TABLE {self.place.sql} IS {literal(text)}"
        if self.config.hypertable:
            return [self._table(keys), self._hypertable(partition_key), comment]
        return [
            f"{self._table(keys)} PARTITION BY RANGE ({identifier(partition_key)})",
            f"CREATE TABLE {derived(self.place, 'default').sql} PARTITION OF {self.place.sql} DEFAULT",
            comment,
        ]

    @property
    def _is_only_mirrored(self) -> bool:
        return 0 < len(self.cursors) == len(self.streams)

    @property
    def _from_tables(self) -> bool:
        shapes = [stream.profile.shape for stream in self.streams]
        return not self.config.sql_template and bool(shapes) and all(shape.columns for shape in shapes)

    async def _columns(self, connection: Connection) -> dict[str, str]:
        if not self._from_tables:
            return dict(_TEMPLATE_COLUMNS if self.config.sql_template else EVENT_COLUMNS)
        return await column_types(
            connection, [stream.profile.shape for stream in self.streams], self.warnings
        )

    def _need(self, name: str, type: str, option: str) -> None:
        """An event can hold any field, so a column is added for it. A table's columns are known."""
        if name in self.columns:
            return
        if self.config.sql_template or (self._from_tables and name not in EVENT_COLUMNS):
            raise InvalidInput(f"{option}: there is no column '{name}'. {suggest(name, self.columns)}")
        if len(name.encode()) > MAX_NAME_BYTES:
            raise InvalidInput(f"{option}: a column's name has at most {MAX_NAME_BYTES} bytes. Name keys.")
        self.columns[name] = EVENT_COLUMNS.get(name, type)

    def _keys(self, time: str, partition_key: str | None) -> list[str]:
        config = self.config
        keys = list(self._source_keys() if config.keys is None else config.keys)
        for name in keys:
            self._need(name, "text", "keys")
        if not partition_key:
            return keys
        type = self.columns[partition_key]
        if not type.startswith("timestamp") or type.endswith("]"):
            raise InvalidInput(
                f"partition_key: '{partition_key}' is not a timestamp column. Name one that is."
            )
        if partition_key == time and (config.table_type == "state" or config.conflict_rule == "newer"):
            raise InvalidInput(
                f"A state table cannot be partitioned by '{time}', the time that it updates: each change "
                "would move its row. Name a partition_key that never changes, "
                "or use table_type stream."
            )
        if keys and partition_key not in keys:
            if config.keys:
                raise InvalidInput(f"keys must include the partition_key '{partition_key}'. Add it.")
            keys.append(partition_key)
        return keys

    def _source_keys(self) -> list[str]:
        choices = {tuple(stream.profile.shape.keys) for stream in self.streams}
        if self.config.sql_template or len(choices) != 1 or not (keys := list(choices.pop())):
            return []
        # Two sources may use the same id for different things.
        return ["source", *keys] if len(self.streams) > 1 and "source" not in keys else keys

    def _entity(self) -> str | None:
        if not self._from_tables:
            return "device_id" if self.config.sql_template else "key"
        primary = self.streams[0].profile.primary
        return primary.read_field if primary and primary.read_field in self.columns else None

    def _hypertable(self, partition_key: str) -> str:
        width = (
            f", chunk_time_interval => interval '{Schedule.of(self.config).width.total_seconds():.0f} s'"
            if self.config.ttl
            else ""
        )
        return f"SELECT create_hypertable({literal(self.place.sql)}, {literal(partition_key)}{width})"

    def _latest_view(
        self, keys: list[str], entity: str | None, time: str, partition_key: str | None
    ) -> list[str]:
        """The newest row of each thing: of each declared key apart from time, else of each entity."""
        timeless = [name for name in keys if name not in (time, partition_key)]
        has_entity = self.config.sql_template or any(stream.profile.primary for stream in self.streams)
        declared = self.config.keys and 0 < len(timeless) < len(keys)
        things = [entity] if entity and has_entity and not declared else timeless
        if not things:
            return []
        return [
            f"CREATE VIEW {derived(self.place, 'latest').sql} AS SELECT DISTINCT ON ({_listed(things)}) * "
            f"FROM {self.place.sql} ORDER BY {_listed([*things, time])} DESC NULLS LAST"
        ]


async def _timescale(connection: Connection) -> list[str]:
    installed = await connection.fetchval(
        "SELECT installed_version IS NOT NULL FROM pg_available_extensions WHERE name = 'timescaledb'"
    )
    if installed is None:
        raise InvalidInput("hypertable needs TimescaleDB, which this server lacks. Install it, or use table.")
    return [] if installed else ["CREATE EXTENSION timescaledb"]


def _listed(names: list[str]) -> str:
    return ", ".join(map(identifier, names))
