"""Finds the run of buckets in which errors stand out from a noisy series. See docs/investigating.md."""

from dataclasses import dataclass, replace
from math import log, log1p, sqrt

import numpy as np
from numpy.typing import ArrayLike

from spikeline.analysis.arrays import Floats, Ints, Mask

# The log odds that a rise needs, on top of the cost of having looked in many places.
EVIDENCE = 6.0
FEWEST_EXCESS_ERRORS = 6
# Even a calm rate wanders by about this share, so no amount of traffic makes a slight rise a spike.
WANDER = 0.09
# Errors that are counted against time also follow the unseen traffic, which wanders more.
TRAFFIC_WANDER = 0.2
# Where this share of the traffic fails, the lack of successes is evidence too.
OUTAGE_RATE = 0.25
OUTAGE_LIFT = 4
OUTAGE_BUCKETS = 4
FEW_ERRORS = 100
TYPICAL_SPREAD = 0.08
TYPICAL_BUCKETS = 24
FLANK_BUCKETS = 60
ENOUGH_BUCKETS_BEFORE = 10
# The best run of each of these spans is judged, so that a daily swell cannot hide a short spike.
LENGTH_CLASSES = (1, 3, 9, 33, 10**9)
# The log odds that a ramp needs over a step, and a wider run over a narrower one.
SHAPE_EVIDENCE = 3.0
# The log odds of calm that part one rise from the next.
CALM_EVIDENCE = 12.0
# A rise that still goes on comes before one that is up to this many times as strong, and over.
ONGOING_WEIGHT = 2


@dataclass(frozen=True)
class Counts:
    errors: Floats
    exposure: Floats
    """What errors are in proportion to: traffic, or else time. 0 where nothing is known."""
    timed: bool = False
    """Whether the exposure is time."""

    def rate(self, buckets: Mask | slice) -> float:
        """Never 0: half an error is added."""
        return float((self.errors[buckets].sum() + 0.5) / max(self.exposure[buckets].sum(), 1e-9))


@dataclass(frozen=True)
class Noise:
    """How a series behaves away from a rise."""

    baseline: Mask
    """The buckets that give the usual rate."""
    buckets: int
    spread: float
    """The variance of a bucket's true rate, as a share of its square. 0 for a Poisson series."""
    memory: float
    """For how many buckets a swing lasts."""


@dataclass(frozen=True)
class Rise:
    start: int
    end: int
    errors: float
    expected: float
    score: float
    """Log odds against noise."""
    noise: Noise


def find_rises(counts: Counts, first: int = 0, *, looks: int = 1, clumping: float = 1) -> list[Rise]:
    """Rises beyond noise that reach past bucket `first`, largest first. They may overlap.

    `looks` is how many series are searched, and `clumping` the least ratio of variance to mean to assume.
    """
    needed = evidence_needed(counts, first, looks)
    rises = []
    for run in best_runs(counts, first):
        rise = judge(counts, *run, clumping=clumping)
        if needed / 3 < rise.score <= needed:
            # The foot of a ramp may have passed for noise in the baseline.
            shaped = with_edges(counts, rise)
            rise = judge(counts, shaped.start, shaped.end, clumping=clumping)
        rises.append(rise)
    return [
        rise
        for rise in rises
        if rise.score > needed
        and rise.end > first
        and rise.errors - rise.expected >= FEWEST_EXCESS_ERRORS * sqrt(clumping)
    ]


def evidence_needed(counts: Counts, first: int = 0, looks: int = 1) -> float:
    return EVIDENCE + log(max(int(np.count_nonzero(counts.exposure[first:])), 1) * looks)


