"""A sink's config."""

import re
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from spikeline.core.models import Names, Options
from spikeline.core.times import refuse_months
from spikeline.postgres import TlsOptions
from spikeline.secrets import SecretAddress
from spikeline.sinks.aliases import resolve_aliases
from spikeline.timeline.filter import Where

MEMORY_BUFFER_EVENTS = 500
MAX_BATCH_BYTES = 250_000_000
MAX_POOL_SIZE = 1000
MAX_SECONDS = 86_400
MAX_TEMPLATE_CHARACTERS = 20_000
MAX_TTL = timedelta(days=36_500)

_OF_ONE_TABLE = ("table", "hypertable", "keys", "time_column", "partition_key", "sql_template")

OnConflict = Literal["update", "ignore", "newer"]

_TTL = re.compile(r"(\d{1,9}) ?(?:(?P<minutes>m|mins?|minutes?)|(?P<hours>h|hrs?|hours?)|(?P<days>d|days?))")


def split_ttl(text: str) -> tuple[timedelta, timedelta]:
    """A TTL's length, and one of the unit that it is written in."""
    match = _TTL.fullmatch(text.strip().lower())
    if not match or not match.lastgroup:
        raise ValueError("give a whole number of minutes, hours or days, such as '36 hours' or '14d'")
    unit = timedelta(**{match.lastgroup: 1})
    if not 0 < int(match[1]) <= MAX_TTL / unit:
        raise ValueError("a ttl must be above zero and at most 100 years")
    return int(match[1]) * unit, unit


def _checked_ttl(text: str, info: ValidationInfo) -> str:
    refuse_months(text, info)
    split_ttl(text)
    return text


