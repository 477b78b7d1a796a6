"""Values that nearly all affected entities' rows share, and that the others' mostly lack.

A table may hold several rows for each entity, which one column tells apart: a tenant has a row for each `flag`. A trait
is then a value in one of those rows, such as `enabled` being true where `flag` is `new_pricing`.
"""

from math import lgamma, log
from typing import NamedTuple

from spikeline.analysis.context.populations import Owner, keys_sql
from spikeline.analysis.context.rows import names_a_row
from spikeline.analysis.models import Query, Trait
from spikeline.analysis.parameters import PARAMETERS
from spikeline.store.columnar.sql import quote_list
from spikeline.timeline.current_rows import current_sql
from spikeline.timeline.relation import Relation, Snapshot

MAX_COMPARED = 2_000
"""On each side."""
MAX_FIELDS = 60
MAX_VALUE_CHARACTERS = 80
MAX_VERSIONS = 1_000_000


class SharedValue(NamedTuple):
    evidence: float
    trait: Trait
    query: Query


async def shared_values(tables: Snapshot, relation: Relation, owner: Owner) -> list[SharedValue]:
    population, entity = owner.population, relation.value(owner.name)
    hit, spared = population.hit[:MAX_COMPARED], population.spared[:MAX_COMPARED]
    fields = [
        name
        for name, info in relation.fields.items()
        if info.types & {"string", "number", "boolean"}
        and name not in (relation.stream.profile.shape.time_column, relation.field_of(owner.name))
    ][:MAX_FIELDS]
    if len(hit) < 2 or not fields or relation.max_events > MAX_VERSIONS:
        return []
    # Logs that hold only errors may name no healthy entity, so the table's others are compared too.
    is_listed = f"{entity} IN {keys_sql(hit + spared)}"
    has_room = len(population.keys) < MAX_COMPARED and owner.is_same_kind
    rows = f"""
        SELECT {entity} AS entity, {entity} IN {keys_sql(hit)} AS is_hit,
            [{", ".join(map(relation.text, fields))}] AS cells
        FROM {relation.table} WHERE {entity} IS NOT NULL AND ({is_listed} OR {has_room}) AND {current_sql(relation)}
        QUALIFY dense_rank() OVER (ORDER BY {is_listed} DESC, entity) <= {2 * MAX_COMPARED}
    """

    distinct = (
        f"[count(DISTINCT cells[{n}]), count(DISTINCT (entity, cells[{n}]))]"
        for n in range(1, len(fields) + 1)
    )
    [(count, affected, unaffected, varieties)] = await tables.fetch(
        f"""
        SELECT count(*), count(DISTINCT entity) FILTER (is_hit), count(DISTINCT entity) FILTER (NOT is_hit),
            [{", ".join(distinct)}] FROM ({rows})
        """
    )
    qualifier = _qualifier(relation, fields, count, varieties)
    # In a table of many rows for each entity, such as orders, the busiest entities have every value.
    if affected < 2 or (count > affected + unaffected and not qualifier):
        return []
    which = f"cells[{fields.index(qualifier) + 1}]" if qualifier else "NULL"
    shared = await tables.fetch(
        f"""
        SELECT which, field, value, count(DISTINCT entity) FILTER (is_hit) AS sharing,
            count(DISTINCT entity) FILTER (NOT is_hit)
        FROM (SELECT entity, is_hit, {which} AS which, unnest({quote_list(fields)}) AS field, unnest(cells) AS value
              FROM ({rows}))
        WHERE coalesce(strlen(value), 0) <= {MAX_VALUE_CHARACTERS} GROUP BY ALL
        HAVING sharing >= {PARAMETERS.common_share * affected} ORDER BY ALL
        """
    )
    found = []
    for row_name, field, value, sharing, others in shared:
        evidence = _against_chance(sharing, affected, others, unaffected)
        if evidence > PARAMETERS.trait_evidence + log(len(fields)):
            where = {qualifier: row_name} if qualifier and field != qualifier and row_name else None
            trait = Trait(
                source=relation.stream.name,
                field=field,
                value="null" if value is None else value,
                where=where,
                entity=population.kind,
                affected=(sharing, affected),
                unaffected=(others, unaffected),
            )
            query = {"sources": [trait.source], "since": "100y", "current": True, "group_by": [owner.name]}
            found.append(
                SharedValue(
                    evidence, trait, query | {"where": _in_payload(relation, {**(where or {}), field: value})}
                )
            )
    return found


def _in_payload(relation: Relation, values: dict[str, str | None]) -> dict[str, str | None]:
    """In `where`, a column's name such as `type` would mean the event's own."""
    return {
        (name if relation.field_of(name) == name else f"payload.{name}"): value
        for name, value in values.items()
    }


def _qualifier(relation: Relation, fields: list[str], rows: int, varieties: list[list[int]]) -> str | None:
    """The text column that tells an entity's rows apart, and whose values recur among the entities."""
    keys = relation.stream.profile.shape.keys
    choices = [
        field
        for field, (values, pairs) in zip(fields, varieties, strict=True)
        if pairs == rows
        and values <= rows / 2
        and (field in keys or "string" in relation.fields[field].types)
    ]
    in_key = next((field for field in choices if field in keys), None)
    # With one row each, any column would do, so it takes a part of the key or a single value to be a row's name.
    is_single = {field for field, (values, _) in zip(fields, varieties, strict=True) if values == 1}
    has_several = any(pairs < rows for _, pairs in varieties)
    named = (field for field in choices if has_several or (field in is_single and names_a_row(field)))
    return in_key or next(named, None)


def _against_chance(count: int, affected: int, other_count: int, unaffected: int) -> float:
    """Minus the log of the hypergeometric chance that entities drawn at random would hold the value so often."""

    def ways(pool: int, drawn: int) -> float:
        return lgamma(pool + 1) - lgamma(drawn + 1) - lgamma(pool - drawn + 1)

    if count * unaffected <= other_count * affected:
        return 0
    return (
        ways(affected + unaffected, count + other_count)
        - ways(affected, count)
        - ways(unaffected, other_count)
    )
