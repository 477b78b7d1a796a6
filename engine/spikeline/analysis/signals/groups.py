"""Arranges sources' counts as panels of errors: among their events or, where only errors are logged, over time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from spikeline.analysis.arrays import Floats
from spikeline.analysis.detection import Panel, find_anomalies
from spikeline.analysis.parameters import PARAMETERS
from spikeline.analysis.signals.counts import SourceCounts, rejections_of
from spikeline.analysis.signals.scan import Scan, Subject
from spikeline.analysis.signals.signal import Signal
from spikeline.analysis.views import View


@dataclass(frozen=True)
class SourceGroup:
    """Sources whose cases are counted together."""

    view: View
    panel: Panel
    """Its first row is the whole."""
    subjects: list[Subject]
    own_history: Panel | None = None
    """If the panel takes the time before the sources' first events as calm: the same without that time."""


def error_groups(scan: Scan, signal: Signal, sources: Sequence[SourceCounts]) -> Iterator[SourceGroup]:
    """Sources that log their traffic, and apart from them those that log only errors."""
    for only_errors in (False, True):
        # A source with no errors would only dilute the rate.
        members = [each for each in sources if each.errors.any() and each.only_errors == only_errors]
        if not members:
            continue
        view = signal.view.of(each.relation for each in members)
        panels = [_panel(scan, signal.view, each, each.errors) for each in members]
        values, exposure = [each.values for each in panels], [each.exposure for each in panels]
        subjects = [subject for each in members for subject in each.subjects(signal)]
        if len(members) > 1:
            pooled = np.max if only_errors else np.sum
            values.insert(0, np.sum([rows[:1] for rows in values], axis=0))
            exposure.insert(0, pooled([rows[:1] for rows in exposure], axis=0))
            subjects.insert(0, (signal, view, {}))
        panel = Panel(np.vstack(values), np.vstack(exposure), panels[0].distribution, may_lead=True)
        has_begun = scan.grid.since(view.first_time() or scan.grid.start)
        is_assumed = only_errors and panel.exposure[:, ~has_begun].any()
        own_history = replace(panel, exposure=panel.exposure * has_begun) if is_assumed else None
        yield SourceGroup(view, panel, subjects, own_history)


def rejection_groups(scan: Scan, view: View, sources: Sequence[SourceCounts]) -> Iterator[SourceGroup]:
    for each in sources:
        # In a log of nothing but errors, they are among the errors.
        is_judged = each.rejections.any() and (each.warnings.any() or not each.only_errors)
        if is_judged and (signal := rejections_of(view, each.relation)):
            yield SourceGroup(signal.view, _panel(scan, view, each, each.rejections), each.subjects(signal))


def _panel(scan: Scan, view: View, source: SourceCounts, cases: Floats) -> Panel:
    if not source.only_errors:
        return Panel(cases, np.maximum(source.totals, cases), "binomial", may_lead=True)
    grid, observed = scan.grid, scan.observed(source.totals[0])
    connected = view.of([source.relation]).first_time() or grid.start
    own_history, all_time = (
        Panel(cases, np.broadcast_to(exposure, cases.shape), "poisson", may_lead=True)
        for exposure in (observed * grid.since(connected), observed)
    )
    # The time before a source's first event is no time without errors. But a log of errors may begin with an
    # incident, so it is taken for one if it is short and shows no rise of its own.
    is_young = scan.last_event(source.totals[0]) - connected <= PARAMETERS.first_errors_span
    return all_time if is_young and not find_anomalies(own_history, scan.first) else own_history
