"""Gathers what is known of one incident: its counts, its segments and its context."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial

import anyio.to_thread

from spikeline.analysis.comparison import Comparison, Contrast, added
from spikeline.analysis.concurrency import both_results, for_each
from spikeline.analysis.context.changes import Edit
from spikeline.analysis.context.entities import EntityCounter, lists_entities
from spikeline.analysis.context.gather import Surroundings
from spikeline.analysis.context.members import relisted, sharing_a_trait, with_changed_alike
from spikeline.analysis.context.messages import Messages, new_messages
from spikeline.analysis.context.populations import Population, named_in_question
from spikeline.analysis.context.suspects import SuspectedEdit, rank_edits
from spikeline.analysis.context.traits import SharedValue
from spikeline.analysis.cubes import is_sampled
from spikeline.analysis.models import Affected, Origin, RankedCause
from spikeline.analysis.parameters import PARAMETERS
from spikeline.analysis.periods import Period
from spikeline.analysis.segments import (
    MAX_CAUSES,
    Attribution,
    Segments,
    attribute,
    or_where_found,
    with_exact_counts,
)
from spikeline.analysis.signals.signal import Finding, Signal
from spikeline.analysis.signals.survey import Survey
from spikeline.timeline.filter import Filter


@dataclass(frozen=True)
class Subject:
    """What is to be explained."""

    survey: Survey
    lead: Finding | None
    """None for a window that was fixed by hand, and in which nothing stands out."""
    window: Period
    baseline: Period | None

    @property
    def signal(self) -> Signal:
        return self.lead.signal if self.lead else self.survey.errors

    @property
    def errors(self) -> Signal:
        """They are counted whatever moved."""
        return self.signal if self.signal.is_errors else self.survey.errors


@dataclass(frozen=True)
class IncidentFacts:
    errors: Comparison
    error_counts: Contrast
    comparison: Comparison
    """Of the signal that moved."""
    segments: list[Segments]
    """Those of the causes, and then of the candidates."""
    causes: list[RankedCause]
    candidates: list[RankedCause]
    grown: dict[str, str] | None
    """With no cause: a part that always has more cases, and whose extra events explain the rise."""
    is_sampled: bool
    messages: Messages
    populations: list[Population]
    owners: list[Population]
    """The populations, and any entities that only the question names."""
    affected: list[Affected]
    traits: list[SharedValue]
    edits: list[Edit]
    surroundings: Surroundings
    suspects: Sequence[SuspectedEdit] = ()
    """The likeliest of the edits."""


async def explain(subject: Subject, surroundings: Surroundings) -> IncidentFacts:
    """All but the suspects, which wait for the origin."""
    lead, window, width = subject.lead, subject.window, subject.survey.scan.grid.width
    signals = [subject.errors] if subject.signal.is_errors else [subject.errors, subject.signal]
    compared = await for_each(partial(_compare, subject), signals)
    all_logs, volume = compared[0]
    errors, error_counts = _with_cases(all_logs, volume)
    comparison, counts = (errors, error_counts) if subject.signal.is_errors else _with_cases(*compared[1])
    surroundings = replace(surroundings, failing=comparison.view.sources or subject.signal.view.sources)
    messages, attribution = await both_results(
        partial(new_messages, all_logs.view, window, subject.baseline, added(volume.values())),
        partial(_attribute, comparison, counts, lead, width),
    )

    causes, populations = attribution.causes, []
    # Where nothing stands out, nobody was hit.
    if counts and (lead or causes):
        # Outside a cause that holds most of the change, errors are the ordinary ones.
        main = next((each for each in causes[:1] if each.cause.share >= PARAMETERS.own_part_share), None)
        counter = EntityCounter(
            comparison, main, (messages if subject.signal.is_errors else Messages()).is_new_error_sql
        )
        populations = await counter.populations(surroundings.entities, surroundings.tables)
    owners = named_in_question(subject.signal.view, surroundings.entities, populations)
    edits = await surroundings.edits([*populations, *owners], window, width)
    if subject.signal.kind == "errors":
        populations = [with_changed_alike(each, edits) for each in populations]
    if causes and populations and lists_entities(causes[0], comparison, populations[0].names):
        causes = [relisted(causes[0], populations[0]), *causes[1:]]
    traits = await surroundings.traits(populations)
    if populations and not causes:
        causes = sharing_a_trait(comparison, populations[0], traits)

    segments = [*causes, *attribution.candidates][:MAX_CAUSES]
    ranked = await with_exact_counts(comparison, segments)
    telling = {each.trait.field.partition(".")[0] for each in traits}
    return IncidentFacts(
        errors=errors,
        error_counts=added(error_counts.values()),
        comparison=comparison,
        segments=segments,
        causes=ranked[: len(causes)],
        candidates=ranked[len(causes) :],
        grown=attribution.grown,
        is_sampled=is_sampled(counts),
        messages=messages,
        populations=populations,
        owners=[*populations, *owners],
        affected=await surroundings.affected(populations, telling) if populations else [],
        traits=traits,
        edits=edits,
        surroundings=surroundings,
    )


async def with_suspects(found: IncidentFacts, subject: Subject, origins: list[Origin]) -> IncidentFacts:
    blamed = _blamed(subject.lead, found.causes, origins)
    rank = partial(rank_edits, found.edits, found.owners, blamed, subject.window.since)
    return replace(found, suspects=await anyio.to_thread.run_sync(rank))


async def _compare(subject: Subject, signal: Signal) -> tuple[Comparison, dict[str, Contrast]]:
    timed = {each.relation.stream.name for each in subject.survey.sources if each.only_errors}
    if signal.kind != "errors":
        timed = set(signal.view.sources if signal.kind == "traffic" else ())
    ratio = subject.survey.time_ratio(signal.view, subject.window, subject.baseline)
    comparison = Comparison(signal, subject.window, subject.baseline, timed, ratio)
    # A metric has a level, and no cases to count.
    comparison = comparison.of([]) if signal.kind == "metrics" else comparison
    [counts] = await comparison.by_source()
    return comparison, counts


def _with_cases(
    comparison: Comparison, counts: dict[str, Contrast]
) -> tuple[Comparison, dict[str, Contrast]]:
    """A source with no cases in the window would only dilute the rate."""
    counts = {source: own for source, own in counts.items() if own.during.cases} or counts
    return comparison.of(each for each in comparison.view.relations if each.stream.name in counts), counts


async def _attribute(
    comparison: Comparison, counts: dict[str, Contrast], lead: Finding | None, width: timedelta
) -> Attribution:
    if lead and lead.condition:
        comparison = replace(comparison, signal=replace(comparison.signal, condition=lead.condition))
        [counts] = await comparison.by_source()
    attribution = await attribute(comparison, counts, width)
    if attribution.causes or not lead or not lead.segment or not counts:
        return attribution
    [inside] = await comparison.by_source([Filter.as_stored(lead.segment).sql])
    part, whole = added(inside.values()), added(counts.values())
    return or_where_found(attribution, lead, part, whole, shows_traffic=comparison.shows_traffic)


def _blamed(lead: Finding | None, causes: list[RankedCause], origins: list[Origin]) -> Collection[str]:
    """The names and values that a guilty deploy or alert would mention. An origin's victims are not among them."""
    segments = causes[0].segments if causes else [lead.segment] if lead else []
    values = {value for segment in segments for value in segment.values()}
    if not origins or origins[0].weak:
        return values
    return (values - {*origins[0].path, *(each.key for each in origins)}) | {origins[0].key}
