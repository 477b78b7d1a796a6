"""What a job is, and what needs no database to tell of it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple
from uuid import UUID

Kind = Literal["source", "sink", "trigger", "upkeep", "group"]
FIRINGS_SOURCE = "spikeline.triggers"
"""The source that holds the triggers' firings. It is stored as deleted, so that it can only be read."""
MAX_JOBS_NAMED = 20
MEMBER_SEPARATOR = "__"
"""A member of the group `shop` has a name such as `shop__orders`."""
COLUMNS = "id, uid, kind, name, spec, facts, inputs, paused, deleted, revision, created_at, group_uid"


@dataclass(frozen=True)
class Job:
    id: int
    uid: UUID
    kind: Kind
    name: str
    spec: dict[str, Any]
    facts: dict[str, Any]
    inputs: list[str]
    paused: bool
    deleted: bool
    revision: int
    created_at: datetime
    group_uid: UUID | None = None


@dataclass(frozen=True)
class Draft:
    """A checked declaration that is ready to save."""

    kind: Kind
    name: str
    spec: dict[str, Any]
    facts: dict[str, Any] = field(default_factory=dict)
    inputs: Sequence[str] = ()
    skips_history: bool = False
    """Whether a new follower starts at the end of its inputs."""
    warnings: Sequence[str] = ()
    group_uid: UUID | None = None
    members: Sequence["Draft"] = ()
    """Jobs to save with it, as its members. Its other members stay as they are."""
    incidental_options: Sequence[str] = ()
    """The options of its config that can change without moving `active_since`."""


class Placement(NamedTuple):
    """What the supervisor reads of every job, at each heartbeat."""

    id: int
    kind: Kind
    revision: int
    should_run: bool
    worker: str | None
    """The holder of its lease."""
    last_seq: int
    """The end of its log, if it is a source."""
    group_id: int | None
    """The running group whose worker must run it too, since they share a replication slot and connections."""


def matches(name: str, patterns: Sequence[str]) -> bool:
    """A group's name also selects its members."""
    group = name.partition(MEMBER_SEPARATOR)[0]
    return any(fnmatchcase(name, pattern) or pattern == group for pattern in patterns)


def in_full(pattern: str, names: Collection[str]) -> str:
    """`orders` stands for `shop__orders`, if no source has that name and only one table does."""
    members = [name for name in names if name.partition(MEMBER_SEPARATOR)[2] == pattern]
    is_short = len(members) == 1 and not any(matches(name, [pattern]) for name in names)
    return members[0] if is_short else pattern


def is_mirrored(job: Job | Draft) -> bool:
    """Whether it is a source whose rows go straight to its sinks."""
    return job.kind == "source" and job.spec.get("config", {}).get("timeline") is False


def listed(some: Sequence[Job]) -> str:
    """Jobs as a phrase: "the sink 'copy', the trigger 'alarm'"."""
    rest = len(some) - MAX_JOBS_NAMED
    named = ", ".join(f"the {job.kind} '{job.name}'" for job in some[:MAX_JOBS_NAMED])
    return f"{named} and {rest:,} more" if rest > 0 else named


def merged(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """An update names only what changes, and null restores a default (JSON Merge Patch, RFC 7396)."""
    result = dict(config)
    for name, value in changes.items():
        if value is None:
            result.pop(name, None)
        elif isinstance(value, dict) and isinstance(result.get(name), dict):
            result[name] = merged(result[name], value)
        else:
            result[name] = value
    return result
