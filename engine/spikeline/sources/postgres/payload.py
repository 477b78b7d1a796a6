"""SQL that writes a row as JSON, from which it can be rebuilt exactly."""

from spikeline.postgres import Connection
from spikeline.postgres.sql import identifier, literal
from spikeline.sources.postgres.catalog import TableColumn

REPLACED = "The rows that follow replace all earlier ones."
"""The text of a truncate that stands before a new copy of the table."""
JSON_NULLS_FIELD = "$json_nulls"
"""Lists the json and jsonb columns that hold JSON's null and not SQL's. Only such rows have it."""

_UNSTORABLE = r"\\u0000|\\ud[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..)\\ud[c-f].."
_BACKSLASHES = literal("\\\\")
_REPLACEMENT = literal(r"\\ufffd")
_ESCAPE = literal(r"\u")


def payload_sql(columns: list[TableColumn]) -> tuple[str, str]:
    """An expression for the JSON text of the row `t`, and the join that it needs."""
    values = ", ".join(f"{value_sql(column)} AS {identifier(column.name)}" for column in columns)
    payload = "row_to_json(shown.*)::text"
    if documents := [column for column in columns if column.is_one_of("json", "jsonb")]:
        names = ", ".join(f"CASE WHEN {_is_json_null(c)} THEN {literal(c.name)} END" for c in documents)
        payload = f"""
            CASE WHEN {" OR ".join(map(_is_json_null, documents))}
                 THEN left({payload}, -1) || ',"{JSON_NULLS_FIELD}":'
                      || to_json(array_remove(ARRAY[{names}], NULL))::text || '}}'
                 ELSE {payload} END"""
    return payload, f", LATERAL (SELECT {values}) AS shown"


async def payloads_of(connection: Connection, columns: list[TableColumn], rows: str) -> list[str]:
    """The payloads of a query's rows, as they would be stored."""
    payload, join = payload_sql(columns)
    query = (
        f"SELECT {storable_sql('payload')} FROM (SELECT {payload} AS payload FROM ({rows}) AS t {join}) AS t"
    )
    return [row[0] for row in await connection.fetch(query)]


def value_sql(column: TableColumn) -> str:
    """The column in a form whose JSON loses nothing."""
    value = column.sql
    if column.base == "money":
        value += "::numeric" + "[]" * column.is_array
    elif column.base == "other":  # An extension's own cast to JSON may have no way back.
        value += "::text" + "[]" * column.is_array
    if not column.is_array:
        return value
    # What a JSON array cannot say is kept as Postgres's own array text.
    unusual = f"replace(array_dims({value}), '[1:', '') LIKE '%[%'"
    if column.base in ("json", "jsonb"):
        unusual += f" OR EXISTS (SELECT FROM unnest({value}) AS item WHERE item::text ~ '^[[:space:]]*[n[]')"
    return f"CASE WHEN {unusual} THEN to_json({value}::text) ELSE to_json({value}) END"


def from_json_sql(column: TableColumn, json: str) -> str:
    """The way back from `value_sql`, for an array or a composite. `json` is an expression of type text."""
    type = column.base_spelling + "[]" * column.is_array
    return (
        f"""(SELECT value FROM json_to_record(('{{"value":' || {json} || '}}')::json) AS one(value {type}))"""
    )


def may_be_unstorable(columns: list[TableColumn]) -> bool:
    """Only the json type lets in an escaped NUL or a lone surrogate."""
    return any(column.base in ("json", "record") for column in columns)


def storable_sql(payload: str) -> str:
    """The JSON text with U+FFFD for each of those, since one would fail every query that met it."""
    # Escaped backslashes stand aside meanwhile, as a character that JSON text cannot hold.
    masked = f"replace({payload}, {_BACKSLASHES}, chr(1))"
    cleaned = f"regexp_replace({masked}, {literal(_UNSTORABLE)}, {_REPLACEMENT}, 'gi')"
    return (
        f"CASE WHEN strpos({payload}, {_ESCAPE}) = 0 THEN {payload} "
        f"ELSE replace({cleaned}, chr(1), {_BACKSLASHES}) END"
    )


def _is_json_null(column: TableColumn) -> str:
    return f"{column.base}_typeof({column.sql}) = 'null'"
