"""The SQL that tests one of an event's values: as text, as a number or as a time."""

import math
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import cast

from spikeline.core.masking import MASK, mask_text
from spikeline.core.masking.sql import masked_credential, masked_cut_text
from spikeline.store.columnar.sql import number_sql, quote
from spikeline.timeline import masked
from spikeline.timeline.relation import Relation

DATE = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"

# Two numbers with no more digits than this are never the same double.
_DOUBLE_DIGITS = 15
DECIMAL_DIGITS = 38


def all_of(conditions: Iterable[str]) -> str:
    return " AND ".join(f"({condition})" for condition in conditions if condition != "true") or "true"


def any_of(conditions: Iterable[str]) -> str:
    return " OR ".join(f"({condition})" for condition in conditions) or "false"


def numeric(relation: Relation, name: str) -> str:
    """A label's or field's value as a DOUBLE, or NULL where it is no number."""
    payload_field = relation.field_of(name)
    return relation.number(payload_field) if payload_field else number_sql(relation.value(name))


def known_scale(relation: Relation, name: str) -> int | None:
    """The most decimals that the name's values have, if all are known to be plain numbers."""
    payload_field = relation.field_of(name)
    return relation.scale(payload_field) if payload_field else None


def time_sql(text: str) -> str:
    """The time that a text spells, in UTC. One with no zone is taken as UTC."""
    return f"CASE WHEN regexp_matches({text}, '^{DATE}') THEN timezone('UTC', TRY_CAST({text} AS TIMESTAMPTZ)) END"


def one_of(expression: str, literals: Iterable[str]) -> str:
    return f"{expression} IN ({', '.join(literals)})"


def doubles_are_exact(relation: Relation, name: str, numbers: Sequence[Decimal]) -> bool:
    scale = known_scale(relation, name)
    return scale is not None and all(
        max(number.adjusted() + 1, 0) + max(scale, -cast(int, number.as_tuple().exponent)) <= _DOUBLE_DIGITS
        for number in numbers
    )


def in_own_type_sql(relation: Relation, name: str, sign: str, bound: Decimal) -> str | None:
    """A comparison with no cast, which lets DuckDB skip row groups by their least and greatest value.

    None if the values' type may not hold the bound.
    """
    field, scale = relation.field_of(name), known_scale(relation, name)
    if not field or scale is None or -cast(int, bound.as_tuple().exponent) > scale:
        return None
    return f"{relation.exact(field, scale)} {sign} '{bound:f}'"


def equals_number_sql(relation: Relation, name: str, numbers: Sequence[int | float]) -> str:
    """A number also matches its other spellings: a numeric(5,2) gives 5.5 as 5.50. The text "007" is not 7."""
    exact = [Decimal(str(number)) for number in numbers if type(number) is int or math.isfinite(number)]
    if exact and doubles_are_exact(relation, name, exact):
        return one_of(numeric(relation, name), (f"'{number}'::DOUBLE" for number in exact))
    spellings = {text.removesuffix(".0") for text in (*map(str, numbers), *(f"{each:f}" for each in exact))}
    text = relation.value(name)
    trimmed = f"CASE WHEN contains({text}, '.') THEN rtrim(rtrim({text}, '0'), '.') ELSE {text} END"
    return one_of(trimmed, map(quote, sorted(spellings)))


def contains_sql(text: str, wanted: str) -> str:
    # ILIKE is twice as quick, as long as nothing needs an escape.
    needs_escape = re.search(r"[%_\\]", wanted)
    found = (
        f"contains(lower({text}), lower({quote(wanted)}))"
        if needs_escape
        else f"{text} ILIKE {quote(f'%{wanted}%')}"
    )
    # Digits have no letter case, and a plain search for them rules out most texts far quicker.
    digits = max(re.findall("[0-9]{3,}", wanted), key=len, default=None)
    return f"CASE WHEN contains({text}, '{digits}') THEN {found} END" if digits else found


def may_be_masked(relation: Relation, name: str, texts: Sequence[str]) -> bool:
    """Whether masking can change which values equal these texts. A value that is a harmless text stays as it is."""
    joined = "\n".join(texts)
    return (
        masked.is_credential(relation, name)
        or bool(relation.derived.is_named_as_credential(relation.field_of(name) or ""))
        or MASK in joined
        or (mask_text(joined) != joined and any(mask_text(text) != text for text in texts))
    )


def has_key_sql(relation: Relation, key: str) -> str:
    if not may_be_masked(relation, "key", [key]):
        return f"key = {quote(key)}"
    seen = masked_credential("key") if masked.is_credential(relation, "key") else masked_cut_text("key")
    return f"{seen} = {quote(key)}"
