"""Stores a group of pushes to one source in one transaction."""

from collections.abc import Sequence
from typing import NamedTuple

from spikeline.sources.connector import Delivery
from spikeline.store.database import Store
from spikeline.store.jobs import Job
from spikeline.store.log import Append, NewEvent, appending

# Preparing a write does not yield to other requests, so a large push goes in pieces.
EVENTS_PER_WRITE = 10_000


class Receipt(NamedTuple):
    stored: int
    duplicates: int
    rejected: Sequence[str]


async def commit(store: Store, source: Job, deliveries: list[Delivery]) -> list[Receipt]:
    async with appending(store, source) as append:
        batches = await _without_resends(append, deliveries)
        events = [event for batch in batches for event in batch]
        stored: list[NewEvent] = []
        for start in range(0, len(events), EVENTS_PER_WRITE):
            stored += await append.write(events[start : start + EVENTS_PER_WRITE])
    if len(stored) == len(events):
        counts = list(map(len, batches))
    else:
        kept = set(map(id, stored))
        counts = [sum([id(event) in kept for event in batch]) for batch in batches]
    return [
        Receipt(count, len(delivery.events) - count, delivery.rejected)
        for delivery, count in zip(deliveries, counts, strict=True)
    ]


async def _without_resends(append: Append, deliveries: list[Delivery]) -> list[list[NewEvent]]:
    """A push with an identity is remembered once, through a stand-in, and not once for each of its events."""
    stand_ins = {
        place: delivery.events[0]._replace(identity=delivery.identity, version=0)
        for place, delivery in enumerate(deliveries)
        if delivery.identity and delivery.events
    }
    new = set(map(id, await append.without_repeats(list(stand_ins.values()))))
    return [
        [] if place in stand_ins and id(stand_ins[place]) not in new else delivery.events
        for place, delivery in enumerate(deliveries)
    ]
