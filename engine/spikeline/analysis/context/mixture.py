"""Which entities were hit, from their counts.

Most entities are too small to prove anything alone. So they are taken as a mixture of two groups: the spared, whose
cases follow their usual rate, and the hit, who have more. The share that is hit and the size of the excess are fitted
to all of them by expectation-maximisation. If half of all requests fail for a quarter of 5,000 tenants, one failure
among a tenant's two requests is then a hit. If only one tenant is down, it is an ordinary error.
"""

from math import lgamma

import numpy as np

from spikeline.analysis.arrays import Floats, Mask
from spikeline.analysis.parameters import PARAMETERS

ROUNDS = 20
_TINY = 1e-9

_lgamma = np.vectorize(lgamma, otypes=[np.float64])


def usual_rates(old_cases: Floats, old_exposure: Floats, overall: float) -> Floats:
    """An entity with little history is taken to be like the others."""
    return np.asarray((old_cases + 1) / (old_exposure + 1 / overall))


def hit_among(cases: Floats, expected: Floats, exposure: Floats, old_cases: Floats) -> Mask:
    """`old_cases` are those that `expected` was learnt from. The fewer, the less it is trusted."""
    is_hit, seen = np.zeros(len(cases), np.bool_), exposure > 0
    is_hit[seen] = _hit_among_seen(cases[seen], expected[seen], exposure[seen], old_cases[seen])
    return is_hit


def _hit_among_seen(cases: Floats, expected: Floats, exposure: Floats, old_cases: Floats) -> Mask:
    excess = np.maximum(cases - expected, 0)
    if not excess.any():
        return excess > 0
    shape, hit_shape = np.minimum(old_cases + 1, PARAMETERS.spared_shape), PARAMETERS.hit_shape
    if_spared = _log_terms(cases, shape) + _log_kernel(cases, expected, shape)
    hit_terms = _log_terms(cases, np.full_like(cases, hit_shape))
    chances = excess / excess.max()
    for _ in range(ROUNDS):
        share = (chances.sum() + 0.5) / (len(exposure) + 1)
        rate = (chances @ excess) / (chances @ exposure + _TINY)
        if_hit = np.log(share) + hit_terms + _log_kernel(cases, expected + rate * exposure, hit_shape)
        chances = np.exp(if_hit - np.logaddexp(if_hit, np.log1p(-share) + if_spared))
    return np.asarray((excess > 0) & (chances > 0.5))


def _log_terms(cases: Floats, shape: Floats) -> Floats:
    """The part of the negative binomial's log probability that does not depend on its mean."""
    terms, some = np.zeros_like(cases), cases > 0
    terms[some] = _lgamma(cases[some] + shape[some]) - _lgamma(shape[some])
    return terms


def _log_kernel(cases: Floats, mean: Floats, shape: Floats | float) -> Floats:
    return np.asarray(
        cases * np.log((mean + _TINY) / (mean + shape)) + shape * np.log(shape / (mean + shape))
    )
