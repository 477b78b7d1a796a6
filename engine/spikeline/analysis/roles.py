"""What each source is to an investigation: logs, rows, alerts or metrics."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from spikeline.postgres import Connection
from spikeline.timeline.profile import Stream, load_streams, within
from spikeline.timeline.selection import union

Role = Literal["logs", "rows", "alerts", "metrics"]

_CONNECTOR_ROLES: dict[str, Role] = {"postgres": "rows", "alertmanager": "alerts", "prometheus": "metrics"}
_BOOKKEEPING_OPTIONS = (
    *("count_field", "error_count_field", "severity_field"),
    *("event_time_field", "time_column", "cursor_column"),
)


@dataclass(frozen=True)
class Source:
    stream: Stream
    role: Role
    bookkeeping: frozenset[str]
    """The fields that give an event's time, severity or counts."""
    cursor: str | None
    """The column that a table is followed by."""
    event_bytes: float
    first_time: datetime
    mixes_in_metrics: bool


async def load_sources(connection: Connection) -> dict[str, Source]:
    """Every source that has events, by name."""
    streams = {stream.id: stream for stream in await load_streams(connection) if stream.segments}
    if not streams:
        return {}
    probes = [
        f"SELECT source_id, op, time FROM spikeline.events WHERE {within([stream])} ORDER BY time LIMIT 1"
        for stream in streams.values()
    ]
    rows = await connection.fetch(
        f"""
        SELECT id, spec -> 'config' AS config, op, time, bytes::float / greatest(last_seq, 1) AS event_bytes
        FROM ({union(probes)}) AS probes JOIN spikeline.logs USING (source_id) JOIN spikeline.jobs ON id = source_id
        ORDER BY name
        """
    )
    sources = {}
    for row in rows:
        stream, config = streams[row["id"]], row["config"] or {}
        pushed: Role = "rows" if row["op"] or stream.profile.shape.columns else "logs"
        fields = frozenset(config[option] for option in _BOOKKEEPING_OPTIONS if config.get(option))
        role = _CONNECTOR_ROLES.get(stream.connector, pushed)
        mixed = stream.connector == "otlp" or config.get("format") == "vector"
        sources[stream.name] = Source(
            stream, role, fields, config.get("cursor_column"), row["event_bytes"], row["time"], mixed
        )
    return sources
