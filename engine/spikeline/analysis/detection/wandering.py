"""Whether a gauge moved further than its own small steps could have taken it.

A rate swings around a level, but a gauge such as a cache's size may be a random walk, which in time gets anywhere.
So a gauge's move must also be too quick for a walk with its baseline's steps, unless the baseline shows that it is
no walk. The same test vouches for a sawtooth that leaves its range: its swings are wide, but its usual step is small.

`points` are readings on a log scale, in which a rise is looked for. Each test gives one series' log likelihood ratio.
"""

from math import log, log1p, sqrt

import numpy as np

from spikeline.analysis.arrays import Floats, Mask
from spikeline.analysis.parameters import PARAMETERS

_MAD_TO_DEVIATION = 1.4826


def is_out_of_range(points: Floats, window: Mask, baseline: Mask) -> Mask:
    """The series whose window lies further above the baseline's range than that range is wide."""
    highest = _highest(points, baseline)
    width = highest + _highest(-points, baseline)
    beyond = _mean(points, window) - highest
    has_both = window.any(axis=1) & baseline.any(axis=1)
    return np.asarray(has_both & (beyond > np.maximum(width, log(PARAMETERS.traffic_lift))))


def is_outgrown(points: Floats, window: Mask, baseline: Mask) -> Mask:
    """The series that have grown several times over, and whose troughs are now above their former peaks."""
    window = window & (
        2 * np.cumsum(window, axis=1) > window.sum(axis=1, keepdims=True) - PARAMETERS.min_buckets
    )
    is_above = -_highest(-points, window) > _highest(points, baseline)
    growth = _mean(points, window) - _mean(points, baseline)
    return np.asarray(
        window.any(axis=1) & baseline.any(axis=1) & is_above & (growth > log(PARAMETERS.part_lift))
    )


def against_slow_walk(points: Floats, window: Mask, baseline: Mask) -> float:
    """Against a walk with no trend, whose steps are no larger than a healthy gauge's."""
    steps = np.diff(points)[baseline[1:] & baseline[:-1]]
    if len(steps) < 2:
        return 0
    move = _quickest_move(points, window, 0)
    step = min(float(steps.std()), PARAMETERS.walk_step)
    return _by_students_t(move, step, len(steps)) + _return_to_mean(points[baseline], steps)


def against_walk(points: Floats, window: Mask, baseline: Mask) -> float:
    """Against a walk with the baseline's trend and its median step, which passes over a sawtooth's drops."""
    steps = np.diff(points)[baseline[1:] & baseline[:-1]]
    if len(steps) < 2:
        return 0
    # What has dropped through most of its range has no trend, wherever in a tooth the baseline ends.
    has_dropped = bool(-steps.min() > np.ptp(points[baseline]) / 2)
    move = _quickest_move(points, window, 0 if has_dropped else max(float(steps.mean()), 0))
    every = np.diff(points)
    step = _MAD_TO_DEVIATION * float(np.median(np.abs(every - np.median(every))))
    found = _by_students_t(move, step, len(every)) + _return_to_mean(points[baseline], steps)
    return found + has_dropped * _mostly_rises(every)


def _highest(points: Floats, buckets: Mask) -> Floats:
    return np.asarray(points.max(axis=1, where=buckets, initial=-1e12))


def _mean(points: Floats, buckets: Mask) -> Floats:
    return np.asarray((points * buckets).sum(axis=1) / np.maximum(buckets.sum(axis=1), 1))


def _quickest_move(points: Floats, window: Mask, trend: float) -> float:
    """The largest rise into the window, as the size of the steps with which a walk typically goes that far."""
    return max(
        float(((points[lag:] - points[:-lag])[window[lag:]] - trend * lag).max(initial=0)) / sqrt(lag)
        for lag in (2**power for power in range((len(points) - 1).bit_length()))
    )


def _by_students_t(move: float, step: float, freedom: float) -> float:
    return freedom / 2 * log1p(move**2 / (step**2 + PARAMETERS.least_step**2) / freedom)


def _mostly_rises(steps: Floats) -> float:
    """A sign test. A walk goes up half of the time, and a sawtooth at all but its drops."""
    ups, downs = int((steps > 0).sum()), int((steps < 0).sum())
    return sum(count * log(2 * count / (ups + downs)) for count in (ups, downs) if count) * (ups > downs)


def _return_to_mean(points: Floats, steps: Floats) -> float:
    """How much better than a walk an autoregression fits. It leaves (1 + correlation) / 2 of the steps' variance."""
    correlation = max(1 - float(steps.var()) / (2 * float(points.var()) + 1e-12), 0)
    return len(steps) / 2 * log(2 / (1 + correlation))
