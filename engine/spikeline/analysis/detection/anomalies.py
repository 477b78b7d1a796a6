"""Finds the windows in which series left their baseline.

Each series' few most contrasting windows are located, and then judged in order of time. A window's baseline is the
time before it, less the windows already found to be anomalies, so an earlier incident cannot hide a later one.
"""

from dataclasses import dataclass
from math import log

import numpy as np

from spikeline.analysis.arrays import Floats, Ints, Mask
from spikeline.analysis.detection.evidence import against_chance, evidence, shift
from spikeline.analysis.detection.panel import Panel
from spikeline.analysis.detection.windows import (
    best_windows,
    between,
    is_partly_raised,
    onset,
    raised_part,
    split_at_calm,
)
from spikeline.analysis.parameters import PARAMETERS

MAX_WINDOWS = 5
"""For each series."""
MAX_ANOMALOUS_SERIES = 12


@dataclass(frozen=True)
class Anomaly:
    row: int
    start: int
    end: int
    baseline: Mask
    """The buckets that it was compared with."""
    evidence: float


def find_anomalies(panel: Panel, first: int = 0, tests: int | None = None) -> list[Anomaly]:
    """The anomalies that reach into the buckets from `first` on, strongest first.

    `tests` is the number of series that share the allowance for false alarms. By default it is the panel's own.
    """
    known = panel.exposure > 0
    if not known[:, first:].any():
        return []
    needed = PARAMETERS.evidence + log((tests or len(known)) * known[:, first:].any(axis=0).sum())
    strongest = best_windows(panel, known)
    # Most series are not even close, and need no more work.
    rest = known & ~strongest
    bound = np.minimum(
        against_chance(panel, strongest, rest), (shift(panel, strongest, rest) / panel.drift) ** 2 / 2
    )
    rows = np.flatnonzero(bound > needed * PARAMETERS.partial_evidence)
    if not len(rows):
        return []
    panel = panel.rows(rows)
    anomalous, peak = _judge_in_order(panel, _candidate_windows(panel, strongest[rows]), first, needed)
    anomalies = [
        anomaly
        for index in np.argsort(-peak, kind="stable")[: min(np.count_nonzero(peak), MAX_ANOMALOUS_SERIES)]
        for anomaly in _shaped(panel.rows([index]), int(rows[index]), anomalous[[index]], first, needed)
    ]
    return sorted(anomalies, key=lambda anomaly: -anomaly.evidence)


def screen(panel: Panel, first: int, limit: int, tests: int = 1) -> list[int]:
    """The rows that come closest to an anomaly from `first` on. It ignores swings, and so is quick and lenient."""
    known = panel.exposure > 0
    if not known[:, first:].any():
        return []
    recent = known & between(first, known.shape[1], known.shape[1])
    scores = np.zeros(len(known))
    # The whole range may be raised, or only a part of it.
    for window in (best_windows(panel, recent), recent):
        steepness = shift(panel, window, known & ~window) ** 2 / (2 * PARAMETERS.prior_swing**2)
        scores = np.maximum(scores, np.minimum(against_chance(panel, window, known & ~window), steepness))
    rows = np.argsort(-scores, kind="stable")[
        : min(np.count_nonzero(scores > PARAMETERS.evidence + log(tests)), limit)
    ]
    return list(map(int, rows))


def judge_window(
    panel: Panel, start: int, end: int, tests: int | None = None, limit: int = MAX_ANOMALOUS_SERIES
) -> list[Anomaly]:
    """The series that are anomalous within a given window, strongest first, each from its own onset.

    The baseline is the time before the window, less earlier anomalies.
    """
    known = panel.exposure > 0
    buckets = known.shape[1]
    given = between(start, end, buckets) & known
    calm = known & between(0, start, buckets)
    past = Panel(
        panel.values * calm, panel.exposure * calm, panel.distribution, panel.direction, may_lead=True
    )
    for anomaly in find_anomalies(past):
        calm[anomaly.row, anomaly.start : anomaly.end] = False
    needed = PARAMETERS.evidence + log(max(tests or len(known), 1))
    # The window may be too wide. Its best part has more chances to stand out, and pays for them.
    part = raised_part(panel, given, calm)
    in_whole, in_part = _judged(panel, given, calm), _judged(panel, part, calm) - log(max(end - start, 1))
    found = np.maximum(in_whole, in_part)
    anomalies = []
    for row in np.argsort(-found, kind="stable")[: min(np.count_nonzero(found > needed), limit)].tolist():
        places = np.flatnonzero(part[row] if part[row].any() else given[row])
        foot = onset(panel.rows([row]), int(places[0]), int(places[-1]) + 1, calm[[row]], start)
        # What comes before the part belongs to the incident too, if it is raised by itself.
        if _judged(panel.rows([row]), given[[row]] & between(0, foot, buckets), calm[[row]])[0] > needed:
            foot = start
        anomalies.append(Anomaly(row, foot, end, calm[row], float(found[row])))
    return anomalies


def _candidate_windows(panel: Panel, strongest: Mask) -> list[Mask]:
    """Each series' strongest window, then the strongest in the buckets that it leaves, and so on."""
    windows, free = [strongest], (panel.exposure > 0) & ~strongest
    while len(windows) < MAX_WINDOWS:
        window = best_windows(panel, free)
        # In a short series, enough must be left to compare the windows with.
        windows.append(window & ((free & ~window).sum(axis=1, keepdims=True) >= PARAMETERS.min_buckets))
        free &= ~windows[-1]
    return windows


