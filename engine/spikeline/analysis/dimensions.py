"""The labels and fields in which a cause may lie."""

import re
from collections.abc import Collection
from typing import NamedTuple

from spikeline.analysis.conventions import identifies_something, words
from spikeline.analysis.symptoms import is_symptom
from spikeline.timeline.profile import OWN_NAMES
from spikeline.timeline.relation import Relation

MAX_DIMENSIONS = 40
MAX_VALUE_CHARACTERS = 200
# A number with more values than this is a measurement, unless it is named like an id.
MAX_NUMERIC_VALUES = 64
# A field whose values hardly ever recur holds no segment.
MAX_DISTINCT_SHARE = 0.97
MAX_OUTCOME_VALUES = 64

_ONE_EVENTS_ID = re.compile(r"^id$|\b(trace|span|request|req|event|message|correlation) id$")

_NAME = re.compile(r"[^\W\d]\S*")
_ADDRESS = re.compile(r"(\d{1,3}\.){3}\d{1,3}|(?=.*::|(.*:){7})[0-9a-fA-F:]+|[^@\s/]+@[^@\s/]+\.[a-z]+")


class Dimension(NamedTuple):
    name: str
    """As `where` takes it."""
    sql: str
    is_key: bool
    is_label: bool
    is_identity: bool
    """Whether it is known to say who or where, and so cannot be a mere result of failing."""


def dimensions_of(relation: Relation, outcomes: Collection[str] = ()) -> list[Dimension]:
    """The key, the other labels, and then the fields. `outcomes` are names that define the signal."""
    profile = relation.stream.profile
    reading = profile.reading
    skipped = {*outcomes, profile.shape.time_column, reading.severity_field}
    skipped |= {reading.count_field, reading.error_count_field}
    labels = [
        label
        for label in sorted(profile.labels, key=lambda label: not label.primary)
        if label.name not in outcomes
        and (
            label.primary or not (label.read_field in skipped - {None} or is_symptom(label.read_field or ""))
        )
    ]
    dimensions = [
        Dimension(
            label.name,
            relation.value(label.name),
            label.primary,
            True,
            label.primary
            or identifies_something(label.name)
            or _is_identity(relation, label.read_field or ""),
        )
        for label in labels
    ]
    if not profile.primary:
        # An event with no key takes its source's name, which is no entity.
        dimensions.append(Dimension("key", "nullif(key, source_name)", True, True, True))
    skipped |= {label.read_field for label in profile.labels}
    fields = [name for name in relation.fields if name not in skipped and _is_category(relation, name)]
    for field in sorted(fields, key=lambda field: not _is_identity(relation, field)):
        name = f"payload.{field}" if field in OWN_NAMES or field in relation.labels else field
        text = relation.derived.field(field)
        sql = f"CASE WHEN strlen({text}) <= {MAX_VALUE_CHARACTERS} THEN {text} END"
        dimensions.append(Dimension(name, sql, False, False, _is_identity(relation, field)))
    if "type" not in relation.labels:
        dimensions.append(Dimension("type", "type", False, False, False))
    return dimensions[:MAX_DIMENSIONS]


def _is_category(relation: Relation, field: str) -> bool:
    info = relation.fields[field]
    if (
        is_symptom(field)
        or _ONE_EVENTS_ID.search(words(field))
        or not info.types & {"string", "number", "boolean"}
    ):
        return False
    if _is_identity(relation, field):
        return True
    is_measurement = "string" not in info.types and info.distinct > MAX_NUMERIC_VALUES
    return not is_measurement and info.distinct <= max(MAX_DISTINCT_SHARE * info.sampled, 2)


def _is_identity(relation: Relation, field: str) -> bool:
    """By its name, or because it holds addresses, or single words of more kinds than there are ways to fail."""
    if identifies_something(field) or not (info := relation.fields.get(field)):
        return identifies_something(field)
    examples = [each.strip('"') for each in info.examples]
    are_names = info.types == {"string"} and all(_NAME.fullmatch(each) for each in examples)
    recur = MAX_OUTCOME_VALUES < info.distinct <= MAX_DISTINCT_SHARE * info.sampled
    return (are_names and recur) or any(map(_ADDRESS.fullmatch, examples))
