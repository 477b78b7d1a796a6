"""One local file of events, and the expressions that read its payloads."""

import glob
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from spikeline.core.severity import Severity
from spikeline.store.columnar import bloom, json_sql, ngrams
from spikeline.store.columnar.layout import Column, Layout
from spikeline.store.columnar.sql import cast_number, first_of, number_sql, quote, select_list

OWN_COLUMNS = {
    "seq": "BIGINT",
    "time": "TIMESTAMP",
    "severity": "SMALLINT",
    "key": "VARCHAR",
    "type": "VARCHAR",
    "op": "VARCHAR",
    "text": "VARCHAR",
    "previous": "VARCHAR",
    "total": "BIGINT",
    "errors": "BIGINT",
    "mark": "VARCHAR",
}
"""What every file has beside its payloads."""

TOTAL_SQL = "coalesce(total, 1)"
ERRORS_SQL = f"coalesce(errors, CASE WHEN severity >= {Severity.ERROR:d} THEN {TOTAL_SQL} ELSE 0 END)"

# Neither occurs in JSON, so a payload needs no quoting.
CSV_DELIMITER, CSV_QUOTE = "\x02", "\x01"
_LARGE_MEAN_BYTES = 1_000
_LARGE_EVENT_BYTES = 1 << 20
HUGE_EVENT_BYTES = 8 << 20
_MIN_CSV_BUFFER_BYTES = 1 << 16


