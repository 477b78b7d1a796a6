"""Resolves a config's `tables` against the database: which tables it selects, with which options and names."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from xxhash import xxh32_hexdigest

from spikeline.core.errors import InvalidInput
from spikeline.core.models import stored_form
from spikeline.postgres import Connection
from spikeline.sources.postgres.catalog import ListedTable, Table, describe, list_tables
from spikeline.sources.postgres.config import PostgresConfig
from spikeline.store.jobs import MEMBER_SEPARATOR

MAX_TABLES = 2000
MAX_NAME_CHARACTERS = 100

_OWN_SCHEMA, _LEDGER = "spikeline", "spikeline_ledger"
_SINKS_OWN_TABLES = (_LEDGER, "spikeline_key_owners", "spikeline_tombstones")
_SINGLE_FIELDS = ("cursor_column", "time_column", "severity_field", "count_field", "error_count_field")


@dataclass(frozen=True)
class TableEntry:
    """A table that `tables` selects."""

    name: str
    oid: int | None
    """None if it is not there, or cannot be read."""
    shared: dict[str, Any]
    """The options that it has from the whole source and from globs."""
    own: dict[str, Any]
    """Those given under its very name."""

    @property
    def options(self) -> dict[str, Any]:
        return self.shared | self.own | {"table": self.name}


@dataclass(frozen=True)
class TableSelection:
    listed: list[ListedTable]
    entries: list[TableEntry]
    written_by_sinks: list[str]
    """Tables that a glob matches, and that are left out so that no sink feeds itself."""


def is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern


async def select(
    connection: Connection,
    config: PostgresConfig,
    names_by_oid: Mapping[int, list[str]],
    sinks: Collection[Mapping[str, Any]],
) -> TableSelection:
    """The tables that `config.tables` selects now.

    `names_by_oid` has the tables that the source already reads, each with every name it has had, the latest last.
    Such a table stays selected after it is dropped, so that its status can report that. `sinks` are configs.
    """
    oids = {name: oid for oid, names in names_by_oid.items() for name in names}
    latest = {names[-1] for names in names_by_oid.values()}
    listed = await list_tables(connection)
    by_name, by_oid = {table.name: table for table in listed}, {table.oid: table for table in listed}
    named: dict[str, list[str]] = {}
    for pattern in config.tables or ():
        if not is_glob(pattern):
            name = pattern if pattern in by_name else await _usual_name(connection, pattern, by_oid, oids)
            named.setdefault(name, []).append(pattern)
    has_ledger = await connection.fetchval("SELECT EXISTS (SELECT FROM pg_class WHERE relname = $1)", _LEDGER)
    # An endpoint's name does not tell its database. A ledger does, but `at_least_once` keeps none.
    sink_tables = {
        sink.get("table") or sink.get("hypertable")
        for sink in sinks
        if has_ledger or _may_write_unrecorded(sink) or sink.get("endpoint") == config.dsn
    }
    vanished = [name for name in sorted(latest) if name not in by_name and oids[name] not in by_oid]
    matchable = [table.name for table in listed if _is_for_globs(table)]
    entries: list[TableEntry] = []
    written: list[TableEntry] = []
    common = stored_form(config)
    common.pop("tables", None)
    for name in dict.fromkeys([*matchable, *named, *vanished]):
        table = by_name.get(name)
        spellings = [name, table.qualified_name] if table else [name, f"public.{name}"]
        if not (entry := _entry(config, common, spellings, named.get(name, []), table)):
            continue
        is_written = name not in named and name not in latest and sink_tables.intersection(spellings)
        (written if is_written else entries).append(entry)
    if len(entries) > MAX_TABLES:
        raise InvalidInput(
            f"tables selects {len(entries):,} tables, and one source reads at most {MAX_TABLES:,}. Narrow its globs."
        )
    return TableSelection(listed, entries, [entry.name for entry in written])


def _may_write_unrecorded(sink: Mapping[str, Any]) -> bool:
    """A table that is named without its schema is more likely the original of the sink's copy elsewhere."""
    schema = (sink.get("table") or "").rpartition(".")[0]
    return sink.get("delivery") == "at_least_once" and schema not in ("", "public")


async def _usual_name(
    connection: Connection, name: str, listed: Mapping[int, ListedTable], known_oids: Mapping[str, int]
) -> str:
    """`public.Orders` is listed as `orders`, and a table that was renamed under its new name."""
    try:
        oid = known_oids.get(name) or (await describe(connection, name)).oid
    except InvalidInput:
        return name
    return listed[oid].name if oid in listed else name


def _is_for_globs(table: ListedTable) -> bool:
    """A view, or a table that inherits, would give another table's rows again."""
    is_own = table.schema == _OWN_SCHEMA or table.relation in _SINKS_OWN_TABLES
    return table.kind in ("table", "partitioned table") and table.stands_alone and not is_own


def _entry(
    config: PostgresConfig,
    common: dict[str, Any],
    spellings: list[str],
    names: list[str],
    table: ListedTable | None,
) -> TableEntry | None:
    """The table's entry, or None if `tables` leaves it out.

    Globs are matched against `spellings`, its name with and without the schema. `names` are the keys of `tables`
    that name it outright. The more exact key wins, since a stored config does not keep their order.
    """
    patterns, name = config.tables or {}, spellings[0]
    globs = [
        pattern
        for pattern in sorted(patterns, key=lambda pattern: (len(pattern.replace("*", "")), pattern))
        if is_glob(pattern) and any(fnmatchcase(spelling, pattern) for spelling in spellings)
    ]
    names = sorted(names, key=lambda pattern: pattern == name)
    if not (globs or names) or patterns[[*globs, *names][-1]] is False:
        return None
    shared, own = dict(common), dict[str, Any]()
    for pattern in [*globs, *names]:
        (shared if is_glob(pattern) else own).update(patterns[pattern] or {})
    return TableEntry(name, table.oid if table else None, shared, own)


def fitted(options: dict[str, Any], table: Table) -> tuple[dict[str, Any], list[str]]:
    """Drops the shared options that name a column which this table lacks. Returns the rest, and those columns."""
    config = PostgresConfig.model_validate({"dsn": "secret:unused"} | options)
    lacking = {field for _, field in config.named_fields() if not table.column_of(field)}
    lacking |= set(config.columns) - table.columns.keys()
    changes: dict[str, Any] = {name: None for name in _SINGLE_FIELDS if getattr(config, name) in lacking}
    changes["labels"] = [label for label in config.labels if label.read_field not in lacking]
    changes["columns"] = [name for name in config.columns if name not in lacking]
    if "severity_field" in changes:
        changes["severity_map"] = {}
    if lacking.intersection(config.template_parts()[1::2]):
        changes["text_template"] = None
    kept = stored_form(config.model_copy(update=changes))
    return {name: value for name, value in kept.items() if name in options}, sorted(lacking)


def source_name(group: str, table: str, taken: Collection[str]) -> str:
    """`taken` is in lower case, since the views of `query_sql` do not tell case apart."""
    plain = table.replace(".", "_")
    name = f"{group}{MEMBER_SEPARATOR}{re.sub(r'[^A-Za-z0-9_]+', '_', plain)}"
    if plain.isascii() and len(name) <= MAX_NAME_CHARACTERS and name.lower() not in taken:
        return name
    return f"{name[: MAX_NAME_CHARACTERS - 9]}_{xxh32_hexdigest(table.encode())}"