def _judge_in_order(panel: Panel, windows: list[Mask], first: int, needed: float) -> tuple[Mask, Floats]:
    """Each series' anomalous buckets, and its highest evidence from `first` on.

    Say the windows are a blip at 10:05, an outage at 10:20 and noise at 10:40. The blip has little time before it, so
    it is compared with later time too, though not with the outage. If it is an anomaly, it is left out of the
    baselines of the other two. If not, it stays in them.
    """
    known = panel.exposure > 0
    in_no_window = known & ~np.any(windows, axis=0)
    may_be_anomalous = np.any(
        [window & (evidence(panel, window, in_no_window) > needed)[:, None] for window in windows], axis=0
    )
    stacked, series = np.array(windows), np.arange(len(known))
    calm, anomalous, peak = known & ~windows[0], np.zeros_like(known), np.zeros(len(known))
    # Each round takes every series' next window in order of time.
    for order in stacked.argmax(axis=2).argsort(axis=0):
        window = stacked[order, series]
        still_to_judge = may_be_anomalous & (np.cumsum(window, axis=1) > 0)
        found = _judged(panel, window, _baseline(panel, window, calm & ~still_to_judge))
        confirmed = window & (found > needed)[:, None]
        calm, anomalous = calm & ~confirmed, anomalous | confirmed
        peak = np.maximum(peak, found * confirmed[:, first:].any(axis=1))
    return anomalous, peak


def _baseline(panel: Panel, window: Mask, calm: Mask) -> Mask:
    """The calm before a window, short of a guard band in which a gradual rise may already have begun."""
    leading = calm & (np.cumsum(window, axis=1) == 0)
    length = leading.sum(axis=1, keepdims=True)
    band = np.minimum(window.sum(axis=1, keepdims=True) // 2, length // 4)
    before = leading & (np.cumsum(leading, axis=1) <= length - band)
    widened = (length < PARAMETERS.enough_baseline) & (panel.may_lead | (length >= PARAMETERS.min_buckets))
    return np.asarray(before | (widened & calm & ~leading & ~window))


def _judged(panel: Panel, window: Mask, baseline: Mask) -> Floats:
    """The evidence, or 0 for a window that is too short or too small to matter."""
    usual, (values, exposure) = panel.level(baseline), panel.sums(window)
    off = (window & (panel.gains(usual, panel.level(window)) > 0)).sum(axis=1)
    if panel.distribution == "gauge":
        matters = (off > PARAMETERS.gauge_off_share * exposure) & (
            baseline.sum(axis=1) >= PARAMETERS.min_gauge_baseline
        )
        # A steep climb's window is only its top, but the climb itself has lasted too.
        off += _steps_into(panel, window, baseline)
    else:
        matters = np.abs(values - usual * exposure) >= PARAMETERS.min_excess
    return np.asarray(evidence(panel, window, baseline) * (matters & (off >= panel.min_buckets)))


def _steps_into(panel: Panel, window: Mask, baseline: Mask) -> Ints:
    """How many of the readings just before a window are already beyond all of its baseline's."""
    start, readings = window.argmax(axis=1), panel.direction * panel.values
    before = between(start - panel.min_buckets + 1, start, window.shape[1]) & (panel.exposure > 0)
    furthest = readings.max(axis=1, where=baseline & ~before, initial=-np.inf, keepdims=True)
    return np.asarray((before & (readings > furthest + PARAMETERS.drift * np.abs(readings))).sum(axis=1))


def _shaped(series: Panel, row: int, anomalous: Mask, first: int, needed: float) -> list[Anomaly]:
    """One series' anomalous buckets as separate incidents, each from its onset."""
    known = series.exposure > 0
    calm, buckets = known & ~anomalous, known.shape[1]
    places = np.flatnonzero(anomalous)
    # Where the calm between two bursts is all that there is to compare them with, they are judged apart.
    outside = calm[0, : places[0]].sum() + calm[0, places[-1] :].sum()
    gap = PARAMETERS.calm_buckets if outside >= PARAMETERS.min_buckets else 1
    breaks = np.flatnonzero(np.diff(np.cumsum(calm)[places]) >= gap) + 1
    anomalies, earliest = [], 0
    for run in np.split(places, breaks):
        baseline = _baseline(series, between(run[0], run[-1] + 1, buckets), calm)
        for start, end in split_at_calm(series, int(run[0]), int(run[-1]) + 1, baseline):
            window = between(start, end, buckets) & known
            # A window that is mostly history must also stand out in the part that was asked about.
            asked = window & between(first, buckets, buckets)
            [found], [found_in_range] = _judged(series, window, baseline), evidence(series, asked, baseline)
            # A gauge may have been unusually still before. If so, the time after the window shows its real swings.
            if series.distribution == "gauge" and calm[0, end:].sum() >= PARAMETERS.min_gauge_baseline:
                found = min(found, evidence(series, window, calm & ~window)[0])
            if found > needed and found_in_range > needed * PARAMETERS.partial_evidence:
                foot = onset(series, start, end, baseline, earliest)
                end += series.direction > 0 and is_partly_raised(series, end, baseline)
                before = baseline & ~between(foot, end, buckets)
                anomalies.append(Anomaly(row, foot, end, before[0], float(found)))
            earliest = end
    return anomalies