@dataclass(frozen=True, eq=False)
class Part:
    """The events of one source with `after < seq <= last_seq`, in Parquet or, if it is to be read once, in CSV.

    The cache keeps the file for as long as anything refers to this object.
    """

    path: Path
    after: int
    last_seq: int
    events: int
    """For a CSV file, an upper bound."""
    bytes: int
    """About how large the events are as text."""
    layout: Layout = field(default_factory=Layout)
    time_range: tuple[datetime, datetime] | None = None
    """The earliest and the latest time. A CSV file's are not known."""
    longest_line: int | None = None
    """Set for a CSV file, to at least the bytes of its longest event."""
    is_rollup: bool = False
    """Whether each row stands for many events, and has their number in place of a payload."""

    @classmethod
    def empty(cls) -> "Part":
        """Gives a query its columns where there are no events. It has no file."""
        return cls(Path(), 0, 0, 0, 0, Layout(all_null=frozenset(["raw"])))

    @property
    def is_csv(self) -> bool:
        return self.longest_line is not None

    @property
    def has_large_events(self) -> bool:
        """Whether reading a few thousand of its events at once can take much memory."""
        has_large_one = (self.longest_line or 0) > _LARGE_EVENT_BYTES
        return self.layout.has_large_events or has_large_one or self.bytes > self.events * _LARGE_MEAN_BYTES

    @property
    def has_huge_event(self) -> bool:
        """Whether reading even one of its events can take much memory."""
        return max(self.longest_line or 0, self.layout.longest_value) > HUGE_EVENT_BYTES

    @property
    def seqs(self) -> range:
        return range(self.after + 1, self.last_seq + 1)

    @property
    def counts_events_singly(self) -> bool:
        """Whether no event has a `total` or `errors` of its own."""
        return {"total", "errors"} <= self.layout.all_null

    def may_hold(self, after: int, end: int, since: datetime | None, until: datetime | None) -> bool:
        """Whether it may have events with `after < seq <= end` and `since <= time < until`."""
        if self.time_range and (
            (since and self.time_range[1] < since) or (until and self.time_range[0] >= until)
        ):
            return False
        return bool(self.events) and max(after, self.after) < min(end, self.last_seq)

    def own_columns(self) -> dict[str, str]:
        """An expression for each of OWN_COLUMNS."""
        text = self.layout.text_column or "text"
        if self.layout.text_column and "text_differs" not in self.layout.all_null:
            text = f"CASE WHEN text_differs THEN text ELSE {text} END"
        absent = {
            name: f"NULL::{OWN_COLUMNS[name]}" for name in ("total", "errors") if name in self.layout.all_null
        }
        return {name: name for name in OWN_COLUMNS} | absent | {"text": text}

    def weight(self) -> str:
        """How many events a row stands for."""
        return "raw::BIGINT" if self.is_rollup else "1"

    def column_text(self, column: Column) -> str:
        return first_of([column.spelt(column.name), *self._other(column)], "VARCHAR")

    def text(self, paths: Sequence[json_sql.Path]) -> str:
        """The value at the first of these paths that has one, as text."""
        return first_of(filter(None, map(self._text_at, paths)), "VARCHAR")

    def number(self, paths: Sequence[json_sql.Path]) -> str:
        """The same value as a DOUBLE."""
        if not (column := self._numeric_column(paths)):
            # A double needs no exact digits, and without them the query is far quicker to plan.
            if not (texts := list(filter(None, (self._text_at(path, json_sql.parsed_at) for path in paths)))):
                return "NULL::DOUBLE"
            return f"list_transform([{first_of(texts, 'VARCHAR')}], lambda spelt: {number_sql('spelt')})[1]"
        value = f"CAST({column.name} AS DOUBLE)"
        if column.type == "decimal" and column.name not in self.layout.short_decimals:
            value = f"CASE WHEN {column.is_short_sql} THEN {value} ELSE {column.name}::VARCHAR::DOUBLE END"
        return first_of([value, *map(number_sql, self._other(column))], "DOUBLE")

    def decimal(self, paths: Sequence[json_sql.Path], scale: int) -> str:
        sql_type, column = f"DECIMAL(38, {scale:d})", self._numeric_column(paths)
        if not column or column.type == "double":
            return cast_number(self.text(paths), sql_type)
        others = (cast_number(other, sql_type) for other in self._other(column))
        return first_of([f"TRY_CAST({column.name} AS {sql_type})", *others], sql_type)

    def exact(self, paths: Sequence[json_sql.Path], scale: int) -> str:
        """Like `decimal`, but in the column's own narrower type if that will do."""
        column = self._numeric_column(paths)
        return column.name if column and self.scale(paths) == scale else self.decimal(paths, scale)

    def scale(self, paths: Sequence[json_sql.Path]) -> int | None:
        """The most decimals of the value, if every event's is known to be a plain number or missing."""
        column = self._numeric_column(paths)
        if column and column.type != "double" and not self._other(column):
            return column.scale
        return None if any(map(self._text_at, paths)) else 0

    def may_have(self, paths: Sequence[json_sql.Path], texts: Sequence[str]) -> str:
        """A condition that every event meets whose value is one of the texts."""
        column = self._only_column(paths)
        filters = self.layout.filters.get(column.name, []) if column else []
        return _in_row_groups(filters, lambda: bloom.matching(self.path, filters, texts))

    def may_contain(self, hashes: Sequence[int]) -> str:
        """A condition that every event meets whose `full_text` holds the phrase with these n-gram hashes."""
        filters = self.layout.text_filters
        return _in_row_groups(filters, lambda: ngrams.matching(self.path, filters, hashes))

    def json(self, paths: Sequence[json_sql.Path]) -> str:
        values = (f"json_extract({self.payload()}, {quote(json_sql.pointer(path))})" for path in paths)
        return first_of(values, "JSON")

    def payload(self) -> str:
        template = self.layout.template
        rendered = [template.render(self.column_text)] if not self.is_csv else []
        return first_of([*self._raw(), *rendered], "VARCHAR")

    def full_text(self) -> str:
        """The text that the event was stored with or, where it has none, the description of its payload."""
        text = self.own_columns()["text"]
        return text if self.layout.all_have_text else f"coalesce({text}, {self.description()})"

    def description(self) -> str:
        """The payload as `name=value` pairs."""
        described = self.layout.template.describe(self.column_text)
        if self._raw():
            described = f"CASE WHEN raw IS NULL THEN {described} ELSE {json_sql.described('raw')} END"
        return described

    def _text_at(
        self, path: json_sql.Path, read: Callable[[str, json_sql.Path], str] = json_sql.text_at
    ) -> str | None:
        """None if no event can have a value there."""
        template = self.layout.template
        if column := template.columns.get(path):
            is_empty = column.name in self.layout.all_null and not self._other(column)
            return None if is_empty else self.column_text(column)
        if template.overlaps(path):
            return read(self.payload(), path)
        if not self._raw() or (self.layout.fields_complete and not self._is_listed(path)):
            return None
        return f"CASE WHEN {json_sql.may_have('raw', path)} THEN {read('raw', path)} END"

    def _is_listed(self, path: json_sql.Path) -> bool:
        return any(path[: len(seen.path)] == seen.path[: len(path)] for seen in self.layout.fields)

    def _only_column(self, paths: Sequence[json_sql.Path]) -> Column | None:
        """The column that alone holds the value, if there is one."""
        held = [path for path in paths if self._text_at(path)]
        return self.layout.template.columns.get(held[0]) if len(held) == 1 else None

    def _numeric_column(self, paths: Sequence[json_sql.Path]) -> Column | None:
        column = self._only_column(paths)
        return column if column and column.type != "text" else None

    def _other(self, column: Column) -> list[str]:
        return [] if column.type == "text" or column.other in self.layout.all_null else [column.other]

    def _raw(self) -> list[str]:
        return [] if "raw" in self.layout.all_null else ["raw"]


