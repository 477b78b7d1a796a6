"""Builds the reply: for an incident, or for a range without one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from spikeline.analysis.concurrency import both_results, for_each
from spikeline.analysis.context.suspects import shown_change
from spikeline.analysis.explanation import IncidentFacts, Subject
from spikeline.analysis.incidents import Incident, baseline_of
from spikeline.analysis.models import Findings, Movement, Origin, Spike
from spikeline.analysis.parameters import PARAMETERS
from spikeline.analysis.periods import MINUTE, Period, earlier
from spikeline.analysis.report.chart import bars, chart_of
from spikeline.analysis.report.checks import check_lines, queries_of
from spikeline.analysis.report.measurements import Measurement, measure_finding, movement
from spikeline.analysis.report.summary import Summary, describe_calm
from spikeline.analysis.report.wording import errors_text
from spikeline.analysis.signals.signal import Finding, Priority
from spikeline.analysis.signals.survey import Survey
from spikeline.core.replies import rounded, that_fit
from spikeline.core.times import format_instant

MAX_ALSO_MOVED = 4
SOURCES_CHARACTERS = 1_000


async def incident_reply(
    subject: Subject, found: IncidentFacts, origins: list[Origin], incidents: Sequence[Incident]
) -> Findings:
    """The first of the incidents, if there are any, is the subject."""
    survey, window, subject = subject.survey, subject.window, _in_its_cause(subject, found)
    # The range, and some calm before an incident that began earlier.
    margin = max(window.length / 4, survey.scan.grid.width * 5)
    charted = Period(min(survey.scan.since, earlier(window.since, margin)), survey.scan.grid.until)
    measurement, chart = await both_results(
        partial(_measurement, subject, found),
        partial(chart_of, survey.scan.grid, charted, survey.counts_of(found.errors.view), subject.lead),
    )
    other_signals = [each for main in incidents[:1] for each in _other_signals(main)]
    hit = [each for each in found.populations[:1] if each.hit]
    findings = Findings(
        summary="",
        spike=_spike(subject, found, measurement),
        origins=origins,
        causes=found.causes,
        candidates=found.candidates,
        affected=found.affected,
        affected_total=len(hit[0].hit) if hit else 0,
        affected_entity=hit[0].kind if hit else None,
        in_common=[each.trait for each in found.traits],
        new_patterns=found.messages.patterns,
        changes=list(map(shown_change, found.suspects)),
        also_moved=await for_each(lambda each: _movement(each, each.window), other_signals),
        other_spikes=await for_each(
            lambda each: _movement(each.lead, each.window, each.baseline), incidents[1:]
        ),
        series=chart,
    )
    summary = Summary(subject, found, measurement, findings)
    queries = [*(measurement.queries if measurement else ()), *queries_of(found, origins)]
    findings.summary = "\n".join([" ".join(summary.sentences()), bars(chart), *check_lines(queries)])
    return findings


async def calm_reply(surveys: Sequence[Survey]) -> Findings:
    """The first survey is of the whole range, and any other a closer look at its end."""
    survey, errors = surveys[0], surveys[0].errors
    scan = replace(survey.scan, dismissed=[line for each in surveys for line in each.scan.dismissed])
    period, sources = scan.grid.period(scan.first, scan.grid.size), survey.counts_of(errors.view)
    if not sources:
        return Findings(summary=describe_calm(scan, period, ""), spike=None)
    sources = [each for each in sources if each.errors.any()] or sources
    chart = await chart_of(scan.grid, period, sources)
    amount = errors_text(sum(chart.errors), sum(chart.totals or ()), errors.noun)
    view = errors.view.of(each.relation for each in sources)
    checks = check_lines([view.query(period), view.within(errors.bad or {}).query(period)])
    summary = "\n".join([describe_calm(scan, period, amount), bars(chart), *checks])
    return Findings(summary=summary, spike=None, series=chart)


async def _measurement(subject: Subject, found: IncidentFacts) -> Measurement | None:
    """None where the errors of the whole tell the story."""
    lead, whole = subject.lead, found.error_counts
    if not lead:
        return None
    if lead.signal.is_errors:
        is_whole = not lead.segment and lead.part.sources == found.errors.view.sources
        if is_whole or whole.during.cases >= PARAMETERS.stated_lift * whole.expected:
            return None
    return await measure_finding(lead, subject.window, subject.baseline)


def _in_its_cause(subject: Subject, found: IncidentFacts) -> Subject:
    """Errors may first be seen in a part that only overlaps their cause, such as the path that one client floods."""
    lead = subject.lead
    if not lead or not lead.segment or lead.signal.kind != "errors" or not found.causes:
        return subject
    view = found.comparison.view
    by_source = [found.segments[0].in_source(source) for source in view.sources]
    if len(by_source[0]) != 1 or any(own != by_source[0] for own in by_source):
        return subject
    [segment] = by_source[0]
    return replace(subject, lead=replace(lead, part=view.in_segment(segment), segment=segment))


def _spike(subject: Subject, found: IncidentFacts, measurement: Measurement | None) -> Spike:
    lead, scan, window, baseline = subject.lead, subject.survey.scan, subject.window, subject.baseline
    errors, (during, _, expected) = found.errors.view, found.error_counts
    # If nothing has arrived since, that may only be lag.
    is_unseen = lead and not lead.series.exposure[0, scan.grid.buckets(window).stop :].any()
    return Spike(
        signal=subject.signal.kind,
        measure=measurement.measure if measurement else subject.signal.noun,
        onset=format_instant(window.since),
        end=format_instant(window.until),
        ongoing=scan.asked_at - window.until < (PARAMETERS.ingest_lag if is_unseen else MINUTE),
        significant=bool(lead),
        value=measurement.value if measurement else during.cases,
        usual=measurement.usual if measurement else rounded(expected),
        errors=during.cases,
        expected=rounded(expected),
        total=during.total if found.errors.shows_traffic and errors.relations else None,
        sources=that_fit(errors.sources or subject.signal.view.sources, SOURCES_CHARACTERS),
        where=(lead.segment or None) if lead and measurement else None,
        baseline=(format_instant(baseline.since), format_instant(baseline.until)) if baseline else None,
    )


def _other_signals(incident: Incident) -> Iterator[Finding]:
    """The strongest finding of each. Those that began first are the likeliest to have led to the incident."""

    def name(finding: Finding) -> tuple[bool, str, int]:
        return finding.signal.priority == Priority.FAILED_ROWS, finding.signal.noun, finding.signal.direction

    strongest = {name(each): each for each in sorted(incident.others, key=lambda each: each.anomaly.evidence)}
    strongest.pop(name(incident.lead), None)
    onset = incident.window.since
    ranked = sorted(
        strongest.values(),
        key=lambda each: (each.window.since >= onset, each.signal.priority, -each.anomaly.evidence),
    )
    yield from ranked[:MAX_ALSO_MOVED]


async def _movement(finding: Finding, window: Period, baseline: Period | None = None) -> Movement:
    return movement(
        finding, window, await measure_finding(finding, window, baseline or baseline_of(finding, window))
    )
