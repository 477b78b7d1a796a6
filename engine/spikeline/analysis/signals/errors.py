"""Finds rises in a group's errors: in the whole, a source, a service, or a segment of labels or fields.

A small tenant's outage hardly moves the whole. So each segment's errors are first screened against the group's traffic,
which takes only the errors to be read, and the few suspects are then judged against their own traffic.
"""

from dataclasses import replace
from itertools import combinations
from math import log

import anyio.to_thread
import numpy as np

from spikeline.analysis.arrays import Floats, Mask
from spikeline.analysis.detection import Panel, screen
from spikeline.analysis.detection.panel import TINY, logs_only_errors
from spikeline.analysis.dimensions import Dimension, dimensions_of
from spikeline.analysis.parameters import PARAMETERS
from spikeline.analysis.report.wording import segment_text
from spikeline.analysis.signals.groups import SourceGroup
from spikeline.analysis.signals.retries import without_retries
from spikeline.analysis.signals.scan import Scan, Subject
from spikeline.analysis.signals.signal import Finding, Signal, count_by_bucket
from spikeline.store.columnar.sql import quote_list
from spikeline.timeline.filter import any_of
from spikeline.timeline.relation import Relation

MAX_SCREENED_DIMENSIONS = 12
MAX_SCREENED_SEGMENTS = 2_000
MAX_COMBINED_LABELS = 5
MAX_EVENTS_FOR_COMBINATIONS = 30_000
MAX_SUSPECTS = 12
MAX_EVENTS_FOR_ALL_SUSPECTS = 500_000
_SEPARATOR = "\x1f"

Segment = dict[str, str]


async def error_findings(scan: Scan, group: SourceGroup, tests: int) -> list[Finding]:
    if group.own_history:
        # A segment may have risen within a young log, though the whole did not.
        own = replace(group, panel=group.own_history, own_history=None)
        if findings := await error_findings(scan, own, 2 * tests):
            return findings
    signal = group.subjects[0][0]
    findings = await scan.findings(group.panel, group.subjects.__getitem__, tests)
    suspects, screened = await _suspects(scan, signal, group, _open_buckets(scan, group, findings))
    if suspects:
        cases, totals = await count_by_bucket(signal, group.view, scan.grid, suspects)
        has_traffic = group.panel.distribution == "binomial"
        exposure = np.maximum(totals, cases) if has_traffic else group.panel.exposure[[0] * len(suspects)]
        parts = replace(group.panel, values=cases, exposure=exposure)
        subjects = [(signal, group.view.in_segment(each), each) for each in suspects]
        findings += filter(_has_more_cases, await scan.findings(parts, subjects.__getitem__, screened))
        if has_traffic:
            further = await _without_usual_rate(scan, group, parts, subjects, screened)
            further = [new for new in further if not any(new.window.overlaps(old.window) for old in findings)]
            findings = [each for each in findings if not _is_mix_shift(scan, each, group, parts, suspects)]
            findings += further
    return await without_retries(scan, findings)


def _has_more_cases(finding: Finding) -> bool:
    """A part's rate swings more than the whole's. It also rises when only its successes leave, as in a deploy."""
    by_time = replace(finding, series=replace(finding.series, exposure=np.ones_like(finding.series.values)))
    return finding.rose_by(PARAMETERS.part_lift) and by_time.level > by_time.usual


