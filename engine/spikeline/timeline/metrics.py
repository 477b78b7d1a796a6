"""Reads metrics as OTLP, Prometheus and Vector store them.

A cumulative counter reports a running total, so what happened in a range is its increase: each point less the
one before it in its series. A point below the one before follows a restart, and counts in full:

    value     100  110  110    4    9
    increase    0   10    0    4    5
"""

from datetime import timedelta

from spikeline.store.columnar.sql import quote, quote_list
from spikeline.timeline.filter import time_sql
from spikeline.timeline.profile import Stream
from spikeline.timeline.relation import Relation

LOOK_BACK = timedelta(hours=1)
"""How long before a range a series' previous point is looked for."""

VALUE_FIELDS = ("value", "counter.value", "gauge.value")
COUNT_FIELDS = ("count", "histogram.count", "aggregated_histogram.count", "aggregated_summary.count")
CUMULATIVE_FIELDS = (*VALUE_FIELDS, *COUNT_FIELDS, *(name.replace("count", "sum") for name in COUNT_FIELDS))
"""The fields that hold a running total, in a metric that is cumulative."""
POINT_FIELDS = (
    *("timestamp", "start_timestamp", "interval_ms", "exemplars", "value", "count", "sum", "min", "max"),
    *("buckets", "quantiles", "scale", "zero_count", "zero_threshold", "positive", "negative", "histogram"),
    *("counter", "gauge", "set", "distribution", "sketch", "aggregated_histogram", "aggregated_summary"),
)
"""The top-level fields that change from point to point. The others identify the series."""

_START = "start_timestamp"


def may_have_metrics(stream: Stream) -> bool:
    return stream.profile.kind == "metric" or stream.profile.mixes_in_metrics


def varies_within_series(name: str) -> bool:
    return name.removeprefix("payload.").partition(".")[0] in (*POINT_FIELDS, "text", "pattern", "severity")


def may_name_metric(relation: Relation, name: str) -> bool:
    """Whether a measure's argument may be the name of a metric, since it is no label or known field."""
    is_unknown = relation.field_of(name) == name and name not in relation.fields
    return may_have_metrics(relation.stream) and is_unknown and name not in CUMULATIVE_FIELDS


def is_metric_sql(relation: Relation) -> str:
    profile = relation.stream.profile
    return "true" if profile.kind == "metric" else "type = 'metric'" if profile.mixes_in_metrics else "false"


def metric_name_sql(relation: Relation) -> str:
    """A Prometheus expression such as `rate(…)` has no name, and goes by its event's type."""
    if relation.stream.profile.kind == "metric":
        return f"coalesce({relation.text('__name__')}, type)"
    return relation.text("name")


def first_text_sql(relation: Relation, fields: tuple[str, ...]) -> str:
    return f"coalesce({', '.join(map(relation.text, fields))})"


def metric_value_sql(relation: Relation) -> str:
    return f"coalesce({', '.join(map(relation.number, VALUE_FIELDS))})"


def is_cumulative_sql(relation: Relation) -> str:
    """Whether a metric's point holds running totals. Never NULL."""
    text = relation.text
    if relation.stream.profile.kind == "metric":
        name = text("__name__")
        is_counter = f"regexp_matches({name}, '_(total|count|sum|bucket)$') AND NOT contains({name}, ':')"
        return f"(({is_counter}) OR ({name} IS NOT NULL AND {text('histogram.count')} IS NOT NULL)) IS TRUE"
    otlp = f"{text('temporality')} = 'cumulative' AND {text('monotonic')} IS DISTINCT FROM 'false'"
    totals = first_text_sql(relation, ("counter.value", *COUNT_FIELDS[2:]))
    vector = f"{text('kind')} = 'absolute' AND {totals} IS NOT NULL"
    return f"(({otlp}) OR {text('kind')} = 'summary' OR ({vector})) IS TRUE"


def is_delta_sql(relation: Relation) -> str:
    """Whether a metric's point is already an increase."""
    return f"({relation.text('temporality')} = 'delta' OR {relation.text('kind')} = 'incremental') IS TRUE"


def series_sql(relation: Relation) -> str:
    """A number that is equal for the points of one series, in whatever order their attributes come."""
    removal = quote("{" + ",".join(f'"{name}":null' for name in POINT_FIELDS) + "}")
    identity = f"hash(type, json_normalize(json_merge_patch({relation.payload}, {removal})))"
    return f"CASE WHEN {is_metric_sql(relation)} THEN {identity} END"


def names_metric_sql(relation: Relation, name: str) -> str:
    """A Prometheus histogram's name also stands for its `_bucket` series."""
    names = quote_list([name, f"{name}_bucket"])
    return f"({is_metric_sql(relation)} AND list_contains({names}, {metric_name_sql(relation)}))"


def previous_sql(value: str, series: str) -> str:
    return f"lag({value} IGNORE NULLS) OVER (PARTITION BY {series} ORDER BY time, seq)"


def starts_from_zero_sql(relation: Relation, value: str, series: str) -> str:
    """Whether all of a running total is new at this point, because its series restarted or has just begun.

    A series that began before the source's first metric in view has counted for an unknown time.
    """
    fell = f"{value} < {previous_sql(value, series)}"
    if _START not in relation.fields:
        return fell
    start = time_sql(relation.text(_START))
    first_seen = f"(SELECT min(time) FROM {relation.table} WHERE {is_metric_sql(relation)})"
    last_seen = f"coalesce({previous_sql('time', series)}, {first_seen})"
    return f"({fell} OR ({start} > {last_seen} AND {start} < time))"


def is_first_point_sql(relation: Relation, value: str, series: str) -> str:
    """Whether a running total has grown for an unknown time, since its series has no earlier point in view."""
    is_new = starts_from_zero_sql(relation, value, series)
    return f"({value} <> 0 AND {previous_sql(value, series)} IS NULL AND ({is_new}) IS NOT TRUE)"


def growth_sql(relation: Relation, value: str, series: str) -> str:
    """A window expression for how much a running total has grown since its series' previous point."""
    before = f"coalesce({previous_sql(value, series)}, {value})"
    return (
        f"CASE WHEN {starts_from_zero_sql(relation, value, series)} THEN {value} ELSE {value} - {before} END"
    )


def amount_sql(relation: Relation, value: str) -> str:
    """What an event adds to a sum: its value, or its increase if the value is a running total."""
    growth = growth_sql(relation, value, series_sql(relation))
    return f"CASE WHEN {is_metric_sql(relation)} AND {is_cumulative_sql(relation)} THEN {growth} ELSE {value} END"
