"""Keeps secrets out of errors and logs, and works out the spellings under which a secret is masked."""

import base64
import json
import logging
import re
import traceback
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus, unquote, urlsplit

from pydantic import ValidationError

from spikeline.core.errors import InvalidInput, SpikelineError
from spikeline.core.masking import MASK, known
from spikeline.core.masking.text import mask_forms
from spikeline.secrets.dsn import is_dsn, split_dsn, unwrap

MAX_EXPLANATION_CHARACTERS = 2_000

_MIN_MASKED_LENGTH = 4  # Anything shorter turns up in every text.
_MIN_REFUSED_LENGTH = 20

# Masking these everywhere would garble messages, and the gaps would spell out the password.
# They are masked where they stand as a password.
_ORDINARY_WORDS = {
    "postgres",
    "postgresql",
    "password",
    "secret",
    "admin",
    "root",
    "user",
    "test",
    "pass",
    "token",
    "spikeline",
    "database",
    "localhost",
    "example",
    "default",
    "demo",
    "true",
    "false",
    "null",
    "none",
}

_WORD_OR_DATE = re.compile(r"[A-Z]?[a-z_-]{1,15}|\d{4}-\d\d-\d\d(?:T.*)?")

_SHAPES = (
    # Pydantic quotes what it refuses, cut short where no other mask would match it.
    re.compile(r"(\binput_value=).{1,256}(?=, input_type=)"),
    # The exception is the form that errors tell users to follow.
    re.compile(r"(://(?!USER:PASSWORD@HOST:)[^\s:/]{0,256}:)\S{1,4096}(?=@)"),
    re.compile(r"((?:password|passwd|pwd) ?= ?)(?:'(?:[^'\\]|\\.){0,4096}'|\S+)", re.IGNORECASE),
)

