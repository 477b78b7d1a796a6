"""Events and investigations, as a terminal shows them."""

from collections.abc import Iterable, Mapping
from typing import Any

from spikeline_server.cli.terminal import say, show_table

_SECTIONS = {
    "causes": ("segments", "errors", "expected", "share", "strength"),
    "affected": ("key", "errors", "expected"),
    "in_common": ("source", "field", "value"),
    "new_patterns": ("first_seen", "count", "before", "pattern"),
    "changes": ("time", "source", "key", "diff", "text"),
}


def show_events(events: Iterable[Mapping[str, Any]]) -> None:
    show_table("", ("time", "source", "key", "severity", "op", "text", "payload"), events)


def show_findings(found: Mapping[str, Any]) -> None:
    for line in found["summary"].splitlines():
        say(line)
    for section, columns in _SECTIONS.items():
        show_table(section.replace("_", " ").capitalize(), columns, found.get(section) or ())
