"""Messages in SQL, for grouping and filtering by `pattern`.

A wording is a message with each word that holds a digit blanked out: "took 12ms" and "took 7ms" are one.
All messages of a wording get the same template, so the miner needs only one example of each.
An HTTP status of 5xx is no mere number, though: it makes another wording, and another template.
"""

import re

from spikeline.store.columnar.sql import quote
from spikeline.timeline.relation import Relation

PATTERN = "pattern"
# The miner reads only the start of a message, so a template this long may stand for a longer one.
_MAY_BE_CUT = 150

SERVER_ERROR = r"""(?i)(?:\bhttp(?:/[0-9.]+)?|status(?:[_ ]?code)?)["']?(?: ?[=:] ?| )["']?5[0-9][0-9]\b"""
SERVER_ERROR_SUFFIX = " [5xx]"

_WILDCARD = re.compile(r"<\*>|\*\*\*")


def is_pattern(relation: Relation, name: str) -> bool:
    """Whether the name means the message's template. A label named `pattern` comes first."""
    return name == PATTERN and all(label.name != name for label in relation.stream.profile.labels)


def wording_sql(relation: Relation) -> str:
    """A number that is equal for messages of one wording."""
    text = relation.full_text
    return (
        f"hash(regexp_replace({text}, '[A-Za-z]*[0-9][A-Za-z0-9]*', '0', 'g'), {_is_server_error_sql(text)})"
    )


def _is_server_error_sql(message: str) -> str:
    return f"regexp_matches({message}, {quote(SERVER_ERROR)})"


def with_server_errors_apart(templates: dict[str, str]) -> dict[str, str]:
    """Takes each message's template. One that has nothing but server errors stays as it is."""
    errors = set(filter(re.compile(SERVER_ERROR, re.ASCII).search, templates))
    others = {template for message, template in templates.items() if message not in errors}
    return templates | {
        each: templates[each] + SERVER_ERROR_SUFFIX for each in errors if templates[each] in others
    }


def fits_any_sql(message: str, templates: list[str]) -> str:
    """Whether the message fits one of the templates, with any text for each `<*>`."""

    def fits(some: list[str]) -> str:
        expression = rf"(?s)\s*(?:{'|'.join(map(_expression_of, some))})"
        return f"regexp_full_match({message}, {quote(expression)})" if some else "false"

    errors = [
        each.removesuffix(SERVER_ERROR_SUFFIX) for each in templates if each.endswith(SERVER_ERROR_SUFFIX)
    ]
    return f"({fits(templates)} OR ({fits(errors)} AND {_is_server_error_sql(message)}))"


def _expression_of(template: str) -> str:
    # Between two words, a stack trace's template leaves out whole lines.
    parts = [r"\s+(?:.*\n)?".join(map(re.escape, part.split(" "))) for part in _WILDCARD.split(template)]
    return ".*".join(parts) + (".*" if len(template) > _MAY_BE_CUT else r"\s*(?:\n.*)?")


def numbers_sql(numbers: list[int]) -> str:
    """A select-list item with a row for each number. DuckDB parses one string far quicker than a long list."""
    return f"TRY_CAST(unnest(string_split('{','.join(map(str, numbers))}', ',')) AS UBIGINT)"
