"""A beam search for the segments that best fit "errors rose here, and not elsewhere".

A label is one value of one dimension, such as region=eu, and a segment has up to three. Each segment is scored by a
binomial likelihood ratio, less a penalty for the number of segments of its shape that were tried.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from spikeline.analysis.arrays import Floats, Ints, Mask
from spikeline.analysis.causes.binomial import TINY, Tally, common_lift, expect, sum_by
from spikeline.analysis.causes.case_control import CaseControl
from spikeline.analysis.causes.random_effects import random_effects_gain

MAX_LABELS = 3
MAX_OPTIONS = 50
"""The most values in one list. Of more, those that fit best are kept."""
BEAM = 5
"""How many segments of each length are narrowed further."""
MAX_SHORTLIST = 25
MAX_CELLS = 2_000
"""These bound the work of judging the best hypotheses again with random effects."""


@dataclass(frozen=True)
class Hypothesis:
    """The rows that have all of `shared` and any of `options`, which are values of one dimension."""

    shared: tuple[int, ...]
    options: tuple[int, ...]
    gain: float
    """Log likelihood over that of errors having risen alike everywhere."""
    cost: float
    """Log of the number of hypotheses of this shape: the gain that chance alone could give one of them."""
    excess: float
    """Cases beyond those that the other rows would lead one to expect."""
    totals: tuple[float, ...]
    """Its cases, expected cases and size. Hypotheses with equal totals are taken to cover the same rows."""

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
    def __init__(self, study: CaseControl, among: Mask) -> None:
        self._labels, self._list_price = study.labels, study.parameters.list_price
        self._cost = np.log(self._labels.choices * self._labels.dimensions) + 1
        cases, size = study.cases * among, study.size * among
        self._rise = common_lift(cases, size, study.odds)
        self._rows = expect(cases, size, study.odds * self._rise)
        self._whole = self._rows.total()

    def hypotheses(self) -> list[Hypothesis]:
        """Best first."""
        found: list[Hypothesis] = []
        parents: list[tuple[tuple[int, ...], float]] = [((), 0)]
        for _ in range(MAX_LABELS):
            improved: set[Hypothesis] = set()
            for parent, net in parents:
                labels, tally = self._split(parent)
                singles = self._singles(parent, labels, tally)
                found += singles + self._lists(parent, labels, tally)
                improved.update(single for single in singles if single.net > net)
            found = _shortest(found)
            beam = sorted((f for f in found if f in improved), key=lambda f: -f.net)[:BEAM]
            parents = [(hypothesis.labels, hypothesis.net) for hypothesis in beam]
        return self._rank(found) if found else []

    def _rank(self, hypotheses: list[Hypothesis]) -> list[Hypothesis]:
        """The two models err in opposite ways, so the final order is by the geometric mean of their gains."""
        hypotheses = _best_first(
            hypotheses, np.array([hypothesis.gain for hypothesis in hypotheses]), self._list_price
        )
        shortlist, cell = self._shortlist(hypotheses)
        if len(shortlist) < 2:
            return hypotheses
        examples = np.unique(cell, return_index=True)[1]
        members = np.array([self._rows_of(hypothesis)[examples] for hypothesis in shortlist])
        gains = random_effects_gain(self._rows.by(cell), members) * [
            hypothesis.gain for hypothesis in shortlist
        ]
        return _best_first(shortlist, np.sqrt(gains), self._list_price) + hypotheses[len(shortlist) :]

    def _shortlist(self, hypotheses: list[Hypothesis]) -> tuple[list[Hypothesis], Ints]:
        """The first hypotheses, and each row's cell: its combination of labels in their dimensions."""
        cell, used = np.zeros(len(self._rows.size), np.intp), set[int]()
        for place, hypothesis in enumerate(hypotheses[:MAX_SHORTLIST]):
            added = set(self._labels.dimension[list(hypothesis.labels)].tolist()) - used
            finer = reduce(self._labels.split, added, cell)
            if finer.max() >= MAX_CELLS:
                return hypotheses[:place], cell
            cell, used = finer, used | added
        return hypotheses[:MAX_SHORTLIST], cell

    def _rows_of(self, hypothesis: Hypothesis) -> Mask:
        return self._narrowed(self._labels.having(hypothesis.options), hypothesis.shared)

    def _narrowed(self, rows: Mask, labels: tuple[int, ...]) -> Mask:
        for label in labels:
            rows &= self._labels.having([label])
        return rows

    def _split(self, parent: tuple[int, ...]) -> tuple[Ints, Tally]:
        """The labels that could narrow `parent`, and the tally of each within it."""
        rows = self._narrowed(self._rows.size > 0, parent)
        tally = self._labels.tally(self._rows, np.flatnonzero(rows))
        labels = np.flatnonzero(tally.seen > 1)
        return labels, tally.take(labels)

    def _singles(self, parent: tuple[int, ...], labels: Ints, tally: Tally) -> list[Hypothesis]:
        gain = self._gain(tally)
        # Labels that the whole parent has, such as its aliases, would crowd out those that narrow it.
        if parent:
            gain[tally.size >= tally.size.max(initial=0) * (1 - TINY)] = 0
        best = np.argsort(self._cost[labels] - gain, kind="stable")[: 3 * BEAM]
        best = best[gain[best] > 0]
        return self._hypotheses(
            parent, labels[best, None].tolist(), tally.take(best), self._cost[labels[best]]
        )

    def _lists(self, parent: tuple[int, ...], labels: Ints, tally: Tally) -> list[Hypothesis]:
        """For each dimension, the values that look more like each other than like the rest."""
        dimension, dimensions = self._labels.dimension[labels], self._labels.dimensions
        cost, alone = self._cost[labels], self._gain(tally)
        # Sorting every label is most of the work, so dimensions with no significant label are skipped.
        if not (hopeful := np.isin(dimension, dimension[alone > cost])).any():
            return []
        labels, tally, dimension = labels[hopeful], tally.take(hopeful), dimension[hopeful]
        cost, alone = cost[hopeful], alone[hopeful]
        member, lift = alone > cost, tally.lift()
        for _ in range(4):
            inside = tally.take(member).by(dimension[member], dimensions)
            raised, rest = inside.lift()[dimension], self._whole.without(inside).lift()[dimension]
            members = np.bincount(dimension[member], minlength=dimensions)[dimension]
            price = cost - np.log(np.maximum(members, 1))
            fit = tally.fit(raised) - tally.fit(rest) - price
            member = (fit > 0) & (raised > rest) & (lift > rest)
        for crowded in np.flatnonzero(np.bincount(dimension[member], minlength=1) > MAX_OPTIONS):
            listed = np.flatnonzero(member & (dimension == crowded))
            member[listed[np.argsort(-fit[listed])[MAX_OPTIONS:]]] = False
        inside = tally.take(member).by(dimension[member], dimensions)
        # A list must fit better than each of its values does alone.
        best_alone = np.zeros(dimensions)
        np.maximum.at(best_alone, dimension[member], alone[member])
        lists = np.flatnonzero(self._gain(inside) > best_alone * (1 + TINY))
        return self._hypotheses(
            parent,
            [labels[member & (dimension == d)].tolist() for d in lists],
            inside.take(lists),
            # The dimension is chosen once for the whole list.
            sum_by(dimension[member], price[member] - np.log(dimensions), dimensions)[lists]
            + np.log(dimensions),
        )

    def _gain(self, inside: Tally) -> Floats:
        gain = inside.llr() + self._whole.without(inside).llr()
        return np.where(inside.seen > inside.expected, gain, 0)

    def _hypotheses(
        self, parent: tuple[int, ...], options: list[list[int]], inside: Tally, cost: Floats
    ) -> list[Hypothesis]:
        # A rest that happens to be under its baseline adds nothing to the excess inside.
        rest = np.maximum(self._whole.without(inside).lift(), 1 / self._rise)
        excess = np.maximum(inside.seen - inside.expected_at(rest), TINY)
        figures = np.c_[self._gain(inside), cost + self._cost[list(parent)].sum(), excess].tolist()
        row_totals = np.transpose(inside).astype(np.float32).tolist()
        return [
            Hypothesis(parent, tuple(labels), gain, cost, excess, tuple(totals))
            for labels, (gain, cost, excess), totals in zip(options, figures, row_totals, strict=True)
        ]


