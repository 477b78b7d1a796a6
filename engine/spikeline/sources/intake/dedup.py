"""Drops what a sender's keys and ids show to be sent again.

An idempotency key marks a whole push, and an `id_field` an item. An item that equals the last one with its id is
dropped. One that equals an older one has changed back, as in `open`, `closed`, `open`, or is a late retry. It is no
retry if its push has a new key, or if that older one is from before any sender would still be trying.
"""

from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from spikeline.sources.items.shaping import id_and_version
from spikeline.store import item_versions, seen
from spikeline.store.log import Append, NewEvent


class PendingPush(NamedTuple):
    events: list[NewEvent]
    identity: str | None
    """All of its events are dropped if a push with this identity has been stored."""


async def without_resends(append: Append, pushes: list[PendingPush]) -> list[list[NewEvent]]:
    """The events to write for each push. Writing them drops the repeats among those with other identities."""
    # A push is recorded once, as its first event under the push's identity.
    markers = {
        place: events[0]._replace(identity=identity, version=0)
        for place, (events, identity) in enumerate(pushes)
        if identity and events
    }
    new = set(map(id, await append.without_repeats(list(markers.values()))))
    batches = [
        [] if place in markers and id(markers[place]) not in new else push.events
        for place, push in enumerate(pushes)
    ]
    events = list(chain.from_iterable(batches))
    # One source gives only one kind of identity.
    first = next(filter(attrgetter("identity"), events), None)
    if not (first and id_and_version(first)):
        return batches
    keyed = {id(event) for place in markers for event in batches[place]}
    changed = set(map(id, await _changed_items(append, events, keyed)))
    # With no identity, they are not judged again when they are written.
    return [[_without_identity(event) for event in batch if id(event) in changed] for batch in batches]


async def _changed_items(append: Append, events: list[NewEvent], keyed: set[int]) -> list[NewEvent]:
    """Those that are new or have changed back. `keyed` has the `id()` of each whose push has a new key."""
    connection, source_id = append.connection, append.source.id
    items = list(map(id_and_version, events))
    new = set(map(id, await append.without_repeats(events)))
    last: dict[str, int] = {}
    old: set[str] = set()
    if len(new) < len(events):
        repeats = {
            event.identity: item
            for event, item in zip(events, items, strict=True)
            if event.identity and item and id(event) not in new
        }
        last = await item_versions.read(connection, source_id, (item_id for item_id, _ in repeats.values()))
        old = await seen.past_retrying(connection, source_id, repeats)
    kept, changed, reverted = [], {}, []
    for event, item in zip(events, items, strict=True):
        if item and event.identity:
            item_id, version = item
            if id(event) not in new:
                is_retry = id(event) not in keyed and event.identity not in old
                if is_retry or last.get(item_id, version) == version:
                    continue
                reverted.append(event.identity)
            last[item_id] = changed[item_id] = version
        elif id(event) not in new:
            continue
        kept.append(event)
    await item_versions.write(connection, source_id, changed)
    await seen.renew(connection, source_id, reverted)
    return kept


def _without_identity(event: NewEvent) -> NewEvent:
    return tuple.__new__(NewEvent, (*event[:-2], None, 0))  # `_replace` takes three times as long.
