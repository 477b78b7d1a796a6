"""Places an incident's onset again once its cause is known.

Three small tenants may fail at once. Each alone has too few events to show when, and the whole has too many other
errors. Their sum shows it plainly.
"""

from dataclasses import replace

import anyio.to_thread
import numpy as np

from spikeline.analysis.detection import find_anomalies
from spikeline.analysis.explanation import IncidentFacts, Subject
from spikeline.analysis.incidents import baseline_of
from spikeline.analysis.parameters import PARAMETERS
from spikeline.analysis.periods import MINUTE, Period
from spikeline.analysis.segments import Segments
from spikeline.analysis.signals.signal import count_by_bucket
from spikeline.analysis.views import View
from spikeline.timeline.filter import all_of

MAX_EVENTS = 200_000
"""Among more, another scan is dear, and seldom moves the onset."""


async def from_onset_of_cause(
    subject: Subject, found: IncidentFacts, *, may_be_later: bool
) -> Subject | None:
    """None if the onset stays. It may not be later where the cause's events could be those of a fault's victim."""
    lead, window, view = subject.lead, subject.window, found.comparison.view
    if not lead or not found.causes or subject.survey.scan.fixed or lead.grid.width > MINUTE:
        return None
    cause, has_traffic = found.causes[0], lead.series.distribution == "binomial"
    is_like_lead = lead.signal.kind in ("errors", "latency") and has_traffic == found.comparison.shows_traffic
    is_new_series = cause.segments != [lead.segment] and cause.share >= PARAMETERS.own_part_share
    if not (is_like_lead and is_new_series) or sum(each.max_events for each in view.relations) > MAX_EVENTS:
        return None

    signal = replace(lead.signal, condition=lead.condition)
    cases, totals = await count_by_bucket(signal, _in_cause(view, found.segments[0]), lead.grid)
    exposure = np.maximum(totals, cases) if has_traffic else lead.series.exposure
    series = replace(lead.series, values=cases * (exposure > 0), exposure=exposure)
    for anomaly in await anyio.to_thread.run_sync(find_anomalies, series, subject.survey.scan.first):
        own = lead.grid.period(anomaly.start, anomaly.end)
        if own.overlaps(window):
            if own.since == window.since or (own.since > window.since and not may_be_later):
                return None
            placed = Period(own.since, max(own.until, window.until))
            baseline = baseline_of(replace(lead, series=series, anomaly=anomaly), placed)
            return replace(subject, window=placed, baseline=_clear_of(subject.baseline, placed) or baseline)
    return None


def _in_cause(view: View, cause: Segments) -> View:
    """Only for counting: its queries would not name the cause."""
    former = view.selection.extra or (lambda _: "true")
    return replace(
        view, selection=replace(view.selection, extra=lambda each: all_of([former(each), cause.sql(each)]))
    )


def _clear_of(baseline: Period | None, window: Period) -> Period | None:
    """What is left of the baseline, which was chosen to avoid other incidents. None if that is too little."""
    if not baseline or not baseline.overlaps(window):
        return baseline
    rest = Period(baseline.since, window.since)
    return rest if rest.length >= PARAMETERS.min_buckets * MINUTE else None
