"""What each row's error rate would have been without the spike."""

import numpy as np

from spikeline.analysis.arrays import Floats, Ints
from spikeline.analysis.causes.binomial import TINY, Tally, common_lift, expect

JOINT_DIMENSIONS = 3


def usual_odds(
    columns: list[Ints], before: Ints, now: Ints, errors: Floats, size: Floats, bias: Floats
) -> Floats:
    """The odds that a sampled event is an error in the rows `now`, learnt from the rows `before`.

    Every row starts at the overall odds. Each value whose history clearly differs then multiplies them, so a
    value with little or no history is judged by its peers. `bias` is what sampling multiplies odds by.
    """
    errors, size, old, new = errors[before], size[before], bias[before], bias[now]
    if not errors.any():
        return new * 0.5 / (size @ old + 1 if len(before) else 1 / TINY)
    level = common_lift(errors, size, old)
    old, new = old * level, new * level

    flat = expect(errors, size, old)
    gains = np.array([_effects(flat.by(codes[before]))[1] for codes in columns])
    predictive = [columns[i] for i in np.argsort(-gains, kind="stable") if gains[i] > 0]
    if len(predictive) > 1:
        # A combination can be unhealthy in a way that its values alone are not.
        predictive.append(_combine(predictive[:JOINT_DIMENSIONS]))
    for codes in predictive:
        old_codes = codes[before]
        effects, _ = _effects(expect(errors, size, old).by(old_codes, codes.max() + 1))
        old, new = old * effects[old_codes], new * effects[codes[now]]
    return new * common_lift(errors, size, old)


def _effects(values: Tally) -> tuple[Floats, float]:
    """Each value's multiplier, which is 1 unless it differs by more than chance, and the likelihood gained."""
    by_chance = np.log(np.count_nonzero(values.size)) + 1
    which = np.flatnonzero(np.abs(values.seen - values.expected) > 1)
    unusual = values.take(which)
    llr = np.maximum(unusual.llr(), by_chance)
    effects = np.ones(len(values.size))
    effects[which] = unusual.lift() ** (1 - (by_chance / llr) ** 2)
    return effects, float((llr - by_chance).sum())


def _combine(columns: list[Ints]) -> Ints:
    cells = np.ravel_multi_index(columns, [codes.max() + 1 for codes in columns])
    return np.unique(cells, return_inverse=True)[1]