async def _without_usual_rate(
    scan: Scan, group: SourceGroup, parts: Panel, subjects: list[Subject], tests: int
) -> list[Finding]:
    """Judges by time the segments that have no usual share of errors: those that log only errors, and new ones.

    Only a who or a where is judged so. Any other such value, like `event=failed`, merely describes the errors.
    """
    identities = {
        each.name for relation in group.view.relations for each in dimensions_of(relation) if each.is_identity
    }
    whole = group.panel.rows([0])
    traffic = whole.exposure[0]
    # Such errors may grow with the group's traffic, but they need not shrink with it.
    exposure = np.maximum(traffic / np.median(traffic[traffic > 0]), 1) * (traffic > 0)
    is_judged = np.array([[identities.issuperset(segment)] for *_, segment in subjects])
    over_time = Panel(parts.values * is_judged, exposure * is_judged, "poisson")

    def is_incident(finding: Finding) -> bool:
        own, calm = parts.rows([finding.anomaly.row]), finding.anomaly.baseline
        if np.count_nonzero(own.exposure * calm) >= PARAMETERS.min_buckets:
            return bool(logs_only_errors(own.values * calm, own.exposure * calm)[0])
        # It is new, so it is held to the group's usual rate.
        usual, level = float(whole.level(calm[None])[0]), float(own.level(finding.buckets)[0])
        if level * (1 - usual) < PARAMETERS.part_lift * usual * (1 - level):
            return False
        # Clients come and go, and some always fail. So it must last, and exceed the swings of the whole's errors.
        variance = np.mean((whole.values[0] - usual * traffic)[calm] ** 2) * finding.buckets.sum()
        needed = PARAMETERS.evidence + log(np.count_nonzero(traffic))
        has_lasted = np.count_nonzero(own.values * finding.buckets) >= PARAMETERS.min_buckets
        return bool(has_lasted and finding.excess**2 / (2 * variance + TINY) > needed)

    # The segments have been tested once already.
    found = await scan.findings(over_time, subjects.__getitem__, 2 * tests)
    return [each for each in found if each.rose_by(PARAMETERS.part_lift) and is_incident(each)]


def _open_buckets(scan: Scan, group: SourceGroup, findings: list[Finding]) -> Mask:
    """All but those of a large, steep rise in steady traffic. No segment could dismiss it, or place it better."""
    is_open, traffic = np.ones(scan.grid.size, np.bool_), group.panel.exposure[0]
    for each in findings:
        [window], calm = each.buckets, each.anomaly.baseline
        is_steady = (
            calm.any() and traffic[window].mean() < PARAMETERS.steady_traffic_lift * traffic[calm].mean()
        )
        if is_steady and each.excess > PARAMETERS.plain_excess and each.rose_by(PARAMETERS.part_lift):
            is_open &= ~window
    return is_open


async def _suspects(
    scan: Scan, signal: Signal, group: SourceGroup, is_open: Mask
) -> tuple[list[Segment], int]:
    """The segments whose cases rose most against the group's traffic, and how many segments there are."""
    grid = scan.grid
    in_range = (group.panel.values[0] * is_open)[scan.first :].sum()
    if in_range < PARAMETERS.min_excess:
        return [], 0

    def columns(relation: Relation) -> str:
        is_counted = relation.stream.profile.reading.count_field is not None
        combines = (relation.max_events if is_counted else in_range) <= MAX_EVENTS_FOR_COMBINATIONS
        splits = _splits(relation, signal, combines=combines)
        # Joined texts are grouped twice as quickly as lists. One is NULL if any of its parts is.
        names = quote_list(_SEPARATOR.join(each.name for each in split) for split in splits)
        values = ", ".join(f" || '{_SEPARATOR}' || ".join(each.sql for each in split) for split in splits)
        return f"""
            unnest({names}::VARCHAR[]) AS names, unnest([{values}]::VARCHAR[]) AS cells,
            {grid.bucket_sql} AS bucket, {signal.cases_sql(relation)} AS cases
        """

    edges = np.flatnonzero(np.diff(is_open, prepend=False, append=False)).reshape(-1, 2).tolist()
    in_open_buckets = any_of(grid.period(start, end).sql for start, end in edges)
    cases = group.view.during(grid.whole).union(columns, signal.is_case_sql, in_open_buckets, row_wise=True)
    rows = await group.view.snapshot.fetch(
        f"""
        WITH counts AS MATERIALIZED (
            SELECT names, cells, bucket, sum(cases)::DOUBLE AS cases FROM ({cases}) WHERE cells IS NOT NULL GROUP BY ALL
        ), screened AS (
            SELECT names, cells, count(*) OVER () AS segments FROM counts GROUP BY names, cells
            QUALIFY sum(CASE WHEN bucket >= {scan.first} THEN cases END) >= {PARAMETERS.min_excess}
        )
        SELECT split(names, '{_SEPARATOR}') AS split, cells, list(bucket), list(cases), any_value(segments)
        FROM counts JOIN screened USING (names, cells) GROUP BY names, cells
        ORDER BY len(split), sum(cases * cases) / sum(cases) DESC, names, cells LIMIT {MAX_SCREENED_SEGMENTS}
        """
    )
    table = np.zeros((len(rows), grid.size))
    for row, (_, _, buckets, counts, _) in zip(table, rows, strict=True):
        row[buckets] = counts
    panel = Panel(table, group.panel.exposure[[0] * len(rows)] * is_open, "poisson")
    # Where a second scan is dear, a suspect must also stand out among so many.
    is_dear = sum(each.max_events for each in group.view.relations) > MAX_EVENTS_FOR_ALL_SUSPECTS
    tests = max(len(rows), 1) if is_dear else 1
    chosen = await anyio.to_thread.run_sync(screen, panel, scan.first, MAX_SUSPECTS, tests)
    segments = [
        dict(zip(names, cells.split(_SEPARATOR, len(names) - 1), strict=True))
        for names, cells, *_ in map(rows.__getitem__, chosen)
    ]
    return segments, rows[0][-1] if rows else 0


