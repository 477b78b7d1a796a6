"""Completes a list of entities with those too small to prove themselves hit by their counts alone."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from spikeline.analysis.causes.search import MAX_OPTIONS
from spikeline.analysis.context.changes import Edit
from spikeline.analysis.context.populations import Population, with_vouched
from spikeline.analysis.context.suspects import GroupName, by_new_value, shared_row_names
from spikeline.analysis.parameters import PARAMETERS
from spikeline.analysis.segments import Segments


def with_changed_alike(population: Population, edits: Sequence[Edit]) -> Population:
    """Adds entities whose errors are up, and whose rows took the same new value as the hit ones'."""
    alike: dict[GroupName, set[str]] = defaultdict(set)
    row_names = shared_row_names(edits)
    for edit in edits:
        if edit.diff and edit.owner and edit.kind == population.kind:
            for group in by_new_value(edit, row_names):
                alike[group].add(edit.owner)
    if not alike:
        return population
    hit, rows = set(population.hit), {key: row for row, key in enumerate(population.keys)}
    is_raised = population.tallies.cases > 2 * population.expected
    joining: set[str] = set()
    for keys in alike.values():
        if hit and len(keys & hit) >= PARAMETERS.vouching_share * len(hit):
            peers = (keys - hit) & rows.keys()
            failing = [key for key in peers if is_raised[rows[key]]]
            if len(failing) >= PARAMETERS.vouching_share * len(peers):
                joining.update(failing)
    return with_vouched(population, joining) if joining else population


def relisted(listing: Segments, population: Population) -> Segments:
    """A cause that only lists entities, with those that other evidence vouches for."""
    cause, (cases, totals, *_) = listing.cause, population.tallies
    [name], listed = cause.segments[0], {value for segment in cause.segments for value in segment.values()}

    def is_member(row: int) -> bool:
        if population.keys[row] in listed or not population.is_vouched[row]:
            return population.keys[row] in listed
        if cause.rate is None:
            return bool(len(listed) > 1 or cases[row] > 1)
        return bool(cases[row] >= PARAMETERS.member_rate_share * cause.rate * totals[row])

    rows = list(filter(is_member, population.worst_first))
    if not 0 < len(rows) <= MAX_OPTIONS or {population.keys[row] for row in rows} == listed:
        return listing
    excess, expected = cases - population.expected, float(population.expected[rows].sum())
    share = min(max(float(excess[rows].sum()), 0) / max(float(excess.sum()), 1), 1)
    segments = [{name: population.keys[row]} for row in rows]
    return replace(listing, cause=replace(cause, segments=segments, share=share, expected=expected))
