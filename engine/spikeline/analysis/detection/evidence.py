"""How strongly a window differs from a baseline, as a log likelihood ratio.

A difference must stand out from two kinds of noise:

- chance in the counts, which the binomial or Poisson deviance measures;
- swings of the true level (overdispersion), which are learnt from the baseline.

Variances add, so the two z-scores combine as 1/z² = 1/z₁² + 1/z₂². For example, 12 errors where 4 are usual fail on
chance, and 12,000 where 10,000 are usual fail on swings. Since the swings are only estimated, z is read as Student's t.
"""

from math import log
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from spikeline.analysis.arrays import Floats, Mask
from spikeline.analysis.detection.panel import TINY, Panel, previous_known
from spikeline.analysis.detection.wandering import (
    against_slow_walk,
    against_walk,
    is_out_of_range,
    is_outgrown,
)
from spikeline.analysis.parameters import PARAMETERS


class Swings(NamedTuple):
    """Variances of each series' true level, on the log scale."""

    brief: Floats
    """The part that is new in each bucket, and so averages out over a window."""
    lasting: Floats
    buckets: Floats
    """How many they were learnt from."""


def evidence(panel: Panel, window: Mask, baseline: Mask) -> Floats:
    """0 for a series that moved the other way, or whose baseline is too short."""
    swings = swings_of(panel, baseline)
    exposure = panel.exposure * window
    length = exposure.sum(axis=1) ** 2 / ((exposure**2).sum(axis=1) + TINY)
    brief = swings.brief * (1 / np.maximum(length, 1) + 1 / np.maximum(swings.buckets, 1))
    # What wanders or trends in a short baseline goes further in a long window.
    lasting = swings.lasting * (1 + (length / np.maximum(swings.buckets, 1)) ** 2)
    variance = brief + lasting + panel.drift**2
    # Satterthwaite's rule. Swings that last are seen only a few times in a baseline.
    independent = swings.buckets * swings.brief / (swings.brief + 2 * swings.lasting)
    doubt = brief**2 / (swings.buckets + PARAMETERS.prior_buckets)
    assumed = PARAMETERS.gauge_freedom if panel.distribution == "gauge" else PARAMETERS.count_freedom
    doubt += lasting**2 / (independent + assumed)
    doubt /= variance**2
    if panel.direction > 0:
        variance = np.where(_is_signed(panel), variance, np.log1p(variance))
    against_swings = shift(panel, window, baseline) ** 2 / variance + TINY
    squared = 1 / (1 / against_swings + 1 / (2 * against_chance(panel, window, baseline) + TINY))
    freedom = 1 / (doubt * (squared / against_swings) ** 2 + 1e-6)
    found = freedom / 2 * np.log1p(squared / freedom)
    if panel.distribution == "gauge":
        found = _allowing_for_walks(panel, window, baseline, found)
    return np.where(swings.buckets >= PARAMETERS.min_buckets, found, 0)


