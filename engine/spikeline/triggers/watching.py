"""Evaluates a trigger when its sources have new events, and otherwise sleeps."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, NoReturn

import anyio

from spikeline.core.errors import SpikelineError
from spikeline.core.retry import fibonacci_waits
from spikeline.core.tasks import Notifier
from spikeline.postgres import Connection
from spikeline.runtime.health import read_health
from spikeline.runtime.run import Run
from spikeline.secrets import explain
from spikeline.sources.registry import connector_named
from spikeline.store import follows, jobs
from spikeline.store.database import Store
from spikeline.store.log import Superseded
from spikeline.triggers import cooldowns
from spikeline.triggers.config import MAX_LATENESS, TriggerConfig
from spikeline.triggers.crossings import Crossing
from spikeline.triggers.evaluation import Evaluation
from spikeline.triggers.firing import fire
from spikeline.triggers.watched import Watched, watched_by

MIN_REST_SECONDS = 0.5
REST_RATIO = 9
"""A trigger rests this many times as long as it worked, so a costly one takes a bounded share of the machine."""
FLOODED_REST_SECONDS = 10
MAX_SILENCE_CHECK_SECONDS = 15
CATCH_UP_SECONDS = 120
"""After a restart or a sleep, sources get up to this long to catch up before their silence counts."""


@dataclass
class Watcher:
    store: Store
    run: Run
    config: TriggerConfig
    turns: anyio.CapacityLimiter
    """Shared by all triggers, so that they leave room for the questions of people and agents."""
    fired: Notifier
    _fast_clocks: set[int] = field(default_factory=set)
    _judged_until: str | None = None
    """Up to when silences were judged. It is reported, so that the next run finds it in the job's health."""

    async def watch(self) -> NoReturn:
        condition = self.config.condition
        window = condition.span.total_seconds()
        # The sources may be restarting too, after a takeover from another process.
        started = anyio.current_time()
        waits = fibonacci_waits()
        while True:
            try:
                read, rest = await self._evaluate(started)
            except Superseded:
                raise
            except SpikelineError as error:
                # Failing the run would stop the deliveries too.
                self.run.report("retrying", error=explain(error), retry_in=(wait := 1 + next(waits)))
                await anyio.sleep(wait)
                continue
            detail: dict[str, Any] = {"judged_until": self._judged_until} if self._judged_until else {}
            self.run.report("ok", **detail)
            waits = fibonacci_waits()
            # A longer rest would make its firings late.
            await anyio.sleep(max(min(rest, window / 2), MIN_REST_SECONDS))
            if condition.awaits_silence:
                await anyio.sleep(min(window / 4, MAX_SILENCE_CHECK_SECONDS))
            else:
                await self.store.heads.wait_past(read)

    async def _evaluate(self, started: float) -> tuple[dict[int, int], float]:
        """Returns how far it has read, and how long to rest."""
        job, config = self.run.job, self.config
        async with self.turns:
            began = anyio.current_time()
            async with self.store.control() as connection:
                before = await follows.positions(connection, job.id)
                read = {source_id: max(seq, self.store.heads[source_id]) for source_id, seq in before.items()}
                at = await connection.fetchval("SELECT clock_timestamp()")
                watched = await watched_by(connection, config)
                active_since = await jobs.active_since(connection, job)
                may_fire = await self._may_fire(connection, watched, at, began - started)
                unwatched, is_up_to_date = None, False
                if may_fire and config.condition.awaits_silence:
                    awake = min(began - started, self.run.uptime.seconds)
                    unwatched, is_up_to_date = await self._unwatched(
                        connection, watched, active_since, at, awake
                    )
            unread = {source_id: (before[source_id], end) for source_id, end in read.items()}
            evaluation = Evaluation(
                self.store,
                watched,
                config,
                at,
                unread,
                active_since,
                self._past_cooldown,
                unwatched,
                self._fast_clocks,
            )
            crossings = await evaluation.crossings() if may_fire else []
            rest = (anyio.current_time() - began) * REST_RATIO
        moved = {source_id: end for source_id, (after, end) in unread.items() if end > after}
        if crossings:
            if await fire(self.store, self.run, config, watched, at, crossings, moved):
                rest = max(rest, FLOODED_REST_SECONDS)
            self.fired.send()
        elif moved:
            async with self.store.writing() as connection:
                for source_id, seq in moved.items():
                    await follows.advance(connection, job.id, source_id, seq)
        if is_up_to_date:
            self._judged_until = at.isoformat()
        return read, rest

    async def _unwatched(
        self, connection: Connection, watched: Watched, active_since: datetime, at: datetime, awake: float
    ) -> tuple[tuple[datetime, datetime] | None, bool]:
        """The past time whose silences can now be judged, and whether that leaves none to judge later."""
        job, span, sources = self.run.job, self.config.condition.span, list(watched.sources.values())
        if not sources or not all(connector_named(each.spec["connector"]).catches_up for each in sources):
            return None, False
        healths = await read_health(connection, [job.id, *watched.sources])
        reported = healths.pop(job.id).detail.get("judged_until") if job.id in healths else None
        judged = self._judged_until or reported
        kept_for = [
            timedelta(seconds=kept) for each in watched.streams if (kept := each.profile.retention_seconds)
        ]
        since = max(
            datetime.fromisoformat(judged) if judged else active_since,
            max(active_since, at - min([MAX_LATENESS, *kept_for]), *(each.created_at for each in sources))
            + span,
        )
        if since >= at - timedelta(seconds=awake):
            return None, True
        if any(each.state != "ok" or each.lag_seconds > awake for each in healths.values()):
            return None, False
        if any("gap" in each.detail for each in healths.values()):
            return None, True
        return (
            since,
            at - timedelta(seconds=max((each.lag_seconds for each in healths.values()), default=0)),
        ), True

    async def _may_fire(self, connection: Connection, watched: Watched, at: datetime, running: float) -> bool:
        config, job = self.config, self.run.job
        if not config.condition.group_by and not await cooldowns.past_cooldown(
            connection, job.id, config, [Crossing((), 0, at)]
        ):
            return False
        if not config.condition.awaits_silence:
            return True
        # Hearing nothing is no sign of silence if Spikeline was not listening.
        awake, window = min(running, self.run.uptime.seconds), config.condition.span
        if at - job.created_at < window or awake < min(window.total_seconds(), CATCH_UP_SECONDS):
            return False
        if awake >= CATCH_UP_SECONDS:
            return True
        polled = [
            source.id
            for source in watched.sources.values()
            if source.spec.get("poll") and not (source.paused or source.deleted)
        ]
        healths = await read_health(connection, polled)
        return all(health.lag_seconds <= self.run.uptime.seconds for health in healths.values())

    async def _past_cooldown(self, crossings: list[Crossing]) -> list[Crossing]:
        if not crossings:
            return []
        async with self.store.control() as connection:
            return await cooldowns.past_cooldown(connection, self.run.job.id, self.config, crossings)
