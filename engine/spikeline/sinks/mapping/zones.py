"""Keeps Postgres from misplacing a time: it reads one with no zone as UTC, and a `timestamp` drops an offset."""

import re
from contextlib import suppress
from datetime import UTC, datetime

from msgspec import Raw

from spikeline.sinks.mapping.values import Type

_ZONELESS = re.compile(rb'^("\d{4}-\d\d-\d\d(?:[T ][\d:.]+)?)"$')
_OFFSET = re.compile(rb'[+-](?!00(?::?00)?")\d\d(?::?\d\d)?"')
_PLAIN_DATE_LENGTH = len('"2000-01-01"')


def with_zones_resolved(type: Type, values: list[Raw], zone: str | None) -> list[Raw]:
    """For a `timestamptz`, a time with no zone is given `zone`. For a `timestamp`, one with an offset becomes UTC."""
    if not type.cast.endswith("timestamptz"):
        return list(map(_in_utc, values)) if _OFFSET.search(b"".join(values)) else values
    if not zone:
        return values
    with_zone = rb'\1 %b"' % zone.encode()
    return [Raw(_ZONELESS.sub(with_zone, bytes(value))) for value in values]


def _in_utc(value: Raw) -> Raw:
    if len(value) > _PLAIN_DATE_LENGTH:
        with suppress(ValueError, OverflowError):
            time = datetime.fromisoformat(bytes(value).strip(b'"').decode())
            if time.tzinfo:
                return Raw(f'"{time.astimezone(UTC).isoformat()}"'.encode())
    return value
