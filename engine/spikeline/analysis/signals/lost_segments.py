"""Finds a region, route or the like whose traffic is lost, though it is too small a part to halve its source's."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from spikeline.analysis.arrays import Floats
from spikeline.analysis.concurrency import for_each
from spikeline.analysis.conventions import sender_name, words
from spikeline.analysis.detection import Panel
from spikeline.analysis.dimensions import Dimension, dimensions_of
from spikeline.analysis.parameters import PARAMETERS
from spikeline.analysis.report.wording import counted
from spikeline.analysis.signals.counts import SourceCounts
from spikeline.analysis.signals.sampling import sample_sql, sample_step
from spikeline.analysis.signals.scan import Scan, Subject
from spikeline.analysis.signals.signal import Finding, Priority, Signal
from spikeline.analysis.views import View
from spikeline.timeline.relation import TOTAL_SQL, Relation

MAX_DIMENSIONS = 6
MAX_VALUES = 50
"""For each dimension."""

# Their values come and go with each deploy.
_TRANSIENT = re.compile(
    r"\b(version|release|commit|build|revision|pod|instance|host|hostname|node|ip|addr|address)\b"
)


async def lost_segments(scan: Scan, view: View, sources: Sequence[SourceCounts]) -> list[Finding]:
    dipped = [each.relation for each in sources if not each.only_errors and _has_dip(scan, each.totals[0])]
    found = await for_each(lambda each: _in_source(scan, view.of([each]), each, len(sources)), dipped)
    return [each for findings in found for each in findings]


def _has_dip(scan: Scan, totals: Floats) -> bool:
    """Where the whole has none, no part was lost, and the source need not be read again."""
    length = PARAMETERS.min_buckets
    # The first bucket with events and the last of all may be incomplete.
    start = int(np.argmax(totals > 0)) + 1
    whole = totals[start:-1]
    sums = np.convolve(whole, np.ones(length), "valid") if len(whole) >= length else np.zeros(0)
    recent = sums[max(scan.first - start - length, 0) :]
    if totals.sum() < PARAMETERS.min_events_for_loss or not sums.any() or not len(recent):
        return False
    return bool(
        recent.min() < (1 - PARAMETERS.min_dip) * np.quantile(sums[sums > 0], 1 - PARAMETERS.usual_quantile)
    )


async def _in_source(scan: Scan, view: View, relation: Relation, sources: int) -> list[Finding]:
    """All the sources share one allowance for false alarms."""
    dimensions, grid = _lasting_dimensions(relation), scan.grid
    if not dimensions:
        return []
    if skipped := len(dimensions[MAX_DIMENSIONS:]):
        scan.unchecked.append(f"traffic by {counted(skipped, 'more fields')} of {relation.stream.name}")
        dimensions = dimensions[:MAX_DIMENSIONS]
    values = ", ".join(f"{each.sql} AS value_{index}" for index, each in enumerate(dimensions))
    cells = view.during(grid.whole).union(
        lambda _: f"{grid.bucket_sql} AS bucket, {values}, sum({TOTAL_SQL})::DOUBLE AS events",
        sample_sql(relation, grid.whole),
        tail="GROUP BY ALL",
    )
    listed = ", ".join(f"value_{index}" for index in range(len(dimensions)))
    rows = await view.snapshot.fetch(
        f"""
        SELECT place, value, list(bucket), list(events) FROM (
            SELECT place, value, bucket, sum(events) AS events FROM (
                SELECT unnest(range({len(dimensions)})) AS place, unnest([{listed}]) AS value, bucket, events
                FROM ({cells})
            ) GROUP BY ALL
        ) GROUP BY place, value
        QUALIFY row_number() OVER (PARTITION BY place ORDER BY sum(events) DESC, value) <= {MAX_VALUES} ORDER BY 1, 2
        """
    )
    counts = np.zeros((len(rows), grid.size))
    for row, (_, _, buckets, events) in zip(counts, rows, strict=True):
        row[buckets] = events
    whole = counts[[place == 0 for place, *_ in rows]].sum(axis=0)
    # A segment is judged by its share, so neither late data nor a fall of the whole source is its own loss.
    shares = Panel(counts, (np.cumsum(counts, axis=1) > 0) * whole, "binomial", -1, PARAMETERS.min_buckets)
    signal = Signal("traffic", Priority.TRAFFIC, "events", view, {}, -1)

    def subject(row: int) -> Subject:
        place, value, *_ = rows[row]
        segment = {dimensions[place].name: value}
        return signal, view.in_segment(segment), segment

    def is_lost(finding: Finding) -> bool:
        """Its share also falls when another part surges, or when its events only moved to another value."""
        [window], calm, row = finding.buckets, finding.anomaly.baseline, finding.anomaly.row
        usual, level = counts[row, calm].mean(), counts[row, window].mean()
        is_missed = whole[calm].mean() - whole[window].mean() >= PARAMETERS.missed_share * (usual - level)
        return bool(rows[row][1] is not None and is_missed and usual >= PARAMETERS.part_lift * level)

    def was_regular(finding: Finding) -> bool:
        """Visitors come and go. A regular one was there for long, or all along, and with a share that shows."""
        row, start = finding.anomaly.row, finding.anomaly.start
        so_far = max(int(np.count_nonzero(whole[:start])) - 1, PARAMETERS.min_turns)
        has_stayed = np.count_nonzero(counts[row, :start]) >= min(so_far, PARAMETERS.enough_baseline)
        return bool(has_stayed and finding.usual >= PARAMETERS.min_dip)

    def as_counts(finding: Finding) -> Finding:
        """Of all events, and not only of the sample."""
        values, exposure = finding.series.values * sample_step(relation, grid.whole), finding.series.exposure
        series = replace(finding.series, values=values, exposure=np.sign(exposure), distribution="poisson")
        return replace(finding, series=series)

    findings = await scan.findings(shares, subject, len(rows) * sources)
    return [as_counts(each) for each in findings if was_regular(each) and is_lost(each)]


def _lasting_dimensions(relation: Relation) -> list[Dimension]:
    """Those with few values, each of which should go on having traffic."""

    def has_few_values(dimension: Dimension) -> bool:
        info = relation.fields.get(relation.field_of(dimension.name) or "")
        return info is not None and 1 < info.distinct <= min(MAX_VALUES, info.sampled / 4)

    return [
        each
        for each in dimensions_of(relation)
        if has_few_values(each)
        and each.name != sender_name(relation)
        and not _TRANSIENT.search(words(each.name))
    ]
