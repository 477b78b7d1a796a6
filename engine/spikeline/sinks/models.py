"""Requests about sinks, and their replies."""

from typing import Any, Literal

from pydantic import Field

from spikeline.core.models import Name, Options, Reply
from spikeline.runtime.health import State

Request = Literal["resync", "accept"]
"""What a user can ask about an incomplete table: to fill it again, or to take it as it is."""


class SinkDeclaration(Options):
    name: Name
    """A short name for the sink, such as `warehouse`."""
    config: dict[str, Any]


class SinkCommand(Options):
    action: Literal[
        "test",
        "create",
        "update",
        "list",
        "status",
        "pause",
        "resume",
        "delete",
        "dead_letters",
        "replay",
        "resync",
        "accept",
    ]
    name: Name | None = None
    """The sink. Needed for every action but `test` and `list`."""
    config: dict[str, Any] = Field(default={})
    """For `test` and `create`. For `update`: the options to change, where null restores a default."""
    cursor: str | None = None
    """`next_cursor` of the last reply."""


class SinkMetrics(Reply):
    buffer_byte_size: int = 0
    buffer_events: int = 0
    buffer_discarded_events_total: int = 0
    component_errors_total: int = 0
    component_discarded_events_total: int = 0
    component_received_events_total: int = 0
    component_sent_events_total: int = 0
    component_sent_bytes_total: int = 0


class SinkStatus(Reply):
    name: str
    state: State | Literal["tested"]
    sent: int = 0
    backlog: int = 0
    dead_letters: int = 0
    discarded: int = 0
    """Skipped by a full buffer, or given up at replay because a later change had been delivered."""
    last_error: str | None
    warning: str | None = None
    retry_in_seconds: float | None = None
    table: str
    inputs: list[str]
    """The sources that match now."""
    metrics: SinkMetrics = Field(default_factory=SinkMetrics)
    unmapped_fields: dict[str, int] | None = None
    """Fields that have no column, and how many events held each."""
    withheld_columns: list[str] | None = None
    """Those of its inputs that are named like credentials, and are not read."""
    withheld_note: str | None = None
    guarantee: str | None = None
    on_source_delete: Literal["delete", "keep", "mixed"] | None = None
    table_check: str | None = None
    """What is checked of the table: `rows and values`, `rows` (with any exceptions), `count`, `emptiness` or `none`."""
    last_refill: str | None = None
    """When and why the table was last filled again."""
    concurrency: int | None = None
    upkeep_error: str | None = None
    """Why partitions could not be made or dropped, or a new table's index built. Rows go on meanwhile."""
    tables: int | None = None
    """For a sink with `schema`: how many it delivers. Its figures are their sums."""
    not_ok: list[dict[str, Any]] | None = None
    """Its first members that are not `ok`, or have dead letters. Each is a sink, with a status of its own."""
    config: dict[str, Any] | None = None


class DeadLetter(Reply):
    source: str
    reason: str
    failed_at: str
    payload: Any
    op: str | None = None
    superseded: bool
    """A later change to its key has been delivered, so `replay` drops it."""
    cut: str | None = None


class SinkReply(Reply):
    sink: SinkStatus | None = None
    sinks: list[SinkStatus] | None = None
    dead_letters: list[DeadLetter] | None = None
    ddl: list[str] | None = None
    """What setting the sink up runs in the target database."""
    mapping: dict[str, str] | None = None
    """What fills each column. With `schema`: the table of each input."""
    keys: list[str] | None = None
    on_conflict: str | None = None
    ledger: str | None = None
    """The table in the target database that holds the sink's position."""
    warnings: list[str] | None = None
    notes: list[str] | None = None
    next_cursor: str | None = None
