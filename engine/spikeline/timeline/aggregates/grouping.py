"""The SQL that groups a selection's events, and works out each group's counts and measures."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from spikeline.core.severity import Severity
from spikeline.core.times import now
from spikeline.normalize.times import EPOCH
from spikeline.store.columnar.sql import instant
from spikeline.timeline import metrics
from spikeline.timeline.aggregates.histograms import Histograms, may_be_histogram
from spikeline.timeline.aggregates.operands import Aggregate, Operand
from spikeline.timeline.measures import PERCENTILE, Measure
from spikeline.timeline.relation import ERRORS_SQL, TOTAL_SQL, Relation
from spikeline.timeline.scope import RelationSql, Selection
from spikeline.timeline.templates import template_sql
from spikeline.timeline.wordings import is_pattern

MAX_SORTED_VALUES = 6_000_000
"""An exact percentile holds every value in memory. With more than this, values are counted in narrow bins."""
# A bin is 0.8% wide, which bounds the error.
_BINS_PER_E_FOLD = 128
FIRST_MONDAY = datetime.min.replace(tzinfo=UTC)

By = Sequence[str | RelationSql]
"""What to group by: names, or VARCHAR expressions."""


def bucket_of(time: datetime, width: timedelta) -> datetime:
    return (time - (time - FIRST_MONDAY) % width).astimezone(UTC)


class Grouping:
    def __init__(
        self,
        selection: Selection,
        by: By,
        bucket: timedelta | None,
        shift: timedelta = timedelta(0),
        origin: datetime = FIRST_MONDAY,
    ) -> None:
        """Buckets are those that the events would be in, were they later by `shift`."""
        self._selection = selection
        self._by = by
        self._bucket = bucket
        self._shift = shift
        self._first_start = FIRST_MONDAY + (origin - FIRST_MONDAY) % bucket if bucket else origin
        # Buckets go by number until the end, which halves the time that grouping takes.
        self.columns = ["bucket_number", *(f"value_{index}" for index in range(len(by)))]
        self._listed = ", ".join(self.columns)

    def join_condition(self, left: str, right: str) -> str:
        return " AND ".join(f"{left}.{name} IS NOT DISTINCT FROM {right}.{name}" for name in self.columns)

    def sql(self, measures: Sequence[Measure], flag: RelationSql | None = None) -> str:
        relations = self._selection.nonempty
        names = dict.fromkeys(measure.name for measure in measures if measure.name)
        operands = {
            name: Operand(name, f"input_{index}", relations, measures) for index, name in enumerate(names)
        }
        non_numbers = [operand.non_numbers() for operand in operands.values()]
        first_points = [operand.first_points(self._values) for operand in operands.values()]
        aggregates = self._counts()
        for name, counts in (("non_numbers", non_numbers), ("first_points", first_points)):
            aggregates[name] = Aggregate(" + ".join(["0", *(each.value for each in counts)]))
        if not self._selection.since and any(measure.function == "rate" for measure in measures):
            aggregates["earliest"] = Aggregate("min(own_time)", {"own_time": lambda _: "time"})
        if flag:
            aggregates["flagged"] = Aggregate("coalesce(bool_or(flag), false)", {"flag": flag})
        sorted_fields = sum(bool(operand.quantiles) for operand in operands.values())
        is_binned = sorted_fields * sum(each.max_events for each in relations) > MAX_SORTED_VALUES
        aliases: dict[str, str] = {}

        def joined(query: str) -> str:
            return aliases.setdefault(query, f"joined_{len(aliases)}")

        columns = [f"{self._bucket_start('own.bucket_number')} AS bucket", "own.*"]
        capped = ["false"]
        for index, measure in enumerate(measures):
            histograms = self._from_histograms(measure)
            choices = [f"{joined(histograms)}.result"] if histograms else []
            if histograms and measure.function == PERCENTILE:
                capped.append(f"{joined(histograms)}.is_capped IS TRUE")
            if not measure.name:
                aggregate = aggregates["events" if measure.function == "count" else "errors"]
            elif measure.function == PERCENTILE and is_binned:
                operand, aggregate = operands[measure.name], Aggregate("NULL")
                choices.append(operand.pick(f"{joined(self._binned_percentiles(operand))}.results", measure))
            else:
                aggregate = operands[measure.name].aggregate(measure, self._values)
            aggregates[f"result_{index}"] = aggregate
            aggregates[f"digits_{index}"] = Aggregate(aggregate.digits)
            result = ", ".join([*choices, f"own.result_{index}::DOUBLE"])
            per_second = f" / {self._seconds()}" if measure.function == "rate" else ""
            columns.append(f"coalesce({result}){per_second} AS measure_{index}")
        columns.append(f"{' OR '.join(capped)} AS is_capped")
        joins = (
            f"LEFT JOIN ({sql}) AS {name} ON {self.join_condition('own', name)}"
            for sql, name in aliases.items()
        )
        own = self._aggregated(aggregates, [*non_numbers, *first_points])
        return f"SELECT {', '.join(columns)} FROM ({own}) AS own {' '.join(joins)}"

    def _aggregated(self, aggregates: dict[str, Aggregate], also_read: list[Aggregate]) -> str:
        every = [*aggregates.values(), *also_read]
        inputs = {name: sql for aggregate in every for name, sql in aggregate.inputs.items()}

        def columns(relation: Relation) -> str:
            read = (f"{sql(relation)} AS {name}" for name, sql in inputs.items())
            return ", ".join([self._group_sql(relation), *read])

        looks_back = any(aggregate.looks_back for aggregate in every)
        selection = self._selection
        events = (
            selection.union_with_look_back(columns) if looks_back else selection.union(columns, row_wise=True)
        )
        listed = ", ".join(f"{aggregate.value} AS {name}" for name, aggregate in aggregates.items())
        keys = self.columns if self._bucket else ["NULL::BIGINT AS bucket_number", *self.columns[1:]]
        return f"SELECT {', '.join(keys)}, {listed} FROM ({events}) GROUP BY ALL"

    def _counts(self) -> dict[str, Aggregate]:
        relations = self._selection.nonempty
        counts = {"events": Aggregate("count(*)")}
        parts = [part for each in relations for part in each.files.parts]
        if any(part.is_rollup for part in parts):
            counts["events"] = Aggregate("coalesce(sum(weight), 0)", {"weight": lambda each: each.weight})
        if all(part.counts_events_singly for part in parts):
            is_error: dict[str, RelationSql] = {
                "is_error": lambda _: f"(severity >= {Severity.ERROR:d})::INTEGER"
            }
            return counts | {
                "total": counts["events"],
                "errors": Aggregate("coalesce(sum(is_error), 0)", is_error),
            }
        for name, sql in (("total", TOTAL_SQL), ("errors", ERRORS_SQL)):

            def amount(relation: Relation, sql: str = sql) -> str:
                return metrics.amount_sql(relation, sql) if counts_metric_values(relation) else sql

            looks_back = any(map(counts_metric_values, relations))
            counts[name] = Aggregate(
                f"coalesce(sum(own_{name}), 0)", {f"own_{name}": amount}, looks_back=looks_back
            )
        return counts

    def _values(self, relation: Relation) -> list[str]:
        def value(name: str) -> str:
            templates = self._selection.filter.templates
            return template_sql(relation, templates) if is_pattern(relation, name) else relation.value(name)

        return [value(each) if isinstance(each, str) else each(relation) for each in self._by]

    def _group_sql(self, relation: Relation) -> str:
        number = "NULL::BIGINT"
        if self._bucket:
            offset = _microseconds(EPOCH - self._first_start + self._shift)
            number = f"(epoch_us(time) + {offset}) // {_microseconds(self._bucket)}"
        expressions = [number, *self._values(relation)]
        return ", ".join(f"{sql} AS {name}" for sql, name in zip(expressions, self.columns, strict=True))

    def _bucket_start(self, number: str) -> str:
        width = _microseconds(self._bucket or timedelta(0))
        return f"make_timestamp(({number}) * {width} - {_microseconds(EPOCH - self._first_start)})"

    def _seconds(self) -> str:
        """The length of a group's time: its bucket, as far as the range covers it."""
        since, until = self._selection.since, self._selection.until or now()
        shift = f"to_microseconds({_microseconds(self._shift)})"
        start, end = f"{instant(since) if since else 'own.earliest'} + {shift}", f"{instant(until)} + {shift}"
        if self._bucket:
            start = f"greatest({start}, {self._bucket_start('own.bucket_number')})"
            end = f"least({end}, {self._bucket_start('own.bucket_number + 1')})"
        return f"nullif(greatest(epoch({end}) - epoch({start}), 0), 0)"

    def _from_histograms(self, measure: Measure) -> str | None:
        ids = [each.stream.id for each in self._selection.nonempty if may_be_histogram(each, measure.name)]
        if not ids or measure.function not in (PERCENTILE, "avg"):
            return None
        selection = replace(self._selection, source_ids=ids)
        histograms = Histograms(selection, measure.name, self._group_sql, self._listed)
        return histograms.mean() if measure.function == "avg" else histograms.percentile(measure.quantile)

    def _binned_percentiles(self, operand: Operand) -> str:
        """Interpolates between two ranks as `quantile_cont` does, with each value taken as the mean of its bin."""
        group = self._listed
        events = self._selection.union(
            lambda each: f"{self._group_sql(each)}, {operand.number_sql(each)} AS x", row_wise=True
        )
        bin_number = (
            f"CASE WHEN x <> 0 THEN (ln(abs(x)) * {_BINS_PER_E_FOLD})::INTEGER * 2 + (x < 0)::INTEGER END"
        )
        results = ", ".join(
            f"min(mean) FILTER (up_to > floor({rank})) * (1 - any_value({rank} % 1)) "
            f"+ min(mean) FILTER (up_to > ceil({rank})) * any_value({rank} % 1)"
            for rank in (f"({quantile!r}::DOUBLE * last_rank)" for quantile in operand.quantiles)
        )
        return f"""
            SELECT {group}, [{results}] AS results
            FROM (
                SELECT {group}, avg(x) AS mean, sum(count(*)) OVER (PARTITION BY {group} ORDER BY avg(x)) AS up_to,
                    sum(count(*)) OVER (PARTITION BY {group}) - 1 AS last_rank
                FROM ({events}) WHERE x IS NOT NULL GROUP BY {group}, {bin_number}
            ) GROUP BY {group}
        """


def _microseconds(duration: timedelta) -> int:
    return duration // timedelta.resolution


def counts_metric_values(relation: Relation) -> bool:
    """Whether `total` and `errors` may be running totals."""
    reading = relation.stream.profile.reading
    return metrics.may_have_metrics(relation.stream) and bool(
        reading.count_field or reading.error_count_field
    )
