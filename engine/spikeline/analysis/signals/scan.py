"""One pass over a range of time, and what came of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial

import anyio.to_thread
import numpy as np

from spikeline.analysis.arrays import Floats, Mask
from spikeline.analysis.detection import Panel, find_anomalies, judge_window
from spikeline.analysis.metrics import Metrics
from spikeline.analysis.parameters import PARAMETERS
from spikeline.analysis.periods import Grid, Period
from spikeline.analysis.report.wording import clock
from spikeline.analysis.signals.signal import Finding, Signal
from spikeline.analysis.views import View

Subject = tuple[Signal, View, dict[str, str]]
"""What one series is about: a signal, the part in which it is counted, and that part's segment."""


@dataclass
class Scan:
    grid: Grid
    """The range, and the history before it."""
    since: datetime
    """Where the range begins."""
    asked_at: datetime
    fixed: Period | None = None
    """The window, if it was given by hand."""
    checked: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    """What could not be judged, each with the reason."""
    dismissed: list[str] = field(default_factory=list)
    """A sentence for each rise that turned out to be no incident."""
    metrics: Metrics | None = None
    """Kept for the search for the origin, if they were read."""

    @property
    def first(self) -> int:
        return self.grid.index(self.fixed.since if self.fixed else self.since)

    async def findings(
        self, panel: Panel, subject: Callable[[int], Subject], tests: int | None = None
    ) -> list[Finding]:
        """`subject` describes a row. `tests` is the number of series that share the allowance for false alarms."""
        if not len(panel.values):
            return []
        if self.fixed:
            search = partial(judge_window, panel, self.first, self.grid.buckets(self.fixed).stop, tests)
        else:
            search = partial(find_anomalies, panel, self.first, tests)
        findings = []
        for anomaly in await anyio.to_thread.run_sync(search):
            window = self.grid.period(anomaly.start, anomaly.end)
            if self.fixed:
                window = Period(max(window.since, self.fixed.since), self.fixed.until)
            findings.append(
                Finding(*subject(anomaly.row), self.grid, panel.rows([anomaly.row]), anomaly, window)
            )
        return findings

    def judgeable(self, panel: Panel) -> Mask:
        """The series that have points in the range, and enough others to compare them with."""
        known = panel.exposure > 0
        baseline = PARAMETERS.min_gauge_baseline if panel.distribution == "gauge" else PARAMETERS.min_buckets
        enough = known[:, : self.first if self.fixed else None].sum(axis=1) >= baseline + (not self.fixed)
        return np.asarray(enough & known[:, self.first :].any(axis=1))

    def observed(self, totals: Floats) -> Floats:
        """For one source's events by bucket, the share of each bucket in which none would mean that none happened."""
        grid, due = self.grid, due_buckets(totals)
        shares = due.astype(np.float64)
        if due.all():
            shares[-1] = grid.period(grid.size - 1, grid.size).length / grid.width
        return shares

    def last_event(self, totals: Floats) -> datetime:
        """The start of its bucket."""
        return self.grid.start + self.grid.width * int(np.flatnonzero(totals)[-1])

    def note_if_stopped(self, source: str, filled: Mask) -> None:
        """Says so if a source's last pause is longer than any before it, with a bucket to spare for late data."""
        pauses = np.diff(np.flatnonzero(filled), append=len(filled))
        if len(pauses) > 1 and pauses[-1] > pauses[:-1].max() + 1:
            since = self.grid.period(len(filled) - int(pauses[-1]) + 1, len(filled)).since
            self.unchecked.append(f"{source} since {clock(since)} (nothing has arrived)")


def time_ratio(grid: Grid, totals: Floats, window: Period, baseline: Period | None) -> float:
    """How many times as long the window is. A source that reports at a fixed interval is timed by its turns."""
    if not baseline:
        return 1
    due = due_buckets(totals)
    turns, turns_before = (int(due[grid.buckets(period)].sum()) for period in (window, baseline))
    if due.all() or baseline.since < grid.start or not (turns and turns_before):
        return window.length / baseline.length
    return turns / turns_before


def due_buckets(totals: Floats) -> Mask:
    """All, except those between the turns of a source that reports at a fixed interval. A missed turn is due."""
    everywhere, index = np.ones(len(totals), np.bool_), np.arange(len(totals))
    gaps = np.sort(np.diff(np.flatnonzero(totals)))
    if len(gaps) < PARAMETERS.min_turns:
        return everywhere
    odd = int(PARAMETERS.odd_turns * len(gaps))
    shortest, usual, longest = gaps[[odd, len(gaps) // 2, -1 - odd]]
    if shortest < 2 or longest - shortest > 1:
        return everywhere
    latest = np.maximum.accumulate(np.where(totals > 0, index, 0))
    return np.asarray((index - latest) % (usual + 1) == 0)
