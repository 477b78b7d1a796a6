"""A source's values as an agent sees them, in SQL: for its filters, and for the views that its own SQL reads."""

from spikeline.core.masking import MASK, is_credential_name, known
from spikeline.core.masking.sql import masked_credential, masked_cut_text, masked_text
from spikeline.timeline.derived import MAX_MASKED_FIELDS
from spikeline.timeline.relation import Relation


def is_credential(relation: Relation, name: str) -> bool:
    """Whether `relation.value(name)` is masked whole, for its own name or that of the field it is read from."""
    profile = relation.stream.profile
    label = next((each for each in profile.labels if each.name == name.removeprefix("labels.")), None)
    label = label or (profile.primary if name == "key" else None)
    return any(map(is_credential_name, [label.name, label.read_field or ""] if label else [name]))


def value_sql(relation: Relation, name: str) -> str:
    """`relation.value(name)`, masked."""
    value = relation.value(name)
    if is_credential(relation, name):
        return masked_credential(value)
    return masked_cut_text(value) if name in ("key", "type") else masked_text(value)


def message_sql(relation: Relation) -> str:
    """The event's whole text, masked."""
    return masked_text(without_quoted_credentials_sql(relation))


def without_quoted_credentials_sql(relation: Relation) -> str:
    """The event's text, with a mask wherever it repeats the value of a field such as `password`.

    A short value is left, since it would match ordinary words too.
    """
    text = relation.full_text
    for name in [name for name in relation.fields if is_credential_name(name)][:MAX_MASKED_FIELDS]:
        value = relation.text(name)
        quoted = f"CASE WHEN length({value}) >= {known.MIN_DISTINCTIVE_LENGTH} THEN {value} ELSE '' END"
        text = f"replace({text}, {quoted}, '{MASK}')"
    return text
