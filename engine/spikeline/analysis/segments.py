"""Which segments hold a signal's change: across its sources, or failing that within each of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta

import anyio.to_thread

from spikeline.analysis.aliases import shared_names
from spikeline.analysis.causes import Cause, search_segments
from spikeline.analysis.comparison import Comparison, Contrast, added
from spikeline.analysis.cubes import Names, SourceCube, cube_grid, fetch_cubes, joined
from spikeline.analysis.mix import grown_part
from spikeline.analysis.models import RankedCause
from spikeline.analysis.parameters import PARAMETERS
from spikeline.analysis.periods import Grid
from spikeline.analysis.signals.signal import Finding
from spikeline.core.replies import rounded
from spikeline.timeline.filter import Filter, any_of
from spikeline.timeline.relation import Relation

MAX_CAUSES = 5
MAX_SOURCES_SEARCHED_ALONE = 4


@dataclass(frozen=True)
class Segments:
    """A cause, and how to select its events in each source."""

    cause: Cause
    names: Names = field(default_factory=dict)
    sources: list[str] | None = None
    """Set if it holds for only some."""

    def in_source(self, source: str) -> list[dict[str, str]]:
        """Under the source's own names."""
        if self.sources and source not in self.sources:
            return []
        own = self.names.get(source, {})
        return [{own.get(name, name): value for name, value in each.items()} for each in self.cause.segments]

    def sql(self, relation: Relation) -> str:
        return any_of(
            Filter.as_stored(segment).sql(relation) for segment in self.in_source(relation.stream.name)
        )


@dataclass(frozen=True)
class Attribution:
    causes: list[Segments] = field(default_factory=list)
    candidates: list[Segments] = field(default_factory=list)
    grown: dict[str, str] | None = None
    """With no cause: a part that always has more cases, and whose extra events explain the rise."""


async def attribute(comparison: Comparison, counts: Mapping[str, Contrast], width: timedelta) -> Attribution:
    grid = cube_grid(comparison, width)
    parts = await fetch_cubes(comparison, grid, counts)
    return (
        await anyio.to_thread.run_sync(_search, comparison, grid, parts, counts) if parts else Attribution()
    )


def or_where_found(
    attribution: Attribution, lead: Finding, change: Contrast, whole: Contrast, *, shows_traffic: bool
) -> Attribution:
    """The part in which the change was detected is its cause, if it holds the change and the rest was spared."""
    direction = lead.signal.direction
    excess, overall = direction * change.excess, direction * whole.excess
    is_everywhere = overall > 0 and excess < PARAMETERS.own_part_share * overall
    # A part with nine tenths of the events also has nine tenths of a rise that is everywhere.
    size = (change.expected + 0.5) / (whole.expected + 1)
    size = max(size, change.during.total / max(whole.during.total, 1) * shows_traffic)
    in_rest_if_alike = excess * (1 - size) / size
    is_rest_spared = in_rest_if_alike >= 2 * max(overall - excess, PARAMETERS.min_excess / 2)
    if excess <= 0 or is_everywhere or not is_rest_spared:
        return attribution
    share = min(excess / overall, 1) if overall > 0 else 1
    cause = Cause(
        [lead.segment], share, change.during.cases, change.expected, None, None, lead.anomaly.evidence
    )
    others = [each for each in attribution.candidates if each.cause.segments != cause.segments]
    return Attribution([Segments(cause)], others[: MAX_CAUSES - 1])


async def with_exact_counts(comparison: Comparison, found: Sequence[Segments]) -> list[RankedCause]:
    """The search may have read a sample, so the counts and rates that a reply states are taken again."""
    if not found:
        return []
    *counts, everything = await comparison.by_source([*(each.sql for each in found), lambda _: "true"])
    whole, ranked = added(everything.values()), []
    for each, by_source in zip(found, counts, strict=True):
        change, share, expected = added(by_source.values()), each.cause.share, each.cause.expected
        if comparison.signal.kind == "traffic":
            # The rest of the traffic always drifts a little, which is no part of the change.
            rest = comparison.signal.direction * (whole.excess - change.excess)
            rest *= rest > PARAMETERS.traffic_drift * (whole.expected - change.expected)
            share = abs(change.excess) / max(abs(change.excess) + rest, 1)
        if comparison.signal.kind != "errors":
            expected = change.expected
        during, before, _ = added(
            [own for source, own in by_source.items() if source not in comparison.timed]
        )
        ranked.append(
            RankedCause(
                segments=each.cause.segments,
                share=round(share, 2),
                errors=change.during.cases,
                expected=rounded(expected),
                rate=rounded(during.cases / during.total) if during.total else None,
                rate_before=rounded(before.cases / before.total) if before.total else None,
                strength=round(each.cause.strength, 1),
                sources=each.sources,
            )
        )
    return ranked


def _search(
    comparison: Comparison, grid: Grid, parts: list[SourceCube], counts: Mapping[str, Contrast]
) -> Attribution:
    names = shared_names(parts)
    cube = joined(comparison, grid, parts, names)
    ranking = search_segments(cube, MAX_CAUSES)
    found, candidates = ([Segments(cause, names) for cause in causes] for causes in ranking)
    # Errors that only follow the mix were dismissed when they were detected.
    grown = grown_part(cube) if comparison.signal.kind == "latency" and not found else None
    across = Attribution(found, candidates, grown)
    names_a_place = ranking.causes and all(
        set(segment) != {"source"} for segment in ranking.causes[0].segments
    )
    if len(parts) == 1 or names_a_place:
        return across
    # A field that only one source has cannot hold the others' part of the change, yet it may be the cause of all.
    excess = {source: max(each.excess, 0) for source, each in counts.items()}
    within = []
    for part in sorted(parts, key=lambda part: -excess[part.source])[:MAX_SOURCES_SEARCHED_ALONE]:
        share = excess[part.source] / max(sum(excess.values()), 1)
        if share >= PARAMETERS.own_source_share:
            for cause in search_segments(joined(comparison, grid, [part], {}), 1).causes:
                within.append(Segments(replace(cause, share=cause.share * share), sources=[part.source]))
    within = [each for each in within if each.cause.strength >= PARAMETERS.weak_strength]
    causes = [*sorted(within, key=lambda each: -each.cause.share), *across.causes][:MAX_CAUSES]
    return Attribution(causes, across.candidates[: MAX_CAUSES - len(causes)], across.grown)
