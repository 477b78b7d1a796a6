"""A finding's figures. Each is computed by the code that answers the query which is given with it."""

from dataclasses import dataclass, replace
from datetime import datetime

from spikeline.analysis.conventions import durations
from spikeline.analysis.models import Movement, Query
from spikeline.analysis.parameters import PARAMETERS
from spikeline.analysis.periods import Period
from spikeline.analysis.report.wording import counted, figure, plain, segment_text
from spikeline.analysis.signals.backlog import ROWS
from spikeline.analysis.signals.scan import time_ratio
from spikeline.analysis.signals.signal import Finding, Priority
from spikeline.core.replies import rounded
from spikeline.core.times import format_instant
from spikeline.timeline.aggregates import Group, groups_of
from spikeline.timeline.measures import Measure


@dataclass(frozen=True)
class Measurement:
    measure: str
    value: float | None
    usual: float | None
    headline: str
    """What happened, such as "Latency rose in route=/pay"."""
    figures: str
    queries: list[Query]
    """For the window, and then for the baseline."""


async def measure_finding(finding: Finding, window: Period, baseline: Period | None) -> Measurement:
    signal, periods = finding.signal, [window, *([baseline] if baseline else [])]
    if signal.measure == ROWS:
        return await _measure_backlog(finding, window)
    if signal.kind == "latency":
        return await _measure_latency(finding, periods)
    if signal.measure:
        return await _measure_level(finding, periods)
    cases = finding.part.within(signal.bad or {})
    groups = [(await groups_of(cases.during(period)))[0] for period in periods]
    value, *before = (group.errors if signal.bad is None else group.total for group in groups)
    ratio = time_ratio(finding.grid, finding.series.exposure[0], window, baseline)
    usual = before[0] * ratio if baseline else None
    if baseline and signal.kind == "errors" and finding.series.distribution == "binomial":
        now, then = (
            [(await groups_of(finding.part.during(period)))[0] for period in periods]
            if signal.bad
            else groups
        )
        usual = before[0] * now.total / then.total if then.total else None
    figures = counted(value, signal.noun) + ("" if usual is None else f" against {figure(usual)} expected")
    headline = f"{signal.noun.capitalize()} rose{_place(finding)}"
    if signal.kind == "traffic":
        headline = f"Traffic {'rose' if signal.direction > 0 else 'fell'}{_place(finding)}"
    is_silent = value < 2 * PARAMETERS.silent_share * (usual or 0)
    if signal.direction < 0 and signal.priority != Priority.TRAFFIC and is_silent:
        headline = f"{_name(finding)} fell silent"
    return Measurement(
        signal.noun, value, usual and rounded(usual), headline, figures, [cases.query(p) for p in periods]
    )


def latency_measure(finding: Finding) -> str:
    """The usual percentile, unless too few events are slow to move it."""
    function = "p95" if finding.level >= 0.1 else "p99" if finding.level >= 0.02 else "max"
    return f"{function}({finding.signal.measure})"


def movement(finding: Finding, window: Period, measurement: Measurement) -> Movement:
    return Movement(
        signal=finding.signal.kind,
        onset=format_instant(window.since),
        end=format_instant(window.until),
        summary=f"{measurement.headline}: {measurement.figures}.",
        query=measurement.queries[0],
    )


def measured(group: Group) -> float | None:
    [value] = group.measures
    return None if value is None else float(value)


async def _measure_level(finding: Finding, periods: list[Period]) -> Measurement:
    signal, measure = finding.signal, str(finding.signal.measure)
    headline = f"{plain(signal.noun)} {'rose' if signal.direction > 0 else 'fell'}{_place(finding)}"
    unit = " a second" if measure.startswith("rate") else ""
    return replace(await _compared(finding, periods, measure, headline, unit), measure=signal.noun)


async def _measure_latency(finding: Finding, periods: list[Period]) -> Measurement:
    """By the first percentile that shows the rise. A quick operation may slow down, and stay below all of them."""
    field = finding.signal.measure
    [known] = (each.unit for each in durations(finding.part.relations[0]) if each.field == field)
    headline, unit, tried = f"Latency rose{_place(finding)}", f" {known}" if known else "", []
    for measure in dict.fromkeys([latency_measure(finding), f"p50({field})", f"p99({field})"]):
        each = await _compared(finding, periods, measure, headline, unit)
        if each.value is None or each.usual is None or each.value > PARAMETERS.stated_lift * each.usual:
            return each
        tried.append(each)
    headline = f"Some events{_place(finding)} took longer than their operation usually does"
    return replace(tried[0], headline=headline, figures=f"it hardly shows overall, as {tried[0].figures}")


async def _compared(
    finding: Finding, periods: list[Period], measure: str, headline: str, unit: str
) -> Measurement:
    values = [
        measured((await groups_of(finding.part.during(period), (), [Measure.parse(measure)]))[0])
        for period in periods
    ]
    value, usual = (*values, None)[:2]
    figures = "no value" if value is None else f"{measure} is {figure(value)}{unit}"
    figures += "" if usual is None else f" against {figure(usual)} before"
    queries = [finding.part.query(period, measures=[measure]) for period in periods]
    return Measurement(measure, value, usual, headline, figures, queries)


async def _measure_backlog(finding: Finding, window: Period) -> Measurement:
    async def rows_at(time: datetime) -> tuple[int, Query]:
        [group] = await groups_of(await finding.part.selection.rows_at(time))
        query = finding.part.query(window, since="100y", until=None, current=True, as_of=format_instant(time))
        return group.events, query

    levels = finding.series.values[0, finding.anomaly.start : finding.anomaly.end]
    peak = finding.grid.period(0, finding.anomaly.end - int(levels[::-1].argmax())).until
    (value, now), (usual, then) = await rows_at(min(peak, window.until)), await rows_at(window.since)
    headline = f"Rows of {finding.part.sources[0]} piled up in {segment_text(finding.segment)}"
    return Measurement(
        ROWS, value, usual, headline, f"{value:,} at the most, against {usual:,} at the onset", [now, then]
    )


def _name(finding: Finding) -> str:
    sources = finding.part.sources
    return segment_text(finding.segment) or (sources[0] if len(sources) == 1 else "")


def _place(finding: Finding) -> str:
    return f" in {name}" if (name := _name(finding)) else ""
