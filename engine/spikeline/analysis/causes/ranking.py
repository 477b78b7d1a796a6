"""Ranks the segments that explain a spike."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice

import numpy as np

from spikeline.analysis.arrays import Mask
from spikeline.analysis.causes.case_control import CaseControl
from spikeline.analysis.causes.cube import Cause, Cube, Ranking
from spikeline.analysis.causes.explanation import Explanation
from spikeline.analysis.causes.no_baseline import sole_values
from spikeline.analysis.causes.search import Hypothesis, Search
from spikeline.analysis.parameters import PARAMETERS, CauseParameters

MAX_PARTS = 3
"""The most separate causes in one explanation."""


def search_segments(cube: Cube, limit: int = 5, parameters: CauseParameters = PARAMETERS.causes) -> Ranking:
    """Up to `limit` explanations in all, best first."""
    if not cube.columns or not cube.errors[np.isin(cube.bucket, cube.spike)].any():
        return Ranking([], [])
    study = CaseControl(cube, parameters)
    ranking = _rank(study, limit)
    if ranking.causes or not study.errors_only.all():
        return ranking
    causes = sole_values(cube, parameters.nearly_all)[:limit]
    # With no healthy traffic, any payload field may be a symptom, and all the more one that came with the errors.
    for trusted in ("known values", "all values"):
        if not causes and cube.declared < len(cube.columns):
            causes = _rank(CaseControl(cube, parameters, trusted), limit).causes
    return Ranking(causes, _distinct(ranking.candidates, causes, limit - len(causes)))


def _rank(study: CaseControl, limit: int) -> Ranking:
    everything = np.ones(len(study.rows), np.bool_)
    hypotheses = Search(study, everything).hypotheses()
    if not hypotheses:
        return Ranking([], [])
    parts, minor = _with_further_causes(study, hypotheses[0], everything)
    best = Explanation(study, parts, everything)
    others = [
        Explanation(study, [hypothesis], everything) for hypothesis in _nearest_first(hypotheses)[: 2 * limit]
    ]
    causes = []
    if best.stands_out():
        causes = _distinct(_causes([best, *minor, *filter(Explanation.stands_out, others)]), [], limit)
    return Ranking(causes, _distinct(_causes(chain([best], others)), causes, limit - len(causes)))


def _causes(explanations: Iterable[Explanation]) -> Iterator[Cause]:
    return (explanation.cause() for explanation in explanations if explanation.excess > 0)


def _distinct(causes: Iterable[Cause], listed: list[Cause], limit: int) -> list[Cause]:
    """The first `limit` of the causes, without repeats and without those that are already listed."""
    seen = [cause.segments for cause in listed]

    def unseen() -> Iterator[Cause]:
        for cause in causes:
            if cause.segments not in seen:
                seen.append(cause.segments)
                yield cause

    return list(islice(unseen(), limit))


def _nearest_first(hypotheses: list[Hypothesis]) -> list[Hypothesis]:
    """The best two, and then the best one with labels taken away, since it most often has a label too many."""
    best = set(hypotheses[0].labels)
    return hypotheses[:2] + sorted(
        hypotheses[2:], key=lambda f: len(f.options) > 1 or not set(f.labels) < best
    )


def _with_further_causes(
    study: CaseControl, first: Hypothesis, everything: Mask
) -> tuple[list[Hypothesis], list[Explanation]]:
    """The first hypothesis with those that explain what it leaves over, and any that is too minor to join them."""
    parts, parameters = [first], study.parameters
    for _ in range(MAX_PARTS - 1):
        so_far = Explanation(study, parts, everything)
        excess = so_far.excess + so_far.left_over
        least = parameters.further_share * excess
        if so_far.left_over <= least or not (hypotheses := Search(study, so_far.rest).hypotheses()):
            break
        further = hypotheses[0]
        added = Explanation(study, [further], so_far.rest)
        if added.excess < least or not added.rose_by(parameters.further_lift) or not added.stands_out():
            break
        if added.excess < parameters.joining_share * further.depth * excess:
            return parts, [Explanation(study, [further], everything)]
        # The first was chosen with the further cause's errors in view, and may have been widened to take in some.
        others = [*parts[1:], further]
        refitted = Search(study, Explanation(study, others, everything).rest).hypotheses()
        parts = [*(refitted or parts)[:1], *others]
    return parts, []
