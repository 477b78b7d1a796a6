"""Fetches groups, in order and with exact figures."""

import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from decimal import MAX_PREC, Context, Decimal
from functools import reduce
from typing import Any, NamedTuple

from spikeline.core.times import now
from spikeline.timeline.aggregates.grouping import FIRST_MONDAY, By, Grouping
from spikeline.timeline.aggregates.minute_counts import Counts, known_counts
from spikeline.timeline.aggregates.pattern_counts import is_by_pattern_alone, pattern_counts
from spikeline.timeline.measures import Measure
from spikeline.timeline.scope import RelationSql, Selection, earlier
from spikeline.timeline.shown_events import clip, clip_sql
from spikeline.timeline.templates import with_templates

_EXACTLY = Context(prec=MAX_PREC)

Number = int | float | Decimal


class Group(NamedTuple):
    values: tuple[str | None, ...]
    time: datetime | None
    """The start of its bucket. Buckets are aligned to midnight UTC, and weeks to Monday."""
    events: int
    total: int
    """What the events stand for: their number, unless the source has a `count_field`."""
    errors: int
    measures: tuple[Number | None, ...] = ()
    non_numbers: int = 0
    """How many values the measures left out."""
    first_points: int = 0
    """How many counters have no earlier point in view, so that their first step is unknown."""
    is_capped: bool = False
    """Whether a percentile lies past a histogram's last bound, and so is only a lower bound."""
    before: "Group | None" = None


async def grouped_sql(
    selection: Selection,
    by: By = (),
    measures: Sequence[Measure] = (),
    bucket: timedelta | None = None,
    *,
    flag: RelationSql | None = None,
    origin: datetime = FIRST_MONDAY,
) -> str:
    """A query with the columns bucket, value_0…, events, total, errors and measure_0…, which are DOUBLEs.

    A measure of no numbers is NULL. With `flag`, the column `flagged` says whether any of a group's events meets it.
    One bucket begins at `origin`.
    """
    selection = await with_templates(selection, _names(selection, by))
    return Grouping(selection, by, bucket, origin=origin).sql(measures, flag)


async def groups_of(
    selection: Selection,
    by: By = (),
    measures: Sequence[Measure] = (),
    *,
    bucket: timedelta | None = None,
    order_by: Measure | None = None,
    compare: timedelta | None = None,
    limit: int | None = None,
    offset: int = 0,
) -> list[Group]:
    """The groups that have events, by time and then largest first. With no `by` or `bucket` there is always one.

    With `compare`, each also has its figures of that much earlier, and groups that had events only then are included.
    """
    if not selection.relations:
        return []
    order_by = order_by or Measure("count")
    if not (measures or bucket or compare or order_by.name) and is_by_pattern_alone(selection, by):
        counts = sorted((await pattern_counts(selection)).items())
        groups = [
            Group((clip(text),), None, events, total, errors) for text, (events, total, errors) in counts
        ]
        groups.sort(key=lambda group: -(group.errors if order_by == Measure("errors") else group.events))
        return groups[offset:][:limit]
    if bucket and not (by or measures or compare):
        return (await _counted_by_time(selection, bucket, limit and offset + limit))[offset:]
    return await _scanned(selection, by, measures, bucket, order_by, compare, limit, offset)


async def _counted_by_time(selection: Selection, bucket: timedelta, limit: int | None) -> list[Group]:
    counts, rest = known_counts(selection, bucket)
    for group in (
        await _scanned(rest, (), (), bucket, Measure("count"), None, limit, 0) if rest.relations else ()
    ):
        assert group.time
        counts[group.time] = counts.get(group.time, Counts()).plus(group.events, group.total, group.errors)
    return [Group((), time, *counts[time]) for time in sorted(counts)[:limit]]


async def _scanned(
    selection: Selection,
    by: By,
    measures: Sequence[Measure],
    bucket: timedelta | None,
    order_by: Measure,
    compare: timedelta | None,
    limit: int | None,
    offset: int,
) -> list[Group]:
    computed = list(dict.fromkeys([*measures, order_by]))
    both = replace(selection, since=selection.since and earlier(selection.since, compare or timedelta(0)))
    selection = await with_templates(selection, _names(selection, by), both)
    grouping = Grouping(selection, by, bucket)
    figures = ["events", "total", "errors", "non_numbers", "first_points", "is_capped"]
    figures += [f"{part}_{computed.index(each)}" for each in measures for part in ("measure", "digits")]
    shown = [f"latest.{name}" for name in figures]
    tables = f"({grouping.sql(computed)}) AS latest"
    order = [f"latest.measure_{computed.index(order_by)} DESC NULLS LAST"]
    columns = ["bucket", *grouping.columns[1:]]
    keys = [f"latest.{name}" for name in columns]
    if compare:
        former = Grouping(await _shifted(selection, compare), by, bucket, compare).sql(computed)
        tables += f" FULL JOIN ({former}) AS former ON {grouping.join_condition('latest', 'former')}"
        shown += [f"former.{name}" for name in figures]
        order.append("former.events DESC")
        keys = [f"coalesce(latest.{name}, former.{name})" for name in columns]
    rows = await selection.snapshot.fetch(
        f"SELECT {', '.join([keys[0], *map(clip_sql, keys[1:]), *shown])} FROM {tables} "
        f"ORDER BY {', '.join([keys[0], *order, *keys[1:]])} LIMIT {limit or 'ALL'} OFFSET {offset:d}"
    )
    return [_group_of(row, len(by), measures, len(figures)) for row in rows]


def empty_group(values: tuple[str | None, ...], time: datetime | None, measures: Sequence[Measure]) -> Group:
    return Group(values, time, 0, 0, 0, tuple(measure.of_nothing for measure in measures))


def _names(selection: Selection, by: By) -> list[str]:
    return [*selection.filter.names, *(name for name in by if isinstance(name, str))]


async def _shifted(selection: Selection, by: timedelta) -> Selection:
    until = earlier(selection.until or now(), by)
    since = selection.since and earlier(selection.since, by)
    as_of = selection.as_of or (None if selection.until else now())
    shifted = replace(selection, since=since, until=until)
    return await shifted.rows_at(earlier(as_of, by)) if selection.current and as_of else shifted


def _group_of(row: Sequence[Any], names: int, measures: Sequence[Measure], width: int) -> Group:
    time, values = row[0] and row[0].replace(tzinfo=UTC), tuple(map(clip, row[1 : names + 1]))

    def group(figures: Sequence[Any]) -> Group:
        events, total, errors, non_numbers, first_points, is_capped, *results = figures
        if not events:
            return empty_group(values, time, measures)
        numbers = tuple(map(_number, results[::2], results[1::2]))
        return Group(
            values, time, events, int(total), int(errors), numbers, int(non_numbers), first_points, is_capped
        )

    latest, former = row[names + 1 :][:width], row[names + 1 + width :]
    return group(latest)._replace(before=group(former)) if former else group(latest)


def _number(rough: float | None, digits: list[str | None] | None) -> Number | None:
    if parts := [Decimal(part) for part in digits or () if part]:
        return reduce(_EXACTLY.add, parts).normalize(_EXACTLY)
    if rough is None or not math.isfinite(rough):
        return None
    # The last digits of a double's arithmetic are noise.
    return int(rough) if rough.is_integer() and abs(rough) < 2**53 else float(f"{rough:.12g}")
