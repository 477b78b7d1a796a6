"""The input of detection: series that are tested together."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from spikeline.analysis.arrays import Floats, Ints, Mask
from spikeline.analysis.parameters import PARAMETERS

Distribution = Literal["binomial", "poisson", "gauge"]
TINY = 1e-12


@dataclass(frozen=True)
class Panel:
    """One row for each series, and one column for each bucket. A bucket's level is `values / exposure`.

    | Distribution | `values`              | `exposure`                  |
    | binomial     | failures              | events                      |
    | poisson      | events                | the bucket's observed share |
    | gauge        | a reading             | 1                           |

    Where nothing is known of a bucket, both are 0.
    """

    values: Floats
    exposure: Floats
    distribution: Distribution
    direction: Literal[1, -1] = 1
    """Whether a rise or a fall is looked for."""
    min_buckets: int = 1
    """How many buckets of a window must each be off the baseline."""
    may_lead: bool = False
    """Whether an anomaly may open a series. Errors that stop were an incident, but a gauge that falls was not."""

    @property
    def drift(self) -> float:
        return PARAMETERS.traffic_drift if self.distribution == "poisson" else PARAMETERS.drift

    def rows(self, chosen: Ints | Mask | list[int]) -> "Panel":
        return replace(self, values=self.values[chosen], exposure=self.exposure[chosen])

    def sums(self, buckets: Mask) -> tuple[Floats, Floats]:
        """Each series' values and exposure in these buckets."""
        return (self.values * buckets).sum(axis=1), (self.exposure * buckets).sum(axis=1)

    def level(self, buckets: Mask) -> Floats:
        values, exposure = self.sums(buckets)
        return np.asarray(values / (exposure + TINY))

    def gains(self, usual: Floats, changed: Floats) -> Floats:
        """For each bucket, a number that is positive if it is likelier at the changed level than at the usual."""
        if self.distribution == "gauge":
            boundary = (usual + changed) / 2
        else:
            # The logarithmic mean, at which two Poisson likelihoods are equal.
            high = np.maximum(usual, changed) + TINY
            low = np.clip(np.minimum(usual, changed), high / 1000, high * 0.999)
            boundary = (high - low) / np.log(high / low)
        return np.asarray(self.direction * (self.values - boundary[:, None] * self.exposure))


def logs_only_errors(problems: Floats, totals: Floats) -> Mask:
    """For each row: whether nearly all its events are errors or warnings, so that they say nothing of its traffic."""
    # An outage fails every event too, so the healthiest buckets decide.
    share = PARAMETERS.errors_only_share
    healthy, filled = (problems < totals / 2).sum(axis=1), (totals > 0).sum(axis=1)
    return np.asarray((problems.sum(axis=1) > share * totals.sum(axis=1)) & (healthy <= (1 - share) * filled))


def previous_known(cells: Floats, known: Mask) -> Floats:
    """For each bucket, the cell of the nearest earlier one that is known, or NaN."""
    latest = np.maximum.accumulate(np.where(known, np.arange(1, known.shape[1] + 1), 0), axis=1)
    padded = np.pad(cells, ((0, 0), (1, 0)), constant_values=np.nan)
    return np.take_along_axis(padded, np.pad(latest, ((0, 0), (1, 0)))[:, :-1], axis=1)
