"""When events arrived, for those whose own times would mislead a trigger."""

from datetime import datetime, timedelta

from spikeline.store import batches
from spikeline.store.columnar.sql import instant
from spikeline.store.database import Store
from spikeline.timeline.relation import Relation
from spikeline.triggers.watched import Watched

CLOCK_SKEW = timedelta(minutes=1)
"""Up to this far ahead of the store's clock, an event's own time is good enough."""
MAX_CLOCK_LEAD = timedelta(hours=15)
"""A local time that is read as UTC can be 14 hours ahead. Anything later is a date to come, not a wrong clock."""
MAX_STEPS = 200


async def arrival_sql(
    store: Store, relation: Relation, since: datetime, at: datetime, step: timedelta
) -> tuple[str, timedelta]:
    """An expression for the time by which an event had arrived, and how much earlier it may have.

    Arrivals are rounded up to steps that end at `at`. All those before `since` count as just before it.
    """
    step = max(step, (at - since) / MAX_STEPS)
    async with store.control() as connection:
        firsts = await batches.first_seqs(connection, relation.stream.id, since, step, at)
    cases = [
        f"WHEN seq >= {seq:d} THEN {instant(min(start + step, at) - timedelta.resolution)}"
        for start, seq in reversed(firsts)
    ]
    earlier = instant(since - timedelta.resolution)
    return f"CASE {' '.join(cases)} ELSE {earlier} END" if cases else earlier, step


async def dated_ahead_sql(store: Store, watched: Watched, source_id: int, at: datetime, arrival: str) -> str:
    """A condition for the events of a clock that runs ahead. Those of a first load keep their own times."""
    first_load_end = 0
    if watched.sources[source_id].spec.get("poll"):
        async with store.control() as connection:
            loaded_at = watched.first_loads.get(source_id, at)
            first_load_end = await batches.last_seq_before(connection, source_id, loaded_at)
    return f"seq > {first_load_end:d} AND time < {instant(at + MAX_CLOCK_LEAD)} AND time > {arrival}"
