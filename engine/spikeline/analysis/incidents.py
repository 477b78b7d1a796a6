"""Groups findings that overlap in time into incidents, ranks them, and settles each one's window and baseline."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from math import log

import numpy as np

from spikeline.analysis.arrays import Mask
from spikeline.analysis.concurrency import for_each
from spikeline.analysis.parameters import PARAMETERS
from spikeline.analysis.periods import DAY, MINUTE, Grid, Period
from spikeline.analysis.report.wording import clock
from spikeline.analysis.signals.habits import own_shift, usual_shift
from spikeline.analysis.signals.scan import Scan
from spikeline.analysis.signals.signal import Finding, Priority, count_by_bucket
from spikeline.store.database import Store
from spikeline.timeline.relation import Snapshot

MAX_INCIDENTS = 6
MAX_EXAMINED = 12


@dataclass(frozen=True)
class Incident:
    lead: Finding
    """The finding that it is reported as."""
    others: list[Finding]
    window: Period
    baseline: Period | None

    @property
    def excess(self) -> float:
        """The most extra cases that any part shows of the lead's signal."""
        alike = (each for each in self.others if each.signal.priority == self.lead.signal.priority)
        return max(each.excess for each in (self.lead, *alike))

    def in_snapshot(self, snapshot: Snapshot) -> "Incident":
        """Only a signal that was counted over time may need another, to be compared with an earlier day."""
        return (
            self
            if self.lead.signal.priority == Priority.BACKLOG
            else replace(self, lead=self.lead.in_snapshot(snapshot))
        )


async def incidents_of(store: Store, scan: Scan, findings: Sequence[Finding]) -> list[Incident]:
    """The most pressing first. What also happened at this time on earlier days is left out."""
    remaining = sorted(findings, key=lambda finding: -_urgency(scan, finding))
    incidents: list[Incident] = []
    for _ in range(MAX_EXAMINED):
        if not remaining or len(incidents) == MAX_INCIDENTS:
            break
        lead = _lead(scan, remaining)
        members = _alongside(lead, remaining)
        alike = [each for each in members if each.signal.priority == lead.signal.priority]
        habit, ago = await usual_shift(store, lead)
        is_habit = habit > log(PARAMETERS.daily_slack)
        if is_habit and own_shift(lead) < habit + log(PARAMETERS.daily_slack):
            moved = "rose" if lead.signal.direction > 0 else "fell"
            scan.dismissed.append(
                f"At {clock(lead.window.since)}, {lead.signal.noun} {moved} as on earlier days at that time."
            )
            members = [each for each in alike if each.signal.noun == lead.signal.noun]
        else:
            window = await _window(scan, lead, alike)
            separate = await _separate(lead, window, alike)
            members = [each for each in members if each not in separate]
            elsewhere = [
                each for each in findings if each.signal.kind == lead.signal.kind and each not in members
            ]
            baseline = baseline_of(lead, window, [each.window for each in elsewhere])
            if is_habit or not baseline:
                baseline = window.shifted_back(abs(ago))
            incidents.append(Incident(lead, [each for each in members if each is not lead], window, baseline))
        remaining = [each for each in remaining if each not in members]
    # Evidence says how sure a rise is, and not how bad. So a sharp blip that is over could hide an outage.
    worse = (each for each in incidents[1:] if _outweighs(scan, each, incidents[0]))
    if worst := max(worse, key=lambda each: each.excess, default=None):
        return [worst, *(each for each in incidents if each is not worst)]
    return incidents


def calm_period(grid: Grid, calm: Mask, excluded: Mask, window: Period) -> Period | None:
    """The run of calm buckets to compare a window with: the nearest before it that is long enough, or else after."""
    inside = grid.buckets(window)
    excluded = excluded.copy()
    excluded[inside] = True
    places = np.flatnonzero(calm & ~excluded)
    if not len(places):
        return None
    runs = np.split(places, np.flatnonzero(np.diff(np.cumsum(excluded)[places])) + 1)
    before = [run for run in runs if run[0] < inside.start]
    longest = max(PARAMETERS.baseline_buckets, inside.stop - inside.start)
    if max(map(len, before), default=0) >= min(PARAMETERS.min_buckets, max(map(len, runs))):
        run = max(reversed(before), key=lambda run: min(len(run), PARAMETERS.enough_baseline))[-longest:]
    else:
        run = max(runs, key=len)[:longest]
    return grid.period(int(run[0]), int(run[-1]) + 1)


def _lead(scan: Scan, findings: Sequence[Finding]) -> Finding:
    """The most urgent finding, which is the first, or one that moved with it and is earlier in the order of signals."""
    first = findings[0]
    least = PARAMETERS.lead_share * _urgency(scan, first)
    able = [each for each in _alongside(first, findings) if _urgency(scan, each) >= least]
    # A climbing gauge or a surge may bring about a burst of errors. But an outage does not end when a burst does.
    if first.signal.priority < Priority.TRAFFIC:
        able = [each for each in able if not _is_interlude(each, first)]
    return min(able, key=_precedence)


def _is_interlude(finding: Finding, other: Finding) -> bool:
    """Whether it began well after the other, and was over before it."""
    width = max(finding.grid.width, other.grid.width)
    return (
        finding.window.since - other.window.since >= PARAMETERS.calm_buckets * width
        and other.window.until - finding.window.until > width
    )


def _begins_at(finding: Finding, onset: datetime) -> bool:
    """Give or take the time in which a fault spreads."""
    return abs(finding.window.since - onset) <= PARAMETERS.spread_buckets * finding.grid.width


