"""Entities' current rows in the table sources."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import UTC

from spikeline.analysis.context.populations import keys_sql
from spikeline.core.replies import clipped, decode_exactly
from spikeline.core.times import format_instant
from spikeline.timeline.current_rows import current_sql
from spikeline.timeline.events import Event
from spikeline.timeline.relation import Relation, Snapshot

MAX_ROWS = 2
"""For each entity and table."""
MAX_FIELDS = 12


async def latest_rows(
    tables: Snapshot, relation: Relation, name: str, keys: Sequence[str]
) -> dict[str, list[Event]]:
    """The newest rows in which the label or field `name` has each key, however old they are."""
    owner = relation.value(name)
    records = await tables.fetch(
        f"""
        SELECT {owner}, time, {relation.payload} FROM {relation.table} WHERE seq IN (
            SELECT seq FROM {relation.table} WHERE {current_sql(relation, among=f"{owner} IN {keys_sql(keys)}")}
            QUALIFY row_number() OVER (PARTITION BY {owner} ORDER BY time DESC, seq DESC) <= {MAX_ROWS}
        ) ORDER BY time DESC, seq DESC
        """
    )
    rows = defaultdict(list)
    for key, time, payload in records:
        shown_time = format_instant(time.replace(tzinfo=UTC))
        rows[key].append(
            {"source": relation.stream.name, "time": shown_time, "payload": decode_exactly(payload)}
        )
    return rows


def shown_row(row: Event, first_fields: Collection[str]) -> Event:
    payload = row["payload"]
    kept = set(sorted(payload, key=lambda name: name not in first_fields)[:MAX_FIELDS])
    shown = {clipped(name): clipped(value, 60) for name, value in payload.items() if name in kept}
    left_out = {"more_fields": len(payload) - len(kept)} if len(payload) > len(kept) else {}
    return row | {"payload": shown} | left_out


def names_a_row(column: str) -> bool:
    """Whether it says which flag or setting a row is about."""
    return column.lower().rpartition("_")[2] in ("flag", "feature", "name", "key", "setting")
