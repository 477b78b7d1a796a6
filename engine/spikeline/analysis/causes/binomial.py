"""Binomial arithmetic shared by the baseline and the search."""

from typing import NamedTuple

import numpy as np

from spikeline.analysis.arrays import Floats, Ints, Mask

TINY = 1e-9


def sum_by(group: Ints, counts: Floats, groups: int = 0) -> Floats:
    return np.bincount(group, counts, groups).astype(np.float64, copy=False)


def one_of(codes: Ints, wanted: Ints) -> Mask:
    """Like `np.isin`, which is slow for a single value."""
    return codes == wanted[0] if len(wanted) == 1 else np.isin(codes, wanted)


class Tally(NamedTuple):
    """For each row, or group of rows: the cases seen, the cases expected, and cases plus controls."""

    seen: Floats
    expected: Floats
    size: Floats

    def take(self, which: Ints | Mask) -> "Tally":
        return Tally(*(counts[which] for counts in self))

    def by(self, group: Ints, groups: int = 0) -> "Tally":
        return Tally(*(sum_by(group, counts, groups) for counts in self))

    def total(self) -> "Tally":
        return Tally(*(counts.sum(keepdims=True) for counts in self))

    def without(self, part: "Tally") -> "Tally":
        return Tally(*(np.maximum(whole - some, 0) for whole, some in zip(self, part, strict=True)))

    def lift(self, prior: float = 0.5) -> Floats:
        """The odds seen over the odds expected. `prior` made-up cases and controls keep it finite."""
        controls, usual = self._controls()
        return (self.seen + prior) / (self.expected + prior) * (usual + prior) / (controls + prior)

    def expected_at(self, lift: Floats) -> Floats:
        """The cases expected if each group's odds were multiplied by `lift`."""
        return self.size * lift * self.expected / (self._controls()[1] + lift * self.expected + TINY)

    def fit(self, lift: Floats) -> Floats:
        """The log likelihood gained by multiplying each group's odds by `lift`."""
        scale = (self._controls()[1] + lift * self.expected + TINY) / (self.size + TINY)
        return self.seen * np.log(lift) - self.size * np.log(scale)

    def llr(self) -> Floats:
        """The log likelihood gained by giving each group the rate that it was seen to have."""
        controls, usual = self._controls()
        cases = self.seen * np.log((self.seen + TINY) / (self.expected + TINY))
        return cases + controls * np.log((controls + TINY) / (usual + TINY))

    def _controls(self) -> tuple[Floats, Floats]:
        return np.maximum(self.size - self.seen, 0), np.maximum(self.size - self.expected, 0)


def expect(seen: Floats, size: Floats, odds: Floats) -> Tally:
    return Tally(seen, size * odds / (1 + odds), size)


def common_lift(seen: Floats, size: Floats, odds: Floats) -> float:
    """What to multiply all odds by, so that as many cases are expected as were seen."""
    lift = 1.0
    for _ in range(30):
        step = float(expect(seen, size, odds * lift).total().lift()[0])
        lift *= step
        if abs(step - 1) < 1e-3:
            break
    return lift
