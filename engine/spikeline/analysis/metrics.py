"""Reads metrics as levels over time: a gauge as it is, a counter as its rate, and a histogram as its mean."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Literal

import msgspec
import numpy as np

from spikeline.analysis.arrays import Floats
from spikeline.analysis.conventions import identifies_something, service_sql
from spikeline.analysis.periods import Grid, Period
from spikeline.core.models import as_text
from spikeline.store.columnar.sql import first_of
from spikeline.timeline import metrics
from spikeline.timeline.fields import flatten
from spikeline.timeline.relation import Relation
from spikeline.timeline.scope import Selection

MAX_SERIES = 5_000
"""For each source."""
MAX_ATTRIBUTES = 8

# These say what a metric is, and so are the same in all of its series.
_DESCRIPTIVE = {"name", "__name__", "kind", "unit", "description", "temporality", "monotonic", "scope"}


@dataclass(frozen=True)
class Series:
    source: str
    name: str
    service: str
    attributes: dict[str, str]
    """The fields that tell it from the metric's other series, under the names that `where` takes."""
    reading: Literal["level", "rate", "mean"]
    """A rate is per second."""
    identity: dict[str, str]
    """The condition on the metric's name, as `where` takes it."""

    @property
    def measure(self) -> str:
        """What query_timeline measures it by. Prometheus stores no mean, so a derived one is the rate of its sum."""
        measures = {"level": "avg(value)", "rate": "rate(value)", "mean": f"avg({self.name})"}
        return measures[self.reading if self.name in self.identity.values() else "rate"]


@dataclass(frozen=True)
class Metrics:
    series: list[Series]
    levels: Floats
    """A row for each series and a column for each bucket, with NaN where it has no point."""
    grid: Grid
    is_complete: bool = True

    def within(self, *periods: Period) -> "Metrics":
        """With no points in the buckets that touch none of the periods."""
        levels = np.full_like(self.levels, np.nan)
        for buckets in map(self.grid.buckets, periods):
            levels[:, buckets] = self.levels[:, buckets]
        return replace(self, levels=levels)

    def telling_attributes(self, series: Series) -> dict[str, str]:
        """As few as tell the series from the others of its metric and service."""
        own, telling = (series.source, series.identity, series.service), dict[str, str]()
        others = [each for each in self.series if (each.source, each.identity, each.service) == own]
        for name, value in series.attributes.items():
            alike = [each for each in others if each.attributes.get(name) == value]
            if len(alike) < len(others) and len(telling) < MAX_ATTRIBUTES:
                telling[name], others = value, alike
        return telling


async def read_metrics(selection: Selection, grid: Grid) -> Metrics:
    """The selection's own time range is ignored. Points before the grid give counters their first increase."""
    series, levels, is_complete = [], [], True
    for relation in selection.relations:
        if not relation.max_events or not metrics.may_have_metrics(relation.stream):
            continue
        own = replace(selection, since=None, until=grid.until, source_ids=[relation.stream.id])
        rows = await selection.snapshot.fetch(_levels_sql(own, relation, grid))
        is_complete &= len(rows) <= MAX_SERIES
        for name, service, reading, payload, buckets, values in rows[:MAX_SERIES]:
            series.append(_series(relation, name, service, reading, payload))
            levels.append(np.full(grid.size, np.nan))
            levels[-1][buckets] = values
    read = Metrics(series, np.reshape(levels, (len(series), grid.size)), grid, is_complete)
    return _with_means(_with_leading_zeros(read))