def _lower_case(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _checked_concurrency(value: object) -> object:
    value = _lower_case(value)
    if value in ("adaptive", "none"):
        return value
    if not re.fullmatch(r"[1-9]\d{0,5}", str(value)):
        raise ValueError("give 'adaptive', 'none' or a whole number above zero")
    return int(str(value))


Count = Annotated[int, Field(gt=0, lt=2**63)]
Seconds = Annotated[float, Field(gt=0, le=MAX_SECONDS)]
ColumnName = Annotated[str, Field(min_length=1, max_length=63)]
TableName = Annotated[str, Field(min_length=1, max_length=300)]


class BatchOptions(Options):
    max_bytes: int = Field(10_000_000, gt=0, le=MAX_BATCH_BYTES)
    """The size at which a batch is full. Also `max_buffer_size_bytes`."""
    max_events: Count | None = None
    """The number of events at which a batch is full. Also `batch_size` and `max_records_in_buffer`."""
    timeout_secs: float = Field(1, ge=0, le=MAX_SECONDS)
    """The age at which a part-filled batch goes. Also `batch_timeout_ms`, in milliseconds."""


class BufferOptions(Options):
    type: Literal["disk", "memory"] = "disk"
    """The backlog is in the store with either. `memory` only makes `max_events` default to 500."""
    max_size: Count | None = None
    """The most bytes that may wait. Default: no bound."""
    max_events: Count | None = None
    """The most events that may wait. Default: no bound."""
    when_full: Literal["block", "drop_newest"] = "block"
    """`block` pauses the inputs. `drop_newest` skips what arrives, for this sink only, and counts it."""

    @property
    def event_limit(self) -> int | None:
        return self.max_events or (MEMORY_BUFFER_EVENTS if self.type == "memory" else None)


class AdaptiveOptions(Options):
    initial_concurrency: Count = 1
    """The limit to start from."""
    max_concurrency_limit: Count = 200
    """The limit never rises above this, or above `pool_size`."""
    decrease_ratio: float = Field(0.9, gt=0, lt=1)
    """What the limit is multiplied by after a retryable failure or a slow round trip."""
    ewma_alpha: float = Field(0.4, gt=0, lt=1)
    """The weight of the newest round trip in the moving mean."""
    rtt_deviation_scale: float = Field(2.5, ge=0, allow_inf_nan=False)
    """How many deviations above the mean make a round trip slow."""


class RequestOptions(Options):
    concurrency: Annotated[Literal["adaptive", "none"] | int, BeforeValidator(_checked_concurrency)] = (
        "adaptive"
    )
    """How many batches are written at once, never above `pool_size`. They commit in order."""
    adaptive_concurrency: AdaptiveOptions = Field(default_factory=AdaptiveOptions)
    retry_attempts: int | None = Field(None, ge=0)
    """Retries in a row before the sink stops, with its backlog kept. Default: no limit."""
    retry_initial_backoff_secs: Seconds = 1
    """The first wait. Later ones follow the Fibonacci sequence."""
    retry_max_duration_secs: Seconds = 30
    """The longest wait."""
    retry_jitter_mode: Annotated[Literal["full", "none"], BeforeValidator(_lower_case)] = "full"
    """`full` waits a random part of each wait."""
    timeout_secs: Seconds = 60
    """How long writing one batch may take."""


class SinkOptions(TlsOptions):
    model_config = ConfigDict(serialize_by_alias=True)

    endpoint: SecretAddress
    """A postgresql:// URL or secret:NAME. Also `uri` and `connection_url`. In a catalog, `env` builds it from
    POSTGRES_HOST, POSTGRES_PORT, POSTGRES_DATABASE, POSTGRES_USERNAME and POSTGRES_PASSWORD."""
    table: TableName | None = None
    """The table, with or without a schema, in its exact letter case. It is created if it does not exist."""
    hypertable: TableName | None = None
    """In place of `table`: a new table becomes a TimescaleDB hypertable."""
    schema_name: ColumnName | None = Field(None, alias="schema")
    """In place of `table`: each input gets a table of its own in this schema, named as the source's table is."""
    inputs: Names = Field(min_length=1, max_length=1000)
    """The sources whose events are delivered. `*` and `?` also match sources that are created later."""
    where: Where = {}
    """Delivers only the events that match, as in query_timeline. A keyed row that stops matching is removed."""
    start: Literal["earliest", "latest"] = "earliest"
    """Whether to deliver the events that an input already holds."""
    keys: Names | None = Field(None, max_length=32)
    """The columns that identify a row. Default: the table's primary key, or for a new table the source's."""
    on_conflict: OnConflict | None = None
    """What a row does to a stored one with its keys. `newer` overwrites only if `time_column` is later."""
    on_conflict_do_nothing: bool = False
    """Means `on_conflict: ignore`. Explicit updates still apply."""
    on_missing_rows: Literal["refill", "ignore"] = "refill"
    """`refill` fills an emptied table again, and reports deleted or edited rows. `ignore` suits one that you prune."""
    on_source_delete: Literal["delete", "keep", "delete_any"] | None = None
    """`keep` suits an archive. `delete_any` lets a mirror delete any row that its source lacks, whoever wrote it.
    Default: the last setting, or `delete`, with [exceptions](sinks.md#deletes)."""
    table_type: Annotated[Literal["state", "stream"], BeforeValidator(_lower_case)] | None = None
    """`state` makes `on_conflict` default to `newer`, and `stream` to `ignore`. Otherwise it is `update`."""
    time_column: ColumnName | None = None
    """Decides which row is newer, and is a hypertable's time. Default: the source's, else `time`."""
    partition_key: ColumnName | None = None
    """The timestamp column to partition by. `keys` must include it. Default: `time_column`."""
    ttl: Annotated[str, AfterValidator(_checked_ttl)] | None = None
    """In minutes, hours or days. Partitions a table that the sink creates, and drops what has expired."""
    partition_ttl_divisor: int = Field(100, gt=0, le=1_000_000)
    """About how many partitions cover the TTL."""
    partition_premake: int = Field(4, ge=0, le=1000)
    """How many partitions are kept ready ahead of the present one."""
    sql_template: str | None = Field(None, min_length=1, max_length=MAX_TEMPLATE_CHARACTERS)
    """One INSERT into the table, using $1 time, $2 device id, $3 topic and $4 the payload as jsonb."""
    delivery: Literal["exactly_once", "at_least_once"] = "exactly_once"
    """`at_least_once` keeps no ledger in the target database, so a crash may repeat a batch."""
    batch: BatchOptions = Field(default_factory=BatchOptions)
    buffer: BufferOptions = Field(default_factory=BufferOptions)
    pool_size: int = Field(5, gt=0, le=MAX_POOL_SIZE)
    """The most connections. Sinks with the same endpoint and size share one pool."""
    request: RequestOptions = Field(default_factory=RequestOptions)

    @model_validator(mode="before")
    @classmethod
    def _accept_aliases(cls, values: Any) -> Any:
        return resolve_aliases(values) if isinstance(values, dict) else values

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.table or self.hypertable or self.schema_name):
            raise ValueError("table is required, or schema to give each input a table of its own")
        if self.schema_name and (given := [name for name in _OF_ONE_TABLE if getattr(self, name)]):
            raise ValueError(
                f"{given[0]} is for one table, so leave it out with schema. A table may be schema.name"
            )
        if self.table and self.hypertable and self.table != self.hypertable:
            raise ValueError("give table or hypertable, not both")
        if self.on_conflict_do_nothing and self.on_conflict not in (None, "ignore"):
            raise ValueError("on_conflict_do_nothing contradicts on_conflict. Keep one")
        if self.sql_template and (self.on_conflict or self.on_conflict_do_nothing):
            raise ValueError(
                "with sql_template, write ON CONFLICT in the template, and leave on_conflict out"
            )
        if self.keys and len(set(self.keys)) < len(self.keys):
            raise ValueError("keys names a column twice")
        return self

    @property
    def table_name(self) -> str:
        return self.table or self.hypertable or f"{self.schema_name}.*"

    @property
    def is_history(self) -> bool:
        """Whether the table is meant to outlast the source's rows."""
        return bool(self.ttl or self.hypertable) or self.conflict_rule == "ignore"

    @property
    def may_move_rows(self) -> bool:
        """Whether a row with a new partition key may replace the stored one, and is not another row."""
        return not self.keys and self.table_type != "stream" and self.conflict_rule != "ignore"

    @property
    def conflict_rule(self) -> OnConflict:
        if self.on_conflict:
            return self.on_conflict
        if self.on_conflict_do_nothing or self.table_type == "stream":
            return "ignore"
        return "newer" if self.table_type == "state" else "update"
