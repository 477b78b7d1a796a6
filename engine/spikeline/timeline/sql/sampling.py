"""A view's columns and their types come from samples. This checks them against every event."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from spikeline.timeline.relation import Relation
from spikeline.timeline.scope import Selection
from spikeline.timeline.sql.views import Column, is_table

MAX_SOUGHT_FIELDS = 20
MAX_NAMED_COLUMNS = 5
MAX_DECIMAL_DIGITS = 38


async def rare_fields(selection: Selection, relation: Relation, names: Iterable[str]) -> dict[str, str]:
    """The type of each of these fields that the samples missed and some event has."""
    sought = [name for name in dict.fromkeys(names) if name not in relation.fields][:MAX_SOUGHT_FIELDS]
    if relation.fields_complete or not sought:
        return {}

    def type_sql(name: str) -> str:
        text = relation.text(name)
        return f"""CASE WHEN count({text}) = 0 THEN NULL
            WHEN bool_and({text} IN ('true', 'false')) THEN 'BOOLEAN'
            WHEN bool_and(regexp_full_match({text}, '0|-?[1-9][0-9]{{0,17}}')) THEN 'BIGINT'
            WHEN bool_and(regexp_full_match({text}, '-?(0|[1-9][0-9]*)([.][0-9]+)?')) THEN 'DOUBLE'
            ELSE 'VARCHAR' END"""

    [types] = await selection.snapshot.fetch(
        f"SELECT {', '.join(map(type_sql, sought))} FROM {relation.table}"
    )
    return {name: type for name, type in zip(sought, types, strict=True) if type}


async def misfits(selection: Selection, columns: Sequence[Column]) -> dict[Column, int]:
    """The columns of one source's view whose types misread some values, and how many."""
    doubtful = {each: sql for each in columns if (sql := each.misfit_sql())}
    if not doubtful:
        return {}

    async def counts(among: Selection) -> tuple[int, ...]:
        listed = ", ".join(f"count(*) FILTER ({sql})" for sql in doubtful.values())
        [row] = await selection.snapshot.fetch(among.union(lambda _: listed))
        return row

    # Finding a table's current rows costs more than the count, and is needed only if some version misfits.
    found = await counts(replace(selection, current=False))
    if any(found) and is_table(selection.relations[0].stream):
        found = await counts(selection)
    return {column: count for column, count in zip(doubtful, found, strict=True) if count}


async def wider_type(selection: Selection, column: Column) -> str:
    """For a column of numbers, a type that neither rounds nor overflows, as far as there is one."""
    if not column.type.startswith(("BIGINT", "DECIMAL", "DOUBLE")):
        return column.type
    numbers = selection.union(
        lambda relation: f"{relation.text(column.field)} AS digits, {column.misfit_sql()} AS is_misread",
        lambda relation: f"{relation.number(column.field)} IS NOT NULL",
    )
    [(misread, whole, scale, has_exponent)] = await selection.snapshot.fetch(
        f"""
        SELECT bool_or(is_misread), max(length(ltrim(split_part(digits, '.', 1), '-'))),
            max(length(rtrim(split_part(digits, '.', 2), '0'))), bool_or(digits ILIKE '%e%')
        FROM ({numbers})
        """
    )
    if not misread:
        return column.type
    return (
        "DOUBLE"
        if has_exponent or whole + scale > MAX_DECIMAL_DIGITS
        else f"DECIMAL({MAX_DECIMAL_DIGITS},{scale})"
    )


def type_notes(view: str, columns: Sequence[Column], misread: Mapping[Column, int]) -> list[str]:
    """Says where no one type can hold a column's values."""
    notes = []
    if mixed := [each.name for each in columns if each.is_mixed][:MAX_NAMED_COLUMNS]:
        notes.append(
            f"In {view}, numbers are mixed with text, and so compare and sort as text, in: {', '.join(mixed)}. "
            "For the numbers, use TRY_CAST(name AS DOUBLE)."
        )
    if listed := [f"{count:,} in {each.name} ({each.type})" for each, count in misread.items()]:
        notes.append(
            f"In {view}, values that do not fit their column's type were read as NULL or rounded: "
            f"{', '.join(listed[:MAX_NAMED_COLUMNS])}{' and more' * (len(listed) > MAX_NAMED_COLUMNS)}. "
            "_payload ->> 'name' gives them as text."
        )
    return notes
