"""Reads a time in the spellings that senders use. An ambiguous one, such as `03/05/2027`, is not read."""

import re
from datetime import UTC, datetime, timedelta, tzinfo
from email.utils import parsedate_to_datetime

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

MAX_CHARACTERS = 80
# Below this (March 1973) a number is a duration or a count. Each unit then has three powers of ten to itself.
FIRST_EPOCH_SECOND = 10**8
EPOCH_UNITS = ((10**11, 1), (10**14, 10**3), (10**17, 10**6), (10**20, 10**9))
"""The number below which each unit is meant, and how many of it make a second."""
FIRST_COMPACT, LAST_COMPACT = 1900_01_01_000000, 2099_12_31_235959
"""A number between these is a date and a time, digit by digit."""

_NUMBER = re.compile(r"\d{9,20}(\.\d+)?|\d(\.\d+)?E\+?\d\d?", re.ASCII)
_COMPACT = re.compile(r"(?:19|20)\d{12}", re.ASCII)
_YEAR_FIRST = re.compile(
    r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[T _-]+(\d\d?):(\d\d)(?::(\d\d)([.,]\d+)?)?)?"
    r" ?(Z|UTC|GMT)?(?:([+-]\d\d(?::?\d\d)?)(?: [A-Z]{2,5})?)?(?:\[[\w/+-]+\])?(?: M=[+-][\d.]+)?",
    re.ASCII,
)
_DAY_FIRST = re.compile(
    r"\[?(\d\d?)[-/ ]([A-Z]{3})[-/ ](\d{4})[: ]([\d:]{8})(\.\d+)?( UTC| GMT| [+-]\d{4})?\]?", re.ASCII
)
_CTIME = re.compile(r"[A-Z]{3} ([A-Z]{3}) +(\d\d?) ([\d:]{8})(\.\d+)?( UTC| GMT)? (\d{4})", re.ASCII)
_DOTNET = re.compile(r"/DATE\((\d{12,13})(?:[+-]\d{4})?\)/", re.ASCII)
_MAIL = re.compile(r"(?:[A-Z]{3}, )?\d\d? [A-Z]{3} \d{4} [\d:]{5,8} (?:GMT|UTC?|[ECMP][SD]T|[+-]\d{4})")


def read_instant(value: object, zone: tzinfo = UTC) -> datetime | None:
    """Reads RFC 3339, its common variants, and epoch seconds to nanoseconds. `zone` is for a time that has none."""
    try:
        if type(value) is int:
            # As epoch milliseconds, a number such as 20270131090000 would lie six centuries ahead.
            if not FIRST_COMPACT <= value <= LAST_COMPACT:
                return _from_epoch(value)
            value = str(value)
        if type(value) is not str or not 0 < len(value) <= MAX_CHARACTERS:
            return None
        try:
            instant = datetime.fromisoformat(value) if value[4:5] == "-" else _from_variant(value)
        except ValueError:
            instant = _from_variant(value)
    except (ValueError, OverflowError):
        return None
    # The first and last years are how programs write "never".
    if instant is None or not 1 < instant.year < 9999:
        return None
    return instant if instant.tzinfo else instant.replace(tzinfo=zone)


def _from_epoch(number: float) -> datetime | None:
    if number >= FIRST_EPOCH_SECOND:
        for limit, per_second in EPOCH_UNITS:
            if number < limit:
                return EPOCH + timedelta(0, 0, round(number * 10**6) // per_second)
    return None


def _from_variant(text: str) -> datetime | None:
    text = text.strip().upper()
    if _COMPACT.fullmatch(text):
        return datetime.fromisoformat(f"{text[:8]}T{text[8:]}")
    if _NUMBER.fullmatch(text):
        return _from_epoch(int(text) if text.isdigit() else float(text))
    if found := _YEAR_FIRST.fullmatch(text):
        year, month, day, hour, minute, second, fraction, utc, offset = found.groups("")
        second = "59" if second == "60" else second  # A leap second.
        clock = f"{hour:0>2}:{minute:0>2}:{second:0>2}{fraction}{offset or (utc and 'Z')}"
        return datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}T{clock}")
    if found := _DAY_FIRST.fullmatch(text):
        day, month, year, clock, fraction, offset = found.groups("")
        whole = parsedate_to_datetime(f"{day} {month} {year} {clock}{offset.replace('-0000', '+0000')}")
        return whole + timedelta(seconds=float(fraction or 0))
    if found := _CTIME.fullmatch(text):
        month, day, clock, fraction, utc, year = found.groups("")
        whole = parsedate_to_datetime(f"{day} {month} {year} {clock}{utc}")
        return whole + timedelta(seconds=float(fraction or 0))
    if _MAIL.fullmatch(text):
        return parsedate_to_datetime(text.replace("-0000", "+0000"))
    if found := _DOTNET.fullmatch(text):
        return _from_epoch(int(found[1]))
    return datetime.fromisoformat(text) if text[8:9] in ("T", "") else None
