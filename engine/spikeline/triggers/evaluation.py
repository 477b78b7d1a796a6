"""Finds the groups and windows in which a trigger's condition holds.

Only a window with a new event can fire, so the same events never fire twice. That is usually the window that ends
now. Events that come late, after a sleep, an outage or a slow poll, are also judged in the windows that they belong to.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta

from spikeline.store import batches
from spikeline.store.columnar.sql import instant
from spikeline.store.database import Store
from spikeline.timeline.filter import all_of
from spikeline.timeline.measures import PERCENTILE
from spikeline.timeline.metrics import LOOK_BACK, is_metric_sql, may_have_metrics
from spikeline.timeline.relation import ERRORS_SQL, Relation, snapshot
from spikeline.timeline.scope import Selection, select
from spikeline.triggers.arrivals import CLOCK_SKEW, MAX_CLOCK_LEAD, arrival_sql, dated_ahead_sql
from spikeline.triggers.changed_rows import ChangedRows, changed_rows, may_keep_old_times
from spikeline.triggers.config import BASELINE_WINDOWS, MAX_LATENESS, Condition, TriggerConfig
from spikeline.triggers.crossings import Crossing, worst_first
from spikeline.triggers.silences import Silences
from spikeline.triggers.unwatched import PAST_SILENCE, Absence
from spikeline.triggers.watched import Watched
from spikeline.triggers.windows import Windows, interval

ARRIVAL_STEPS_PER_WINDOW = 10
PAST_LAST_BOUND = (
    "A percentile lay past its histogram's last bound, so it could not be compared with the threshold. "
    "Add higher buckets, or set a threshold below that bound."
)


async def _keep_all(crossings: list[Crossing]) -> list[Crossing]:
    return crossings


@dataclass(frozen=True)
class Evaluation:
    store: Store
    watched: Watched
    config: TriggerConfig
    at: datetime
    unread: Mapping[int, tuple[int, int]] | None = None
    """For each source, the new events: those after one sequence number, up to another. None means all."""
    active_since: datetime | None = None
    """When the trigger began to watch. With None, only the window that ends now is judged."""
    past_cooldown: Callable[[list[Crossing]], Awaitable[list[Crossing]]] = _keep_all
    absence: Absence | None = None
    """A past time whose silences are yet to be judged, and from which the sources have caught up."""
    fast_clocks: set[int] = field(default_factory=set)
    """The sources that were seen to date events ahead. It is added to, for the next evaluation."""
    unjudged: set[str] = field(default_factory=set)
    """What could not be judged, as warnings for the trigger's status. It is added to."""

    @property
    def _condition(self) -> Condition:
        return self.config.condition

    @property
    def _windows(self) -> Windows:
        return Windows(self._condition, self.at)

    async def crossings(self) -> list[Crossing]:
        """The current ones and then the late ones, each worst first."""
        if not self.watched.streams:
            return []
        if self._condition.awaits_silence:
            return await self._silences()
        if not (oldest := await self._oldest_new_time()):
            return []
        span = self._condition.span
        # A trigger rests for up to half a window, so anything newer is on time.
        is_behind = self.active_since is not None and oldest < self.at - span / 2
        start = (oldest if is_behind else self.at) - span
        baseline = span * BASELINE_WINDOWS if self._condition.is_spike else timedelta(0)
        async with self._select(start - baseline) as selection:
            selection = replace(selection, extra=self._is_read)
            current = await self._confirmed(selection, await self._current(selection))
            past = await self._confirmed(selection, await self._past(selection, start)) if is_behind else []
        return self._in_order(current, past)

    @asynccontextmanager
    async def _select(self, since: datetime) -> AsyncIterator[Selection]:
        store, watched, at = self.store, self.watched, self.at
        margin = LOOK_BACK if self._condition.measure.function in ("increase", "rate") else timedelta(0)
        changed = await self._changed_rows(since)
        margin = max([margin, *(since - each.oldest for each in changed.values())])
        async with select(
            store, watched.streams, watched.filter, since, at + MAX_CLOCK_LEAD, compare=margin
        ) as selection:
            for relation in selection.relations:
                if relation.time_range and relation.time_range[1] > at + CLOCK_SKEW:
                    self.fast_clocks.add(relation.stream.id)
                if relation.stream.id in self.fast_clocks or relation.stream.id in changed:
                    await self._date_by_arrival(relation, since, changed.get(relation.stream.id))
            yield replace(selection, until=at + CLOCK_SKEW)

    async def _date_by_arrival(
        self, relation: Relation, since: datetime, changed: ChangedRows | None
    ) -> None:
        """For changes that kept their row's old time, and events that are dated ahead."""
        source_id, step = relation.stream.id, self._condition.span / ARRIVAL_STEPS_PER_WINDOW
        arrival, _ = await arrival_sql(self.store, relation, since, self.at, step)
        misdated = [changed.sql] if changed else []
        if source_id in self.fast_clocks:
            misdated.append(await dated_ahead_sql(self.store, self.watched, source_id, self.at, arrival))
        relation.read_time_as(f"CASE WHEN {' OR '.join(misdated)} THEN {arrival} ELSE time END")

    async def _changed_rows(self, since: datetime | None = None) -> dict[int, ChangedRows]:
        """By source, of the events that arrived since a time, or else of the unread ones."""
        found = {}
        for stream in filter(may_keep_old_times, self.watched.streams):
            after, end = (self.unread or {}).get(stream.id, (0, 0))
            if since:
                async with self.store.control() as connection:
                    after = await batches.last_seq_before(connection, stream.id, since)
            elif after == end:
                continue
            if rows := await changed_rows(self.store, stream, self.config, after, self.at + MAX_CLOCK_LEAD):
                found[stream.id] = rows
        return found

    def _in_order(self, current: list[Crossing], past: list[Crossing]) -> list[Crossing]:
        """Leaves out the past ones that a current one continues."""
        firing_now = {crossing.values for crossing in current}
        over = [each for each in past if each.values not in firing_now or self.at - each.end > self._gap]
        return [*worst_first(current, self._condition), *worst_first(over, self._condition)]

    @property
    def _gap(self) -> timedelta:
        """Crossings that are further apart than this are separate incidents."""
        return max(self.config.cooling, self._condition.span)

    def _is_read(self, relation: Relation) -> str:
        """Leaves events that came during the evaluation to the next one."""
        bound = "true" if self.unread is None else f"seq <= {self._unread_of(relation)[1]:d}"
        return all_of([self.watched.after_first_load(relation), bound])

    def _unread_of(self, relation: Relation) -> tuple[int, int]:
        return (self.unread or {}).get(relation.stream.id, (0, 0))

    def _is_new(self, relation: Relation, since: datetime) -> str:
        """Whether an event has not been judged yet, and adds to the measure."""
        if self._condition.field:
            counts = f"{relation.value(self._condition.field)} IS NOT NULL OR {is_metric_sql(relation)}"
        else:
            counts = "true" if self._condition.aggregate == "count" else f"{ERRORS_SQL} > 0"
        after = self._unread_of(relation)[0]
        return all_of([self._is_read(relation), f"seq > {after:d}", f"time >= {instant(since)}", counts])

    def _watched_since(self, source_id: int) -> datetime:
        """A backfill is not late: its events are from before the trigger or the source existed."""
        created_at = self.watched.sources[source_id].created_at
        return max(self.active_since or self.at, created_at, self.at - MAX_LATENESS)

    async def _oldest_new_time(self) -> datetime | None:
        """Reads only the new events, which spares most evaluations the whole window. None if none can fire."""
        start, unread = self.at - self._condition.span, self.unread
        streams = [
            stream
            for stream in self.watched.streams
            if unread is None or (stream.id in unread and unread[stream.id][0] < unread[stream.id][1])
        ]
        if not streams:
            return None
        starts = {stream.id: min(start, self._watched_since(stream.id)) for stream in streams}
        changed = await self._changed_rows(start if unread is None else None)
        async with snapshot(
            self.store, streams, min(starts.values()), self.at + MAX_CLOCK_LEAD, seqs=unread
        ) as new:
            times = Selection(new, self.watched.filter).union(
                lambda _: "time",
                lambda each: self._is_new(each, starts[each.stream.id]),
                lambda each: f"NOT {changed[each.stream.id].sql}" if each.stream.id in changed else "true",
            )
            [(oldest,)] = await new.fetch(f"SELECT min(time) FROM ({times})")
        firsts = [oldest.replace(tzinfo=UTC)] if oldest else []
        for source_id, rows in changed.items():
            async with self.store.control() as connection:
                arrival = await batches.arrival_of(connection, source_id, min(rows.seqs))
            firsts.append(max(arrival or self.at, starts[source_id]))
        return min(firsts, default=None)

    async def _current(self, selection: Selection) -> list[Crossing]:
        start = self.at - self._condition.span
        measured = await self._windows.measured_sql(
            replace(selection, since=start), lambda each: self._is_new(each, start)
        )
        if self._condition.measure.function == PERCENTILE and any(
            map(may_have_metrics, self.watched.streams)
        ):
            too_low = f"is_capped AND value <= '{self._condition.limit!r}'::DOUBLE"
            if await selection.snapshot.fetch(f"SELECT 1 FROM ({measured}) WHERE {too_low} LIMIT 1"):
                self.unjudged.add(PAST_LAST_BOUND)
        return await self.past_cooldown(await self._windows.crossings(selection, f"{measured} WHERE flagged"))

    async def _past(self, selection: Selection, start: datetime) -> list[Crossing]:
        windows = self._windows
        holding = [await self._holding_sql(selection, origin) for origin in windows.origins(start)]
        worst = windows.episodes_sql(holding, self._gap)
        return await self.past_cooldown(await windows.crossings(selection, worst))

    async def _holding_sql(self, selection: Selection, origin: datetime) -> str:
        """Of the windows that follow each other from `origin`, those that have ended, have a new event, and hold."""
        condition, windows = self._condition, self._windows
        measured = await windows.measured_sql(
            replace(selection, until=self.at),
            lambda each: self._is_new(each, self._watched_since(each.stream.id)),
            origin,
        )
        if condition.is_spike:
            # Only a rise is a candidate. An episode's worst window may otherwise lie so deep in it that its
            # whole baseline is raised too. A window with no events has no row, and had no errors.
            measured = f"""
                SELECT * FROM ({measured}) WINDOW earlier AS (
                    {windows.by_group} ORDER BY bucket RANGE BETWEEN
                    {interval(condition.span * BASELINE_WINDOWS)} PRECEDING AND {interval(condition.span)} PRECEDING
                )
                QUALIFY count(*) OVER earlier <= {BASELINE_WINDOWS // 2}
                    OR value >= {condition.factor!r} * median(value) OVER earlier
            """
        return f"""(
            SELECT {", ".join(["value", "bucket", "bucket AS last_bucket", *windows.group_columns])}
            FROM ({measured}) WHERE flagged AND {windows.holds} AND bucket >= {instant(origin)}
                AND bucket < {instant(self.at - condition.span)}
        )"""

    async def _silences(self) -> list[Crossing]:
        condition, absence = self._condition, self.absence
        start = (absence.since if absence else self.at) - condition.span
        baseline = condition.span * BASELINE_WINDOWS if condition.group_by or absence else timedelta(0)
        async with self._select(start - baseline) as selection:
            silences = Silences(
                self.store, self._windows, replace(selection, extra=self.watched.after_first_load)
            )
            current = await silences.current()
            past = []
            if absence and await silences.has_all_events_from(absence):
                past = await silences.past(absence, self._gap)
            elif absence and absence.back_at - absence.since >= condition.span:
                self.unjudged.add(PAST_SILENCE)
        return self._in_order(await self.past_cooldown(current), await self.past_cooldown(past))

    async def _confirmed(self, selection: Selection, crossings: list[Crossing]) -> list[Crossing]:
        """For a spike, enough errors only make a candidate."""
        if not (crossings and self._condition.is_spike):
            return crossings
        from spikeline.triggers.spikes import spikes_among  # It brings in NumPy.

        return await spikes_among(self.store, crossings, selection, self.watched, self.config)
