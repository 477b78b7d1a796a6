"""Finds sources and services whose traffic surged, fell or stopped."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from spikeline.analysis.arrays import Floats
from spikeline.analysis.conventions import service_name
from spikeline.analysis.detection import Panel
from spikeline.analysis.detection.panel import logs_only_errors
from spikeline.analysis.parameters import PARAMETERS
from spikeline.analysis.periods import Period
from spikeline.analysis.roles import role_of
from spikeline.analysis.signals.counts import SourceCounts
from spikeline.analysis.signals.scan import Scan
from spikeline.analysis.signals.signal import Finding, Priority, Signal
from spikeline.analysis.views import View
from spikeline.store.database import Store
from spikeline.timeline.filter import Filter
from spikeline.timeline.profile import load_streams
from spikeline.timeline.scope import select


async def traffic_findings(
    store: Store, scan: Scan, view: View, sources: Sequence[SourceCounts]
) -> list[Finding]:
    if all(each.only_errors for each in sources):
        scan.unchecked.append("traffic (no source logs its successes)")
    shown = [each for each in sources if each.warnings.any() or not each.only_errors]
    if not shown:
        return []
    totals, errors, warnings = (
        np.vstack(rows) for rows in zip(*((s.totals, s.errors, s.warnings) for s in shown), strict=True)
    )
    owners = [each for each in shown for _ in each.segments]
    watched = np.vstack([_time_since_first_event(scan, each) for each in shown])
    # A gap in a whole source may be one in its collection, which is no baseline for a rise.
    filled = np.array([each.totals[0] > 0 for each in owners])
    rises = Panel(totals * (watched > 0), watched * filled, "poisson", 1, PARAMETERS.min_buckets)
    # A service that logs only errors is silent when it is well.
    watched *= ~logs_only_errors(errors + warnings, totals)[:, None]
    falls = replace(rises, values=totals * (watched > 0), exposure=watched, direction=-1)
    if judged := int(scan.judgeable(falls).sum()):
        scan.checked.append(f"traffic ({judged:,} series)")
    elif not all(each.only_errors for each in shown):
        scan.unchecked.append("traffic (too little history)")

    def was_replaced(finding: Finding) -> bool:
        """Whether others took over the work of a host or the like, as in a deploy. A service has no stand-in."""
        source = owners[finding.anomaly.row]
        if not finding.segment or service_name(source.relation):
            return False
        whole = replace(finding, series=replace(finding.series, values=source.totals[:1]))
        return whole.usual - whole.level < PARAMETERS.missed_share * (finding.usual - finding.level)

    def is_large(finding: Finding) -> bool:
        """An incident's own error lines are no traffic, whether they begin or end."""
        values = finding.series.values - errors[[finding.anomaly.row]]
        healthy, lift = (
            replace(finding, series=replace(finding.series, values=values)),
            PARAMETERS.traffic_lift,
        )
        if finding.signal.direction > 0:
            return healthy.level >= lift * finding.usual
        fell = all(each.usual >= lift * each.level and each.usual > 0 for each in (finding, healthy))
        return fell and not was_replaced(finding)

    findings: list[Finding] = []
    for panel in (falls, rises):
        signal = Signal("traffic", Priority.TRAFFIC, "events", view, {}, panel.direction)
        subjects = [subject for each in shown for subject in each.subjects(signal)]
        findings += filter(is_large, await scan.findings(panel, subjects.__getitem__, 2 * len(subjects)))
    everything = np.sum([each.totals[0] for each in sources], axis=0)
    return [await _ranked(store, finding, everything) for finding in findings]


async def _ranked(store: Store, finding: Finding, everything: Floats) -> Finding:
    """When every source stops at once, it may only be that the data ends there, as a file does."""
    priority = Priority.TRAFFIC
    if finding.level <= PARAMETERS.silent_share * finding.usual:
        priority = Priority.SILENCE
    later = finding.anomaly.start + 1
    has_stopped = finding.signal.direction < 0 and not everything[later:].any()
    if has_stopped and not await _has_any_event(store, finding.grid.period(later, finding.grid.size)):
        priority = Priority.END_OF_DATA
    view = finding.signal.view.of(finding.part.relations)
    return replace(finding, signal=replace(finding.signal, priority=priority, view=view))


async def _has_any_event(store: Store, period: Period) -> bool:
    """In any source, whichever were asked about."""
    async with store.control() as connection:
        streams = [each for each in await load_streams(connection) if role_of(each) != "firing"]
    async with select(store, streams, Filter(), *period) as events:
        return bool(await events.snapshot.fetch(f"{events.union(lambda _: 'seq', row_wise=True)} LIMIT 1"))


def _time_since_first_event(scan: Scan, source: SourceCounts) -> Floats:
    """Leaves out each series' first bucket, which may be incomplete, and recent ones that may yet be filled."""
    filled = source.totals > 0
    watched = scan.observed(source.totals[0]) * (np.cumsum(filled, axis=1) - filled > 0)
    if scan.asked_at - (last := scan.last_event(source.totals[0])) < PARAMETERS.ingest_lag:
        watched[:, scan.grid.index(last) :] = 0
        if not source.only_errors:
            scan.note_if_stopped(source.relation.stream.name, filled[0])
    return np.asarray(watched)
