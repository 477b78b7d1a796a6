"""What the search for causes takes and returns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Column:
    """One dimension: row i holds `values[codes[i]]`, and None where the event lacks the field."""

    values: Sequence[str | None]
    codes: Ints

    @classmethod
    def of(cls, cells: Sequence[str | None]) -> Self:
        index = {value: code for code, value in enumerate(dict.fromkeys(cells))}
        return cls(list(index), np.fromiter(map(index.__getitem__, cells), np.intp, len(cells)))


class Cube:
    """Counts by combination of values and time bucket, held as columns of equal length.

    Rows may repeat a combination, and those outside `spike` and `baseline` are ignored. Both list bucket
    indices, empty buckets included. Earlier columns win ties.

    `total` includes `errors`, and both are already scaled up where events were sampled. The weights say how
    many errors, or other events, each sampled one stands for: one number, or one for each row.
    """

    def __init__(
        self,
        columns: Mapping[str, Column | Sequence[str | None]],
        *,
        bucket: ArrayLike,
        total: ArrayLike,
        errors: ArrayLike,
        spike: Collection[int],
        baseline: Collection[int],
        error_weight: ArrayLike = 1.0,
        other_weight: ArrayLike = 1.0,
    ) -> None:
        self.dimensions = list(columns)
        self.columns = [c if isinstance(c, Column) else Column.of(c) for c in columns.values()]
        self.bucket: Ints = np.asarray(bucket, np.intp)
        self.total: Floats = np.asarray(total, np.float64)
        self.errors: Floats = np.asarray(errors, np.float64)
        lengths = {len(self.bucket), len(self.total), len(self.errors), *(len(c.codes) for c in self.columns)}
        if len(lengths) > 1:
            raise ValueError("A cube's columns must all have one entry for each row.")
        self.error_weight: Floats = np.broadcast_to(np.asarray(error_weight, np.float64), self.bucket.shape)
        self.other_weight: Floats = np.broadcast_to(np.asarray(other_weight, np.float64), self.bucket.shape)
        self.spike = sorted(set(spike))
        self.baseline = sorted(set(baseline) - set(spike))


@dataclass(frozen=True)
class Cause:
    """One explanation of a spike: errors rose in these segments, and not (or much less) elsewhere."""

    segments: list[dict[str, str]]
    """Each maps up to three dimensions to a value. An event belongs to the cause if it matches any of them."""
    share: float
    """The part of all excess errors that falls in the segments, from 0 to 1."""
    errors: float
    """Errors in the segments during the spike."""
    expected: float
    """Errors that they would have had at their usual rate."""
    rate: float | None
    """Errors per event during the spike. None where only errors are logged."""
    rate_before: float | None
    """Errors per event in the baseline. None where only errors are logged, or the segments are new."""
    strength: float
    """Log odds against "everywhere", net of the cost of naming the segments. 3 is fair and 10 is strong."""
