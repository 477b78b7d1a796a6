"""Looks up rows that have no key, in four bytes for each row of the table.

No index finds such a row, and a scan for each slice of a log would take time that grows with the square of the rows.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import anyio.to_thread

from spikeline.sinks.tables.catalog import Table
from spikeline.sinks.tables.target import Target

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MAX_KEPT_HASHES = 25_000_000


@dataclass
class RowHashes:
    """It serves one comparison, since the table is not read again."""

    _sorted: dict[str, "NDArray[np.int32]"] = field(default_factory=dict)
    """By the SQL of what was hashed. Events with other fields fill other columns."""

    @staticmethod
    def sql(text: str) -> str:
        return f"hashtext({text})"

    async def are_missing(self, target: Target, table: Table, stored: str, hashes: list[int]) -> list[bool]:
        """For each hash, whether no row has it. `stored` is SQL for the text of a row with that name."""
        import numpy as np  # Start-up should not wait for it.

        if stored not in self._sorted:
            if sum(map(len, self._sorted.values())) > MAX_KEPT_HASHES:
                self._sorted.clear()
            async with target.transaction(keep=False) as connection:
                packed = await connection.fetchval(
                    f"SELECT string_agg(int4send({self.sql(stored)}), '') FROM {table.place.sql} AS stored"
                )
            self._sorted[stored] = np.frombuffer(packed or b"", ">i4").astype(np.int32)
            await anyio.to_thread.run_sync(self._sorted[stored].sort)
        known, wanted = self._sorted[stored], np.array(hashes, np.int32)
        missing: list[bool] = (known.searchsorted(wanted) == known.searchsorted(wanted, "right")).tolist()
        return missing
