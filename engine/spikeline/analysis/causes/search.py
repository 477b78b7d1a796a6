"""A beam search for the segments that best fit "errors rose here, and not elsewhere"."""

from dataclasses import dataclass

import numpy as np

from spikeline.analysis.arrays import Floats, Ints, Mask
from spikeline.analysis.causes.odds import TINY, Tally, common_lift, expect, sum_by
from spikeline.analysis.causes.study import Study

MAX_LABELS = 3
MAX_OPTIONS = 50
"""The most values in one list. Of more, those that fit best are kept."""
MEMBER_LIFT = 2
"""How many times more than the rest a listed value must have risen. Ordinary bursts fall short of this."""
BEAM = 5
COVERAGE_POWER = 2
"""Likelihood alone keeps only the worst-hit part of a cause, so it is weighted by the excess covered."""
SET_PRICE = 0.2
"""The part of the best fit that a list of values must add, for each label in its segments.

With enough data it is always significant to list a segment's parts and leave out the mildest.
"""


@dataclass(frozen=True)
class Finding:
    """The rows that have all of `shared` and any of `options`, which are values of one dimension."""

    shared: tuple[int, ...]
    options: tuple[int, ...]
    gain: float
    """Log likelihood over that of errors having risen alike everywhere."""
    cost: float
    """Log of the number of findings of this shape: the gain that luck alone could give one of them."""
    excess: float
    """Cases beyond those that the other rows would lead one to expect."""
    footprint: tuple[float, ...]
    """Equal for findings that cover the same rows."""

    @property
    def labels(self) -> tuple[int, ...]:
        return tuple(sorted(self.shared + self.options))

    @property
    def depth(self) -> int:
        return len(self.shared) + 1

    @property
    def net(self) -> float:
        return self.gain - self.cost


