"""Finds metrics that left their usual level, in either direction, and those that stopped."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from spikeline.analysis.conventions import service_name
from spikeline.analysis.detection import Panel
from spikeline.analysis.metrics import MAX_SERIES, Metrics, read_metrics
from spikeline.analysis.parameters import PARAMETERS
from spikeline.analysis.signals.counts import count_sources
from spikeline.analysis.signals.scan import Scan, Subject
from spikeline.analysis.signals.signal import Finding, Priority, Signal
from spikeline.analysis.views import View
from spikeline.timeline.metrics import may_have_metrics


async def metric_findings(scan: Scan, view: View) -> list[Finding]:
    metrics = scan.metrics = await read_metrics(view.selection, scan.grid)
    if not metrics.series:
        scan.unchecked.append("metrics (there are none)")
        return []
    known, values = np.isfinite(metrics.levels), np.nan_to_num(metrics.levels)
    # A counter is judged by its count in each bucket, so that a rare event is known to come by chance.
    counts = values * scan.grid.width.total_seconds()
    is_count = np.array([[each.reading == "rate"] for each in metrics.series])
    is_count &= (counts.max(axis=1, keepdims=True) >= 0.5) & (counts >= 0).all(axis=1, keepdims=True)
    rises = Panel(np.where(is_count, counts.round(), values), 1.0 * known, "gauge", 1, PARAMETERS.min_buckets)

    judged = int(scan.judgeable(rises).sum())
    if judged:
        scan.checked.append(f"metrics ({judged:,} series)")
    if short := len(metrics.series) - judged:
        scan.unchecked.append(f"{short:,} metric series (too few points)")
    if not metrics.is_complete:
        scan.unchecked.append(f"metric series past the first {MAX_SERIES:,} of a source")
    sources = np.array([each.source for each in metrics.series])
    for source in np.unique(sources).tolist():
        scan.note_if_stopped(f"the metrics of {source}", known[sources == source].any(axis=0))
    tests = metric_tests(len(metrics.series))
    falls = replace(rises, direction=-1)
    findings = []
    for panel in (rises, falls):
        findings += await scan.findings(panel, partial(_subject, view, metrics, panel), tests)
    # Charts show the metric's own unit.
    return [
        replace(each, series=replace(each.series, values=values[[each.anomaly.row]])) for each in findings
    ]


def metric_tests(series: int) -> int:
    """Each is tested for a rise and for a fall, and all the tests share one allowance for false alarms."""
    return round(math.pow(2 * series, PARAMETERS.metric_tests_power))


async def silent_reporters(scan: Scan, view: View) -> list[Finding]:
    """The services whose metrics stopped, while others in the same source went on."""
    findings = []
    for relation in view.relations:
        if may_have_metrics(relation.stream) and service_name(relation):
            points = view.of([relation]).within(
                {"type": "metric"} if relation.stream.profile.mixes_in_metrics else {}
            )
            signal = Signal("traffic", Priority.SILENCE, "metric points", points, {}, -1)
            [counts] = await count_sources(signal, scan.grid)
            has_begun = np.cumsum(counts.totals, axis=1) > 0
            # Row 0 is the whole source. A service is judged by its share of that row's points, so neither a
            # longer scrape interval nor an outage of the whole source looks like the service's silence.
            panel = Panel(counts.totals, has_begun * counts.totals[0], "binomial", -1, PARAMETERS.min_buckets)
            subjects = counts.subjects(signal)
            findings += await scan.findings(panel, subjects.__getitem__)
    return [each for each in findings if each.level <= PARAMETERS.silent_share * each.usual]


def _subject(view: View, metrics: Metrics, panel: Panel, row: int) -> Subject:
    series = metrics.series[row]
    [relation] = (each for each in view.relations if each.stream.name == series.source)
    service = service_name(relation)
    segment = {service: series.service} if service and series.service != series.source else {}
    segment |= metrics.telling_attributes(series)
    own = view.of([relation]).in_segment(series.identity)
    [name] = series.identity.values()
    signal = Signal("metrics", Priority.METRIC, name, own, direction=panel.direction, measure=series.measure)
    return signal, own.in_segment(segment), segment