async def _separate(lead: Finding, window: Period, alike: Sequence[Finding]) -> list[Finding]:
    """Those that only overlap the incident in time: they began well before or after it, and in other events."""
    if lead.signal.kind == "metrics":
        return []
    alike = [each for each in alike if each.grid == lead.grid]
    apart = [
        each
        for each in alike
        if each is not lead and (_is_interlude(each, lead) or not _begins_at(each, window.since))
    ]
    # Everything lies within the whole, so the incident's clearest part stands for it.
    core = max(
        (each for each in alike if each not in apart),
        key=lambda each: (bool(each.segment), -len(each.part.sources), each.anomaly.evidence),
    )
    apart = apart[:MAX_EXAMINED]
    shares = await for_each(partial(_shared_excess, core), apart)
    return [each for each, share in zip(apart, shares, strict=True) if share < 0.5]


async def _shared_excess(one: Finding, other: Finding) -> float:
    """The share of the later finding's change that lies in the earlier one's events."""
    earlier, later = sorted((one, other), key=lambda each: each.window.since)
    both = later.part.of(each for each in later.part.relations if each.stream.name in earlier.part.sources)
    if not both.relations or not earlier.segment:
        return float(bool(both.relations))
    signal = replace(later.signal, condition=later.condition)
    cases, _ = await count_by_bucket(signal, both, later.grid, [earlier.segment])
    inside = replace(later, series=replace(later.series, values=cases * (later.series.exposure > 0)))
    return inside.excess / later.excess if later.excess else 1


def _urgency(scan: Scan, finding: Finding) -> float:
    weight = PARAMETERS.priority_weight**finding.signal.priority
    if finding.signal.priority == Priority.END_OF_DATA:
        return 0
    return finding.anomaly.evidence * weight * (PARAMETERS.ongoing_weight if _goes_on(scan, finding) else 1)


def _goes_on(scan: Scan, finding: Finding) -> bool:
    return scan.grid.until - finding.window.until <= finding.grid.width


def _outweighs(scan: Scan, incident: Incident, other: Incident) -> bool:
    """Errors that go on, and are already more than the other incident's."""
    are_errors = incident.lead.signal.priority == other.lead.signal.priority == Priority.ERRORS
    return are_errors and _goes_on(scan, incident.lead) and incident.excess > other.excess


def _precedence(finding: Finding) -> tuple[int, bool, float]:
    """Narrower buckets place the edges better."""
    return finding.signal.priority, finding.grid.width > MINUTE, -finding.anomaly.evidence


def _alongside(finding: Finding, findings: Sequence[Finding]) -> list[Finding]:
    return [each for each in findings if each.window.overlaps(finding.window)]


async def _window(scan: Scan, lead: Finding, alike: Sequence[Finding]) -> Period:
    """In a cascade the loudest service is seldom the first, so any part with clear evidence may set the onset."""
    least = PARAMETERS.onset_evidence_share * lead.anomaly.evidence
    strong = [each for each in alike if each.grid == lead.grid and each.anomaly.evidence >= least]
    clear = [
        each
        for each in strong
        if _begins_at(each, lead.window.since)
        and each.segment.keys() == lead.segment.keys()
        and (each.segment, each.part.sources) != (lead.segment, lead.part.sources)
        and (each.segment or len(each.part.sources) == 1 == len(lead.part.sources))
    ]
    first = min([lead, *clear], key=lambda each: each.window.since)
    onset = first.window.since
    # A burst in another part may make the rest of the incident look calm in the whole.
    last = max(
        [lead, *(each for each in strong if _begins_at(each, onset))], key=lambda each: each.window.until
    )
    end = last.window.until
    if MINUTE < lead.grid.width <= DAY and lead.signal.kind != "metrics" and lead.anomaly.baseline.any():
        onset = await _edge(first, onset, rising=True)
        end = await _edge(last, end, rising=False) if end < lead.grid.until and not scan.fixed else end
    onset = max(onset, scan.fixed.since) if scan.fixed else onset
    return Period(onset, end) if onset < end else lead.window


async def _edge(finding: Finding, edge: datetime, *, rising: bool) -> datetime:
    """Places an edge to the minute, within the wide buckets on either side of it."""
    index = finding.grid.index(edge)
    minutes = Grid(*finding.grid.period(max(index - 1, 0), index + 1), MINUTE)
    cases, totals = await count_by_bucket(finding.signal, finding.part, minutes)
    has_traffic = finding.series.distribution == "binomial"
    exposure = totals if has_traffic else np.full_like(totals, MINUTE / finding.grid.width)
    series = replace(finding.series, values=cases, exposure=exposure)
    gains = series.gains(np.array([finding.usual]), np.array([finding.level]))[0]
    sums = np.concatenate([[0], np.cumsum(gains)])
    # Of equal places, the one nearest to the incident's events.
    split = len(sums) - 1 - np.argmin(sums[::-1]) if rising else np.argmax(sums)
    return minutes.period(0, int(split)).until


def baseline_of(lead: Finding, window: Period, incidents: Sequence[Period] = ()) -> Period | None:
    """A period of the buckets that the finding was compared with, clear of these other incidents if it can be."""
    grid, calm = lead.grid, lead.anomaly.baseline
    excluded = (lead.series.exposure[0] > 0) & ~calm
    without_others = excluded.copy()
    for period in incidents:
        without_others[grid.buckets(period)] = True
    return calm_period(grid, calm, without_others, window) or calm_period(grid, calm, excluded, window)
