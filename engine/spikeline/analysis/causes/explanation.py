"""The figures of the segments that a search found, and whether they stand out from the rest."""

from functools import cached_property, reduce

import numpy as np

from spikeline.analysis.arrays import Mask
from spikeline.analysis.causes.binomial import common_lift, expect, one_of, sum_by
from spikeline.analysis.causes.case_control import CaseControl
from spikeline.analysis.causes.cube import Cause
from spikeline.analysis.causes.search import Hypothesis


class Explanation:
    """One or more hypotheses, taken together and compared with the other rows of `among`."""

    def __init__(self, study: CaseControl, parts: list[Hypothesis], among: Mask) -> None:
        self._study, self._parts = study, parts
        self._members = [self._rows_of(part) for part in parts]
        self._member = reduce(np.logical_or, self._members)
        self.inside: Mask = self._member[study.rows] & among
        self.rest: Mask = among & ~self.inside
        self.errors = float(study.errors[self.inside].sum())
        self.expected = float(study.expected[self.inside].sum())
        self.excess = self.errors - self.expected
        self._rest_expected = float(study.expected[self.rest].sum())
        self.left_over = max(float(study.errors[self.rest].sum()) - self._rest_expected, 0)

    def stands_out(self) -> bool:
        """False if "everywhere" is the better answer, whether rates rose by one factor or by one amount."""
        traffic = self._study.traffic
        rise = self.left_over / (self._rest_expected + 1)
        added = self.left_over / (traffic[self.rest].sum() + 1) * traffic[self.inside].sum()
        # Without traffic, a part that seldom failed may rise by a larger factor only because it began lower.
        if not traffic.any() and self.excess <= self._study.parameters.rate_spread * rise * self.expected:
            return False
        own = self.excess - max(rise * self.expected, added)
        significant = all(part.net > 0 for part in self._parts)
        return significant and own > self._study.parameters.stands_out * abs(self.excess + self.left_over)

    def rose_by(self, lift: float) -> bool:
        """Whether errors are `lift` times those expected, and nearly as far over the segment's own past rate."""
        rate, before = self._rate(self._study.now), self._rate(self._study.before)
        return self.errors >= lift * self.expected and (rate or 0) >= (lift - 1) * (before or 0)

    @cached_property
    def strength(self) -> float:
        pairs = zip(self._parts, self._members, strict=True)
        return max(sum(part.gain / self._overdispersion(member) - part.cost for part, member in pairs), 0)

    def cause(self) -> Cause:
        cube, labels = self._study.cube, self._study.labels
        return Cause(
            segments=[
                {
                    cube.dimensions[dimension]: str(cube.columns[dimension].values[labels.code[label]])
                    for label in sorted((*part.shared, option))
                    for dimension in [labels.dimension[label]]
                }
                for part in self._parts
                for option in part.options
            ],
            share=self.excess / (self.excess + self.left_over),
            errors=self.errors,
            expected=self.expected,
            rate=self._rate(self._study.now),
            rate_before=self._rate(self._study.before),
            strength=self.strength,
        )

    def _rows_of(self, part: Hypothesis) -> Mask:
        """The cube's rows in the hypothesis, at any time."""
        columns, labels = self._study.cube.columns, self._study.labels
        groups = [list(part.options), *([label] for label in part.shared)]
        matches = [one_of(columns[labels.dimension[g[0]]].codes, labels.code[g]) for g in groups]
        return reduce(np.logical_and, matches)

    def _rate(self, window: Mask) -> float | None:
        cube, rows = self._study.cube, self._member & window & ~self._study.errors_only
        total = cube.total[rows].sum()
        return float(cube.errors[rows].sum() / total) if total else None

    def _overdispersion(self, member: Mask) -> float:
        """How many times more than by chance the rows' part of the errors varied from bucket to bucket."""
        cube, rows = self._study.cube, np.flatnonzero(self._study.before)
        place = cube.bucket[rows] - min(cube.baseline, default=0)
        errors, traffic = (
            cube.errors[rows] / cube.error_weight[rows],
            (cube.total * ~self._study.errors_only)[rows],
        )
        own, all_errors = sum_by(place, errors * member[rows]), sum_by(place, errors)
        if (buckets := np.count_nonzero(all_errors)) < 2 or not own.any():
            return 1
        odds = (sum_by(place, traffic * member[rows]) + 1) / (sum_by(place, traffic * ~member[rows]) + 1)
        steady = expect(own, all_errors, odds * common_lift(own, all_errors, odds))
        return max(1, 2 * float(steady.llr().sum()) / (int(buckets) - 1))
