"""What the database's catalog says of its tables."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from spikeline.core.errors import InvalidInput, suggest
from spikeline.postgres import Connection, catalog_rows
from spikeline.postgres.sql import identifier, text_array
from spikeline.sources.postgres.credentials import looks_secret
from spikeline.timeline.profile import ForeignKey

TIME_TYPES = ("timestamptz", "timestamp", "date")
INTEGER_TYPES = ("int2", "int4", "int8")
KINDS = {"r": "table", "p": "partitioned table", "v": "view", "m": "materialized view", "f": "foreign table"}

# The system's own views are left out: pg_stats, for one, holds values of credential columns.
_RELATIONS = """
    pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND n.nspname !~ '^(pg_|information_schema$|_timescaledb_)'
"""
_IS_READABLE = "has_schema_privilege(n.oid, 'USAGE') AND has_any_column_privilege(c.oid, 'SELECT')"
_SHOWS_WRITERS = "relkind IN ('r', 'p', 'm') AND has_table_privilege(c.oid, 'SELECT')"
_ESTIMATE = """
    CASE WHEN c.relkind = 'p'
         THEN (SELECT sum(greatest(part.reltuples, 0)) FROM pg_inherits JOIN pg_class part ON part.oid = inhrelid
               WHERE inhparent = c.oid)
         ELSE greatest(c.reltuples, 0) END::bigint
"""
_NAME_PART = r'"(?:[^"]|"")+"|[^".]+'
_CLOCK = re.compile(
    r"now\(\)|(clock|statement|transaction|current)_timestamp|localtimestamp|current_date", re.IGNORECASE
)

# A partitioned table may have its foreign keys on its partitions alone. A key that points at a partitioned table
# is repeated for each partition of the target, so targets are named by their root.
_FOREIGN_KEYS = """
    SELECT coalesce(jsonb_agg(DISTINCT jsonb_build_object(
        'columns', ARRAY(SELECT attname FROM unnest(conkey) WITH ORDINALITY AS k(number, place)
                         JOIN pg_attribute ON attrelid = conrelid AND attnum = number ORDER BY place),
        'target_table', (SELECT relname FROM pg_class WHERE oid = coalesce(pg_partition_root(confrelid), confrelid)),
        'target_columns', ARRAY(SELECT attname FROM unnest(confkey) WITH ORDINALITY AS k(number, place)
                                JOIN pg_attribute ON attrelid = confrelid AND attnum = number ORDER BY place)
    )), '[]')
    FROM pg_constraint
    WHERE contype = 'f' AND conrelid = ANY(c.oid || ARRAY(
        SELECT inhrelid FROM pg_inherits WHERE inhparent = c.oid AND c.relkind = 'p'
    ))
"""

_COLUMNS_VERSION = (
    "SELECT sum(xmin::text::bigint)::bigint FROM pg_attribute WHERE attrelid = {oid} AND attnum > 0"
)

# An index does not cover the tables that inherit. The replica identity is first, so that both modes agree on a key.
# The others are in an order that a REINDEX or a restore does not change.
_UNIQUE_KEYS = """
    SELECT coalesce(jsonb_agg(names ORDER BY NOT indisreplident, indnkeyatts, indkey::int2[]), '[]')
    FROM pg_index, LATERAL (
        SELECT array_agg(attname ORDER BY place) AS names, bool_and(attnotnull IS TRUE) AS is_never_null
        FROM unnest((indkey::int2[])[0:indnkeyatts - 1]) WITH ORDINALITY AS k(number, place)
        LEFT JOIN pg_attribute ON attrelid = indrelid AND attnum = number
    ) AS columns
    WHERE indrelid = c.oid AND indisunique AND NOT indisprimary AND indisvalid AND indpred IS NULL AND is_never_null
      AND NOT (c.relkind = 'r' AND c.relhassubclass)
