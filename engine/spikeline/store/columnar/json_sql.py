"""Reads values from JSON text in DuckDB without changing their digits.

DuckDB parses a fraction into a double, so `5.50` would come back as `5.5`, and a long decimal rounded. Where that can
happen, the value is read from a copy of the document in which every number is in quotes.
"""

import re

from spikeline.store.columnar.sql import quote

Path = tuple[str, ...]
"""The keys that lead to a value, outermost first."""

# All that comes before the next number outside a string, and then that number.
_UP_TO_NUMBER = r'((?:"(?:[^"\\]|\\.)*"|[^"\d-])*)(-?\d[\d.eE+-]*)'
_MAX_PARSED_VALUES = 100_000
_PLAIN_KEY = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)


def pointer(path: Path) -> str:
    """The path as RFC 6901 spells it."""
    return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in path)


def has_fractions(document: str) -> str:
    """True at least wherever a number has a fraction or an exponent, or is -0."""
    return rf"regexp_matches({document}, ':\s*(-?\d+[.eE]|-0)')"


def with_quoted_numbers(document: str) -> str:
    """An array whose first item is the document, with its numbers as strings."""
    # The final 0 ends the last match, so that the search never resumes inside a string.
    return rf"""regexp_replace('[' || {document} || ',0]', '{_UP_TO_NUMBER}', '\1"\2"', 'g')"""


def scalar_or(exact: str, parsed: str) -> str:
    """Chooses between a value read with quoted numbers, which is right unless it is an array or object, and without."""
    return f"CASE WHEN {exact} IS NULL OR {exact} ^@ '{{' OR {exact} ^@ '[' THEN {parsed} ELSE {exact} END"


def may_have(document: str, path: Path) -> str:
    """True at least wherever the path has a value. It is far quicker than parsing."""
    # A number may be an array's index, and a key may be spelt with escapes.
    keys = (quote(f'"{key}"') for key in path if _PLAIN_KEY.fullmatch(key))
    has_keys = " AND ".join(f"contains({document}, {key})" for key in keys) or "true"
    return rf"({has_keys} OR contains({document}, '\u'))"


def parsed_at(document: str, path: Path) -> str:
    """Like `text_at`, but a fraction is spelt as the nearest double is."""
    return f"json_extract_string({document}, {quote(pointer(path))})"


def text_at(document: str, path: Path) -> str:
    """A string's content, a number's digits, or minified JSON. NULL for a null or a missing value."""
    exact = f"json_extract_string({with_quoted_numbers(document)}, {quote(pointer(('0', *path)))})"
    parsed = parsed_at(document, path)
    is_fraction = f"json_type({document}, {quote(pointer(path))}) = 'DOUBLE'"
    may_be_minus_zero = rf"regexp_matches({document}, '[:,\[]\s*-0') AND {parsed} = '0'"
    return f"CASE WHEN {is_fraction} OR ({may_be_minus_zero}) THEN {exact} ELSE {parsed} END"


def described(document: str) -> str:
    """An object's members as `name=value` pairs, without the null ones.

    One with too many values to parse in bounded memory only has its punctuation replaced.
    """
    quoted = f"CASE WHEN {has_fractions(document)} THEN {with_quoted_numbers(document)} END"
    members = (
        f"list_zip(json_keys({document}), json_extract_string({document}, '$.*'), "
        f"json_extract_string({quoted}, '$[0].*'))"
    )
    pairs = (
        f"list_transform({members}, lambda member: member[1] || '=' || {scalar_or('member[3]', 'member[2]')})"
    )
    exact = f"coalesce(list_aggregate({pairs}, 'string_agg', ' '), '')"
    commas = f"strlen({document}) - strlen(replace({document}, ',', ''))"
    is_huge = f"strlen({document}) > {_MAX_PARSED_VALUES} AND {commas} > {_MAX_PARSED_VALUES}"
    unquoted = f"""replace(replace(replace({document}[2:-2], '":', '='), ',"', ' '), '"', '')"""
    return f"CASE WHEN {is_huge} THEN {unquoted} ELSE {exact} END"