_SURE_SHAPES = (
    re.compile(r"\w://[\w.%@-]{0,256}:(?!\d+/)[^\n]{1,4096}@[\w\[]"),
    re.compile(r"(?:postgres(?:ql)?://|\b(?:host|user|dbname) ?=)[^\n]{0,1024}\bpassword ?="),
    re.compile(r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY"),
)


def remember(value: str, user: str = "", *, in_use: bool = True) -> None:
    """Has a secret masked from now on. With `user`, so is the pair's Basic authorization."""
    # An API can echo only what it was sent. Anything else in its reply is data, and is stored as it came.
    known.add(_forms(value, user), may_echo=in_use and not is_dsn(value))


def redact(text: str) -> str:
    """Masks an error or a log line. It is stricter than `mask_text`: short secrets and doubtful forms go too."""
    text = known.mask_values(text, known.everything())
    for shape in _SHAPES:
        text = shape.sub(rf"\1{MASK}", text)
    return mask_forms(text)


def holds_secret(text: str) -> bool:
    """Whether the text has an address with a password, a private key, or a long secret of Spikeline's own."""
    if any(shape.search(text) for shape in _SURE_SHAPES):
        return True
    return len(text) >= _MIN_REFUSED_LENGTH and any(
        len(form) >= _MIN_REFUSED_LENGTH and form in text for form in known.everything()
    )


def redact_bytes(data: bytes, shown: str = "") -> bytes:
    """Masks the credentials that an API's reply echoes, before it is stored. The rest is the user's data.

    Values in `shown` were declared to be no secrets, and are kept.
    """
    echoed = [form for form in known.echoable() if _bytes(form) in data and form not in shown]
    for form in sorted(echoed, key=len, reverse=True):
        # Digits may stand as a JSON number, which has to stay one.
        data = re.sub(_bytes(known.pattern_of(form)), b"0" if form.isdigit() else MASK.encode(), data)
    return data


def explain(error: BaseException) -> str:
    """One redacted line that tells a user what went wrong."""
    line = " ".join(redact(_describe(error)).split())
    return line if len(line) <= MAX_EXPLANATION_CHARACTERS else line[: MAX_EXPLANATION_CHARACTERS - 1] + "…"


def install_log_redaction() -> None:
    """Makes every log record pass through `redact`, whichever logger and handler it meets."""
    logging.setLogRecordFactory(_redacted_record)


def _redacted_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
    record = logging.LogRecord(*args, **kwargs)
    if isinstance(record.args, tuple):
        # Some formatters, such as uvicorn's, need the arguments apart.
        record.args = tuple(redact(item) if isinstance(item, str) else item for item in record.args)
    try:
        message = record.getMessage()
    except Exception:
        # Left alone, logging would print the arguments as it reports the bad format.
        message = record.msg = f"{record.msg} {record.args}"
        record.args = None
    if (masked := redact(message)) != message:
        record.msg, record.args = masked, None
    if record.exc_info:
        record.exc_text = redact("".join(traceback.format_exception(*record.exc_info))).rstrip()
        record.exc_info = None
    record.stack_info = record.stack_info and redact(record.stack_info)
    return record


def _describe(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(dict.fromkeys(map(_describe, error.exceptions)))
    if isinstance(error, ValidationError):
        # Its own text quotes the input, cut short where no mask would match it.
        return "; ".join(
            f"{'.'.join(map(str, fault['loc'])) or error.title}: {fault['msg']}" for fault in error.errors()
        )
    message, kind = str(error).strip(), type(error).__name__
    if isinstance(error, SpikelineError) and message:
        return message
    if not message and isinstance(error, TimeoutError):
        return f"{kind}: the operation timed out"
    if not message and error.__cause__:
        message = str(error.__cause__).strip()
    return f"{kind}: {message}" if message else kind


@lru_cache(maxsize=256)  # Each use of a secret has it remembered again.
def _forms(value: str, user: str) -> list[str]:
    return [
        form
        for part in {*_secret_parts(value), *([_basic(user, value)] if user else [])}
        if len(part) >= _MIN_MASKED_LENGTH and part.lower() not in _ORDINARY_WORDS
        for form in _spellings(part)
    ]


def _secret_parts(value: str) -> Iterator[str]:
    value = unwrap(value)
    if is_dsn(value):
        yield from _dsn_parts(value)
    elif value.lower().startswith(("http://", "https://")):
        yield from _url_parts(value)
    elif "-----BEGIN" in value:
        if "PRIVATE KEY" in value:
            yield from re.findall(r"[A-Za-z0-9+/=]{16,}", value)
    else:
        yield value
        if header := re.fullmatch(r"(Bearer|Basic|Token|ApiKey|Bot)\s+(\S+)", value, re.IGNORECASE):
            yield header[2]
            if header[1].lower() == "basic":
                with suppress(ValueError):
                    user, _, password = base64.b64decode(header[2]).decode().partition(":")
                    yield password or user  # Some APIs take their key as the user name.


def _dsn_parts(dsn: str) -> Iterator[str]:
    try:
        settings = split_dsn(dsn, allow_socket=True)
    except InvalidInput:
        yield dsn
        return
    if password := settings.get("password"):
        yield dsn
        # Messages name the user, database and host, so a password equal to one is an ordinary word.
        if password not in (settings.get("user"), settings.get("dbname"), settings["host"]):
            yield password


def _url_parts(url: str) -> Iterator[str]:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.username:
            user, password = unquote(parts.username), unquote(parts.password or "")
            yield from (password or user, _basic(user, password))
        # A webhook's key is some stretch of its path or query that is no plain word or date.
        for piece in re.split("[/&]", f"{parts.path}/{parts.query}"):
            piece = piece.split("=", 1)[-1]
            if len(piece) >= known.MIN_DISTINCTIVE_LENGTH and not _WORD_OR_DATE.fullmatch(piece):
                yield from (piece, unquote(piece))
        if not (parts.username or parts.query or parts.path.strip("/")):
            return
    yield url


def _spellings(part: str) -> set[str]:
    raw, escaped = _bytes(part), json.dumps(part)[1:-1]
    forms = {part, quote(raw), quote(raw, safe=""), quote_plus(raw), repr(part)[1:-1]}
    forms |= {escaped, escaped.replace("/", r"\/"), json.dumps(part, ensure_ascii=False)[1:-1]}
    # Behind a user name of any length, base64 spells the value in one of three ways.
    for offset, mixed in enumerate((0, 2, 3)):
        core = base64.b64encode(bytes(offset) + raw).decode()[mixed : (offset + len(raw)) * 4 // 3]
        if len(core) >= known.MIN_DISTINCTIVE_LENGTH:
            forms.add(core)
    return forms


def _basic(user: str, password: str) -> str:
    return base64.b64encode(_bytes(f"{user}:{password}")).decode()


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
