"""Requests about triggers, and their replies."""

from typing import Any, Literal

from pydantic import Field

from spikeline.core.models import Name, Options, Reply
from spikeline.runtime.health import State


class TriggerDeclaration(Options):
    name: Name
    """A short name for the trigger, such as `checkout-errors`."""
    config: dict[str, Any]
    """The trigger's options."""


class TriggerCommand(Options):
    action: Literal["test", "create", "update", "list", "status", "pause", "resume", "delete", "firings"]
    name: Name | None = None
    """The trigger. Optional for `list`, `test` and `firings`."""
    config: dict[str, Any] = Field(default={})
    """For `update`, only the options to change. null restores a default."""
    cursor: str | None = None
    """`next_cursor` of the last reply."""


class Notice(Reply):
    """What a firing says, on the timeline and to receivers."""

    id: str
    """The same in every attempt to deliver it."""
    trigger: str
    time: str
    text: str
    condition: str
    key: str | None = None
    group: dict[str, str | None] | None = None
    value: float | None = None
    expected: float | None = None
    """For a spike: the errors that a window usually holds."""
    late: bool | None = None
    """Set if its events could not be judged in time, as after a sleep. It held in the window up to `window_end`."""
    window_end: str | None = None
    investigate: dict[str, Any] | None = None
    """The arguments of investigate_spike that explain it."""
    others: int | None = None
    """Set on the one firing that stands for the groups past the limit."""
    description: str | None = None


class DeliveryStatus(Reply):
    receiver: str
    state: Literal["pending", "delivered", "failed"]
    attempts: int
    last_error: str | None = None


class Firing(Notice):
    deliveries: list[DeliveryStatus] = []
    investigation: dict[str, Any] | None = None
    """Its `summary`, or an `error`. Receivers get all of it."""


class TriggerStatus(Reply):
    name: str
    state: State
    condition: str
    firings: int
    last_fired: str | None
    pending: int
    """Deliveries still to make."""
    failed: int
    """Deliveries that were given up."""
    last_error: str | None
    warning: str | None = None
    retry_in_seconds: float | None = None
    config: dict[str, Any] | None = None


class TriggerReply(Reply):
    trigger: TriggerStatus | None = None
    triggers: list[TriggerStatus] | None = None
    firings: list[Firing] | None = None
    warnings: list[str] | None = None
    notes: list[str] | None = None
    next_cursor: str | None = None
