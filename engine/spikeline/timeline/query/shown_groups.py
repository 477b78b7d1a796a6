"""Groups as replies show them, with notes on what their figures mean."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any

from spikeline.core.errors import InvalidInput
from spikeline.core.masking import MASK, is_credential_name
from spikeline.core.replies import decode_exactly
from spikeline.core.times import format_instant
from spikeline.store.database import Store
from spikeline.timeline.aggregates import By, Group, Number, empty_group, groups_of
from spikeline.timeline.measures import Measure
from spikeline.timeline.name_checks import require_known_names, require_measurable
from spikeline.timeline.query.empty_buckets import MAX_FILLED_GROUPS, with_empty_buckets
from spikeline.timeline.scope import RelationSql, Selection
from spikeline.timeline.wordings import is_pattern

_MAX_PLAIN_DIGITS = 80


@dataclass(frozen=True)
class GroupQuestion:
    names: list[str]
    asked_measures: list[str]
    bucket: timedelta | None
    order_by: str | None
    compare: timedelta | None
    kind: RelationSql | None
    """The kind of entity that a key names, where that is needed to tell keys apart."""

    @property
    def by(self) -> By:
        return [*self.names, self.kind] if self.kind else self.names

    @cached_property
    def measures(self) -> dict[str, Measure]:
        """By their names in the reply. The one that sorts the groups is shown too."""
        measures = {text: Measure.parse(text) for text in self.asked_measures}
        order = Measure.parse(self.order_by or "count")
        if self.order_by and order.name and order not in measures.values():
            measures[self.order_by] = order
        return measures


async def page_of_groups(
    store: Store, selection: Selection, question: GroupQuestion, asked_at: datetime, offset: int, limit: int
) -> tuple[list[dict[str, Any]], list[str]]:
    measures = list(question.measures.values())

    async def fetch(offset: int, limit: int) -> list[Group]:
        order_by = Measure.parse(question.order_by) if question.order_by else None
        return await groups_of(
            selection,
            question.by,
            measures,
            bucket=question.bucket,
            order_by=order_by,
            compare=question.compare,
            limit=limit,
            offset=offset,
        )

    notes = []
    if question.bucket:
        found = await fetch(0, MAX_FILLED_GROUPS + 1)
        empty = empty_group((None,) * len(question.by), None, measures)
        empty = empty._replace(before=empty) if question.compare else empty
        filled = with_empty_buckets(
            found, question.bucket, selection.since, selection.until or asked_at, empty
        )
        if filled is None:
            notes.append("Empty buckets are left out, as there would be too many.")
        is_all = len(found) <= MAX_FILLED_GROUPS
        groups = (filled or found)[offset : offset + limit] if is_all else await fetch(offset, limit)
    else:
        found = groups = await fetch(offset, limit)
    if not offset:
        await _check_names(store, selection, question, found)
    return [_shown(question, group) for group in groups], notes + _notes(selection, question, found)


async def _check_names(
    store: Store, selection: Selection, question: GroupQuestion, groups: list[Group]
) -> None:
    """A name that gave no value at all may be mistyped."""
    valueless = [
        name
        for index, name in enumerate(question.names)
        if all(group.values[index] is None for group in groups)
    ]
    if valueless:
        await require_known_names(store, selection, valueless)
    unmeasured = {
        index: measure
        for index, measure in enumerate(question.measures.values())
        if measure.name and not any(group.measures[index] for group in groups)
    }
    has_events = any(group.events for group in groups)
    for index, measure in unmeasured.items():
        if measure.name == "time" and has_events and all(group.measures[index] is None for group in groups):
            raise InvalidInput(
                f"{measure} needs numbers. For the first or last time of some events, use query_sql."
            )
    if unmeasured:
        await require_measurable(store, selection, [measure.name for measure in unmeasured.values()])
    for index, measure in unmeasured.items():
        if any(is_pattern(relation, measure.name) for relation in selection.relations):
            raise InvalidInput("A pattern cannot be measured. Put it in group_by.")
        has_no_result = all(group.measures[index] is None for group in groups if group.events)
        is_text = _holds_only_text(selection, measure.name) and any(each.non_numbers for each in groups)
        if has_no_result and is_text:
            raise InvalidInput(
                f"{measure} needs numbers, and '{measure.name}' holds none. For text and times, use query_sql."
            )


def _holds_only_text(selection: Selection, name: str) -> bool:
    fields = [each.fields.get(each.field_of(name) or "") for each in selection.relations]
    return any(fields) and not any("number" in field.types for field in fields if field)


def _notes(selection: Selection, question: GroupQuestion, groups: list[Group]) -> list[str]:
    notes = []
    if non_numbers := sum(group.non_numbers for group in groups):
        notes.append(f"The measures leave out values that are no numbers: {non_numbers:,} in these groups.")
    if first_points := sum(group.first_points for group in groups):
        notes.append(
            f"{first_points:,} counter series had no point in the hour before their first one here, so growth up to "
            "that is left out. For a series that reports seldom, give an earlier `since`."
        )
    if any(group.is_capped for group in groups):
        notes.append(
            "A percentile lies past its histogram's last bound, which is shown. The true value is higher."
        )
    versioned = [each.stream.name for each in selection.nonempty if each.stream.profile.shape.keys]
    if versioned and not selection.current and any(group.events for group in groups):
        notes.append(
            f"This counts every version of a row of {', '.join(versioned[:5])}{' and more' * (len(versioned) > 5)}. "
            "For the rows as they are now, set current: true."
        )
    return notes


def _shown(question: GroupQuestion, group: Group) -> dict[str, Any]:
    values = dict(zip(question.names, group.values, strict=False))
    if question.kind and group.values[-1]:
        values.setdefault("entity", group.values[-1])
    if group.time:
        values["bucket"] = format_instant(group.time)
    before = {"before": _figures(question, group.before)} if group.before else {}
    return {"values": values, **_figures(question, group), **before}


def _figures(question: GroupQuestion, group: Group) -> dict[str, Any]:
    figures: dict[str, Any] = {"count": group.events, "errors": group.errors}
    if group.total != group.events:
        figures["total"] = group.total
    if question.measures:
        figures["measures"] = {
            text: MASK if measure.is_numeric and is_credential_name(measure.name) else _as_json(number)
            for (text, measure), number in zip(question.measures.items(), group.measures, strict=True)
        }
    return figures


def _as_json(number: Number | None) -> Any:
    if not isinstance(number, Decimal):
        return number
    return decode_exactly(f"{number:f}" if abs(number.adjusted()) < _MAX_PLAIN_DIGITS else str(number))