def _levels_sql(selection: Selection, relation: Relation, grid: Grid) -> str:
    def number(fields: tuple[str, ...]) -> str:
        return first_of(map(relation.number, fields), "DOUBLE")

    sums = tuple(name.replace("count", "sum") for name in metrics.COUNT_FIELDS)
    points = selection.union(
        lambda _: (
            f"""
            seq, time, {metrics.series_sql(relation)} AS series, {relation.payload} AS payload,
            {metrics.metric_name_sql(relation)} AS name, {service_sql(relation)} AS service,
            {metrics.is_cumulative_sql(relation)} AS is_cumulative, {metrics.is_delta_sql(relation)} AS is_delta,
            {number((*metrics.VALUE_FIELDS, *sums))} AS value, {number(metrics.COUNT_FIELDS)} AS count
            """
        ),
        metrics.is_metric_sql,
    )

    def increase(column: str) -> str:
        before = f"lag({column}) OVER series"
        restarted = "coalesce(count < lag(count) OVER series, value < lag(value) OVER series)"
        return f"CASE WHEN NOT is_cumulative OR {restarted} THEN {column} ELSE {column} - {before} END"

    return f"""
        WITH points AS MATERIALIZED (
            SELECT * FROM ({points}) WHERE value IS NOT NULL AND NOT ends_with(name, '_bucket')
        ), steps AS (
            SELECT series, {grid.bucket_sql} AS bucket, {increase("value")} AS amount,
                CASE WHEN count IS NOT NULL THEN {increase("count")}
                     WHEN is_cumulative OR is_delta THEN epoch(time - lag(time) OVER series) ELSE 1 END AS per
            FROM points WINDOW series AS (PARTITION BY series ORDER BY time, seq)
        ), levels AS (
            SELECT series, bucket, sum(amount) / sum(per) AS level FROM steps
            WHERE bucket >= 0 AND amount IS NOT NULL AND per > 0 GROUP BY ALL HAVING isfinite(level)
        ), described AS (
            SELECT series, any_value(name) AS name, any_value(service) AS service, any_value(payload) AS payload,
                any_value(CASE WHEN count IS NOT NULL THEN 'mean' WHEN is_cumulative OR is_delta THEN 'rate'
                          ELSE 'level' END) AS reading
            FROM points GROUP BY series
        )
        SELECT name, service, reading, payload, buckets, levels FROM described
        JOIN (SELECT series, list(bucket) AS buckets, list(level) AS levels FROM levels GROUP BY series) USING (series)
        ORDER BY name, service, series LIMIT {MAX_SERIES + 1}
    """


def _series(
    relation: Relation, name: str, service: str, reading: Literal["level", "rate", "mean"], payload: str
) -> Series:
    point = msgspec.json.decode(payload)
    fields = {key: value for key, value in point.items() if key not in {*metrics.POINT_FIELDS, *_DESCRIPTIVE}}
    attributes = {key: as_text(value) for key, value in flatten(fields) if isinstance(value, str | int)}
    named_by = next((key for key in ("__name__", "name") if point.get(key) == name), "type")
    return Series(relation.stream.name, name, service, attributes, reading, {named_by: name})


def _with_leading_zeros(read: Metrics) -> Metrics:
    """A counter such as `requests{code="500"}` has no points until it counts something. Till then, its rate was 0.

    That is known only while the same sender reported the metric's other series: a new pod had no rate at all.
    """
    siblings = defaultdict(list)
    for row, series in enumerate(read.series):
        if series.reading == "rate":
            named = series.attributes.items()
            sender = (
                each for each in named if identifies_something(each[0]) or each[0].startswith("resource")
            )
            siblings[series.source, series.name, series.service, frozenset(sender)].append(row)
    for rows in (each for each in siblings.values() if len(each) > 1):
        known = np.isfinite(read.levels[rows])
        is_early = (np.cumsum(known, axis=1) == 0) & known.any(axis=0)
        read.levels[rows] = np.where(is_early, 0, read.levels[rows])
    return read


def _with_means(read: Metrics) -> Metrics:
    """Prometheus stores a histogram as several counters. Its `_sum` becomes the mean, as OTLP's histograms are."""

    def identity(series: Series, suffix: str) -> tuple[object, ...]:
        return series.source, series.name.removesuffix(suffix), *sorted(series.attributes.items())

    counts = {identity(s, "_count"): row for row, s in enumerate(read.series) if s.name.endswith("_count")}
    for row, series in enumerate(read.series):
        count_row = counts.get(identity(series, "_sum")) if series.name.endswith("_sum") else None
        if count_row is not None:
            observed = read.levels[count_row]
            read.levels[row] /= np.where(observed > 0, observed, np.nan)
            read.series[row] = replace(series, name=series.name.removesuffix("_sum"), reading="mean")
    return read
