"""The sources whose errors are judged together, today and on earlier days."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property

import numpy as np

from spikeline.analysis.roles import Source
from spikeline.analysis.spikes import seasons
from spikeline.analysis.spikes.detection import Counts, Rise, evidence_needed, find_rises, with_edges
from spikeline.analysis.spikes.series import DAY, Grid, Series, pooled, series_by_source
from spikeline.postgres import Connection
from spikeline.timeline.selection import Selection

# A filter may need a scan of every event, so it looks back fewer days.
FILTERED_DAYS = 2


@dataclass(frozen=True)
class View:
    """One series to search: a source, several together, or one value within them."""

    selection: Selection
    today: Series
    earlier_days: list[Series]
    """Yesterday first."""
    errors_only: bool
    connected: datetime

    def _counts(self, series: Series) -> Counts:
        return series.against_time(self.connected) if self.errors_only else series.against_traffic()

    @cached_property
    def plain(self) -> Counts:
        return self._counts(self.today)

    @cached_property
    def earlier(self) -> list[Counts]:
        days = (self._counts(day) for day in self.earlier_days)
        return [
            day for day in days if 2 * np.count_nonzero(day.exposure) >= np.count_nonzero(self.plain.exposure)
        ]

    @cached_property
    def counts(self) -> Counts:
        """With the daily shape taken out."""
        return seasons.adjusted(self.plain, self.earlier)

    def rise(self, first: int, *, looks: int = 1, clumping: float = 1) -> Rise | None:
        """The largest rise that is neither noise nor a daily habit."""
        needed = evidence_needed(self.counts, first, looks)
        for rise in find_rises(self.counts, first, looks=looks, clumping=clumping):
            if not seasons.recurs(rise, self.plain, self.earlier, needed):
                return with_edges(self.counts, rise)
        return None


@dataclass(frozen=True)
class Panel:
    selection: Selection
    sources: Mapping[str, Source]
    grid: Grid
    days: list[dict[str, Series]]
    """Each source's series today, yesterday and so on."""

    @cached_property
    def whole(self) -> Series:
        return pooled(self.grid, (self.days[0][stream.name] for stream in self.selection.streams))

    @cached_property
    def pools(self) -> list[View]:
        """Sources that log their traffic, and apart from them those that log only errors."""
        names = [stream.name for stream in self.selection.streams]
        kinds = ([name for name in names if self.days[0][name].errors_only == only] for only in (False, True))
        return [self._view(kind) for kind in kinds if kind]

    @cached_property
    def members(self) -> list[View]:
        """Each source by itself, where a pool could hide it."""
        shared = (pool.selection.streams for pool in self.pools if len(pool.selection.streams) > 1)
        return [self._view([stream.name]) for streams in shared for stream in streams]

    @property
    def shows_traffic(self) -> bool:
        return not any(pool.errors_only for pool in self.pools)

    @property
    def key_names(self) -> set[str]:
        """What causes call the key."""
        return {stream.key_label or "key" for stream in self.selection.streams}

    def _view(self, names: Sequence[str]) -> View:
        today, *earlier = (pooled(day[names[0]].grid, map(day.__getitem__, names)) for day in self.days)
        selection = replace(self.selection, streams=[self.sources[name].stream for name in names])
        connected = min(self.sources[name].first_time for name in names)
        return View(selection, today, earlier, today.errors_only, connected)


async def earlier_days(
    connection: Connection, selection: Selection, grid: Grid, connected: datetime
) -> list[dict[str, Series]]:
    """The same buckets on each earlier day that the sources go back to, yesterday first."""
    if DAY % grid.width:
        return []
    middle = grid.start + (grid.until - grid.start) / 2
    days = min((middle - connected) // DAY, FILTERED_DAYS if selection.where else seasons.DAYS_IN_WEEK)
    return [
        await series_by_source(connection, selection, grid.earlier(DAY * day)) for day in range(1, days + 1)
    ]
