"""Drops the repeats that the store cannot: those of items with no id of their own."""

from array import array
from collections import Counter

from xxhash import xxh3_64_intdigest

from spikeline.sources.items.shaping import content_version
from spikeline.store.log import NewEvent


class Repeats:
    """One poll's view of them. Such an item is new if the poll before held no equal one."""

    def __init__(self, memo: bytes) -> None:
        self._earlier = set(array("Q", memo))
        self._present: set[int] = set()
        self._copies: Counter[int] = Counter()

    def drop_from(self, page: list[NewEvent]) -> list[NewEvent]:
        versions: dict[str, int] = {}
        kept = []
        for event in page:
            # Items that differ under one id would replace each other in every poll, so only the first has it.
            if event.identity and versions.setdefault(event.identity, event.version) == event.version:
                kept.append(event)
                continue
            content = content_version(event.payload)
            self._copies[content] += 1
            digest = xxh3_64_intdigest(f"{content} {self._copies[content]}".encode())
            self._present.add(digest)
            if digest not in self._earlier:
                kept.append(event._replace(identity=None))
        return kept

    def memo(self, *, saw_everything: bool) -> bytes:
        """An item is forgotten only once a poll has shown that it is gone."""
        return array(
            "Q", sorted(self._present if saw_everything else self._present | self._earlier)
        ).tobytes()
