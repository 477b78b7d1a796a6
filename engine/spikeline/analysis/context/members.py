"""Makes or completes a list of entities, where their counts alone cannot prove them hit but their rows can."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from spikeline.analysis.causes import Cause
from spikeline.analysis.causes.search import MAX_OPTIONS
from spikeline.analysis.comparison import Comparison
from spikeline.analysis.context.changes import Edit
from spikeline.analysis.context.populations import Population
from spikeline.analysis.context.suspects import GroupName, by_new_value, shared_row_names
from spikeline.analysis.context.traits import SharedValue
from spikeline.analysis.parameters import PARAMETERS
from spikeline.analysis.segments import Segments


def with_changed_alike(population: Population, edits: Sequence[Edit]) -> Population:
    """Where entities whose rows took the same new value hold most of the excess, all that fail more were hit."""
    alike: dict[GroupName, set[str]] = defaultdict(set)
    row_names = shared_row_names(edits)
    for edit in edits:
        if edit.diff and edit.owner and edit.kind == population.kind:
            for name in by_new_value(edit, row_names):
                alike[name].add(edit.owner)
    cases, expected = population.tallies.cases, population.expected
    excess, is_raised = cases - expected, cases > PARAMETERS.member_lift * expected
    rows = {key: row for row, key in enumerate(population.keys)} if alike else {}
    for keys in alike.values():
        group = [rows[key] for key in keys if key in rows]
        share = excess[group].sum() / max(excess.sum(), 1)
        unproven = [row for row in group if not population.is_hit[row]]
        are_failing = is_raised[unproven].sum() >= PARAMETERS.vouching_share * len(unproven)
        if len(group) < 2 or share < PARAMETERS.vouching_share or not are_failing:
            continue
        is_member = np.zeros(len(cases), np.bool_)
        is_member[group] = (is_raised | population.is_hit)[group]
        is_hit = population.is_hit
        if share >= PARAMETERS.own_part_share and 2 * expected[group].sum() < expected.sum():
            # The change explains the incident, so the others' few errors are ordinary ones.
            is_hit = is_hit & (population.is_vouched | (excess >= PARAMETERS.min_excess))
        population = replace(
            population, is_hit=is_hit | is_member, is_vouched=population.is_vouched | is_member
        )
    return population


def relisted(listing: Segments, population: Population) -> Segments:
    """A cause that only lists entities, with those that other evidence vouches for."""
    cause, cases = listing.cause, population.tallies.cases
    [name], listed = cause.segments[0], {value for segment in cause.segments for value in segment.values()}

    def is_member(row: int) -> bool:
        # Beside a single entity's outage, one error of another's is no second outage.
        joins = population.is_vouched[row] and (len(listed) > 1 or cases[row] > 1)
        return bool(joins or population.keys[row] in listed)

    rows = list(filter(is_member, population.worst_first))
    if not 0 < len(rows) <= MAX_OPTIONS or {population.keys[row] for row in rows} == listed:
        return listing
    return replace(listing, cause=_listing(population, rows, name, cause.strength))


def sharing_a_trait(
    comparison: Comparison, population: Population, traits: Sequence[SharedValue]
) -> list[Segments]:
    """The entities that were hit as a cause, if their rows set them apart.

    A log of errors alone, with few or none before, does not show that any entity was spared. Their table does.
    """
    own = [each.evidence for each in traits if each.trait.entity == population.kind]
    if not own or len(population.hit) > MAX_OPTIONS or comparison.signal.direction < 0:
        return []
    names = {
        stream.name: stream.profile.primary.name if stream.profile.primary and name == "key" else name
        for stream in (each.stream for each in comparison.view.relations)
        if (name := population.names.get(stream.name))
    }
    shown = next(iter(names.values()))
    cause = _listing(population, population.worst_first, shown, max(own))
    listing = Segments(cause, {source: {shown: name} for source, name in names.items()})
    return [listing] if cause.share >= PARAMETERS.own_part_share else []


def _listing(population: Population, rows: list[int], name: str, strength: float) -> Cause:
    cases, expected = population.tallies.cases, population.expected
    excess = cases - expected
    share = min(max(float(excess[rows].sum()), 0) / max(float(excess.sum()), 1), 1)
    segments = [{name: population.keys[row]} for row in rows]
    return Cause(segments, share, float(cases[rows].sum()), float(expected[rows].sum()), None, None, strength)
