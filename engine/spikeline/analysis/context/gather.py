"""Joins an incident's entities to the other sources: their rows, what those share, and what changed."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import chain

from spikeline.analysis.concurrency import for_each
from spikeline.analysis.context.changes import Edit, Feed, is_timed_by_creation, read_edits, read_feeds
from spikeline.analysis.context.populations import Population, owner_of
from spikeline.analysis.context.rows import MAX_ROWS, latest_rows, shown_row
from spikeline.analysis.context.traits import MAX_VERSIONS, SharedValue, shared_values
from spikeline.analysis.models import Affected
from spikeline.analysis.parameters import PARAMETERS
from spikeline.analysis.periods import Period, earlier
from spikeline.analysis.roles import role_of
from spikeline.core.replies import rounded, that_fit
from spikeline.store import batches
from spikeline.store.database import Store
from spikeline.timeline.entities import Entities
from spikeline.timeline.profile import Stream
from spikeline.timeline.relation import Relation, Snapshot, snapshot

MAX_QUIET_FEEDS = 12
MAX_AFFECTED = 20
MAX_TRAITS = 3
AFFECTED_CHARACTERS = 2_800


@dataclass(frozen=True)
class Surroundings:
    """All sources, whether or not the question names them."""

    store: Store
    streams: list[Stream]
    entities: Entities
    tables: Snapshot
    """Over all time."""
    failing: Collection[str] = ()
    """The sources whose events are the incident, and so are not its context."""
    unread_feeds: set[str] = field(default_factory=set)
    """The quiet sources past MAX_QUIET_FEEDS, of which `edits` read only the announcements."""

    @property
    def _tables(self) -> list[Relation]:
        return [
            each for each in self.tables.relations if each.max_events and each.stream.name not in self.failing
        ]

    async def edits(self, populations: Sequence[Population], window: Period, width: timedelta) -> list[Edit]:
        # The onset is the start of a bucket, so what set it off may lie within that bucket.
        near = Period(
            earlier(window.since, max(PARAMETERS.change_lookback, width)),
            window.since + min(width, window.length),
        )
        with_alerts = Period(
            near.since, max(near.until, min(window.since + PARAMETERS.alert_delay, window.until))
        )
        edits = []
        for table in self._tables:
            owner, arrivals = owner_of(table, populations, self.entities), []
            if is_timed_by_creation(table.stream):
                async with self.store.control() as connection:
                    arrivals = await batches.arrivals(connection, table.stream.id, *near)
            edits += await read_edits(self.tables, table, near, owner, arrivals=arrivals)
        feeds = [stream for stream in self.streams if role_of(stream) in ("log", "alert")]

        async def from_feed(sent: Feed) -> list[Edit]:
            feed, stream = sent.relation, sent.relation.stream
            owner = owner_of(feed, populations, self.entities)
            if role_of(stream) == "alert":
                return await read_edits(recent, feed, with_alerts, owner)
            if sent not in quiet[:MAX_QUIET_FEEDS]:
                return await read_edits(recent, feed, near, owner, types=sent.announcements)
            if not stream.profile.shape.keys:
                return await read_edits(recent, feed, near, owner)
            # Its items' earlier versions may be of any age.
            async with snapshot(self.store, [stream]) as history:
                return await read_edits(history, history.of(stream), near, owner)

        async with snapshot(self.store, feeds, *with_alerts) as recent:
            logs = await read_feeds(recent, near, uncounted=set(self.failing))
            alerts = [each for each in logs if role_of(each.relation.stream) == "alert"]
            quiet = [each for each in logs if each.is_quiet and each not in alerts]
            self.unread_feeds.update(each.relation.stream.name for each in quiet[MAX_QUIET_FEEDS:])
            wanted = [
                each for each in logs if each.announcements or each in [*alerts, *quiet[:MAX_QUIET_FEEDS]]
            ]
            from_feeds = await for_each(from_feed, wanted)
        return [*edits, *chain.from_iterable(from_feeds)]

    def unread(self, populations: Sequence[Population], edits: Sequence[Edit]) -> list[str]:
        """What was too large to be read whole."""
        busy = dict.fromkeys(edit.source for edit in edits if edit.weight > 1)
        several = [each for each in populations if len(each.hit) > 1]
        large = (
            table.stream.name
            for table in self._tables
            if table.max_events > MAX_VERSIONS and owner_of(table, several, self.entities)
        )
        return [
            *(f"the earlier changes in {name} (too many)" for name in busy),
            *(f"what the rows of {name} have in common (too many)" for name in large),
            *([f"changes in {len(self.unread_feeds)} more quiet sources"] if self.unread_feeds else []),
        ]

    async def traits(self, populations: Sequence[Population]) -> list[SharedValue]:
        """The strongest first."""
        found = []
        for table in self._tables:
            if owner := owner_of(table, populations, self.entities):
                found += await shared_values(self.tables, table, owner)
        return sorted(found, key=lambda each: -each.evidence)[:MAX_TRAITS]

    async def affected(
        self,
        populations: Sequence[Population],
        telling: Collection[str],
        limit: int = MAX_AFFECTED,
        characters: int = AFFECTED_CHARACTERS,
    ) -> list[Affected]:
        """The worst hit of the first population. `telling` are the columns to show first."""
        population = populations[0]
        # A tenant's flag may name a user too, but is no row of that user's.
        rivals = [population, *(each for each in populations if not each.names)]
        worst, keys = population.worst_first[:limit], population.hit[:limit]
        found = [
            await latest_rows(self.tables, table, owner.name, keys)
            for table in self._tables
            if keys and (owner := owner_of(table, rivals, self.entities)) and owner.population is population
        ]
        # A table with one row for each entity describes it, so it comes before its orders and the like.
        found.sort(key=lambda rows: max(map(len, rows.values()), default=0))
        each, room = MAX_ROWS if len(worst) <= 3 else 1, characters // (len(worst) + 1)
        affected = [
            Affected(
                key=key,
                errors=round(population.tallies.cases[row]),
                expected=rounded(population.expected[row]),
                rows=that_fit(
                    [shown_row(one, telling) for rows in found for one in rows.get(key, [])[:each]], room
                ),
            )
            for row, key in zip(worst, keys, strict=True)
        ]
        return affected[: len(that_fit([entity.as_json() for entity in affected], characters))]
