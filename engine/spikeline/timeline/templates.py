"""Mines the message templates of a selection, for grouping and filtering by `pattern`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import anyio.to_thread
import msgspec

from spikeline.core.errors import TooLarge
from spikeline.core.masking import mask_text
from spikeline.store.columnar.sql import quote
from spikeline.timeline.relation import Relation
from spikeline.timeline.scope import Selection
from spikeline.timeline.shown_events import clip_sql
from spikeline.timeline.wordings import (
    PATTERN,
    is_pattern,
    numbers_sql,
    with_server_errors_apart,
    wording_sql,
)

MAX_WORDINGS = 200_000
# Up to this many, searching a list is quicker than a join, which holds every distinct message in memory.
_MAX_SEARCHED_WORDINGS = 500


async def templates_of(selection: Selection) -> dict[int, str]:
    """The template of each wording. Conditions on `pattern` are ignored, as they depend on the result."""
    return {wording: template for wording, template, _ in await mined_wordings(selection)}


async def mined_wordings(
    selection: Selection, amounts: Sequence[str] = ()
) -> list[tuple[int, str, list[int]]]:
    """Each wording with its template, and the sum of each of these expressions over its events."""
    others = tuple(each for each in selection.filter.conditions if each.name != PATTERN)
    events = replace(selection, filter=replace(selection.filter, conditions=others)).union(
        lambda relation: (
            f"{wording_sql(relation)} AS wording, {relation.full_text} AS message"
            + "".join(f", {sql} AS amount_{index}" for index, sql in enumerate(amounts))
        ),
        lambda relation: str(is_pattern(relation, PATTERN)).lower(),
    )
    sums = "".join(f", sum(amount_{index})" for index in range(len(amounts)))
    rows = await selection.snapshot.fetch(
        f"SELECT wording, {clip_sql('min(message)')}{sums} FROM ({events}) GROUP BY 1 LIMIT {MAX_WORDINGS + 1}"
    )
    if len(rows) > MAX_WORDINGS:
        raise TooLarge(
            f"These events have more than {MAX_WORDINGS:,} different messages. "
            "Shorten the time range, or set min_severity."
        )
    templates = await anyio.to_thread.run_sync(mine_templates, {row[0]: row[1] for row in rows})
    return [(wording, templates[wording], totals) for wording, _, *totals in rows]


async def with_templates(
    selection: Selection, names: list[str], mined_from: Selection | None = None
) -> Selection:
    """The selection with its templates known, if one of the names needs them."""
    needed = any(is_pattern(relation, name) for name in names for relation in selection.relations)
    if not needed or selection.filter.templates:
        return selection
    templates = await templates_of(mined_from or selection)
    return replace(selection, filter=replace(selection.filter, templates=templates))


def template_sql(relation: Relation, templates: Mapping[int, str]) -> str:
    """An event's template, looked up by its wording."""
    texts = quote(msgspec.json.encode(list(templates.values())).decode())
    listed = f"""from_json({texts}, '["VARCHAR"]')"""
    if len(templates) <= _MAX_SEARCHED_WORDINGS:
        return f"{listed}[list_position({list(templates)}::UBIGINT[], {wording_sql(relation)})]"
    table = f"SELECT {numbers_sql(list(templates))} AS wording, unnest({listed}) AS template"
    return f"(SELECT template FROM ({table}) WHERE wording = {wording_sql(relation)})"


def mine_templates(examples: dict[int, str]) -> dict[int, str]:
    # The miner compiles many expressions as it loads.
    from spikeline.patterns import mine_patterns

    masked = {wording: mask_text(example) for wording, example in examples.items()}
    templates = with_server_errors_apart(mine_patterns(masked.values()))
    return {wording: templates[message] for wording, message in masked.items()}
