"""Stores a group of pushes to one source in one transaction."""

from typing import NamedTuple

from spikeline.store.database import Store
from spikeline.store.jobs import Job
from spikeline.store.log import Append, NewEvent, appending

# Preparing a write does not yield to other requests, so a large push goes in pieces.
EVENTS_PER_WRITE = 10_000


class Parcel(NamedTuple):
    events: list[NewEvent]
    identity: str | None
    """All of them are dropped if a push with this identity has been stored."""


async def commit(store: Store, source: Job, parcels: list[Parcel]) -> list[int]:
    """Returns how many events of each push were new."""
    async with appending(store, source) as append:
        batches = await _without_resends(append, parcels)
        events = [event for batch in batches for event in batch]
        stored: list[NewEvent] = []
        for start in range(0, len(events), EVENTS_PER_WRITE):
            stored += await append.write(events[start : start + EVENTS_PER_WRITE])
    if len(stored) == len(events):
        return list(map(len, batches))
    kept = set(map(id, stored))
    return [sum([id(event) in kept for event in batch]) for batch in batches]


async def _without_resends(append: Append, parcels: list[Parcel]) -> list[list[NewEvent]]:
    """A push with an identity is remembered once, through a stand-in, and not once for each of its events."""
    stand_ins = {
        place: events[0]._replace(identity=identity, version=0)
        for place, (events, identity) in enumerate(parcels)
        if identity and events
    }
    new = set(map(id, await append.without_repeats(list(stand_ins.values()))))
    return [
        [] if place in stand_ins and id(stand_ins[place]) not in new else parcel.events
        for place, parcel in enumerate(parcels)
    ]