def judge(counts: Counts, start: int, end: int, *, clumping: float = 1) -> Rise:
    """How unusual one run is. Its errors are taken as negative binomial, with the spread of its flanks."""
    noise = _noise(counts, start, end)
    run = slice(start, end)
    errors = float(counts.errors[run].sum())
    if not noise.buckets:
        return Rise(start, end, errors, errors, 0, noise)
    expected = counts.rate(noise.baseline) * float(counts.exposure[run].sum())
    poisson = float(gain(errors, max(expected, 1e-9))) / clumping

    def score(spread: float, freedom: int) -> float:
        # A spread that was measured on few buckets may be far too low, as in Student's t.
        odds = min(_surprise(counts, run, replace(noise, spread=spread)), poisson)
        return freedom / 2 * log1p(2 * odds / freedom)

    # That is too timid about a steep rise after a short baseline, so it is also judged by a typical spread.
    borrowed = max(TYPICAL_BUCKETS - noise.buckets, 0)
    blended = (noise.spread * noise.buckets + TYPICAL_SPREAD * borrowed) / (noise.buckets + borrowed)
    best = max(
        score(noise.spread, noise.buckets + 2), score(max(blended, noise.spread), noise.buckets + borrowed)
    )
    return Rise(start, end, errors, expected, max(best, _outage(counts, run, noise) / clumping), noise)


def _outage(counts: Counts, run: slice, noise: Noise) -> float:
    """Binomial log odds, by which ten failures in eleven requests are a spike, though ten errors are few.

    Chance outweighs the swings of so few errors, and both flanks are needed to learn their usual rate.
    """
    errors, total = float(counts.errors[run].sum()), float(counts.exposure[run].sum())
    usual, others = float(counts.errors.sum()) - errors, float(counts.exposure.sum()) - total
    least = max(OUTAGE_RATE, OUTAGE_LIFT * (usual + 1) / max(others, 1e-9)) * total
    lasting = np.count_nonzero(counts.errors[run]) >= OUTAGE_BUCKETS
    if counts.timed or not lasting or not least <= errors <= min(FEW_ERRORS, total):
        return 0
    odds = contrast(errors, total, usual, others) + contrast(
        max(others - usual, 0), others, total - errors, total
    )
    return float(odds) / (1 + noise.spread * usual * total / max(others, 1e-9))


def with_edges(counts: Counts, rise: Rise) -> Rise:
    """The rise with its shoulders, and from the foot of its ramp if it has one."""
    # The second pass starts from a baseline that the first has cleared of shoulders.
    return _reshaped(counts, _reshaped(counts, rise))


def _reshaped(counts: Counts, rise: Rise) -> Rise:
    usual = counts.rate(rise.noise.baseline) * counts.exposure + 1e-9
    size = 1 / (rise.noise.spread + (WANDER / 2) ** 2)
    lift = rise.errors / rise.expected
    plain = _likelihood(counts.errors, usual, size)
    high, shoulder = (_likelihood(counts.errors, usual * level, size) - plain for level in (lift, sqrt(lift)))
    gathered = np.cumsum(np.concatenate([[0], high[rise.start : rise.end]]))
    last = int(np.argmax((gathered - np.minimum.accumulate(gathered))[1:])) + 1
    start, end = rise.start + int(np.argmin(gathered[:last])), rise.start + last
    start, end = start - _reach(high[:start][::-1], 0), end + _reach(high[end:], 0)
    start -= _reach(shoulder[:start][::-1], SHAPE_EVIDENCE)
    end += _reach(shoulder[end:], SHAPE_EVIDENCE)
    start = _foot(counts.errors, usual, size, start, end)
    known = start + np.flatnonzero(counts.exposure[start:end])
    shaped = judge(counts, int(known[0]), int(known[-1]) + 1) if len(known) else rise
    return replace(shaped, score=rise.score) if shaped.errors > shaped.expected else rise


def gain(errors: ArrayLike, expected: ArrayLike) -> Floats:
    """Poisson log odds that there are more errors than expected. 0 where there are not."""
    seen = np.maximum(errors, expected)
    return np.asarray(seen * np.log(seen / np.asarray(expected)) - seen + expected, np.float64)


