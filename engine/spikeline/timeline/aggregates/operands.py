"""Measures as SQL: the columns that each reads from an event, and the aggregate over them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from spikeline.store.columnar.sql import quote
from spikeline.timeline import metrics
from spikeline.timeline.filter import known_scale, numeric
from spikeline.timeline.measures import PERCENTILE, Measure
from spikeline.timeline.relation import Relation
from spikeline.timeline.scope import RelationSql

# The whole parts, or the fractions, of a trillion such numbers still add up within 38 digits.
_PLAIN_DIGITS = 26
_PLAIN_NUMBER = quote(rf"-?\d{{1,{_PLAIN_DIGITS}}}(\.\d{{1,{_PLAIN_DIGITS}}})?")


@dataclass(frozen=True)
class Aggregate:
    value: str
    """An aggregate expression, for sorting and comparing."""
    inputs: dict[str, RelationSql] = field(default_factory=dict)
    """The columns that it reads. A name stands for one expression, so that measures share them."""
    digits: str = "NULL"
    """An aggregate for a list of numbers as text, whose sum is the exact result."""
    looks_back: bool = False
    """Whether an input compares an event with the one before it."""


class Operand:
    """The label, field or metric that measures read."""

    def __init__(
        self, name: str, alias: str, relations: Sequence[Relation], measures: Sequence[Measure]
    ) -> None:
        own = [measure for measure in measures if measure.name == name]
        self.quantiles = sorted({measure.quantile for measure in own if measure.function == PERCENTILE})
        """They are worked out together, so that the values are held and sorted once."""
        self._is_numeric = any(measure.is_numeric for measure in own)
        self._functions = {measure.function for measure in own}
        self._name, self._alias = name, alias
        self._relations = relations
        self._number, self._text, self._decimal, self._amount, self._growth = (
            f"{alias}_{part}" for part in ("number", "text", "decimal", "amount", "growth")
        )
        scales = [None if self._is_point_value(each) else known_scale(each, name) for each in relations]
        self._scale = None if None in scales else max(filter(None, scales), default=0)

    def aggregate(self, measure: Measure, groups: Callable[[Relation], list[str]]) -> Aggregate:
        """`groups` gives the expressions that events are grouped by. A rate is left as an increase."""
        function = measure.function
        if function == "count":
            return Aggregate(f"count({self._text})", {self._text: self._text_sql})
        if function == "distinct":
            return self._distinct()
        if function in ("increase", "rate"):
            inputs: dict[str, RelationSql] = {self._growth: lambda each: self._growth_sql(each, groups(each))}
            return Aggregate(f"fsum({self._growth})", inputs, looks_back=True)
        if function == "sum":
            return self._sum()
        if function in ("min", "max"):
            return self._extreme(function)
        if function == PERCENTILE:
            results = f"quantile_cont({self._number}, {self.quantiles!r}::DOUBLE[])"
            return Aggregate(self.pick(results, measure), self._numbers)
        return Aggregate(f"favg({self._number})", self._numbers)

    def pick(self, results: str, percentile: Measure) -> str:
        """One percentile, from a list with a result for each of `quantiles`."""
        return f"{results}[{self.quantiles.index(percentile.quantile) + 1}]"

    def non_numbers(self) -> Aggregate:
        """Counts the events whose value is no number."""
        if self._scale is not None or not self._is_numeric:
            return Aggregate("0")
        return Aggregate(f"count({self._text}) - count({self._number})", self._numbers_and_texts)

    def first_points(self, groups: Callable[[Relation], list[str]]) -> Aggregate:
        """Counts the series whose growth up to their first point is left out."""
        is_increase = not self._functions.isdisjoint(("increase", "rate"))
        if not (
            is_increase
            or ("sum" in self._functions and any(map(self._may_be_running_total, self._relations)))
        ):
            return Aggregate("0")

        def is_first(relation: Relation) -> str:
            number = self.number_sql(relation)
            if is_increase:
                series = self._series_sql(relation, groups(relation))
                is_total = f"NOT {metrics.is_delta_sql(relation)}"
            else:
                series = metrics.series_sql(relation)
                is_total = f"{metrics.is_metric_sql(relation)} AND {metrics.is_cumulative_sql(relation)}"
            return f"({is_total} AND {metrics.is_first_point_sql(relation, number, series)})"

        name = f"{self._alias}_is_first"
        return Aggregate(f"count(*) FILTER ({name})", {name: is_first}, looks_back=True)

    def number_sql(self, relation: Relation) -> str:
        own = numeric(relation, self._name)
        if not self._is_point_value(relation):
            return own
        value = metrics.metric_value_sql(relation)
        return f"coalesce({own}, CASE WHEN {self._is_point_sql(relation)} THEN {value} END)"

    @property
    def _numbers(self) -> dict[str, RelationSql]:
        return {self._number: self.number_sql}

    @property
    def _numbers_and_texts(self) -> dict[str, RelationSql]:
        return {self._number: self.number_sql, self._text: self._text_sql}

    @property
    def _decimals(self) -> dict[str, RelationSql]:
        return {self._decimal: lambda each: each.exact(each.field_of(self._name) or "", self._scale or 0)}

    def _text_sql(self, relation: Relation) -> str:
        own = relation.value(self._name)
        if not self._is_point_value(relation):
            return own
        value = metrics.first_text_sql(relation, metrics.VALUE_FIELDS)
        return f"coalesce({own}, CASE WHEN {self._is_point_sql(relation)} THEN {value} END)"

    def _is_point_value(self, relation: Relation) -> bool:
        """Whether the name may stand for a metric's value, wherever the source keeps that."""
        is_value = self._name == "value" and metrics.may_have_metrics(relation.stream)
        return is_value or metrics.may_name_metric(relation, self._name)

    def _is_point_sql(self, relation: Relation) -> str:
        if self._name == "value":
            return metrics.is_metric_sql(relation)
        return metrics.names_metric_sql(relation, self._name)

    def _may_be_running_total(self, relation: Relation) -> bool:
        is_total = relation.field_of(self._name) in metrics.CUMULATIVE_FIELDS
        return self._is_point_value(relation) or (is_total and metrics.may_have_metrics(relation.stream))

    def _distinct(self) -> Aggregate:
        if self._scale == 0:
            return Aggregate(f"count(DISTINCT {self._decimal})", self._decimals)
        return Aggregate(f"count(DISTINCT {self._text})", {self._text: self._text_sql})

    def _sum(self) -> Aggregate:
        if any(map(self._may_be_running_total, self._relations)):
            return Aggregate(f"fsum({self._amount})", {self._amount: self._amount_sql}, looks_back=True)
        if self._scale is not None:
            return Aggregate(f"sum({self._decimal})", self._decimals, f"[sum({self._decimal})::VARCHAR]")
        text, is_plain = self._text, f"regexp_full_match({self._text}, {_PLAIN_NUMBER})"
        whole = f"split_part({text}, '.', 1)::HUGEINT"
        fraction = rf"regexp_replace({text}, '\d+', '0')::DECIMAL(38, {_PLAIN_DIGITS})"
        sums = ", ".join(f"sum(CASE WHEN {is_plain} THEN {part} END)::VARCHAR" for part in (whole, fraction))
        others = f"list({text}) FILTER ({self._number} IS NOT NULL AND NOT {is_plain})"
        return Aggregate(f"sum({self._number})", self._numbers_and_texts, f"list_concat([{sums}], {others})")

    def _extreme(self, function: str) -> Aggregate:
        if self._scale is not None:
            extreme = f"{function}({self._decimal})"
            return Aggregate(extreme, self._decimals, f"[{extreme}::VARCHAR]")
        # Long whole numbers, such as times in nanoseconds, can round to the same double.
        order = f"({self._number}, TRY_CAST({self._text} AS HUGEINT))"
        digits = f"[arg_{function}({self._text}, {order}) FILTER ({self._number} IS NOT NULL)]"
        return Aggregate(f"{function}({self._number})", self._numbers_and_texts, digits)

    def _amount_sql(self, relation: Relation) -> str:
        number = self.number_sql(relation)
        return metrics.amount_sql(relation, number) if self._may_be_running_total(relation) else number

    def _series_sql(self, relation: Relation, groups: list[str]) -> str:
        """Outside metrics, nothing marks a series, so events with equal key, labels and groups are taken as one."""
        labels = [sql for name, sql in relation.labels.items() if name != self._name]
        series = f"hash({', '.join(['key', *labels, *groups])})"
        return (
            f"coalesce({metrics.series_sql(relation)}, {series})"
            if metrics.may_have_metrics(relation.stream)
            else series
        )

    def _growth_sql(self, relation: Relation, groups: list[str]) -> str:
        number = self.number_sql(relation)
        growth = metrics.growth_sql(relation, number, self._series_sql(relation, groups))
        if not metrics.may_have_metrics(relation.stream):
            return growth
        return f"CASE WHEN {metrics.is_delta_sql(relation)} THEN {number} ELSE {growth} END"