"""

# Domains and arrays are unwrapped, down to the type of a single value.
_COLUMNS = """
    WITH RECURSIVE unwrapped AS (
        SELECT attnum, atttypid AS type, atttypmod AS modifier, false AS is_array, 0 AS depth
        FROM pg_attribute WHERE attrelid = {oid} AND attnum > 0 AND NOT attisdropped
        UNION ALL
        SELECT attnum, CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END,
               greatest(modifier, typtypmod), is_array OR typtype <> 'd', depth + 1
        FROM unwrapped JOIN pg_type ON oid = type WHERE typtype = 'd' OR (typcategory = 'A' AND typname ~ '^_')
    )
    SELECT DISTINCT ON (a.attnum) attname AS name, format_type(atttypid, atttypmod) AS type,
        CASE WHEN t.typtype = 'c' THEN 'record' WHEN typnamespace = 'pg_catalog'::regnamespace
             AND typname !~ '^(reg|int2vector|oidvector)' THEN typname::text ELSE 'other' END AS base,
        format_type(unwrapped.type, modifier) AS base_spelling, typcategory::text AS category, is_array,
        NOT attnotnull AS nullable, has_column_privilege(attrelid, a.attnum, 'SELECT') AS readable,
        EXISTS (
            SELECT FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid JOIN pg_am ON pg_am.oid = relam
            WHERE indrelid = {oid} AND indkey[0] = a.attnum AND indisvalid AND indpred IS NULL AND amname = 'btree'
              AND indoption[0] IN (0, 3)  -- ASC or DESC, with NULL where ORDER BY puts it.
        ) AS indexed,
        (SELECT array_position((indkey::int2[])[0:indnkeyatts - 1], a.attnum)
         FROM pg_index WHERE indrelid = {oid} AND indisprimary) AS key_place,
        CASE WHEN attidentity <> '' THEN 'nextval(identity)'
             ELSE coalesce(pg_get_expr(adbin, adrelid), '') END AS default,
        a.attnum AS number, atttypid::bigint AS type_oid,
        (to_json(attmissingval) -> 0)::text AS missing_value
    FROM unwrapped JOIN pg_attribute a ON attrelid = {oid} AND a.attnum = unwrapped.attnum
    JOIN pg_type t ON t.oid = type LEFT JOIN pg_attrdef ON adrelid = {oid} AND adnum = a.attnum
    ORDER BY a.attnum, depth DESC
"""


class NoSuchTable(InvalidInput):
    pass


class ListedTable(NamedTuple):
    oid: int
    schema: str
    relation: str
    kind: str
    is_visible: bool
    """Whether its schema is on the search path."""
    estimated_rows: int
    stands_alone: bool
    """Whether it has columns, inherits from no table, and is no part of an extension."""

    @property
    def qualified_name(self) -> str:
        return f"{_spelt(self.schema)}.{_spelt(self.relation)}"

    @property
    def name(self) -> str:
        """As `describe` takes it."""
        return _spelt(self.relation) if self.is_visible else self.qualified_name


@dataclass(frozen=True)
class TableColumn:
    name: str
    type: str
    base: str
    """The built-in type of its values or elements, as pg_type names it. Else `record` or `other`."""
    base_spelling: str
    category: str
    is_array: bool
    nullable: bool
    readable: bool
    indexed: bool
    key_place: int | None
    default: str
    number: int = 0
    type_oid: int = 0
    missing_value: str | None = None
    """As JSON, the default that it was added with. Postgres keeps that until the table is rewritten."""

    @property
    def sql(self) -> str:
        """The column in a query, where its table is always called `t`."""
        return f"t.{identifier(self.name)}"

    @cached_property
    def is_secret(self) -> bool:
        return looks_secret(self.name, self.category)

    @property
    def is_time(self) -> bool:
        return self.is_one_of(*TIME_TYPES)

    @property
    def is_compound(self) -> bool:
        """Whether a payload has its value as a JSON document."""
        return self.is_array or self.base in ("json", "jsonb", "record")

    @property
    def is_serial(self) -> bool:
        return self.default.startswith("nextval(")

    @property
    def is_stamped(self) -> bool:
        """Whether its default is the database's clock."""
        return bool(_CLOCK.search(self.default))

    @property
    def can_be_cursor(self) -> bool:
        ordered = self.is_one_of(*TIME_TYPES, *INTEGER_TYPES, "numeric", "float4", "float8", "uuid", "pg_lsn")
        return ordered or (self.category == "S" and not self.is_array)

    @property
    def portable_type(self) -> str:
        """A type that holds the same values in any database."""
        if self.base == "record":
            return "jsonb"
        return ("text" if self.base == "other" else self.base_spelling) + "[]" * self.is_array

    def is_one_of(self, *bases: str) -> bool:
        return self.base in bases and not self.is_array


