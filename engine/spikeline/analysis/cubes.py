"""Fetches a window and its baseline as the cube in which causes are searched for.

Where there are many events, it is a case-control sample: cases and other events each have room of their own, so rare
cases are all kept. The sample depends only on the events, so an investigation can be repeated.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain
from math import ceil, floor, log2
from typing import NamedTuple

import numpy as np

from spikeline.analysis.arrays import Floats
from spikeline.analysis.causes import Column, Cube
from spikeline.analysis.comparison import Comparison, Contrast
from spikeline.analysis.conventions import sender_name
from spikeline.analysis.dimensions import Dimension, dimensions_of
from spikeline.analysis.periods import MICROSECOND, MINUTE, Grid
from spikeline.timeline.relation import TOTAL_SQL, Relation

MAX_UNSAMPLED_EVENTS = 50_000
SAMPLE_EVENTS = 24_000
MAX_SOURCES_SAMPLED_APART = 8
MIN_BASELINE_BUCKETS = 6
MAX_BUCKETS = 2_000
_HASH_RANGE = 1 << 24


@dataclass(frozen=True)
class SourceCube:
    source: str
    sender: str | None
    """The dimension that names an event's service."""
    dimensions: list[Dimension]
    columns: list[Column]
    bucket: Floats
    total: Floats
    cases: Floats
    case_weight: Floats
    other_weight: Floats
    """How many cases, and other events, each one that was read stands for."""


Names = Mapping[str, Mapping[str, str]]
"""For each source, its own name for each dimension that goes by another source's."""


def is_sampled(counts: Mapping[str, Contrast]) -> bool:
    return sum(each.during.events + each.before.events for each in counts.values()) > MAX_UNSAMPLED_EVENTS


def cube_grid(comparison: Comparison, width: timedelta) -> Grid:
    """Buckets near the given width, of which the window is a whole number."""
    window, baseline = comparison.window, comparison.baseline or comparison.window
    width = min(width, max(baseline.length / MIN_BASELINE_BUCKETS, MINUTE))
    width = window.length / max(round(window.length / width), 1)
    return Grid(*window, max(width, baseline.length / MAX_BUCKETS, MICROSECOND))


async def fetch_cubes(comparison: Comparison, grid: Grid, counts: Mapping[str, Contrast]) -> list[SourceCube]:
    """One for each source that has events in either period."""
    relations = comparison.view.relations
    if not relations:
        return []
    dimensions = {each: dimensions_of(each, comparison.signal.bad or ()) for each in relations}
    width = max(map(len, dimensions.values()))
    during = max(sum(each.during.events for each in counts.values()), 1) if is_sampled(counts) else None
    samples = {each: _sample_sql(comparison, each, counts, during) for each in relations}

    def columns(relation: Relation) -> str:
        total, cases, chance, of_case, of_other = samples[relation]
        values = [*(each.sql for each in dimensions[relation]), *["NULL::VARCHAR"] * width][:width]
        return f"""
            source_id, min(seq) AS first_seq, {grid.bucket_sql} AS bucket,
            sum({total} / {chance}) AS all_events, sum({cases} / {chance}) AS cases,
            1 / least({of_case}, 1) AS case_weight, 1 / least({of_other}, 1) AS other_weight
            {"".join(f", {sql} AS value_{index}" for index, sql in enumerate(values))}
        """

    sql = comparison.grouped(
        columns,
        lambda each: f"{samples[each].total} > 0",
        lambda each: f"(hash(seq) & {_HASH_RANGE - 1}) < {_HASH_RANGE} * {samples[each].chance}",
    )
    # The order breaks ties between causes.
    fetched = await comparison.view.snapshot.fetch_arrays(
        f"SELECT * FROM ({sql}) ORDER BY source_id, first_seq"
    )
    source_ids, _, *arrays = fetched.values()
    parts = []
    for relation, own in dimensions.items():
        rows = slice(*np.searchsorted(source_ids, [relation.stream.id, relation.stream.id + 1]))
        bucket, totals, found, case_weight, other_weight, *cells = (each[rows] for each in arrays)
        if len(bucket):
            values = [Column.of(each.tolist()) for each in cells[: len(own)]]
            totals, sender = np.maximum(totals, found), sender_name(relation)
            weights = case_weight, other_weight
            parts.append(
                SourceCube(relation.stream.name, sender, own, values, bucket, totals, found, *weights)
            )
    return parts


class _Sample(NamedTuple):
    """Expressions for what an event stands for, and for the chance that it is read."""

    total: str
    cases: str
    chance: str
    of_case: str
    of_other: str


