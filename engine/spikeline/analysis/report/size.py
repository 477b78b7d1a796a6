"""Keeps a reply small enough for an agent to read whole."""

from collections.abc import Iterable

from spikeline.analysis.models import Findings, RankedCause
from spikeline.analysis.report.checks import CHECK_HEADING
from spikeline.analysis.report.wording import MAX_SEGMENTS_NAMED
from spikeline.core.replies import size_of

MAX_REPLY_CHARACTERS = 9_800
MIN_CALLS = 4
_MORE_CALLS = "(Further calls did not fit.)"

# Each list, and how many of its entries are kept, in the order in which they give way.
_FIRST_CUTS = (("affected", 8), ("changes", 2), ("new_patterns", 3), ("also_moved", 2))
_FURTHER_CUTS = (
    ("affected", 3),
    ("origins", 3),
    ("other_spikes", 2),
    *((name, 1) for name in ("changes", "affected", "new_patterns", "origins", "in_common")),
)
_LAST_CUTS = (
    ("candidates", 0),
    ("causes", 1),
    *((name, 0) for name in ("also_moved", "other_spikes", "changes", "affected")),
)


def cut_to_size(findings: Findings) -> Findings:
    others = len(findings.other_spikes)
    _cut_lists(findings, _FIRST_CUTS)
    for cause in [*reversed(findings.candidates), *reversed(findings.causes[1:])]:
        _cut_segments(findings, cause)
    _cut_lists(findings, _FURTHER_CUTS)
    for cause in findings.causes[:1]:
        _cut_segments(findings, cause)
    # With many sources, each of the summary's calls is long.
    _cut_calls(findings, MIN_CALLS)
    _cut_lists(findings, _LAST_CUTS)
    _cut_calls(findings, 0)
    if (kept := len(findings.other_spikes)) < others:
        findings.summary = findings.summary.replace(
            ", in other_spikes.", f"; other_spikes has room for {kept}."
        )
    return findings


def _cut_segments(findings: Findings, cause: RankedCause) -> None:
    while len(cause.segments) > MAX_SEGMENTS_NAMED and _is_too_long(findings):
        cause.segments_total = cause.segments_total or len(cause.segments)
        cause.segments = cause.segments[:-1]


def _cut_calls(findings: Findings, kept: int) -> None:
    sentences, heading, calls = findings.summary.partition(f"\n{CHECK_HEADING}\n")
    lines = [line for line in calls.split("\n") if line != _MORE_CALLS] if heading else []
    while len(lines) > kept and _is_too_long(findings):
        lines.pop()
        findings.summary = sentences + heading + "\n".join([*lines, _MORE_CALLS])


def _cut_lists(findings: Findings, cuts: Iterable[tuple[str, int]]) -> None:
    for name, kept in cuts:
        entries = getattr(findings, name)
        while len(entries) > kept and _is_too_long(findings):
            entries.pop()


def _is_too_long(findings: Findings) -> bool:
    return size_of(findings.as_json()) > MAX_REPLY_CHARACTERS