def _splits(relation: Relation, signal: Signal, *, combines: bool) -> list[tuple[Dimension, ...]]:
    """Each label or field, and each two or three labels other than the key."""

    def seems_constant(dimension: Dimension) -> bool:
        info = relation.fields.get(relation.field_of(dimension.name) or "")
        return info is not None and info.distinct == 1 and not dimension.is_label

    dimensions = sorted(dimensions_of(relation, signal.bad or ()), key=seems_constant)
    dimensions = dimensions[:MAX_SCREENED_DIMENSIONS]
    labels = (
        [each for each in dimensions if each.is_label and not each.is_key][:MAX_COMBINED_LABELS]
        if combines
        else []
    )
    return [*combinations(dimensions, 1), *combinations(labels, 2), *combinations(labels, 3)]


def _is_mix_shift(
    scan: Scan, finding: Finding, group: SourceGroup, parts: Panel, segments: list[Segment]
) -> bool:
    """More traffic from a part that always fails more raises the overall rate, though no part's rate has changed."""
    window, baseline = finding.buckets, finding.anomaly.baseline[None]
    whole = group.panel.rows([0])
    (old_cases, old_totals), (cases, totals) = parts.sums(baseline), parts.sums(window)
    usual = float(whole.level(baseline)[0])
    # A few errors in little traffic prove no high rate.
    rates: Floats = np.maximum(old_cases - np.sqrt(old_cases), 0) / np.maximum(old_totals, 1)
    grown = totals - old_totals * whole.sums(window)[1] / np.maximum(whole.sums(baseline)[1], 1)
    is_steady = cases < PARAMETERS.steady_rate_lift * parts.level(baseline) * totals
    # A value that mostly fails is a symptom, and another value of the same label is not in the finding's part.
    applies = (rates < PARAMETERS.symptom_rate) & [
        segment.keys().isdisjoint(finding.segment) for segment in segments
    ]
    explained = grown * np.maximum(rates - usual, 0) * (is_steady & applies)
    if not explained.max() > PARAMETERS.mix_share * finding.excess > 0:
        return False
    scan.dismissed.append(
        f"{finding.signal.noun.capitalize()} rose only with more traffic from "
        f"{segment_text(segments[int(explained.argmax())])}, which always fails more often than the rest."
    )
    return True