def _allowing_for_walks(panel: Panel, window: Mask, baseline: Mask, found: Floats) -> Floats:
    """Lowers the evidence of gauges that may only have wandered, and raises that of those that left their range."""
    sizes = panel.values / _magnitude(panel, baseline)[:, None]
    points = panel.direction * np.where(
        _is_signed(panel)[:, None], sizes, np.log(np.abs(sizes) + PARAMETERS.idle_level)
    )
    # A slow leak's window begins only halfway up, so the later half of its baseline is already raised.
    half = np.maximum(baseline.sum(axis=1, keepdims=True) // 2, PARAMETERS.min_gauge_baseline)
    early = baseline & (np.cumsum(baseline, axis=1) <= half)
    has_left, has_grown = is_out_of_range(points, window, baseline), is_outgrown(points, window, early)
    chance, found = against_chance(panel, window, baseline), found.copy()
    # A slow leak looks like a walk, and only the height that it reaches tells them apart.
    is_modest = points.max(axis=1, where=panel.exposure > 0, initial=0) < log(PARAMETERS.part_lift)
    for row in np.flatnonzero(np.where(has_left | has_grown, chance, found) > PARAMETERS.evidence):
        known, before = panel.exposure[row] > 0, early if has_grown[row] else baseline
        series = points[row, known], window[row, known], before[row, known]
        if has_left[row] or has_grown[row]:
            found[row] = max(found[row], min(chance[row], against_walk(*series)))
        elif is_modest[row]:
            found[row] = min(found[row], PARAMETERS.evidence + against_slow_walk(*series))
    return found


def against_chance(panel: Panel, window: Mask, baseline: Mask) -> Floats:
    """The evidence if there were no swings. A gauge has chance in it only if it counts something that may arrive."""
    (a, n), (b, m) = panel.sums(window), panel.sums(baseline)
    if panel.distribution == "gauge":
        counts = ((panel.values % 1 == 0) & (panel.values >= 0)).all(axis=1)
        # One that was steady, such as a number of replicas, does not fall by chance.
        is_steady = (np.abs(panel.values - panel.level(baseline)[:, None]) * baseline).max(axis=1) < 1e-6
        counts &= (panel.direction > 0) | ~is_steady
        ratio = np.where(counts, poisson_llr(np.abs(a), n, np.abs(b), m), np.inf)
    else:
        ratio = poisson_llr(a, n, b, m)
        if panel.distribution == "binomial":
            ratio += poisson_llr(np.maximum(n - a, 0), n, np.maximum(m - b, 0), m)
    return np.where(panel.direction * (a * m - b * n) > 0, ratio, 0)


def poisson_llr(count: ArrayLike, exposure: ArrayLike, other: ArrayLike, other_exposure: ArrayLike) -> Floats:
    """The log likelihood ratio of two rates against one."""
    a, n, b, m = (np.asarray(part, np.float64) + TINY for part in (count, exposure, other, other_exposure))
    return np.asarray(
        np.maximum(a * np.log(a / n) + b * np.log(b / m) - (a + b) * np.log((a + b) / (n + m)), 0)
    )


def shift(panel: Panel, window: Mask, baseline: Mask) -> Floats:
    """How far the level moved in the panel's direction, as a log ratio (of odds, for a proportion)."""
    (a, n), (b, m) = panel.sums(window), panel.sums(baseline)
    if panel.distribution == "gauge":
        ratio = 1 + (a / (n + TINY) - b / (m + TINY)) / _magnitude(panel, baseline)
    else:
        if panel.distribution == "binomial":
            n, m = np.maximum(n - a, 0) + 0.5, np.maximum(m - b, 0) + 0.5
        ratio = a / (n + TINY) * m / (b + 0.5)
    # A fall is measured by its cube root. By its log, the gaps of a source that sends in batches would be infinite.
    moved = np.where(ratio > 1, np.log(np.maximum(ratio, 1)), 3 * (np.cbrt(ratio) - 1))
    return np.asarray(np.maximum(panel.direction * np.where(_is_signed(panel), ratio - 1, moved), 0))


def swings_of(panel: Panel, baseline: Mask) -> Swings:
    """By the method of moments: all variance from deviations, and its brief part from successive differences."""
    weights = panel.exposure * baseline
    known = weights > 0
    buckets = known.sum(axis=1).astype(np.float64)
    values, exposure = panel.sums(baseline)
    levels = panel.values / (panel.exposure + TINY)
    squares = (weights * (levels - (values / (exposure + TINY))[:, None]) ** 2).sum(axis=1)

    earlier = np.nan_to_num(previous_known(weights, known))
    pairs = weights * earlier / (weights + earlier + TINY)
    steps = (pairs * np.nan_to_num(levels - previous_known(levels, known)) ** 2).sum(axis=1)

    if panel.distribution == "gauge":
        scale = _magnitude(panel, baseline)
    else:
        rate = (values + 0.5) / (exposure + 1)
        scale = np.abs(rate * (1 - rate)) + TINY if panel.distribution == "binomial" else rate
        # Chance's own share is taken off with a margin of one standard error: among rare errors, two in one bucket
        # are no sign of swings.
        margin = np.sqrt(buckets * (2 + buckets / (values + 0.5)))
        squares -= scale * (buckets - 1 + margin)
        steps -= scale * (buckets - 1)
    whole = np.maximum(squares, 0) / (exposure + TINY) / scale**2
    brief = np.clip(steps / (2 * pairs.sum(axis=1) + TINY) / scale**2, 0, whole)
    trust = buckets / (buckets + PARAMETERS.prior_buckets)
    return Swings(trust * brief + (1 - trust) * PARAMETERS.prior_swing**2, whole - brief, buckets)


def _is_signed(panel: Panel) -> Mask:
    """A gauge that can be negative has no log, and is judged on a linear scale."""
    return np.asarray((panel.values < 0).any(axis=1))


def _magnitude(panel: Panel, baseline: Mask) -> Floats:
    """A gauge's usual size, which is never 0, whether it is idle or swings around zero."""
    sizes = np.abs(panel.values)
    return np.asarray(
        (sizes * baseline).sum(axis=1) / (baseline.sum(axis=1) + TINY) + sizes.max(axis=1) / 100 + TINY
    )
