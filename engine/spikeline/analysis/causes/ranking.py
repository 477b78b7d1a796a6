"""Rank the explanations of a spike."""

from itertools import chain, islice

import numpy as np

from spikeline.analysis.causes.cube import Cause, Cube, Mask
from spikeline.analysis.causes.evidence import Explanation
from spikeline.analysis.causes.search import Finding, Search
from spikeline.analysis.causes.study import Study

MAX_PARTS = 3
"""The most separate causes in one explanation."""
FURTHER_SHARE = 0.07
"""The part of the excess that a further cause must hold, for each label in its segments."""
FURTHER_LIFT = 3
"""How many times its usual errors a further cause must have. Ordinary bursts fall short of this."""


def rank_causes(cube: Cube, limit: int = 5) -> list[Cause]:
    """The best explanations, best first. An empty list means that no segment stands out."""
    if not cube.columns or not cube.errors[np.isin(cube.bucket, cube.spike)].any():
        return []
    study = Study(cube, cube.declared)
    causes = _explain(study, limit)
    if not causes and study.timed.all() and cube.declared < len(cube.columns):
        # With no healthy traffic, any payload field may be a symptom, so they are the last resort.
        return _explain(Study(cube, len(cube.columns)), limit)
    return causes


def _explain(study: Study, limit: int) -> list[Cause]:
    everything = np.ones(len(study.rows), np.bool_)
    findings = Search(study, everything).findings()
    if not findings:
        return []
    parts = _with_further_causes(study, findings[0], everything)
    best = Explanation(study, parts, everything)
    if not best.stands_out():
        return []
    others = (Explanation(study, [f], everything) for f in findings[: 3 * limit] if [f] != parts)
    ranked = chain([best], filter(Explanation.stands_out, others))
    return [explanation.cause() for explanation in islice(ranked, limit)]


def _with_further_causes(study: Study, first: Finding, everything: Mask) -> list[Finding]:
    """The first finding, and any others that explain what it leaves over."""
    parts = [first]
    for _ in range(MAX_PARTS - 1):
        so_far = Explanation(study, parts, everything)
        least = FURTHER_SHARE * (so_far.excess + so_far.left_over)
        if so_far.left_over <= least or not (findings := Search(study, so_far.rest).findings()):
            break
        further = Explanation(study, findings[:1], so_far.rest)
        large = (
            further.excess >= least * findings[0].depth and further.errors >= FURTHER_LIFT * further.expected
        )
        if not (large and further.stands_out()):
            break
        # The new finding replaces any that turns out to be just its worst-hit part.
        beyond = Explanation(study, findings[:1], everything).rest
        parts = [part for part in parts if Explanation(study, [part], beyond).inside.any()]
        if len(parts) == 1 and len(parts[0].options) > 1:
            # The list may have taken in values that only suffered from the other cause.
            parts = Search(study, beyond).findings()[:1]
        parts += findings[:1]
    return parts
