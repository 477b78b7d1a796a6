"""The bodies that OTLP answers with. Each has two fields, so they are written here and protobuf is not loaded."""

from collections.abc import Sequence

import msgspec

from spikeline.sources.otlp.encoding import PROTOBUF

_REJECTED_FIELDS = {"logs": "rejectedLogRecords", "spans": "rejectedSpans", "metrics": "rejectedDataPoints"}
# From google.rpc.Code. Any other failure is INTERNAL.
_RPC_CODES = {400: 3, 401: 16, 404: 5, 405: 12, 413: 8, 415: 3, 429: 8, 503: 14}


def success(media_type: str, signal: str, rejected: Sequence[str]) -> bytes:
    if not rejected:
        return b"" if media_type == PROTOBUF else b"{}"
    message = " ".join(dict.fromkeys(rejected))
    if media_type == PROTOBUF:
        partial = _number_and_text(len(rejected), message)
        return b"\x0a" + _varint(len(partial)) + partial
    return msgspec.json.encode(
        {"partialSuccess": {_REJECTED_FIELDS[signal]: str(len(rejected)), "errorMessage": message}}
    )


def failure(media_type: str, http_status: int, message: str) -> bytes:
    """A google.rpc.Status."""
    code = _RPC_CODES.get(http_status, 13)
    if media_type == PROTOBUF:
        return _number_and_text(code, message)
    return msgspec.json.encode({"code": code, "message": message})


def _number_and_text(number: int, text: str) -> bytes:
    """A message whose field 1 is an integer and field 2 a string."""
    encoded = text.encode()
    return b"\x08" + _varint(number) + b"\x12" + _varint(len(encoded)) + encoded


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
