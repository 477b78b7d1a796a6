"""Adds what a screen has room for, and an agent's reply has not: a query for each claim, and all who were hit."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from spikeline.analysis.comparison import Comparison
from spikeline.analysis.explanation import IncidentFacts, Subject
from spikeline.analysis.models import DetailedFindings, Findings, Query
from spikeline.analysis.report.checks import edit_query
from spikeline.analysis.report.measurements import measure_finding
from spikeline.analysis.views import both

MAX_AFFECTED = 200
AFFECTED_CHARACTERS = 800_000


async def in_detail(
    findings: Findings,
    subject: Subject,
    found: IncidentFacts,
    calls: Iterable[tuple[str, str]],
) -> DetailedFindings:
    detailed = DetailedFindings(**dict(findings), calls=sorted(calls))
    if found.affected:
        telling = {each.trait.field.partition(".")[0] for each in found.traits}
        detailed.affected = await found.surroundings.affected(
            found.populations, telling, MAX_AFFECTED, AFFECTED_CHARACTERS
        )
    detailed.queries = dict(_queries(detailed, found))
    if subject.lead:
        measurement = await measure_finding(subject.lead, subject.window, subject.baseline)
        detailed.queries["spike.value"] = measurement.queries[:1]
    return detailed


def _queries(findings: Findings, found: IncidentFacts) -> Iterator[tuple[str, list[Query]]]:
    comparison = found.comparison
    yield "spike.errors", _case_queries(found.errors, {source: {} for source in found.errors.view.sources})
    places = [f"causes.{index}" for index in range(len(found.causes))]
    places += [f"candidates.{index}" for index in range(len(found.candidates))]
    for place, cause in zip(places, found.segments, strict=True):
        by_source = {source: cause.in_source(source) for source in comparison.view.sources}
        for index in range(len(cause.cause.segments)):
            wheres = {source: own[index] for source, own in by_source.items() if own}
            yield f"{place}.segments.{index}", _case_queries(comparison, wheres)
    for index, entity in enumerate(findings.affected):
        wheres = {source: {name: entity.key} for source, name in found.populations[0].names.items()}
        yield f"affected.{index}", _case_queries(comparison, wheres)
    for index, shared in enumerate(found.traits):
        yield f"in_common.{index}", [_ungrouped(shared.query)]
    for index, new in enumerate(findings.new_patterns):
        query = _ungrouped(found.messages.queries[0])
        yield (
            f"new_patterns.{index}",
            [query | {"where": both(query.get("where", {}), {"pattern": new.pattern})}],
        )
    for index, suspect in enumerate(found.suspects):
        yield f"changes.{index}", [edit_query(suspect.edit)]


def _case_queries(comparison: Comparison, wheres: Mapping[str, Mapping[str, Any]]) -> list[Query]:
    """`wheres` has a filter for each source. Sources that have the same one share a query."""
    cases, alike = comparison.view.within(comparison.signal.bad or {}), defaultdict(list)
    for relation in cases.relations:
        if relation.stream.name in wheres:
            alike[json.dumps(wheres[relation.stream.name])].append(relation)
    return [cases.of(own).within(json.loads(where)).query(comparison.window) for where, own in alike.items()]


def _ungrouped(query: Query) -> Query:
    return {name: value for name, value in query.items() if name != "group_by"}