def _in_row_groups(
    filters: list[bloom.RowGroupFilter], matching: Callable[[], list[bloom.RowGroupFilter]]
) -> str:
    try:
        found = matching() if filters else []
    except OSError:
        # The query will find that the file has gone, and fetch it again.
        return "true"
    if len(found) == len(filters):
        return "true"
    return " OR ".join(f"seq BETWEEN {each.first_seq} AND {each.last_seq}" for each in found) or "false"


def scan_sql(parts: Sequence[Part]) -> str:
    """A table function that reads these files, which are all Parquet or all CSV."""
    if not parts[0].path.name:
        return (
            f"(SELECT {', '.join(f'NULL::{type} AS {name}' for name, type in OWN_COLUMNS.items())} LIMIT 0)"
        )
    if parts[0].is_csv:
        return csv_scan_sql(parts, OWN_COLUMNS | {"raw": "VARCHAR"})
    return f"read_parquet([{', '.join(map(path_sql, parts))}], hive_partitioning = false)"


def csv_scan_sql(parts: Sequence[Part], types: dict[str, str]) -> str:
    files = f"[{', '.join(map(path_sql, parts))}]"
    columns = ", ".join(f"'{name}': '{type}'" for name, type in types.items())
    longest = max(_MIN_CSV_BUFFER_BYTES, *((part.longest_line or 0) + 1 for part in parts))
    return f"""read_csv(
        {files}, columns = {{{columns}}}, auto_detect = false, header = false, hive_partitioning = false,
        delim = '{CSV_DELIMITER}', quote = '{CSV_QUOTE}', escape = '{CSV_QUOTE}', new_line = '\\n',
        allow_quoted_nulls = false, parallel = false, max_line_size = {longest}, buffer_size = {2 * longest}
    )"""


def rows_sql(parts: Sequence[Part]) -> str:
    """A query for the events of files with one layout, as they were stored: OWN_COLUMNS, and the payload as `raw`."""
    return (
        f"SELECT {select_list(parts[0].own_columns() | {'raw': parts[0].payload()})} FROM {scan_sql(parts)}"
    )


def path_sql(part: Part) -> str:
    """DuckDB takes a file's name as a glob, and a data folder's name may hold brackets."""
    return quote(glob.escape(str(part.path)))
