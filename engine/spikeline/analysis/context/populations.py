"""The entities of one kind, and which of them a row or an event belongs to."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from spikeline.analysis.arrays import Floats, Mask
from spikeline.analysis.conventions import words
from spikeline.analysis.views import View
from spikeline.core.models import as_text
from spikeline.store.columnar.sql import quote
from spikeline.timeline.entities import Entities, identifies_itself
from spikeline.timeline.relation import Relation


class Tallies(NamedTuple):
    """Each has an entry for each entity. `inside` means in the first cause's segments."""

    cases: Floats
    total: Floats
    old_cases: Floats
    old_total: Floats
    cases_inside: Floats
    total_inside: Floats
    old_cases_inside: Floats
    old_total_inside: Floats
    new_errors: Floats
    """Cases whose message the baseline lacks."""

    @property
    def overall(self) -> tuple[Floats, Floats, Floats, Floats]:
        return self.cases, self.total, self.old_cases, self.old_total

    @property
    def inside(self) -> tuple[Floats, Floats, Floats, Floats]:
        return self.cases_inside, self.total_inside, self.old_cases_inside, self.old_total_inside


@dataclass(frozen=True)
class Population:
    """The entities of one kind."""

    kind: str | None
    names: dict[str, str]
    """What names them in each source. Empty if they are known only through a link."""
    keys: list[str]
    tallies: Tallies
    expected: Floats
    is_hit: Mask
    is_vouched: Mask
    """Whether more than its counts shows it to be hit."""
    is_place: bool = False
    """Whether they are services, hosts or the like, which say where it happened and not to whom."""

    @cached_property
    def hit(self) -> list[str]:
        return [self.keys[row] for row in self.worst_first]

    @property
    def is_partly_hit(self) -> bool:
        """Whether some were hit, but at most half."""
        return 0 < 2 * len(self.hit) <= len(self.keys)

    @cached_property
    def worst_first(self) -> list[int]:
        rows = np.flatnonzero(self.is_hit)
        excess = np.abs(self.tallies.cases - self.expected)[rows]
        return list(map(int, rows[np.argsort(-excess, kind="stable")]))

    @cached_property
    def spared(self) -> list[str]:
        """The busiest first."""
        rows = np.flatnonzero(~self.is_hit)
        return [self.keys[row] for row in rows[np.argsort(-self.tallies.total[rows], kind="stable")]]


class Owner(NamedTuple):
    """Which entity each of a source's events belongs to."""

    population: Population
    name: str
    """The label or field, as `where` takes it."""
    is_same_kind: bool
    """If not, its values only happen to be among the population's keys, as names and UUIDs may be."""


def keys_sql(keys: Iterable[str]) -> str:
    """A subquery for IN. DuckDB parses one string far quicker than a long list."""
    return (
        f"""(SELECT unnest(from_json({quote(json.dumps(list(keys), ensure_ascii=False))}, '["VARCHAR"]')))"""
    )


def owning_references(relation: Relation, entities: Entities) -> dict[str, str]:
    """The kind of each field that names an entity, less those such as `updated_by`, which say who did something."""
    references = entities.references(relation.stream, relation.fields)
    return {name: kind for name, kind in references.items() if "by" not in words(name).split()}


def owner_of(relation: Relation, populations: Sequence[Population], entities: Entities) -> Owner | None:
    """Whole numbers join only within a kind: user 202 has nothing to do with order 202."""
    stream, by_kind = relation.stream, {each.kind: each for each in populations if each.kind}
    references = owning_references(relation, entities)
    # A row is first of all its own entity's, and then its key's: a tenant's row is not that of the user who owns it.
    in_key = [(name, references[name]) for name in stream.profile.shape.keys if name in references]
    choices = [("key", entities.of_key(stream)), *in_key]
    choices.sort(key=lambda choice: choice[1] != entities.of_row(stream))
    choices += [(name, kind) for kind in by_kind for name in references if references[name] == kind]
    for name, kind in choices:
        if kind in by_kind:
            return Owner(by_kind[kind], name, True)
    named = (each for each in populations if each.hit and all(map(identifies_itself, each.hit[:100])))
    return next((Owner(population, "key", False) for population in named), None)


def named_in_question(view: View, entities: Entities, counted: Sequence[Population]) -> list[Population]:
    """The entities that `where` asks for, of the kinds that were not counted. None of them is known to be hit."""
    found: dict[str | None, Population] = {}
    for condition in view.selection.filter.conditions:
        for stream in (each.stream for each in view.relations if condition.op in ("eq", "in")):
            name, keys = condition.name, [as_text(each) for each in condition.values if each is not None]
            kind = entities.of_key(stream) if name == "key" else entities.of(stream, name)
            kind = kind or entities.named(name)
            if keys and kind not in (None, "service", *(each.kind for each in counted)):
                zeros, nobody = np.zeros(len(keys)), np.zeros(len(keys), np.bool_)
                tallies = Tallies(*[zeros] * len(Tallies._fields))
                found[kind] = Population(kind, {}, keys, tallies, zeros, nobody, nobody)
    return list(found.values())