@dataclass(frozen=True)
class Table:
    oid: int
    database: str
    schema: str
    name: str
    kind: str
    estimated_rows: int
    columns: dict[str, TableColumn]
    hides_rows: bool
    """Whether row-level security applies to the role."""
    foreign_keys: list[ForeignKey]
    shows_writers: bool
    """Whether the role can see which transaction wrote each row. A grant of single columns does not allow that."""
    server_zone: str
    server_start: str
    shows_cluster: bool
    """Whether the role may ask for the server's identifier."""
    unique_keys: Sequence[Sequence[str]] = ()
    """The columns of each unique index that could stand in for a primary key."""
    columns_version: int = 0

    @property
    def sql(self) -> str:
        return identifier(self.schema, self.name)

    @property
    def unaltered_sql(self) -> str:
        """A query that gives a row if the columns are still as described. They then stay so until the commit."""
        version = _COLUMNS_VERSION.format(oid=self.oid)
        return f"SELECT WHERE ({version}) = {self.columns_version} AND NOT EXISTS (SELECT FROM {self.sql} LIMIT 0)"

    @property
    def is_stored(self) -> bool:
        """Whether its rows lie in this database, with indexes and write counters of their own."""
        return self.kind not in ("view", "foreign table")

    def is_at_place_of(self, other: "Table") -> bool:
        """Whether it is surely the same table, on a server that has not restarted."""
        return (self.oid, self.database, self.server_start) == (other.oid, other.database, other.server_start)

    @property
    def primary_key(self) -> list[TableColumn]:
        keys = [column for column in self.columns.values() if column.key_place is not None]
        return sorted(keys, key=lambda column: column.key_place or 0)

    def open_columns(self) -> list[TableColumn]:
        """Those that the role can read, and that do not look like credentials."""
        return [column for column in self.columns.values() if column.readable and not column.is_secret]

    def column_of(self, field: str) -> TableColumn | None:
        """The column that holds a payload field, which dots may lead into."""
        prefixes = [field[: dot.start()] for dot in re.finditer(r"\.", field)]
        return next((self.columns[name] for name in (field, *prefixes) if name in self.columns), None)


def oid_array(oids: Iterable[int]) -> str:
    return f"'{{{','.join(f'{oid:d}' for oid in oids)}}}'::oid[]"


async def list_tables(connection: Connection) -> list[ListedTable]:
    """What the role can read. Partitions come by way of their parent."""
    rows = await connection.fetch(
        f"""
        SELECT c.oid::bigint, nspname, relname, relkind::text, pg_table_is_visible(c.oid), coalesce({_ESTIMATE}, 0),
            relnatts > 0 AND c.oid NOT IN (
                SELECT inhrelid FROM pg_inherits UNION ALL SELECT objid FROM pg_depend WHERE deptype = 'e'
            )
        FROM {_RELATIONS} AND NOT c.relispartition AND {_IS_READABLE} ORDER BY 5 DESC, 2, 3
        """
    )
    return [ListedTable(oid, schema, name, KINDS[kind], *rest) for oid, schema, name, kind, *rest in rows]


async def catalog_version(connection: Connection) -> str:
    """Changes when a table or a schema is made, dropped, renamed or granted."""
    version: str = await connection.fetchval(
        f"SELECT concat_ws(' ', count(*), sum(c.xmin::text::bigint), sum(n.xmin::text::bigint)) FROM {_RELATIONS}"
    )
    return version


