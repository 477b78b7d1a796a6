"""Exact counts of the spike and of its baseline, by source and key."""

from collections.abc import Iterable
from typing import NamedTuple

from spikeline.analysis.spikes.series import Period
from spikeline.postgres import Connection
from spikeline.timeline.profile import ERRORS_SQL, TOTAL_SQL
from spikeline.timeline.selection import Selection, union


class Sums(NamedTuple):
    events: int = 0
    total: int = 0
    errors: int = 0


def added(parts: Iterable[Sums]) -> Sums:
    return Sums(*map(sum, zip(*parts, strict=True)))


class Census:
    def __init__(self, period: Period | None, by_source: dict[str, dict[str, Sums]]) -> None:
        self.period = period
        self.by_source = by_source
        """Each source's sums by key."""
        self.sources = {name: added(keys.values()) for name, keys in by_source.items()}
        self.whole = added(self.sources.values())

    @property
    def seconds(self) -> float:
        return self.period.length.total_seconds() if self.period else 0

    def of_keys(self, keys: Iterable[str]) -> Sums:
        return added(own[key] for key in keys for own in self.by_source.values() if key in own)


async def take_census(connection: Connection, selection: Selection, period: Period | None) -> Census:
    """It reads no JSON, so it is quick."""
    by_source: dict[str, dict[str, Sums]] = {stream.name: {} for stream in selection.streams}
    if period:
        names = {stream.id: stream.name for stream in selection.streams}
        columns = f"source_id, key, count(*), sum({TOTAL_SQL})::bigint, sum({ERRORS_SQL})::bigint"
        scans = period.of(selection).scans(lambda _: columns, tail="GROUP BY 1, 2")
        for source_id, key, *sums in await connection.fetch(union(scans)):
            by_source[names[source_id]][key] = Sums(*sums)
    return Census(period, by_source)
