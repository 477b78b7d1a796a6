"""Message templates that are new or have surged, in the window or just before it."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from math import ceil
from typing import Any

import anyio.to_thread

from spikeline.analysis.comparison import Contrast
from spikeline.analysis.conventions import service_name
from spikeline.analysis.detection.evidence import poisson_llr
from spikeline.analysis.models import NewPattern, Query
from spikeline.analysis.parameters import PARAMETERS
from spikeline.analysis.periods import MINUTE, SECOND, Period
from spikeline.analysis.views import View
from spikeline.core.replies import clipped
from spikeline.core.severity import SEVERITY_NAMES, Severity
from spikeline.core.times import format_instant
from spikeline.timeline.relation import Relation
from spikeline.timeline.shown_events import clip_sql
from spikeline.timeline.templates import mine_templates
from spikeline.timeline.wordings import numbers_sql, wording_sql

MAX_EVENTS_IN_FULL = 60_000
"""Among more, only warnings and errors are read."""
MAX_ERRORS = 60_000
"""Of a period with more, only a part is read."""
MAX_WORDINGS = 3_000
MAX_PATTERNS = 5
MAX_TEXT_CHARACTERS = 160

_BASELINE, _LEAD, _WINDOW = range(3)
_PARTS = (slice(_LEAD, _WINDOW), slice(_WINDOW, None), slice(_LEAD, None))


@dataclass(frozen=True)
class Messages:
    patterns: list[NewPattern] = field(default_factory=list)
    queries: list[Query] = field(default_factory=list)
    new_errors: list[int] = field(default_factory=list)
    """The wordings of the errors that the baseline lacks. Empty unless the whole window was read."""

    def is_new_error_sql(self, relation: Relation) -> str:
        return (
            f"{wording_sql(relation)} IN (SELECT {numbers_sql(self.new_errors)})"
            if self.new_errors
            else "false"
        )


@dataclass
class _Template:
    pattern: str
    wordings: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=lambda: [0, 0, 0])
    severity: int = 0
    first: tuple[datetime, str, str | None] | None = None
    """Its first time, text and service after the baseline."""

    @property
    def is_new_trouble(self) -> bool:
        return not self.counts[_BASELINE] and self.severity >= Severity.WARNING


async def new_messages(view: View, window: Period, baseline: Period | None, errors: Contrast) -> Messages:
    """`errors` are the view's counts, which say how much can be read."""
    if not baseline or not view.relations:
        return Messages()
    lead = (
        min(PARAMETERS.message_lead, baseline.length / 2) if baseline.until <= window.since else timedelta()
    )
    lead_start = window.since - lead // SECOND * SECOND
    end = window.since + _readable_length(window, min(errors.during.cases, errors.during.events))
    calm_end = min(baseline.until, lead_start) if lead else baseline.until
    calm_length = _readable_length(baseline, min(errors.before.cases, errors.before.events))
    periods = [
        Period(max(baseline.since, calm_end - calm_length), calm_end),
        Period(lead_start, window.since),
        Period(window.since, end),
    ]
    in_full = errors.during.events + errors.before.events <= MAX_EVENTS_IN_FULL
    rows = await view.snapshot.fetch(_wordings_sql(view, periods, in_full=in_full))
    exposures = [period.length.total_seconds() for period in periods]
    if errors.before.total > errors.before.cases:
        busier = errors.during.total / window.length.total_seconds() / errors.before.total
        exposures[_WINDOW] *= max(busier * baseline.length.total_seconds(), 1)

    risen = await anyio.to_thread.run_sync(_risen, rows, exposures)
    # The minutes before the onset are counted only if something began in them.
    counted = _LEAD if any(_began_early(each, exposures) for each in risen[:MAX_PATTERNS]) else _WINDOW
    least = {} if in_full else {"min_severity": "warning"}
    is_whole = end == window.until
    return Messages(
        [_shown(template, counted) for template in risen[:MAX_PATTERNS]],
        [
            view.query(period, group_by=["pattern"], **least)
            for period in (Period(periods[counted].since, end), periods[_BASELINE])
        ],
        [wording for each in risen if each.is_new_trouble and is_whole for wording in each.wordings],
    )


