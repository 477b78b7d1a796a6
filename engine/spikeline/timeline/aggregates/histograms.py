"""Percentiles and means of histogram metrics.

Every format is first turned into buckets of (low, high, observations). As in Prometheus's `histogram_quantile`,
observations are taken to be spread evenly within a bucket. The last one ends at the points' `max`. Without that,
its observations are taken to lie on its lower bound.

A cumulative point adds its own buckets, and takes away those of the point before it. That stays right when
the bounds change in between, as they do when an exponential histogram lowers its scale.
"""

from spikeline.timeline import metrics
from spikeline.timeline.filter import all_of
from spikeline.timeline.relation import Relation
from spikeline.timeline.scope import RelationSql, Selection

_GENERIC_NAMES = ("value", "buckets", "histogram")
_SUM_FIELDS = tuple(name.replace("count", "sum") for name in metrics.COUNT_FIELDS)

_PARSED = """
    from_json(explicit, '[{"upper_limit": "DOUBLE", "count": "DOUBLE"}]') AS explicit,
    from_json(positive, '{"offset": "BIGINT", "counts": ["DOUBLE"]}') AS positive,
    from_json(negative, '{"offset": "BIGINT", "counts": ["DOUBLE"]}') AS negative,
    from_json(native, '[["DOUBLE"]]') AS native,
    from_json(samples, '[{"value": "DOUBLE", "rate": "DOUBLE"}]') AS samples
"""
_BUCKETS = """list_concat(
    list_transform(explicit, lambda item, i: [
        CASE WHEN i = 1 THEN least(0, item.upper_limit) ELSE explicit[i - 1].upper_limit END,
        item.upper_limit, item.count
    ]),
    CASE WHEN isfinite(explicit[-1].upper_limit) THEN [[
        explicit[-1].upper_limit, 'inf', observations - list_sum(list_transform(explicit, lambda item: item.count))
    ]] END,
    list_transform(positive.counts, lambda n, i: [
        pow(base, positive.offset + i - 1), pow(base, positive.offset + i), n
    ]),
    list_transform(negative.counts, lambda n, i: [
        -pow(base, negative.offset + i), -pow(base, negative.offset + i - 1), n
    ]),
    [[0, 0, zeros]],
    list_transform(native, lambda item: item[2:4]),
    list_transform(samples, lambda sample: [sample.value, sample.value, sample.rate])
)"""


def may_be_histogram(relation: Relation, name: str) -> bool:
    is_generic = name in _GENERIC_NAMES and metrics.may_have_metrics(relation.stream)
    return is_generic or metrics.may_name_metric(relation, name)


