"""Logs, spans and metrics as Vector's HTTP sink sends them, under its `json` or `native_json` codec."""

from datetime import datetime
from typing import Any

import msgspec

from spikeline.severity import Severity
from spikeline.sources.items import Shaper
from spikeline.sources.items.fields import Fields
from spikeline.sources.items.instants import read_instant
from spikeline.store.log import NewEvent

METRIC_KINDS = (
    "counter",
    "gauge",
    "set",
    "distribution",
    "aggregated_histogram",
    "aggregated_summary",
    "sketch",
)

_NATIVE_TYPES = {"log": "log", "metric": "metric", "trace": "span"}
_OWN = ("name", "namespace", "kind", "spans", "span_id", "start_time_unix_nano", "start", "status", "error")

_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_fields = Fields([*_OWN, *METRIC_KINDS])
_read_own, _read_kinds = _fields.tuple_reader(_OWN), _fields.tuple_reader(METRIC_KINDS)


def unwrapped(item: str) -> tuple[str | None, str]:
    """The type that the native codec's wrapper names, if there is one, and the event itself."""
    members = _members(item)
    if len(members) == 1:
        [(name, inner)] = members.items()
        if name in _NATIVE_TYPES and (event := str(inner, "utf-8")).startswith("{"):
            return _NATIVE_TYPES[name], event
    return None, item


def event_of(item: str, shaper: Shaper, arrival: datetime) -> NewEvent:
    declared, item = unwrapped(item)
    row = _fields.decode(item)
    name, namespace, kind, spans, span_id, start_nanos, start, status, error = _read_own(row)
    if declared != "log" and kind in ("absolute", "incremental"):
        for metric_kind, measure in zip(METRIC_KINDS, _read_kinds(row), strict=True):
            if isinstance(measure, dict):
                full_name = f"{namespace}.{name}" if namespace else name
                return shaper.event(
                    item, arrival, type="metric", text=f"{full_name} {_gist(metric_kind, measure)}"
                )
    # Datadog's traces come whole, as a list of spans.
    parts = [span for span in spans if isinstance(span, dict)] if isinstance(spans, list) else []
    if declared == "span" or (declared is None and (parts or (span_id and (start_nanos or start)))):
        first = parts[0] if parts else {}
        code = status.get("code") if isinstance(status, dict) else None
        failed = error or code in (2, "STATUS_CODE_ERROR") or any(span.get("error") for span in parts)
        return shaper.event(
            item,
            arrival,
            type="span",
            time=read_instant(start_nanos or start or first.get("start")),
            severity=Severity.ERROR if failed else None,
            text=str(name or first.get("name") or "") or None,
        )
    return shaper.event(item, arrival, type="log")


def _gist(kind: str, measure: dict[str, Any]) -> str:
    numbers = [f"{name}={measure[name]}" for name in ("value", "count", "sum") if name in measure]
    return " ".join(numbers) or kind
