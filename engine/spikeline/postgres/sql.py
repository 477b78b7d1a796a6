"""Quoting, for SQL that cannot take parameters: COPY, DDL and composed queries."""

from collections.abc import Iterable
from datetime import datetime


def identifier(*parts: str) -> str:
    """A quoted name, such as `identifier("public", "Orders")`."""
    return ".".join('"' + part.replace('"', '""') + '"' for part in parts)


def literal(text: str) -> str:
    # The E form means the same whatever standard_conforming_strings says.
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


def text_array(items: Iterable[str]) -> str:
    return f"ARRAY[{', '.join(map(literal, items))}]::text[]"


def integer_array(numbers: Iterable[int]) -> str:
    return f"'{{{','.join(f'{number:d}' for number in numbers)}}}'::int[]"


def timestamp(instant: datetime) -> str:
    return f"'{instant.isoformat()}'::timestamptz"


def containing(text: str) -> str:
    """A LIKE pattern that matches anything with this text in it."""
    return literal("%" + text.replace("\\", "\\\\").replace("%", "\\%").replace("_", "\\_") + "%")
