"""What every reply obeys: a size limit, paging, and numbers that survive a double."""

import base64
import json
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, TypeVar

import msgspec
from pydantic_core import to_json

from spikeline.errors import InvalidInput

MAX_REPLY_CHARACTERS = 40_000
# What a reply's list may take, leaving room for its notes and cursor.
LIST_CHARACTERS = 37_000
_LARGEST_EXACT_INTEGER = 2**53

Item = TypeVar("Item")


def size_of(value: Any) -> int:
    """Characters in the longest usual spelling: ASCII escapes, and a space after each separator."""
    compact = to_json(value, ensure_ascii=True)
    return len(compact) + compact.count(b",") + compact.count(b":")


def that_fit(items: Sequence[Item], characters: int = LIST_CHARACTERS) -> list[Item]:
    """The leading items that fit a reply. The first always comes, so that paging moves on."""
    for index, item in enumerate(items):
        characters -= size_of(item) + 2
        if characters < 0:
            return list(items[: max(index, 1)])
    return list(items)


def page_of(
    items: Sequence[Item], cursor: str | None, characters: int = LIST_CHARACTERS
) -> tuple[list[Item], str | None]:
    """One reply's worth of a list that is cheap to make again, and the cursor of the rest."""
    start = max(0, decode_cursor(cursor, int)) if cursor else 0
    page = that_fit(items[start:], characters)
    end = start + len(page)
    return page, encode_cursor(end) if end < len(items) else None


def encode_cursor(place: object) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode(place)).decode()


def decode_cursor(cursor: str, shape: type[Item]) -> Item:
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(cursor), type=shape)
    except (ValueError, msgspec.DecodeError):
        raise InvalidInput("cursor is not the next_cursor of a reply to this call. Leave it out.") from None


def _exact_integer(text: str) -> int | str:
    return int(text) if len(text) < 18 and abs(int(text)) <= _LARGEST_EXACT_INTEGER else text


def _exact_fraction(text: str) -> float | str:
    number = float(text)
    return number if repr(number) == text or Decimal(repr(number)) == Decimal(text) else text


decode_exactly = json.JSONDecoder(parse_int=_exact_integer, parse_float=_exact_fraction).decode
"""Decodes JSON for a reply: a number that a double would change stays text."""
