"""Rank the explanations of a spike."""

from itertools import chain

import numpy as np

from spikeline.analysis.arrays import Mask
from spikeline.analysis.causes.cube import Cause, Cube
from spikeline.analysis.causes.evidence import Explanation
from spikeline.analysis.causes.newcomers import sole_values
from spikeline.analysis.causes.search import Finding, Search
from spikeline.analysis.causes.study import Study

MAX_PARTS = 3
"""The most separate causes in one explanation."""
FURTHER_SHARE = 0.06
"""The part of the excess that a further cause must hold.

To join the first explanation, and not merely follow it, it needs this times the square of its labels.
"""
FURTHER_LIFT = 3
"""How many times its usual errors a further cause must have. Ordinary bursts fall short of this."""


def rank_causes(cube: Cube, limit: int = 5) -> list[Cause]:
    """The best explanations, best first. An empty list means that no segment stands out."""
    if not cube.columns or not cube.errors[np.isin(cube.bucket, cube.spike)].any():
        return []
    study = Study(cube)
    causes = _explain(study, limit)
    if causes or not study.timed.all():
        return causes
    causes = sole_values(cube)[:limit]
    # With no healthy traffic, any payload field may be a symptom, and all the more one that came with the errors.
    for trusted in ("known values", "all values"):
        if not causes and cube.declared < len(cube.columns):
            causes = _explain(Study(cube, trusted), limit)
    return causes


def _explain(study: Study, limit: int) -> list[Cause]:
    everything = np.ones(len(study.rows), np.bool_)
    findings = Search(study, everything).findings()
    if not findings:
        return []
    parts, minor = _with_further_causes(study, findings[0], everything)
    best = Explanation(study, parts, everything)
    if not best.stands_out():
        return []
    alternatives = (Explanation(study, [f], everything) for f in _nearest_first(findings)[: 3 * limit])
    causes: list[Cause] = []
    for explanation in chain([best], minor, filter(Explanation.stands_out, alternatives)):
        if len(causes) >= limit:
            break
        cause = explanation.cause()
        if all(cause.segments != listed.segments for listed in causes):
            causes.append(cause)
    return causes


def _nearest_first(findings: list[Finding]) -> list[Finding]:
    """The best two, and then the best one's broader readings: its commonest fault is a label too many."""
    best = set(findings[0].labels)
    return findings[:2] + sorted(findings[2:], key=lambda f: len(f.options) > 1 or not set(f.labels) < best)


def _with_further_causes(
    study: Study, first: Finding, everything: Mask
) -> tuple[list[Finding], list[Explanation]]:
    """The first finding with those that explain what it leaves over, and any that is too minor to join them."""
    parts = [first]
    for _ in range(MAX_PARTS - 1):
        so_far = Explanation(study, parts, everything)
        least = FURTHER_SHARE * (so_far.excess + so_far.left_over)
        if so_far.left_over <= least or not (findings := Search(study, so_far.rest).findings()):
            break
        further = findings[0]
        added = Explanation(study, [further], so_far.rest)
        if added.excess < least or not added.rose_by(FURTHER_LIFT) or not added.stands_out():
            break
        alone = Explanation(study, [further], everything)
        if added.excess < least * further.depth**2:
            return parts, [alone] if alone.excess > 0 else []
        # The new finding replaces any that turns out to be just its worst-hit part.
        parts = [part for part in parts if Explanation(study, [part], alone.rest).inside.any()]
        if len(parts) == 1 and len(parts[0].options) > 1:
            # The list may have taken in values that only suffered from the other cause.
            parts = Search(study, alone.rest).findings()[:1]
        parts.append(further)
    return parts, []