class Search:
    def __init__(self, study: Study, among: Mask) -> None:
        self._labels = study.labels
        self._timed = bool(study.timed.all())
        self._cost = np.log(self._labels.choices * self._labels.dimensions) + 1
        cases, size = study.cases * among, study.size * among
        self._rise = common_lift(cases, size, study.odds)
        self._rows = expect(cases, size, study.odds * self._rise)
        self._whole = self._rows.total()

    def findings(self) -> list[Finding]:
        """Best first."""
        found: list[Finding] = []
        parents: list[tuple[tuple[int, ...], float]] = [((), 0)]
        for _ in range(MAX_LABELS):
            improved: set[Finding] = set()
            for parent, net in parents:
                labels, tally = self._split(parent)
                singles = self._singles(parent, labels, tally)
                found += singles + self._sets(parent, labels, tally)
                improved.update(single for single in singles if single.net > net)
            found = _plainest(found)
            beam = sorted((f for f in found if f in improved), key=lambda f: -f.net)[:BEAM]
            parents = [(finding.labels, finding.net) for finding in beam]
        return _rank([finding for finding in found if finding.net > 0])

    def _split(self, parent: tuple[int, ...]) -> tuple[Ints, Tally]:
        """The labels that could narrow `parent`, and the tally of each within it."""
        rows = self._rows.size > 0
        for label in parent:
            rows &= self._labels.having([label])
        tally = self._labels.tally(self._rows, np.flatnonzero(rows))
        labels = np.flatnonzero(tally.seen > 1)
        return labels, tally.take(labels)

    def _singles(self, parent: tuple[int, ...], labels: Ints, tally: Tally) -> list[Finding]:
        gain = self._gain(tally)
        # Labels that the whole parent has, such as its aliases, would crowd out those that narrow it.
        if parent:
            gain[tally.size >= tally.size.max(initial=0) * (1 - TINY)] = 0
        best = np.argsort(self._cost[labels] - gain, kind="stable")[: 3 * BEAM]
        best = best[gain[best] > 0]
        return self._findings(parent, labels[best, None].tolist(), tally.take(best), self._cost[labels[best]])

    def _sets(self, parent: tuple[int, ...], labels: Ints, tally: Tally) -> list[Finding]:
        """For each dimension, the values that look more like each other than like the rest."""
        dimension, dimensions = self._labels.dimension[labels], self._labels.dimensions
        cost, alone = self._cost[labels], self._gain(tally)
        # Sorting every label of every dimension is most of the work, and most dimensions have no lead.
        lead = np.maximum(alone, self._over_baseline(tally)) > cost
        if not (hopeful := np.isin(dimension, dimension[lead])).any():
            return []
        labels, tally, dimension = labels[hopeful], tally.take(hopeful), dimension[hopeful]
        cost, alone = cost[hopeful], alone[hopeful]
        member, lift = (alone > cost) | (lead[hopeful] & self._timed), tally.lift()
        for _ in range(4):
            inside = tally.take(member).by(dimension[member], dimensions)
            raised, rest = inside.lift()[dimension], self._whole.without(inside).lift()[dimension]
            members = np.bincount(dimension[member], minlength=dimensions)[dimension]
            price = cost - np.log(np.maximum(members, 1))
            fit = tally.fit(raised) - tally.fit(rest) - price
            member = (fit > 0) & (raised > rest) & (lift > MEMBER_LIFT * rest)
        for crowded in np.flatnonzero(np.bincount(dimension[member], minlength=1) > MAX_OPTIONS):
            listed = np.flatnonzero(member & (dimension == crowded))
            member[listed[np.argsort(-fit[listed])[MAX_OPTIONS:]]] = False
        inside = tally.take(member).by(dimension[member], dimensions)
        # A list must fit better than each of its values does alone.
        best_alone = np.zeros(dimensions)
        np.maximum.at(best_alone, dimension[member], alone[member])
        sets = np.flatnonzero(self._gain(inside) > best_alone * (1 + TINY))
        return self._findings(
            parent,
            [labels[member & (dimension == d)].tolist() for d in sets],
            inside.take(sets),
            # The dimension is chosen once for the whole list.
            sum_by(dimension[member], price[member] - np.log(dimensions), dimensions)[sets]
            + np.log(dimensions),
        )

    def _over_baseline(self, inside: Tally) -> Floats:
        """The gain over no rise at all. Against time, a wide list lifts the whole so far that it hides its members."""
        return np.maximum(inside.fit(np.ones(1)) - inside.fit(np.array([1 / self._rise])), 0) * self._timed

    def _gain(self, inside: Tally) -> Floats:
        gain = inside.surprise() + self._whole.without(inside).surprise()
        return np.where(inside.seen > inside.expected, gain, 0)

    def _findings(
        self, parent: tuple[int, ...], options: list[list[int]], inside: Tally, cost: Floats
    ) -> list[Finding]:
        # A rest that happens to be under its baseline adds nothing to the excess inside.
        rest = np.maximum(self._whole.without(inside).lift(), 1 / self._rise)
        excess = np.maximum(inside.seen - inside.expected_at(rest), TINY)
        figures = np.c_[self._gain(inside), cost + self._cost[list(parent)].sum(), excess].tolist()
        footprints = np.transpose(inside).astype(np.float32).tolist()
        return [
            Finding(parent, tuple(labels), gain, cost, excess, tuple(footprint))
            for labels, (gain, cost, excess), footprint in zip(options, figures, footprints, strict=True)
        ]


def _plainest(findings: list[Finding]) -> list[Finding]:
    """Of those that cover the same rows, only the shortest, in the earliest dimensions."""
    plainest: dict[tuple[float, ...], Finding] = {}
    for finding in sorted(findings, key=lambda finding: (len(finding.labels), finding.labels)):
        plainest.setdefault(finding.footprint, finding)
    return list(plainest.values())


def _rank(findings: list[Finding]) -> list[Finding]:
    if not findings:
        return []
    best = max(findings, key=lambda finding: finding.net)

    def score(finding: Finding) -> float:
        price = SET_PRICE * finding.depth * best.gain if len(finding.options) > 1 else 0
        return finding.gain * (finding.excess / best.excess) ** COVERAGE_POWER - finding.cost - price

    ranked: dict[tuple[int, ...], Finding] = {}
    for finding in sorted(findings, key=score, reverse=True):
        # Listing the parts of a better answer says nothing new.
        if len(finding.options) == 1 or finding.shared not in ranked:
            ranked[finding.labels] = finding
    return list(ranked.values())
