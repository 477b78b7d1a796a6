"""A cube recast as cases and controls, so that one likelihood serves every kind of source.

The cases are the errors in the spike. Where traffic is logged, the controls are the spike's other events.
Where only errors are logged ("timed" rows), they are the baseline's errors. Both are counted as sampled, with
the sampling moved into the odds, so a sample carries no more weight than it has earned.
"""

from typing import Literal

import numpy as np

from spikeline.analysis.arrays import Floats, Ints, Mask
from spikeline.analysis.causes.baseline import usual_odds
from spikeline.analysis.causes.cube import Cube
from spikeline.analysis.causes.labels import Labels
from spikeline.analysis.causes.odds import sum_by
from spikeline.analysis.causes.outcomes import Outcomes
from spikeline.analysis.causes.windows import choose_buckets


class Study:
    def __init__(self, cube: Cube, trusted: Literal["known values", "all values"] | None = None) -> None:
        """`trusted` says which values of payload fields may be named even without healthy traffic."""
        self.cube = cube
        others = np.maximum(cube.total - cube.errors, 0)
        self.timed: Mask = (sum_by(cube.sources.codes, others) == 0)[cube.sources.codes]
        calm, hot = choose_buckets(cube, self.timed)
        self.now: Mask = np.isin(cube.bucket, cube.spike)
        self.before: Mask = np.isin(cube.bucket, calm)
        errors = cube.errors / cube.error_weight
        size = errors + others / cube.other_weight
        bias = cube.other_weight / cube.error_weight

        rows = np.flatnonzero((self.now | self.before & self.timed) & (size > 0))
        self.rows: Ints = rows
        """The cube's rows that hold cases or controls. The arrays below have an entry for each of these."""
        timed, before, in_hot = self.timed[rows], self.before[rows], np.isin(cube.bucket[rows], hot)
        self.cases: Floats = errors[rows] * in_hot
        self.size: Floats = size[rows] * (in_hot | before)

        outcomes = Outcomes(cube, self.now, self.before, self.timed)
        verdicts = [
            outcomes.judge(column, bool(trusted) or i < cube.declared)
            for i, column in enumerate(cube.columns)
        ]
        banned = [verdict.banned for verdict in verdicts]
        if trusted == "known values":
            for i, column in list(enumerate(cube.columns))[cube.declared :]:
                banned[i] = banned[i] | (sum_by(column.codes, self.before * size, len(column.values)) == 0)
        self.labels = Labels(cube.columns, banned, rows, self.cases)

        self.odds: Floats = np.full(len(rows), len(hot) / max(len(calm), 1))
        """The usual odds of a case against a control."""
        predictors = [
            c.codes for c, verdict in zip(cube.columns, verdicts, strict=True) if not verdict.outcome
        ]
        history = np.flatnonzero(self.before & ~self.timed & (size > 0))
        self.odds[~timed] = usual_odds(predictors, history, rows[~timed], errors, size, bias)

        # What people are told covers the whole spike, scaled up from the sample.
        self.errors: Floats = cube.errors[rows] * ~before
        self.traffic: Floats = cube.total[rows] * ~timed
        self.expected: Floats = self.traffic * self.odds / (bias[rows] + self.odds)
        self.expected += cube.errors[rows] * before * len(cube.spike) / max(len(calm), 1)