def _shortest(hypotheses: list[Hypothesis]) -> list[Hypothesis]:
    """Of those that cover the same rows, only the shortest, in the earliest dimensions."""
    shortest: dict[tuple[float, ...], Hypothesis] = {}
    for hypothesis in sorted(hypotheses, key=lambda hypothesis: (len(hypothesis.labels), hypothesis.labels)):
        shortest.setdefault(hypothesis.totals, hypothesis)
    return list(shortest.values())


def _best_first(hypotheses: list[Hypothesis], gains: Floats, list_price: float) -> list[Hypothesis]:
    cost, excess = np.array([(hypothesis.cost, hypothesis.excess) for hypothesis in hypotheses]).T
    listed = np.array([hypothesis.depth * (len(hypothesis.options) > 1) for hypothesis in hypotheses])
    best = np.argmax(gains - cost)
    # Likelihood alone keeps only the worst-hit part of a cause, so it is weighted by the excess that is covered.
    coverage = excess / excess[best]
    scores = gains * coverage - cost - list_price * listed * gains[best]
    ranked: dict[tuple[int, ...], Hypothesis] = {}
    for place in np.lexsort((-scores, [hypothesis.net <= 0 for hypothesis in hypotheses])):
        hypothesis = hypotheses[place]
        # Listing the parts of a better answer says nothing new.
        if len(hypothesis.options) == 1 or hypothesis.shared not in ranked:
            ranked[hypothesis.labels] = hypothesis
    return list(ranked.values())
