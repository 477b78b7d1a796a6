"""Finds the polled rows that changed but kept their old time, as those timed by `created_at` do."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from spikeline.store.database import Store
from spikeline.timeline.current_rows import row_id_sql
from spikeline.timeline.profile import Stream
from spikeline.timeline.relation import ERRORS_SQL, Relation, snapshot
from spikeline.triggers.config import TriggerConfig

MAX_CHANGES = 100_000


class ChangedRows(NamedTuple):
    seqs: Sequence[int]
    oldest: datetime
    """The earliest of their own times."""

    @property
    def sql(self) -> str:
        return f"seq IN (SELECT unnest('{list(self.seqs)}'::BIGINT[]))"


def may_keep_old_times(stream: Stream) -> bool:
    profile = stream.profile
    return bool(profile.shape.table and profile.shape.keys and profile.clock != "poll")


async def changed_rows(
    store: Store, stream: Stream, config: TriggerConfig, after: int, until: datetime
) -> ChangedRows | None:
    """Those after a sequence number that differ from their row's last version in what the trigger reads.

    So a row that is new or was read again is none, nor is one that had failed already and now gets a note.
    """

    def is_candidate(relation: Relation) -> str:
        return f"seq > {after:d} AND op = 'upsert' AND ({config.event_filter.sql(relation)})"

    async with snapshot(store, [stream], until=until, seqs={stream.id: (after, None)}) as new:
        relation = new.of(stream)
        [(since,)] = await new.fetch(f"SELECT min(time) FROM {relation.table} WHERE {is_candidate(relation)}")
    if not since:
        return None
    # Their earlier versions are no older, so a table whose times do move is read only at its end.
    async with snapshot(store, [stream], since.replace(tzinfo=UTC), until) as versions:
        relation, condition = versions.of(stream), config.condition
        row, names = row_id_sql(relation), filter(None, [condition.field, *condition.group_by])
        values = ", ".join([ERRORS_SQL, *map(relation.value, names)])
        read = f"CASE WHEN {config.event_filter.sql(relation)} THEN hash({values}) END"
        rows = await versions.fetch(
            f"""
            SELECT seq, time FROM {relation.table} WHERE op <> 'delete'
                AND hash({row}) IN (SELECT hash({row}) FROM {relation.table} WHERE {is_candidate(relation)})
            WINDOW versions AS (PARTITION BY {row} ORDER BY seq)
            QUALIFY {is_candidate(relation)} AND time <= lag(time) OVER versions
                AND {read} IS DISTINCT FROM lag({read}) OVER versions
            ORDER BY seq DESC LIMIT {MAX_CHANGES}
            """
        )
    if not rows:
        return None
    return ChangedRows([seq for seq, _ in rows], min(time for _, time in rows).replace(tzinfo=UTC))
