"""The query_timeline calls that check a summary's claims."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import timedelta
from math import isclose

from spikeline.analysis.comparison import Comparison, Contrast
from spikeline.analysis.context.changes import Edit
from spikeline.analysis.context.populations import Population
from spikeline.analysis.explanation import IncidentFacts
from spikeline.analysis.models import Origin, Query
from spikeline.analysis.segments import Segments
from spikeline.core.replies import size_of
from spikeline.core.times import format_instant
from spikeline.timeline.profile import OWN_NAMES
from spikeline.timeline.relation import Relation

MAX_CALL_CHARACTERS = 1_500
MAX_LIST_CHARACTERS = 700
MAX_GROUP_BY = 10
TRAITS_TOLD = 2
CHECK_HEADING = "Check:"


def check_lines(queries: Iterable[Query]) -> list[str]:
    lines = (
        f"query_timeline {json.dumps(each, ensure_ascii=False, separators=(',', ':'))}" for each in queries
    )
    shown = (
        line if len(line) <= MAX_CALL_CHARACTERS else "(One call is too long to show.)" for line in lines
    )
    return [CHECK_HEADING, *dict.fromkeys(shown)]


def queries_of(found: IncidentFacts, origins: list[Origin]) -> Iterator[Query]:
    """In the order of the summary's sentences."""
    errors = found.errors
    if errors.view.relations and (found.comparison is errors or found.error_counts.during.cases):
        for view in (errors.view, errors.view.within(errors.signal.bad or {})):
            yield from map(view.query, errors.periods)
            if len(view.sources) > 1 and not _follows_from_totals(found.error_counts):
                yield from (view.query(period, group_by=["source"]) for period in errors.periods)
    yield from (query for origin in origins[:1] for query in origin.queries[:1])
    if found.causes:
        yield from _cause_queries(found.comparison, found.segments[0])
    if found.affected:
        yield from _entity_queries(found.comparison, found.populations[0])
    yield from (each.query for each in found.traits[:TRAITS_TOLD])
    if patterns := found.messages.patterns:
        yield from found.messages.queries[: 2 if any(each.before for each in patterns) else 1]
    yield from (edit_query(suspect.edit) for suspect in found.suspects[:1])


def _follows_from_totals(counts: Contrast) -> bool:
    """The expected cases are summed source by source, so they differ from the pooled rate's if the mix changed."""
    during, before, expected = counts
    return isclose(during.total * before.cases / max(before.total, 1), expected, rel_tol=0.01)


def _cause_queries(comparison: Comparison, cause: Segments) -> list[Query]:
    """One for each period, and for each way in which the sources name its dimensions."""
    namings: dict[str, list[Relation]] = defaultdict(list)
    for relation in comparison.view.relations:
        # A query that names a field which its sources lack is refused.
        known = {*OWN_NAMES, *relation.labels, *relation.fields}
        own = cause.in_source(relation.stream.name)
        if segments := [each for each in own if all(name.removeprefix("payload.") in known for name in each)]:
            namings[json.dumps(segments)].append(relation)
    queries, order = [], "errors" if comparison.signal.bad is None else None
    for naming, relations in namings.items():
        segments = json.loads(naming)
        names = list(dict.fromkeys(name for segment in segments for name in segment))
        shared = [name for name in names if all(name in segment for segment in segments)]
        values = {name: list(dict.fromkeys(segment[name] for segment in segments)) for name in shared}
        view = comparison.view.of(relations).within(comparison.signal.bad or {})
        # A long list is left out. The groups come worst first, so its values are still at the top.
        listed = {name: own for name, own in values.items() if size_of(own) <= MAX_LIST_CHARACTERS}
        view = view.in_segment({name: own if len(own) > 1 else own[0] for name, own in listed.items()})
        queries += [
            view.query(period, group_by=names[:MAX_GROUP_BY], order_by=order) for period in comparison.periods
        ]
    return queries


def _entity_queries(comparison: Comparison, population: Population) -> list[Query]:
    cases = comparison.view.within(comparison.signal.bad or {})
    order = "errors" if comparison.signal.bad is None else None
    return [
        cases.of(each for each in cases.relations if population.names.get(each.stream.name) == name).query(
            comparison.window, group_by=[name], order_by=order
        )
        for name in dict.fromkeys(population.names.values())
    ]


def edit_query(edit: Edit) -> Query:
    """It and the versions before it."""
    identity = {
        name: edit.payload.get(name) for name in edit.stream.profile.shape.keys if edit.op != "truncate"
    }
    scalars = {
        f"payload.{name}" if name in OWN_NAMES else name: value
        for name, value in identity.items()
        if isinstance(value, str | int)
    }
    until = format_instant(edit.time.replace(microsecond=0) + timedelta(seconds=1))
    which = {"where": scalars} if scalars else {"key": edit.key}
    return {
        "sources": [edit.source],
        **which,
        "since": "100y",
        "until": until,
        "include_payload": True,
        "limit": 5,
    }
