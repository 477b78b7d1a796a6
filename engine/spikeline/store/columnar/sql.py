"""Quoting and small expressions in DuckDB's dialect."""

import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

# DuckDB's casts would also take ' 5', '1_000' and 'inf'.
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
# As Go, protobuf and most loggers spell a duration: 12ms, 1.5 s, 2m30s. A lone `5m` may mean something else.
_DURATION = r"^(?:(\d{1,9})h)?(?:(\d{1,9})m)?(\d{1,18}(?:\.\d+)?) ?(ns|us|µs|μs|ms|s)$"


def quote(text: str) -> str:
    """A string literal."""
    literal = "'" + text.replace("'", "''") + "'"
    return "(" + literal.replace("\0", "' || chr(0) || '") + ")" if "\0" in text else literal


def quote_list(texts: Iterable[str]) -> str:
    return f"[{', '.join(map(quote, texts))}]"


def quote_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def instant(time: datetime) -> str:
    """A literal to compare with an event's `time`, which is in UTC and has no zone."""
    return f"TIMESTAMP '{time.astimezone(UTC).replace(tzinfo=None).isoformat()}'"


def cast_number(text: str, sql_type: str) -> str:
    """The number that a VARCHAR spells, or NULL if it spells none that fits the type."""
    return f"CASE WHEN regexp_full_match({text}, '{_NUMBER}') THEN TRY_CAST({text} AS {sql_type}) END"


def number_sql(text: str) -> str:
    """The finite DOUBLE that a VARCHAR spells, or NULL. A duration such as `1.5s` is its number of milliseconds."""
    number = f"TRY_CAST({text} AS DOUBLE)"
    return f"""CASE WHEN regexp_full_match({text}, '{_NUMBER}') AND isfinite({number}) THEN {number}
        WHEN ends_with({text}, 's') THEN {_milliseconds(text)} END"""


def is_duration(text: str) -> bool:
    return bool(re.match(_DURATION, text))


def _milliseconds(text: str) -> str:
    parts = f"regexp_extract({text}, '{_DURATION}', ['hours', 'minutes', 'amount', 'unit'])"
    hours, minutes = (f"coalesce(TRY_CAST(part.{name} AS DOUBLE), 0)" for name in ("hours", "minutes"))
    nanoseconds = "CASE part.unit WHEN 'ns' THEN 1 WHEN 'ms' THEN 1e6 WHEN 's' THEN 1e9 ELSE 1e3 END"
    total = (
        f"(60 * {hours} + {minutes}) * 60000 + round(TRY_CAST(part.amount AS DOUBLE) * {nanoseconds}) / 1e6"
    )
    return f"list_transform([{parts}], lambda part: {total})[1]"


def first_of(choices: Iterable[str], sql_type: str) -> str:
    """The first of any number of expressions that is not NULL."""
    listed = list(choices) or [f"NULL::{sql_type}"]
    return listed[0] if len(listed) == 1 else f"coalesce({', '.join(listed)})"


def select_list(columns: Mapping[str, str]) -> str:
    """From an expression for each name."""
    return ", ".join(name if sql == name else f"{sql} AS {name}" for name, sql in columns.items())
