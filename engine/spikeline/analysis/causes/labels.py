"""The dimension values that could be named as causes, under one numbering."""

from collections.abc import Iterable

import numpy as np

from spikeline.analysis.arrays import Floats, Ints, Mask
from spikeline.analysis.causes.binomial import Tally, one_of, sum_by
from spikeline.analysis.causes.cube import Column

MIN_SHARE = 0.001


class Labels:
    """Labels are numbered in the order of their dimensions, so the lower number wins a tie.

    A value is left out if it is banned or has a negligible part of the cases, which disposes of ids.
    """

    def __init__(self, columns: list[Column], banned: list[Mask], rows: Ints, cases: Floats) -> None:
        self._cells: dict[int, Ints] = {}
        """For each dimension with labels, each row's place among them: from 1, or 0 for none."""
        self._first: dict[int, int] = {}
        codes: list[Ints] = []
        choices = []
        least = max(1, MIN_SHARE * cases.sum())
        for dimension, column in enumerate(columns):
            cells = column.codes[rows]
            named = np.flatnonzero((sum_by(cells, cases, len(column.values)) > least) & ~banned[dimension])
            if len(named):
                place = np.zeros(len(column.values), np.intp)
                place[named] = np.arange(1, len(named) + 1)
                self._cells[dimension] = place[cells]
                self._first[dimension] = sum(map(len, codes))
            codes.append(named)
            choices.append(np.count_nonzero(np.bincount(cells)))
        self.dimensions = len(columns)
        self.code: Ints = np.concatenate(codes)
        self.dimension: Ints = np.repeat(np.arange(len(columns)), [len(named) for named in codes])
        self.choices: Floats = np.array(choices, np.float64)[self.dimension]
        """How many values the label's dimension has."""

    def __len__(self) -> int:
        return len(self.code)

    def having(self, labels: Iterable[int]) -> Mask:
        """The rows with any of these labels, which belong to one dimension."""
        wanted = np.fromiter(labels, np.intp)
        dimension = int(self.dimension[wanted[0]])
        return one_of(self._cells[dimension], wanted - self._first[dimension] + 1)

    def split(self, groups: Ints, dimension: int) -> Ints:
        """Each row's group, numbered from 0, once `groups` are divided by the dimension's labels."""
        places = self._cells[dimension]
        return np.unique(groups * (places.max() + 1) + places, return_inverse=True)[1]

    def tally(self, counts: Tally, rows: Ints) -> Tally:
        """Each label's counts within `rows`."""
        counts = counts.take(rows)
        tally = Tally(*np.zeros((3, len(self))))
        for dimension, cells in self._cells.items():
            first = self._first[dimension]
            for whole, part in zip(tally, counts.by(cells[rows], 1), strict=True):
                whole[first : first + len(part) - 1] = part[1:]
        return tally