def _readable_length(period: Period, errors: int) -> timedelta:
    seconds = ceil((period.length * min(MAX_ERRORS / max(errors, 1), 1)).total_seconds())
    return min(period.length, max(SECOND * seconds, MINUTE))


def _wordings_sql(view: View, periods: list[Period], *, in_full: bool) -> str:
    part = f"CASE {' '.join(f'WHEN {period.sql} THEN {index}' for index, period in enumerate(periods))} END"

    def columns(relation: Relation) -> str:
        service = relation.value(name) if (name := service_name(relation)) else "NULL::VARCHAR"
        return f"""
            {wording_sql(relation)} AS wording, {relation.full_text} AS message, {service} AS service,
            time, severity, {part} AS part
        """

    wanted = "true" if in_full else f"severity >= {Severity.WARNING:d}"
    events = view.during(*periods).union(columns, f"{part} IS NOT NULL", wanted, row_wise=True)
    recent = f"FILTER (part <> {_BASELINE})"
    return f"""
        SELECT wording, {clip_sql("min(message)")}, max(severity), min(time) {recent},
            arg_min(service, (time, service)) {recent},
            {", ".join(f"count_if(part = {index})" for index in range(len(periods)))}
        FROM ({events}) GROUP BY wording ORDER BY count(*) DESC, wording LIMIT {MAX_WORDINGS}
    """


def _risen(rows: list[tuple[Any, ...]], exposures: list[float]) -> list[_Template]:
    patterns = mine_templates({wording: example for wording, example, *_ in rows})
    templates = {pattern: _Template(pattern) for pattern in patterns.values()}
    for wording, example, severity, first_time, service, *counts in rows:
        template = templates[patterns[wording]]
        template.wordings.append(wording)
        template.counts = [old + new for old, new in zip(template.counts, counts, strict=True)]
        template.severity = max(template.severity, severity)
        if first_time and (not template.first or first_time < template.first[0]):
            template.first = first_time, example, service
    evidence = {
        name: max(_evidence(each, exposures, part) for part in _PARTS) for name, each in templates.items()
    }
    risen = [
        each
        for each in sorted(templates.values(), key=lambda each: -evidence[each.pattern])
        if evidence[each.pattern] > PARAMETERS.evidence / (2 if each.is_new_trouble else 1)
    ]
    # In a cascade the loudest error is a victim's, so of the common new ones the earliest comes first.
    errors = [each for each in risen if each.is_new_trouble and each.severity >= Severity.ERROR]
    common = [
        each for each in errors if sum(each.counts) >= PARAMETERS.common_message_share * sum(errors[0].counts)
    ]
    leading = sorted(common, key=lambda each: each.first or ()) if errors[:1] == risen[:1] else risen[:1]
    rest = sorted(
        (each for each in risen if each not in leading),
        key=lambda each: (not _began_early(each, exposures), not each.is_new_trouble),
    )
    return leading + rest


def _began_early(template: _Template, exposures: list[float]) -> bool:
    needed = PARAMETERS.evidence if template.counts[_BASELINE] else 0
    return _evidence(template, exposures, slice(_LEAD, _WINDOW)) > needed


def _evidence(template: _Template, exposures: list[float], part: slice) -> float:
    count, exposure = sum(template.counts[part]), sum(exposures[part])
    usual, span = template.counts[_BASELINE], exposures[_BASELINE]
    has_surged = count and span > 0 and count * span >= PARAMETERS.message_surge * usual * exposure
    return float(poisson_llr(count, exposure, usual, span)) if has_surged else 0


def _shown(template: _Template, counted: int) -> NewPattern:
    assert template.first
    time, example, service = template.first
    before = template.counts[_BASELINE]
    return NewPattern(
        pattern=clipped(template.pattern, MAX_TEXT_CHARACTERS),
        example=clipped(example, MAX_TEXT_CHARACTERS),
        severity=SEVERITY_NAMES[template.severity],
        count=sum(template.counts[counted:]),
        before=before,
        first_seen=None if before else format_instant(time.replace(microsecond=0, tzinfo=UTC)),
        service=clipped(service),
    )