def _sample_sql(
    comparison: Comparison, relation: Relation, counts: Mapping[str, Contrast], all_during: int | None
) -> _Sample:
    """`all_during` is the window's events in all sources, or None if nothing is left out."""
    source, cases = relation.stream.name, comparison.signal.cases_sql(relation)
    total = cases if source in comparison.timed else TOTAL_SQL
    of_case, of_other = _chances_sql(comparison, source, counts, all_during) if all_during else ("1", "1")
    # An event that stands for many is that many times as likely to be taken.
    chance = f"least(greatest(({cases}) * {of_case}, ({total} - {cases}) * {of_other}), 1)"
    if relation.stream.profile.reading.count_field:
        of_case = of_other = chance
    elif all(part.counts_events_singly for part in relation.files.parts):
        # The same, with the signal's condition worked out only once.
        chance = f"least(CASE WHEN {comparison.signal.is_case_sql(relation)} THEN {of_case} ELSE {of_other} END, 1)"
    return _Sample(total, cases, chance, of_case, of_other)


def _chances_sql(
    comparison: Comparison, source: str, counts: Mapping[str, Contrast], all_during: int
) -> tuple[str, str]:
    """The chance that a case is taken, and that another event is, which differ between the periods."""
    during, before, _ = counts[source]
    # Half of the room is shared equally among the sources, and half by size.
    share = 1 / len(counts) + during.events / all_during
    room = SAMPLE_EVENTS * share / (4 if source in comparison.timed else 8)

    def chance(*events: int) -> str:
        chances = [room / max(each, 1) for each in events]
        if len(counts) > MAX_SOURCES_SAMPLED_APART:
            # Sources with the same chances share a scan.
            chances = [min(2.0 ** round(log2(each)), 1) for each in chances]
        return f"(CASE WHEN {comparison.window.sql} THEN {chances[0]:e} ELSE {chances[1]:e} END)"

    of_case = chance(during.cases, before.cases)
    return of_case, chance(during.total - during.cases, before.total - before.cases)


def joined(comparison: Comparison, grid: Grid, parts: list[SourceCube], names: Names) -> Cube:
    """The sources' cubes as one. A fall is searched as a rise with the two periods swapped."""
    sizes = [len(part.bucket) for part in parts]
    pieces: dict[str, dict[int, Column]] = {}
    labels, identities = dict[str, None](), set[str]()
    for index, part in enumerate(parts):
        shared = {own: name for name, own in names.get(part.source, {}).items()}
        for dimension, column in zip(part.dimensions, part.columns, strict=True):
            name = shared.get(dimension.name, dimension.name)
            if any(column.values):
                pieces.setdefault(name, {})[index] = column
                labels |= {name: None} if dimension.is_label else {}
                identities |= {name} if dimension.is_identity else set()
    columns = {name: _concatenated(own, sizes) for name, own in pieces.items()}
    sources = Column([part.source for part in parts], np.repeat(np.arange(len(parts)), sizes))
    columns = {name: column for name, column in columns.items() if len(column.values) > 1 or name in labels}
    declared = {
        name: columns[name] for name in chain(labels, columns) if name in labels or name in identities
    }
    if len(parts) > 1:
        declared.setdefault("source", sources)

    since, until = ((edge - grid.start) / grid.width for edge in comparison.baseline or (grid.start,) * 2)
    lowest = min(floor(since), 0)
    spike = range(-lowest, grid.size - lowest)
    baseline = range(floor(since + 1e-6) - lowest, ceil(until - 1e-6) - lowest)
    is_rise = comparison.signal.direction > 0

    return Cube(
        declared | {name: column for name, column in columns.items() if name not in declared},
        bucket=np.concatenate([part.bucket for part in parts]) - lowest,
        total=np.concatenate([part.total for part in parts]),
        errors=np.concatenate([part.cases for part in parts]),
        spike=spike if is_rise else baseline,
        baseline=baseline if is_rise else spike,
        error_weight=np.concatenate([part.case_weight for part in parts]),
        other_weight=np.concatenate([part.other_weight for part in parts]),
        declared=len(declared),
        sources=_concatenated(dict(enumerate(map(_senders, parts))), sizes),
        identities=identities,
    )


def _senders(part: SourceCube) -> Column:
    """Each row's source. Its services that sent only cases are set apart, to be compared with time."""
    names, codes = [each.name for each in part.dimensions], np.zeros(len(part.bucket), np.intp)
    if part.sender in names:
        services = part.columns[names.index(part.sender)].codes
        has_others = np.bincount(services, part.total - part.cases) > 0
        has_past = np.bincount(services, part.bucket < 0) > 0
        codes += (has_past & ~has_others)[services]
    return Column([part.source, f"{part.source} (only errors)"], codes)


def _concatenated(pieces: Mapping[int, Column], sizes: list[int]) -> Column:
    """A source that lacks the dimension has no value in it."""
    codes: dict[str | None, int] = {}
    parts = []
    for index, size in enumerate(sizes):
        piece = pieces.get(index) or Column([None], np.zeros(size, np.intp))
        recoded = np.array([codes.setdefault(value, len(codes)) for value in piece.values], np.intp)
        parts.append(recoded[piece.codes])
    return Column(list(codes), np.concatenate(parts))
