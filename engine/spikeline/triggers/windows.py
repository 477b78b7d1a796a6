"""The SQL that measures a condition in windows of time, and picks the windows in which it holds."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from spikeline.store.log import MAX_KEY_CHARACTERS
from spikeline.timeline.aggregates import grouped_sql
from spikeline.timeline.scope import RelationSql, Selection
from spikeline.triggers.config import COMPARISONS, Condition
from spikeline.triggers.crossings import Crossing

STEPS_PER_WINDOW = 8
"""Past windows end this many times in a window's length, so that a burst is not missed for being cut in two."""
MAX_GROUPS = 100_000


@dataclass(frozen=True)
class Windows:
    condition: Condition
    at: datetime
    """The end of the current window."""

    @property
    def group_columns(self) -> list[str]:
        return [f"value_{index}" for index in range(len(self.condition.group_by))]

    @property
    def by_group(self) -> str:
        return f"PARTITION BY {', '.join(['true', *self.group_columns])}"

    @property
    def holds(self) -> str:
        comparison = COMPARISONS[self.condition.op]
        return f"value {comparison} '{self.condition.limit!r}'::DOUBLE AND NOT isnan(value)"

    def origins(self, start: datetime) -> list[datetime]:
        """One query judges windows that follow each other, so a few staggered ones cover any length of time."""
        return [start + self.condition.span * step / STEPS_PER_WINDOW for step in range(STEPS_PER_WINDOW)]

    async def measured_sql(
        self, events: Selection, is_new: RelationSql | None = None, origin: datetime | None = None
    ) -> str:
        """Each group's `value`, `flagged` if it has a new event. With `origin`, in each window from then on."""
        condition, measure = self.condition, self.condition.measure
        measures, value = [measure], "measure_0"
        if not condition.field:
            measures, value = [], "events" if condition.aggregate == "count" else "errors"
        elif measure.function == "rate":
            # The selection reaches past now, so its own length would give too low a rate.
            measures, value = (
                [measure._replace(function="increase")],
                f"measure_0 / {condition.span.total_seconds()}",
            )
        if measure.of_nothing is not None:
            value = f"coalesce({value}, 0)"
        bucket = condition.span if origin else None
        grouped = await grouped_sql(
            events, condition.group_by, measures, bucket, flag=is_new, origin=origin or self.at
        )
        return f"SELECT *, {value}::DOUBLE AS value FROM ({grouped})"

    def episodes_sql(self, holding: Sequence[str], gap: timedelta) -> str:
        """The worst window of each episode, so that a night of errors is one firing and not one for each cooldown.

        An episode is a group's run of windows that hold, with at most `gap` from one to the next. A row of
        `holding` stands for equal windows, the first of which starts at `bucket` and the last at `last_bucket`.
        """
        return f"""
            WITH windows AS ({" UNION ALL ".join(holding)}), marked AS (
                SELECT *, bucket - max(last_bucket) OVER (
                    {self.by_group} ORDER BY bucket ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
                ) AS pause FROM windows
            ), numbered AS (
                SELECT *, count(*) FILTER (pause > {interval(gap)}) OVER ({self.by_group} ORDER BY bucket) AS episode
                FROM marked
            )
            SELECT *, max(last_bucket) OVER ({self.by_group}, episode) AS latest_bucket FROM numbered
            QUALIFY row_number() OVER ({self.by_group}, episode ORDER BY {self._worst_first}, bucket) = 1
        """

    async def crossings(self, selection: Selection, measured: str) -> list[Crossing]:
        """The measured windows in which the condition holds, worst first."""
        columns = self.group_columns
        rows = await selection.snapshot.fetch(
            f"""
            SELECT {", ".join(["value", "bucket", *columns])} FROM ({measured})
            WHERE {self.holds} ORDER BY {", ".join([self._worst_first, *columns])} LIMIT {MAX_GROUPS}
            """
        )
        return [
            Crossing(
                values=tuple(text and text[:MAX_KEY_CHARACTERS] for text in values),
                value=max(min(value, sys.float_info.max), -sys.float_info.max),  # JSON has no infinity.
                end=start.replace(tzinfo=UTC) + self.condition.span if start else self.at,
                late=start is not None,
            )
            for value, start, *values in rows
        ]

    @property
    def _worst_first(self) -> str:
        return "value" if self.condition.is_floor else "value DESC"


def interval(length: timedelta) -> str:
    return f"to_microseconds({length // timedelta.resolution})"