def contrast(errors: ArrayLike, exposure: ArrayLike, other: ArrayLike, other_exposure: ArrayLike) -> Floats:
    """Poisson log odds that the first rate is above the other. 0 where it is not."""
    a, x, b, y = (np.asarray(part, np.float64) + 1e-9 for part in (errors, exposure, other, other_exposure))
    odds = a * np.log(a / x) + b * np.log(b / y) - (a + b) * np.log((a + b) / (x + y))
    return np.where((a * y > b * x) & (x > 1e-6) & (y > 1e-6), odds, 0)


def _lengths(longest: int) -> Ints:
    return np.unique(np.geomspace(1, max(longest, 1), 30).round().astype(np.intp))


def best_runs(counts: Counts, first: int) -> list[tuple[int, int]]:
    """The runs of a few lengths that contrast most with their flanks, noise aside. Strongest first."""
    buckets = len(counts.errors)
    lengths = _lengths(buckets - 1)[:, None]
    ends = np.arange(first + 1, buckets + 1)[None, :]
    starts, flank = np.maximum(ends - lengths, 0), np.maximum(2 * lengths, FLANK_BUCKETS)
    sums = np.pad(np.cumsum([counts.errors, counts.exposure], axis=1), ((0, 0), (1, 0)))
    inside = sums[:, ends] - sums[:, starts]
    around = sums[:, np.minimum(ends + flank, buckets)] - sums[:, np.maximum(starts - flank, 0)] - inside
    odds = contrast(inside[0], inside[1], *np.maximum(around, 0))
    # A run that is mostly history must still be high in the part that was asked about.
    asked = sums[:, ends] - sums[:, np.maximum(starts, first)]
    odds *= 2 * asked[0] * inside[1] >= inside[0] * asked[1]
    runs: dict[tuple[int, int], float] = {}
    classes = np.digitize(lengths, LENGTH_CLASSES)
    for among in [*(classes == length_class for length_class in np.unique(classes)), ends == buckets]:
        row, column = np.unravel_index(np.argmax(odds * among), odds.shape)
        if odds[row, column] > EVIDENCE:
            runs[_trimmed(sums, int(starts[row, column]), int(ends[0, column]), first)] = odds[row, column]
    for start, end in runs:
        if end == buckets and all(other_end <= start or other_end == end for _, other_end in runs):
            runs[start, end] *= ONGOING_WEIGHT
    return sorted(runs, key=lambda run: -runs[run])


def _trimmed(sums: Floats, start: int, end: int, first: int) -> tuple[int, int]:
    """Only some lengths were tried, and a part of a rise that is left in a flank would pass for noise."""
    buckets, slack, flank = sums.shape[1] - 1, (end - start) // 3, max(2 * (end - start), FLANK_BUCKETS)
    starts = np.arange(max(start - slack, 0), start + slack + 1)[:, None]
    ends = np.arange(max(end - slack, first + 1), min(end + slack, buckets) + 1)[None, :]
    inside = sums[:, ends] - sums[:, starts]
    whole = sums[:, min(end + flank, buckets)] - sums[:, max(start - flank, 0)]
    odds = contrast(inside[0], inside[1], *np.maximum(whole[:, None, None] - inside, 0))
    row, column = np.unravel_index(np.argmax(odds), odds.shape)
    return int(starts[row, 0]), int(ends[0, column])


def _noise(counts: Counts, start: int, end: int) -> Noise:
    index = np.arange(len(counts.errors))
    known = counts.exposure > 0
    flank = max(2 * (end - start), FLANK_BUCKETS)
    before, after = known & (index < start), known & (index >= end)
    before &= np.cumsum(before[::-1])[::-1] <= flank
    after &= np.cumsum(after) <= flank
    noise = _measured(counts, before, after)
    # One other incident nearby is not noise. Many are.
    flanks = Counts(counts.errors * (before | after), counts.exposure * (before | after))
    for other_start, other_end in best_runs(flanks, 0)[:1]:
        rest = (index < other_start) | (index >= other_end)
        calm = _measured(counts, before & rest, after & rest)
        other = slice(other_start, other_end)
        if 2 * calm.buckets > noise.buckets and _surprise(flanks, other, calm) > 6 * EVIDENCE:
            return calm
    return noise


