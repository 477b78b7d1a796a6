"""Choose the time buckets to compare: calm ones of the baseline, and hot ones of the spike."""

import numpy as np

from spikeline.analysis.arrays import Floats, Ints, Mask
from spikeline.analysis.causes.cube import Cube
from spikeline.analysis.causes.odds import sum_by

OVER_QUARTILE = 1.25
OVER_LOWEST = 2.5
"""A baseline bucket is not calm when its rate is clearly over either multiple of the others' rates."""
HOT = 1 / 3
"""A spike bucket is hot when it has this part of the average excess."""


def choose_buckets(cube: Cube, timed: Mask) -> tuple[Ints, Ints]:
    """The calm and the hot buckets.

    Earlier flare-ups and the start of a ramp would hide the cause in its own baseline, and quiet buckets
    in a generous spike window would dilute it.
    """
    baseline, spike = np.array(cube.baseline, np.intp), np.array(cube.spike, np.intp)
    calm, excess = np.ones(len(baseline), np.bool_), np.zeros(len(spike))
    for rows, by_time in ((~timed, False), (timed, True)):
        errors, exposure = _series(cube, baseline, rows, by_time)
        # A bucket without errors may be from before the source began, so it sets no standard.
        if (active := errors > 0).any():
            limit = OVER_QUARTILE * np.quantile(errors[active] / exposure[active], 0.25)
            if not by_time:  # Against time, the lowest bucket may just be incomplete.
                limit = min(limit, OVER_LOWEST * (_at_most(cube, errors[active]) / exposure[active]).min())
            calm &= errors <= _at_most(cube, limit * exposure)
        if not calm.any():
            calm[:] = True
        usual = errors[calm].sum() / max(exposure[calm].sum(), 1)
        errors, exposure = _series(cube, spike, rows, by_time)
        excess += errors - usual * exposure
    hot = excess >= HOT * excess.mean()
    return baseline[calm], spike[hot] if excess.sum() > 0 else spike


def _series(cube: Cube, buckets: Ints, rows: Mask, by_time: bool) -> tuple[Floats, Floats]:
    rows = rows & np.isin(cube.bucket, buckets)
    place = np.searchsorted(buckets, cube.bucket[rows])
    errors, total = (sum_by(place, counts[rows], len(buckets)) for counts in (cube.errors, cube.total))
    return errors, np.ones(len(buckets)) if by_time else total


def _at_most(cube: Cube, errors: Floats) -> Floats:
    """Three standard deviations of counting noise above `errors`."""
    noise: Floats = np.sqrt(errors * cube.error_weight.max())
    return errors + 3 * noise
