"""Finds the groups and windows in which a trigger's condition holds.

Only a window with a new event can fire, so the same events never fire twice. That is usually the window that ends
now. Events that come late, after a sleep, an outage or a slow poll, are also judged in the windows that they belong to.
"""

import sys
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from spikeline.store.columnar.sql import instant
from spikeline.store.database import Store
from spikeline.store.log import MAX_KEY_CHARACTERS
from spikeline.timeline.aggregates import grouped_sql
from spikeline.timeline.filter import all_of
from spikeline.timeline.metrics import is_metric_sql
from spikeline.timeline.relation import ERRORS_SQL, Relation, snapshot
from spikeline.timeline.scope import RelationSql, Selection, select
from spikeline.triggers.config import BASELINE_WINDOWS, COMPARISONS, MAX_LATENESS, Condition, TriggerConfig
from spikeline.triggers.crossings import Crossing, worst_first
from spikeline.triggers.watched import Watched

CLOCK_SKEW = timedelta(minutes=1)
"""How far senders' clocks may run ahead of the store's."""
STEPS_PER_WINDOW = 8
"""Past windows end this many times in a window's length, so that a burst is not missed for being cut in two."""
MAX_GROUPS = 100_000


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

    @property
    def _condition(self) -> Condition:
        return self.config.condition

    async def crossings(self) -> list[Crossing]:
        """The current ones and then the late ones, each worst first."""
        if not self.watched.streams:
            return []
        if self._condition.awaits_silence:
            return await self.past_cooldown(await self._silences())
        if not (oldest := await self._oldest_new_time()):
            return []
        span = self._condition.span
        # A trigger rests for up to half a window, so anything newer is on time.
        is_behind = self.active_since is not None and oldest < self.at - span / 2
        start = (oldest if is_behind else self.at) - span
        baseline = span * BASELINE_WINDOWS if self._condition.is_spike else timedelta(0)
        since, until = start - baseline, self.at + CLOCK_SKEW
        async with select(self.store, self.watched.streams, self.watched.filter, since, until) as selection:
            selection = replace(selection, extra=self._is_read)
            current = await self._confirmed(selection, await self._current(selection))
            past = await self._confirmed(selection, await self._past(selection, start)) if is_behind else []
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
        async with snapshot(
            self.store, streams, min(starts.values()), self.at + CLOCK_SKEW, seqs=unread
        ) as new:
            times = Selection(new, self.watched.filter).union(
                lambda _: "time", lambda relation: self._is_new(relation, starts[relation.stream.id])
            )
            [(oldest,)] = await new.fetch(f"SELECT min(time) FROM ({times})")
        return oldest.replace(tzinfo=UTC) if oldest else None

    async def _current(self, selection: Selection) -> list[Crossing]:
        start = self.at - self._condition.span
        measured = await self._measured_sql(
            replace(selection, since=start), lambda each: self._is_new(each, start)
        )
        return await self.past_cooldown(await self._holding(selection, f"{measured} WHERE flagged"))

    async def _past(self, selection: Selection, start: datetime) -> list[Crossing]:
        """The worst window of each episode, so that a night of errors is one firing and not one for each cooldown.

        An episode is a group's run of windows that hold, with at most `_gap` from one to the next.
        """
        span, group = self._condition.span, ", ".join(["true", *self._group_columns])
        # One query judges windows that follow each other, so a few staggered ones cover any length of time.
        steps = [
            await self._windows_sql(selection, start + span * step / STEPS_PER_WINDOW)
            for step in range(STEPS_PER_WINDOW)
        ]
        worst = f"""
            WITH windows AS ({" UNION ALL ".join(steps)}), marked AS (
                SELECT *, bucket - lag(bucket) OVER (PARTITION BY {group} ORDER BY bucket) AS pause FROM windows
            ), numbered AS (
                SELECT *, count(*) FILTER (pause > {_interval(self._gap)})
                    OVER (PARTITION BY {group} ORDER BY bucket) AS episode
                FROM marked
            )
            SELECT * FROM numbered
            QUALIFY row_number() OVER (PARTITION BY {group}, episode ORDER BY {self._worst_first}, bucket) = 1
        """
        return await self.past_cooldown(await self._holding(selection, worst))

    async def _windows_sql(self, selection: Selection, origin: datetime) -> str:
        """Of the windows that follow each other from `origin`, those that have ended, have a new event, and hold."""
        condition, columns = self._condition, self._group_columns
        measured = await self._measured_sql(
            replace(selection, until=self.at),
            lambda each: self._is_new(each, self._watched_since(each.stream.id)),
            origin,
        )
        if condition.is_spike:
            # Only a rise is a candidate. An episode's worst window may otherwise lie so deep in it that its
            # whole baseline is raised too. A window with no events has no row, and had no errors.
            measured = f"""
                SELECT * FROM ({measured}) WINDOW earlier AS (
                    PARTITION BY {", ".join(["true", *columns])} ORDER BY bucket RANGE BETWEEN
                    {_interval(condition.span * BASELINE_WINDOWS)} PRECEDING AND {_interval(condition.span)} PRECEDING
                )
                QUALIFY count(*) OVER earlier <= {BASELINE_WINDOWS // 2}
                    OR value >= {condition.factor!r} * median(value) OVER earlier
            """
        return f"""(
            SELECT {", ".join(["value", "bucket", *columns])} FROM ({measured})
            WHERE flagged AND {self._holds} AND bucket >= {instant(origin)}
                AND bucket < {instant(self.at - condition.span)}
        )"""

    async def _silences(self) -> list[Crossing]:
        """A group that has gone silent is known from its earlier events."""
        condition, watched = self._condition, self.watched
        start = self.at - condition.span
        since = start - condition.span * BASELINE_WINDOWS if condition.group_by else start
        async with select(
            self.store, watched.streams, watched.filter, since, self.at + CLOCK_SKEW
        ) as selection:
            selection = replace(selection, extra=watched.after_first_load)
            measured = await self._measured_sql(replace(selection, since=start))
            if columns := self._group_columns:
                same_group = all_of(f"known.{name} IS NOT DISTINCT FROM measured.{name}" for name in columns)
                measured = f"""
                    SELECT known.*, coalesce(value, 0) AS value
                    FROM ({await grouped_sql(selection, condition.group_by)}) AS known
                    LEFT JOIN ({measured}) AS measured ON {same_group}
                """
            return await self._holding(selection, measured)

    @property
    def _group_columns(self) -> list[str]:
        return [f"value_{index}" for index in range(len(self._condition.group_by))]

    async def _measured_sql(
        self, events: Selection, is_new: RelationSql | None = None, origin: datetime | None = None
    ) -> str:
        """Each group's `value`, `flagged` if it has a new event. With `origin`, in each window from then on."""
        condition, measure = self._condition, self._condition.measure
        measures, value = [measure], "measure_0"
        if not condition.field:
            measures, value = [], "events" if condition.aggregate == "count" else "errors"
        elif measure.function == "rate":
            # The selection reaches past now, so its own length would give too low a rate.
            measures, value = (
                [measure._replace(function="increase")],
                f"measure_0 / {condition.span.total_seconds()}",
            )
        if measure.of_nothing is not None:
            value = f"coalesce({value}, 0)"
        bucket = condition.span if origin else None
        grouped = await grouped_sql(
            events, condition.group_by, measures, bucket, flag=is_new, origin=origin or self.at
        )
        return f"SELECT *, {value}::DOUBLE AS value FROM ({grouped})"

    @property
    def _holds(self) -> str:
        return f"value {COMPARISONS[self._condition.op]} '{self._condition.limit!r}'::DOUBLE AND NOT isnan(value)"

    @property
    def _worst_first(self) -> str:
        return "value" if self._condition.is_floor else "value DESC"

    async def _holding(self, selection: Selection, measured: str) -> list[Crossing]:
        condition, columns = self._condition, self._group_columns
        rows = await selection.snapshot.fetch(
            f"""
            SELECT {", ".join(["value", "bucket", *columns])} FROM ({measured})
            WHERE {self._holds} ORDER BY {", ".join([self._worst_first, *columns])} LIMIT {MAX_GROUPS}
            """
        )
        return [
            Crossing(
                values=tuple(text and text[:MAX_KEY_CHARACTERS] for text in values),
                value=max(min(value, sys.float_info.max), -sys.float_info.max),  # JSON has no infinity.
                end=start.replace(tzinfo=UTC) + condition.span if start else self.at,
                late=start is not None,
            )
            for value, start, *values in rows
        ]

    async def _confirmed(self, selection: Selection, crossings: list[Crossing]) -> list[Crossing]:
        """For a spike, enough errors only make a candidate."""
        if not (crossings and self._condition.is_spike):
            return crossings
        from spikeline.triggers.spikes import spikes_among  # It brings in NumPy.

        return await spikes_among(self.store, crossings, selection, self.watched, self.config)


def _interval(length: timedelta) -> str:
    return f"to_microseconds({length // timedelta.resolution})"