def _measured(counts: Counts, before: Mask, after: Mask) -> Noise:
    baseline = before if before.sum() >= ENOUGH_BUCKETS_BEFORE else before | after
    sides = [side for side in ([before, after] if baseline is before else [baseline]) if side.any()]
    if not sides:
        return Noise(baseline, 0, 0, 1)
    usual = np.concatenate([counts.rate(side) * counts.exposure[side] for side in sides])
    residuals = (np.concatenate([counts.errors[side] for side in sides]) - usual) / np.sqrt(usual)
    # Where errors are rare, two in one bucket are chance, and no sign of wide swings.
    chance = len(usual) - len(sides) + sqrt(np.minimum(1 / usual, len(usual)).sum())
    surplus = max(float(residuals @ residuals) - chance, 1e-9)
    carried = min(max(float(residuals[1:] @ residuals[:-1]) / surplus, 0), 0.9)
    return Noise(baseline, len(usual), surplus / float(usual.sum()), (1 + carried) / (1 - carried))


def _surprise(counts: Counts, run: slice, noise: Noise) -> float:
    errors, expected = counts.errors[run].sum(), counts.rate(noise.baseline) * counts.exposure[run].sum()
    if errors <= expected or not expected or not noise.baseline.any():
        return 0
    swing = (TRAFFIC_WANDER if counts.timed else WANDER) ** 2
    for exposure in (counts.exposure[run], counts.exposure[noise.baseline]):
        swing += noise.spread * min(1, noise.memory * (exposure @ exposure) / exposure.sum() ** 2)
    size = 1 / (swing + 1 / (counts.errors[noise.baseline].sum() + 0.5))
    odds = float(_likelihood(errors, errors, size) - _likelihood(errors, expected, size))
    # Swings that multiply have a longer tail than the negative binomial's.
    log_variance = log1p(swing)
    return max(0, min(odds, (log(errors / expected) + log_variance / 2) ** 2 / (2 * log_variance)))


def _likelihood(errors: Floats, mean: Floats, size: float) -> Floats:
    """The negative binomial log likelihood, but for the terms that do not depend on the mean."""
    return errors * np.log(mean) - (errors + size) * np.log(mean + size)


def _reach(odds: Floats, needed: float) -> int:
    """How many leading buckets are together likeliest to belong to the rise."""
    gathered = np.cumsum(np.concatenate([[0], odds]))
    # Past a stretch that is plainly calm, another rise is another incident.
    calm = np.flatnonzero(np.maximum.accumulate(gathered) - gathered > CALM_EVIDENCE)
    gathered = gathered[: calm[0] + 1] if len(calm) else gathered
    return int(np.argmax(gathered)) if gathered.max() > needed else 0


def _foot(errors: Floats, usual: Floats, size: float, start: int, end: int) -> int:
    """Fits a straight climb and then a plateau. A climb of one bucket is a step."""
    low = max(start - max(end - start, 10), 0)
    errors, usual = errors[low:end], usual[low:end]
    feet = np.arange(max(low, start - FLANK_BUCKETS), min(start + 3, end))
    climbs = _lengths(end - low)
    heights = np.clip((np.arange(low, end) - feet[:, None, None] + 1) / climbs[:, None], 0, 1)
    excess = np.maximum(((errors - usual) * (heights > 0)).sum(axis=2), 0)
    means = usual * (1 + heights * (excess / (heights @ usual))[:, :, None])
    fits = _likelihood(errors, means, size).sum(axis=2) - SHAPE_EVIDENCE * (climbs > 1)
    return int(feet[np.argmax(fits.max(axis=1))])
