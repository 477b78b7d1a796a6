"""Keeps re-reading cheap for the database."""

from dataclasses import dataclass

import anyio

FEW_ROWS = 5_000
"""A range up to this size is read again at every poll."""
VERY_FEW_ROWS = 500
"""Likewise for rows that lie apart from the newest, and seldom change."""
REST_PER_SECOND_READ = 5
RECONCILED_ROWS_PER_SECOND = 500
SCANNED_ROWS_PER_SECOND = 5_000
"""Where a whole table is read again, this keeps that to about 2% of the time."""


@dataclass(eq=False)
class Throttle:
    """When a range that is costly to read is next worth reading."""

    writes: str | None = None
    """The table's write counters when the range was last read."""
    rows: int = 0
    not_before: float = 0

    @property
    def is_rested(self) -> bool:
        return anyio.current_time() >= self.not_before

    def rest_after(self, started: float, writes: str) -> None:
        self.rest((anyio.current_time() - started) * REST_PER_SECOND_READ, writes)

    def rest(self, seconds: float, writes: str | None) -> None:
        self.writes = writes
        self.not_before = anyio.current_time() + seconds