class Histograms:
    """Queries with a row for each group that has histograms: the group's columns, and `result`."""

    def __init__(self, selection: Selection, name: str, group_sql: RelationSql, group_columns: str) -> None:
        self._selection = selection
        self._name = name
        self._group_sql = group_sql
        self._group = group_columns

    def percentile(self, quantile: float) -> str:
        """Walks the buckets' bounds in order. At each, the running total jumps, or its slope changes.

        `is_capped` says that the result lies in a bucket with no known end.
        """
        group = self._group
        return f"""
            WITH listed AS (
                SELECT *, max(largest) OVER (PARTITION BY {group}) AS top
                FROM (({self._listed_buckets()}) UNION ALL ({self._le_buckets()}))
                WHERE isfinite(low) OR isfinite(high)
            ), buckets AS (
                SELECT {group}, CASE WHEN isinf(low) THEN high ELSE low END AS low,
                    CASE WHEN isinf(high) THEN greatest(low, top) ELSE high END AS high,
                    isinf(high) AND top IS NULL AS is_open, sum(n) AS n
                FROM listed GROUP BY ALL HAVING sum(n) <> 0
            ), bounds AS (
                SELECT {group}, unnest([low, high]) AS bound,
                    unnest([CASE WHEN low = high THEN n ELSE 0 END, 0]) AS jump,
                    unnest(CASE WHEN low = high THEN [0, 0] ELSE [n / (high - low), n / (low - high)] END) AS bend,
                    unnest([CASE WHEN is_open THEN n ELSE 0 END, 0]) AS unbounded
                FROM buckets
            ), slopes AS (
                SELECT {group}, bound, sum(jump) AS jump, sum(unbounded) AS unbounded,
                    sum(sum(bend)) OVER ordered - sum(bend) AS slope,
                    coalesce(bound - lag(bound) OVER ordered, 0) AS width
                FROM bounds GROUP BY {group}, bound WINDOW ordered AS (PARTITION BY {group} ORDER BY bound)
            ), totals AS (
                SELECT *, sum(slope * width + jump) OVER (PARTITION BY {group} ORDER BY bound) AS below,
                    {quantile!r} * sum(slope * width + jump) OVER (PARTITION BY {group}) AS rank
                FROM slopes
            )
            SELECT {group}, arg_min(
                CASE WHEN below - jump > rank AND slope > 0 THEN bound - (below - jump - rank) / slope ELSE bound END,
                bound
            ) AS result, arg_min(unbounded > 0 AND rank * (1 - 1e-9) > below - unbounded, bound) AS is_capped
            FROM totals WHERE below >= rank * (1 - 1e-9) AND below > 0 GROUP BY {group}
        """

    def mean(self) -> str:
        def columns(relation: Relation) -> str:
            sums, counts = (
                metrics.amount_sql(relation, self._total_sql(relation, fields, suffix))
                for fields, suffix in ((_SUM_FIELDS, "_sum"), (metrics.COUNT_FIELDS, "_count"))
            )
            return f"{self._group_sql(relation)}, {sums} AS sums, {counts} AS counts"

        def is_part(relation: Relation) -> str:
            parts = (metrics.names_metric_sql(relation, self._name + end) for end in ("_sum", "_count"))
            return " OR ".join([self._is_point_sql(relation), *parts])

        points = self._selection.union_with_look_back(columns, is_part)
        return (
            f"SELECT {self._group}, sum(sums) / nullif(sum(counts), 0) AS result FROM ({points}) GROUP BY ALL"
        )

    def _total_sql(self, relation: Relation, fields: tuple[str, ...], suffix: str) -> str:
        """Prometheus keeps a classic histogram's sum and count as series of their own."""
        is_series = metrics.names_metric_sql(relation, self._name + suffix)
        choices = [
            *map(relation.number, fields),
            f"CASE WHEN {is_series} THEN {relation.number('value')} END",
        ]
        return f"coalesce({', '.join(choices)})"

    def _is_point_sql(self, relation: Relation) -> str:
        if self._name in _GENERIC_NAMES:
            return metrics.is_metric_sql(relation)
        return metrics.names_metric_sql(relation, self._name)

    def _listed_buckets(self) -> str:
        """The buckets of points that each hold a whole histogram."""

        def columns(relation: Relation) -> str:
            count = f"coalesce({', '.join(map(relation.number, metrics.COUNT_FIELDS))})"
            series, cumulative = metrics.series_sql(relation), metrics.is_cumulative_sql(relation)
            is_whole = f"NOT {cumulative} OR {metrics.starts_from_zero_sql(relation, count, series)} IS TRUE"

            def with_previous(value: str) -> str:
                previous = f"lag({value}) OVER (PARTITION BY {series} ORDER BY time, seq)"
                return f"unnest([{value}, {previous}])"

            parts = {
                "explicit": metrics.first_text_sql(relation, ("buckets", "aggregated_histogram.buckets")),
                "positive": relation.text("positive"),
                "negative": relation.text("negative"),
                "base": f"pow(2, pow(2, -{relation.number('scale')}))",
                "zeros": relation.number("zero_count"),
                "native": relation.text("histogram.buckets"),
                "samples": relation.text("distribution.samples"),
                "observations": count,
            }
            has_previous = f"{metrics.previous_sql('seq', series)} IS NOT NULL"
            signs = f"CASE WHEN {is_whole} THEN [1, 0] WHEN {has_previous} THEN [1, -1] ELSE [0, 0] END"
            listed = (f"{with_previous(value)} AS {name}" for name, value in parts.items())
            largest = f"{relation.number('max')} AS largest"
            return ", ".join([self._group_sql(relation), f"unnest({signs}) AS sign", largest, *listed])

        def has_buckets(relation: Relation) -> str:
            holders = metrics.first_text_sql(relation, (*metrics.COUNT_FIELDS, "distribution.samples"))
            return all_of([self._is_point_sql(relation), f"{holders} IS NOT NULL"])

        points = self._selection.union_with_look_back(columns, has_buckets)
        parsed = f"SELECT * REPLACE ({_PARSED}) FROM ({points}) WHERE sign <> 0"
        return f"""
            SELECT {self._group}, triple[1] AS low, triple[2] AS high, triple[3] * sign AS n, largest
            FROM (SELECT {self._group}, sign, largest, unnest({_BUCKETS}) AS triple FROM ({parsed}))
        """

    def _le_buckets(self) -> str:
        """The buckets of classic Prometheus histograms: a series for each, which counts all up to its `le`."""

        def columns(relation: Relation) -> str:
            amount = metrics.amount_sql(relation, relation.number("value"))
            return (
                f"{self._group_sql(relation)}, TRY_CAST({relation.text('le')} AS DOUBLE) AS le, {amount} AS n"
            )

        points = self._selection.union_with_look_back(
            columns, self._is_point_sql, lambda relation: f"{relation.text('le')} IS NOT NULL"
        )
        return f"""
            SELECT {self._group}, coalesce(lag(le) OVER ordered, least(0, le)) AS low, le AS high,
                sum(n) - coalesce(lag(sum(n)) OVER ordered, 0) AS n, NULL AS largest
            FROM ({points}) WHERE le IS NOT NULL GROUP BY {self._group}, le
            WINDOW ordered AS (PARTITION BY {self._group} ORDER BY le)
        """