async def describe(connection: Connection, name: str) -> Table:
    """Finds a table by its exact name first, and only then as SQL would fold it."""
    readings = _readings(name)
    # Thousands of schemas may have a table of this name, so only the likely ones' columns come at once.
    is_likely = f"pg_table_is_visible(c.oid) OR nspname = ANY({text_array(schema for schema, _ in readings if schema)})"
    columns = f"SELECT json_agg(each.*) FROM ({_COLUMNS.format(oid='c.oid')}) AS each"
    rows = await catalog_rows(
        connection,
        f"""
        SELECT c.oid::bigint, current_database(), nspname, relname, relkind::text, {_ESTIMATE} AS estimate,
               {_IS_READABLE} AS is_readable, row_security_active(c.oid), pg_table_is_visible(c.oid) AS is_visible,
               ({_FOREIGN_KEYS}) AS foreign_keys, {_SHOWS_WRITERS} AS shows_writers, pg_postmaster_start_time(),
               coalesce(nullif(current_setting('spikeline.usual_zone', true), ''), 'UTC') AS server_zone,
               has_function_privilege('pg_control_system()', 'EXECUTE') AS shows_cluster,
               ({_UNIQUE_KEYS}) AS unique_keys, ({_COLUMNS_VERSION.format(oid="c.oid")}) AS columns_version,
               CASE WHEN {is_likely} THEN ({columns}) END AS columns
        FROM {_RELATIONS} AND relname = ANY({text_array(relation for _, relation in readings)}::name[])
        """,
    )
    for schema, relation in readings:
        found = [row for row in rows if row["relname"] == relation and schema in (None, row["nspname"])]
        found = [row for row in found if row["is_visible"]] or found
        if len(found) > 1:
            choices = ", ".join(f"{row['nspname']}.{relation}" for row in found[:5])
            raise InvalidInput(f"Several schemas have a table '{relation}'. Name one, such as {choices}.")
        if found:
            return await _with_columns(connection, name, found[0])
    known = [table.name for table in await list_tables(connection)]
    raise NoSuchTable(f"The table '{name}' does not exist. {suggest(name, known)}")


async def _with_columns(connection: Connection, name: str, row: dict[str, Any]) -> Table:
    if not row["is_readable"]:
        raise InvalidInput(
            f"Permission denied for '{name}'. Have its owner run GRANT USAGE ON SCHEMA {identifier(row['nspname'])} "
            f"and GRANT SELECT ON {identifier(row['nspname'], row['relname'])} to the role."
        )
    columns = row["columns"] or await catalog_rows(connection, _COLUMNS.format(oid=f"{row['oid']}::oid"))
    return Table(
        oid=row["oid"],
        database=row["current_database"],
        schema=row["nspname"],
        name=row["relname"],
        kind=KINDS[row["relkind"]],
        estimated_rows=row["estimate"] or 0,
        columns={column["name"]: TableColumn(**column) for column in columns},
        hides_rows=row["row_security_active"],
        foreign_keys=[ForeignKey(**link) for link in row["foreign_keys"]],
        shows_writers=row["shows_writers"],
        server_zone=row["server_zone"],
        server_start=row["pg_postmaster_start_time"],
        shows_cluster=row["shows_cluster"],
        unique_keys=row["unique_keys"],
        columns_version=row["columns_version"] or 0,
    )


def _readings(name: str) -> list[tuple[str | None, str]]:
    """Each schema and table that a name may mean, the likeliest first."""
    readings: list[tuple[str | None, str]] = []
    if parts := re.fullmatch(rf"(?:({_NAME_PART})\.)?({_NAME_PART})", name):
        schema, relation = parts.groups()
        for fold in (str, str.lower):
            readings.append((schema and _unquoted(schema, fold), _unquoted(relation, fold)))
    return [*readings, (None, name)]


def _unquoted(part: str, fold: Callable[[str], str]) -> str:
    return part[1:-1].replace('""', '"') if part.startswith('"') else fold(part)


def _spelt(part: str) -> str:
    return identifier(part) if re.search(r'[".]', part) else part
