"""What a decoder makes of a piece of a file or a stream."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from spikeline.sources.decode.json_items import repaired

# How long a writer must have been quiet before the end of its text is taken to be complete, in seconds.
LINE_WAIT = 0.4
"""For a whole line, which a stack trace may follow."""
TRACE_WAIT = 5.0
"""For a stack trace, and for a last line with no line break whose format cannot tell whether it is whole."""
FRAGMENT_WAIT = 60.0
"""For a record that is plainly unfinished."""
ENDED = math.inf
"""Nothing more will be written."""

RUN_LINES = 500
"""Usual lines are decoded in bulk, this many at a time."""

UNPARSED = "The line could not be parsed, so it is kept as text."
UNDECODED = "A NUL, or bytes that are not in the source's `encoding`, became U+FFFD."

_encoder = msgspec.json.Encoder()


@dataclass
class Chunk:
    items: list[str] = field(default_factory=list)
    marks: dict[int, str] = field(default_factory=dict)
    """By the item's place."""
    untimed: list[int] = field(default_factory=list)
    """The places of lines that have no time of their own."""
    spans: list[tuple[int, int]] = field(default_factory=list)
    """The places of each item's first and last line. A JSON document's items have none."""
    held_lines: int = 0
    """How many lines at the end gave no item yet, since their record may go on."""
    size: int = 0
    """How many bytes the items stand for. The rest must be given to the decoder again."""
    time_field: str | None = None
    """A table's likeliest time column."""
    is_otlp: bool = False
    """Whether the items are OTLP export requests."""

    def extend(self, later: "Chunk") -> None:
        self.marks |= {len(self.items) + place: mark for place, mark in later.marks.items()}
        self.untimed += [len(self.items) + place for place in later.untimed]
        self.items += later.items
        self.spans += later.spans
        self.held_lines = later.held_lines

    def only(self, places: list[int]) -> "Chunk":
        """The items at these places, for making events."""
        untimed = set(self.untimed)
        return Chunk(
            [self.items[place] for place in places],
            {new: self.marks[place] for new, place in enumerate(places) if place in self.marks},
            [new for new, place in enumerate(places) if place in untimed],
            time_field=self.time_field,
            is_otlp=self.is_otlp,
        )


def one_line_each(first: int, count: int) -> list[tuple[int, int]]:
    """The spans of consecutive items."""
    lines = range(first, first + count)
    return list(zip(lines, lines, strict=True))


def item_of(fields: object) -> str:
    return repaired(_encoder.encode(fields)).decode()


def items_of(records: Iterable[object]) -> list[str]:
    return repaired(_encoder.encode_lines(records)).decode().split("\n")[:-1]
