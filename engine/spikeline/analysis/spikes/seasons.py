"""What earlier days say about the same time of day."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from spikeline.analysis.arrays import Floats
from spikeline.analysis.spikes.detection import SHAPE_EVIDENCE, Counts, Rise, gain, judge

DAYS_IN_WEEK = 7
# The daily shape is smoothed over enough buckets to hold this many errors.
SMOOTHING_ERRORS = 100
# A daily job may start a little early or late, and be larger on one day than on another.
SLACK_BUCKETS = 1
SLACK_FACTOR = 1.25


def adjusted(today: Counts, earlier: Sequence[Counts]) -> Counts:
    """The counts, with more exposure at the times of day that usually have more errors."""
    if not earlier:
        return today
    return replace(today, exposure=today.exposure * _typical([_shape(day) for day in earlier]))


def recurs(rise: Rise, today: Counts, earlier: Sequence[Counts], needed: float) -> bool:
    """Whether most earlier days, or this day last week, rose so much at this time that today is no surprise."""
    lifts = [_lift(day, rise) for day in earlier]
    if not lifts:
        return False
    lift = max([float(_typical(lifts)), *lifts[DAYS_IN_WEEK - 1 :: DAYS_IN_WEEK]])
    if lift < SLACK_FACTOR:
        return False
    exposure = today.exposure.copy()
    exposure[rise.start : rise.end] *= lift * SLACK_FACTOR
    return judge(replace(today, exposure=exposure), rise.start, rise.end).score < needed / 2


def _typical(days: Sequence[Floats] | Sequence[float]) -> Floats:
    """The lower median, so that an incident on one of two days is no habit."""
    return np.asarray(np.quantile(np.array(days), 0.5, axis=0, method="lower"))


def _shape(day: Counts) -> Floats:
    flat = day.rate(slice(None)) * day.exposure
    buckets = len(flat)
    reach = int(min(SMOOTHING_ERRORS / max(flat.mean(), 1e-9), buckets - 1) // 2)
    kernel = np.ones(2 * reach + 1)
    prior = SMOOTHING_ERRORS / 10
    smooth = (np.convolve(day.errors, kernel, "same") + prior) / (np.convolve(flat, kernel, "same") + prior)
    # Smoothing would flatten a short job's peak.
    sharp = gain(day.errors, smooth * flat + 1e-9) > SHAPE_EVIDENCE
    return np.where(sharp, day.errors / (flat + 1e-9), smooth)


def _lift(day: Counts, rise: Rise) -> float:
    if not day.exposure[rise.noise.baseline].any():
        return 1
    shifts = range(-min(SLACK_BUCKETS, rise.start), SLACK_BUCKETS + 1)
    runs = [slice(rise.start + shift, rise.end + shift) for shift in shifts]
    rates = [day.errors[run].sum() / day.exposure[run].sum() for run in runs if day.exposure[run].any()]
    return float(max(rates, default=0) / day.rate(rise.noise.baseline))
