"""What a firing says, and the question that its investigation asks."""

from datetime import datetime, timedelta
from typing import Any
from uuid import uuid4

from spikeline.analysis.investigation import clipped, rounded
from spikeline.severity import HTTP_STATUS_FIELDS, SEVERITY_FIELDS
from spikeline.timeline.selection import MAX_CONDITIONS, Selection
from spikeline.times import format_instant
from spikeline.triggers.config import TriggerConfig
from spikeline.triggers.evaluation import BASELINE_WINDOWS, Crossing
from spikeline.triggers.models import Notice

NAMED_OTHERS = 10
SHORTEST_INVESTIGATION = timedelta(hours=1)


def notice_of(trigger: str, config: TriggerConfig, at: datetime, crossing: Crossing) -> Notice:
    condition = config.condition
    group = dict(zip(condition.group_by, crossing.values, strict=True))
    subject = ", ".join(f"{name}={clipped(value)}" for name, value in group.items())
    usual = None if crossing.expected is None else rounded(crossing.expected)
    reading = f"{crossing.value:.10g}" + ("" if usual is None else f", usually {usual:g}")
    text = f"{trigger} fired{f' for {subject}' if group else ''}: {condition.describe()} (now {reading})."
    notice = bare_notice(trigger, config, at, text)
    notice.key = group.get("key", crossing.values[0] if len(group) == 1 else None)
    notice.group, notice.value, notice.expected = group or None, crossing.value, usual
    return notice


def notice_of_others(trigger: str, config: TriggerConfig, at: datetime, others: list[Crossing]) -> Notice:
    named = ", ".join(clipped("/".join(map(str, crossing.values))) for crossing in others[:NAMED_OTHERS])
    text = f"{trigger} fired for {len(others):,} more: {config.condition.describe()}. The worst: {named}."
    notice = bare_notice(trigger, config, at, text)
    notice.others = len(others)
    return notice


def bare_notice(trigger: str, config: TriggerConfig, at: datetime, text: str) -> Notice:
    return Notice(
        id=str(uuid4()),
        trigger=trigger,
        time=format_instant(at),
        text=text,
        condition=config.condition.describe(),
        description=config.description,
    )


def question_of(
    config: TriggerConfig, watched: Selection, at: datetime, group: dict[str, str | None] | None
) -> dict[str, Any]:
    """Arguments for investigate_spike, with the trigger's window as the spike."""
    equal = {**config.where, **{each.field: each.value for each in config.filters if each.op in ("eq", "in")}}
    # An investigation compares errors with successes, so a filter that keeps only errors is left out.
    outcomes = (*SEVERITY_FIELDS, *HTTP_STATUS_FIELDS)
    where = [(name, value) for name, value in (equal | (group or {})).items() if name not in outcomes]
    span = config.condition.span
    return {
        "sources": [stream.name for stream in watched.streams] if config.sources else [],
        "where": dict(where[-MAX_CONDITIONS:]),
        "since": format_instant(at - max(span * (BASELINE_WINDOWS + 1), SHORTEST_INVESTIGATION)),
        "until": format_instant(at + timedelta(seconds=1)),
        "spike_start": format_instant(at - span),
    }
