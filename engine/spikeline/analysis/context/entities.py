"""Who was hit: the entities that the events name, and those that foreign keys lead to, such as a user's tenant."""

from collections.abc import Collection, Iterator

import anyio.to_thread
import numpy as np

from spikeline.analysis.arrays import Floats
from spikeline.analysis.comparison import Comparison
from spikeline.analysis.context.mixture import hit_among, usual_rates
from spikeline.analysis.context.populations import Population, Tallies, keys_sql, owning_references
from spikeline.analysis.conventions import sender_name
from spikeline.analysis.dimensions import dimensions_of
from spikeline.analysis.parameters import PARAMETERS
from spikeline.analysis.segments import Segments
from spikeline.timeline.current_rows import current_sql
from spikeline.timeline.entities import Entities
from spikeline.timeline.relation import TOTAL_SQL, Relation, Snapshot
from spikeline.timeline.scope import RelationSql

MAX_ENTITIES = 200_000
"""Of one kind, those with the most cases."""
MAX_KINDS = 4
# The usual words for those whom a service serves, from the widest to the narrowest.
_CUSTOMER_KINDS = (
    "tenant",
    "organization",
    "organisation",
    "org",
    "workspace",
    "account",
    "customer",
    "user",
)


class EntityCounter:
    """Counts a comparison's cases by entity."""

    def __init__(self, comparison: Comparison, cause: Segments | None, is_new_error: RelationSql) -> None:
        self._comparison = comparison
        self._cause = cause
        self._is_new_error = is_new_error
        self._keyed_by_place = {
            each.stream.name
            for each in comparison.view.relations
            if (primary := each.stream.profile.primary) and primary.name == sender_name(each)
        }

    async def populations(self, entities: Entities, tables: Snapshot) -> list[Population]:
        """Those that the events name come first, beginning with the one that their keys name, unless it is a place."""
        known = {
            kind
            for each in tables.relations
            if each.stream.name not in self._comparison.view.sources
            for kind in entities.references(each.stream, each.fields).values()
        }
        found = [await self._count(*each) for each in self._kinds(entities, known)]
        found = [each for each in found if each.keys]
        found.sort(key=lambda each: ("key" not in each.names.values(), -each.tallies.cases.sum()))
        if any(each.is_place for each in found):
            # Who was hit comes before where, but one service among several says more than nearly all the tenants.
            found.sort(key=lambda each: (not each.hit, not each.is_partly_hit, each.is_place))
        # The list grows as it is walked, so links are followed for any number of steps.
        for child in found:
            for relation, kind, name in _links(child, entities, tables):
                if len(found) < 2 * MAX_KINDS and all(kind != each.kind for each in found):
                    own, parent = relation.text(relation.stream.profile.shape.keys[0]), relation.value(name)
                    is_wanted = current_sql(relation, among=f"{own} IN {keys_sql(child.keys)}")
                    parents = await tables.fetch(
                        f"SELECT {own}, {parent} FROM {relation.table} WHERE {is_wanted} AND {parent} IS NOT NULL"
                    )
                    found += [self._rolled_up(child, kind, dict(parents))] if parents else []
        return found

    def _kinds(self, entities: Entities, known: Collection[str]) -> list[tuple[str | None, dict[str, str]]]:
        """The kinds of the keys, and of the fields that lead to a table. Failing those, of a field that says who."""
        kinds: dict[str | None, dict[str, str]] = {}
        spare: dict[str | None, dict[str, str]] = {}
        for relation in self._comparison.view.relations:
            stream = relation.stream
            kinds.setdefault(entities.of_key(stream), {})[stream.name] = "key"
            for dimension in dimensions_of(relation):
                kind = entities.of(stream, dimension.name)
                if kind or (kind := entities.named(dimension.name)) in (*known, *_CUSTOMER_KINDS):
                    (kinds if kind in known else spare).setdefault(kind, {}).setdefault(
                        stream.name, dimension.name
                    )
        if not any(kind and not self._is_place(names) for kind, names in kinds.items()):
            choices = [*(kind for kind in _CUSTOMER_KINDS if kind in spare), *(() if any(kinds) else spare)]
            kinds |= {kind: spare[kind] for kind in choices[:1]}
        return list(kinds.items())[:MAX_KINDS]

    def _is_place(self, names: dict[str, str]) -> bool:
        return any(name == "key" and source in self._keyed_by_place for source, name in names.items())

    async def _count(self, kind: str | None, names: dict[str, str]) -> Population:
        comparison = self._comparison.of(r for r in self._comparison.view.relations if r.stream.name in names)
        cause, during = self._cause, comparison.window.sql
        # A cause that lists these very entities would hide all the others.
        is_inside = cause.sql if cause and not lists_entities(cause, comparison, names) else lambda _: "true"

        def columns(relation: Relation) -> str:
            name, cases = names[relation.stream.name], comparison.signal.cases_sql(relation)
            entity = "nullif(key, source_name)" if name == "key" else relation.value(name)
            return f"""
                {entity} AS entity, {during} AS during, {is_inside(relation)} AS inside, sum({cases}) AS cases,
                sum({TOTAL_SQL}) AS events,
                sum(CASE WHEN {during} AND {cases} > 0 AND {self._is_new_error(relation)} THEN {cases} END) AS new
            """

        sums = [
            f"sum(CASE WHEN {period} AND {part} THEN {amount} END)"
            for part in ("true", "inside")
            for period in ("during", "NOT during")
            for amount in ("cases", "events")
        ]
        listed = ", ".join(
            f"coalesce({each}, 0)::DOUBLE AS sum_{n}" for n, each in enumerate([*sums, "sum(new)"])
        )
        keys, *tallies = (
            await comparison.view.snapshot.fetch_arrays(
                f"""
                SELECT entity, {listed} FROM ({comparison.grouped(columns)})
                WHERE entity IS NOT NULL GROUP BY entity ORDER BY sum_0 DESC, sum_1 DESC, entity LIMIT {MAX_ENTITIES}
                """
            )
        ).values()
        return await anyio.to_thread.run_sync(self._judged, kind, names, keys.tolist(), Tallies(*tallies))

    def _rolled_up(self, child: Population, kind: str, parents: dict[str, str]) -> Population:
        keys = {parent: None for key in child.keys if (parent := parents.get(key)) is not None}
        rows = {key: row for row, key in enumerate(keys)}
        places = np.array([rows.get(parents.get(key, ""), len(rows)) for key in child.keys])
        tallies = Tallies(
            *(np.bincount(places, each, len(rows) + 1)[:-1].astype(float) for each in child.tallies)
        )
        if self._cause and lists_entities(self._cause, self._comparison, child.names):
            tallies = Tallies(*tallies.overall, *tallies.overall, tallies.new_errors)
        return self._judged(kind, {}, list(keys), tallies)

    def _judged(
        self, kind: str | None, names: dict[str, str], keys: list[str], tallies: Tallies
    ) -> Population:
        comparison, cause = self._comparison, self._cause
        expected, _ = self._expected(*tallies.overall)
        cases, total, old_cases, old_total = tallies.inside
        usual, exposure = self._expected(cases, total, old_cases, old_total)
        if comparison.signal.direction < 0:
            is_hit = hit_among(old_cases * comparison.time_ratio, cases + 0.5, usual, cases)
        else:
            is_hit = hit_among(cases, usual, exposure, old_cases)
        if cause and lists_entities(cause, comparison, names):
            # The search has already weighed each of them, so a stray error or two adds nobody.
            listed = {value for segment in cause.cause.segments for value in segment.values()}
            is_hit &= np.abs(cases - usual) >= PARAMETERS.min_excess
            is_hit |= np.fromiter((key in listed for key in keys), np.bool_, len(keys))
        # A message that came with the incident tells a hit from an ordinary error, as counts cannot.
        excess = max(tallies.cases.sum() - expected.sum(), 1)
        is_vouched = (tallies.new_errors > 0) & (
            tallies.new_errors.sum() >= PARAMETERS.own_message_share * excess
        )
        is_hit = is_vouched if is_vouched.any() else is_hit
        return Population(kind, names, keys, tallies, expected, is_hit, is_vouched, self._is_place(names))

    def _expected(
        self, cases: Floats, total: Floats, old_cases: Floats, old_total: Floats
    ) -> tuple[Floats, Floats]:
        """Each entity's usual cases, and what an excess would be proportional to."""
        if not self._comparison.shows_traffic:
            overall = (old_cases.sum() + 0.5) / max(len(cases), 1)
            usual = usual_rates(old_cases, np.ones_like(cases), overall)
            return usual * self._comparison.time_ratio, usual + overall
        # With no baseline, they are compared with each other.
        like_cases, like_total = (old_cases, old_total) if old_total.any() else (cases, total)
        return total * usual_rates(
            old_cases, old_total, (like_cases.sum() + 0.5) / (like_total.sum() + 1)
        ), total


def _links(child: Population, entities: Entities, tables: Snapshot) -> Iterator[tuple[Relation, str, str]]:
    """Each table whose rows are these entities, with the kind and name of each column that leads to another."""
    for relation in tables.relations:
        if child.kind and child.hit and entities.of_row(relation.stream) == child.kind:
            for name, kind in owning_references(relation, entities).items():
                yield relation, kind, name


def lists_entities(cause: Segments, comparison: Comparison, names: dict[str, str]) -> bool:
    """Whether each of the cause's segments is one of the entities that go by these names, and no more."""
    for relation in comparison.view.relations:
        name, primary = names.get(relation.stream.name), relation.stream.profile.primary
        name = primary.name if primary and name == "key" else name
        segments = cause.in_source(relation.stream.name)
        if segments and all(list(segment) == [name] for segment in segments):
            return True
    return False
