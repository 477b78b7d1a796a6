"""A segment's likelihood when its parts need not rise alike.

In real traffic one part of a failing segment rises threefold and another tenfold. A binomial model takes that for
proof of a narrower cause, and so names a label too many. Here each cell, a combination of labels, has a lift of its
own, which is log-normal around its side's. The spread is fitted, so clean data is judged as a binomial would.
"""

import numpy as np

from spikeline.analysis.arrays import Floats, Mask
from spikeline.analysis.causes.binomial import Tally

_LOG_LIFTS = np.arange(-8, 10, 0.125)
"""The grid on which a cell's lift is integrated out."""
_SPREADS = (0.1, 0.2, 0.35, 0.6, 1)
"""The standard deviations of the log lift that are tried."""

_MIN_LOG = -30
"""Smaller terms are rounded up, since products that underflow are slow."""

_distances = (_LOG_LIFTS[:, None] - _LOG_LIFTS) / np.reshape(_SPREADS, (-1, 1, 1))
_densities = np.exp(np.maximum(-0.5 * _distances**2, _MIN_LOG))
_PRIORS = (_densities / _densities.sum(axis=1, keepdims=True)).astype(np.float32)
"""By spread, a cell's log lift and its side's log lift."""


def random_effects_gain(cells: Tally, members: Mask) -> Floats:
    """For each row of `members`, the log likelihood gained by giving those cells another lift than the rest."""
    fit = Tally(*(counts[:, None] for counts in cells)).fit(np.exp(_LOG_LIFTS))
    likelihood = np.exp(np.maximum(fit - fit.max(axis=1, keepdims=True), _MIN_LOG), dtype=np.float32)
    marginal = np.log(likelihood @ _PRIORS)
    inside, whole = members.astype(np.float32) @ marginal, marginal.sum(axis=1, keepdims=True)
    apart = (inside.max(axis=2) + (whole - inside).max(axis=2)).max(axis=0)
    gain: Floats = np.maximum(apart - whole.max(), 0)
    return gain
