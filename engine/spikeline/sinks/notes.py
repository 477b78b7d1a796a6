"""What a running sink's status says of its table, beside its state."""

import re
from collections.abc import Iterator
from typing import Any

from spikeline.sinks.inputs import Input
from spikeline.sinks.options import SinkOptions
from spikeline.sinks.progress import Progress
from spikeline.sinks.tables.destination import Destination

MAX_NAMES_SHOWN = 10
MAX_WARNINGS_SHOWN = 3

_DIGITS = re.compile(r"numeric\(\d+,(-?\d+)\)|time(?:stamp)?\((\d)\).*")
_FRACTIONAL = ("numeric", "real", "double precision", "time")


def notes_of(
    config: SinkOptions, destination: Destination, inputs: list[Input], progress: Progress
) -> dict[str, Any]:
    """Fields of `SinkStatus`."""
    warnings = [text for input in inputs for text in _warnings(destination, input, progress)]
    outcomes = {
        "delete" if _deletes(destination, input) else "keep" for input in inputs if input.shape.columns
    }
    withheld = [input.shape for input in inputs if input.shape.withheld]
    return {
        "guarantee": destination.guarantee,
        "on_source_delete": "mixed" if len(outcomes) > 1 else next(iter(outcomes), None),
        "table_check": _table_check(config, destination, inputs, progress),
        "withheld_columns": sorted({name for shape in withheld for name in shape.withheld}) or None,
        "withheld_note": withheld[0].withheld_note if withheld else None,
        "warning": " ".join(warnings[:MAX_WARNINGS_SHOWN]) or None,
    }


def rounding_warning(destination: Destination, input: Input) -> str | None:
    """Postgres rounds a value to its column's type without an error."""
    columns = destination.table.columns
    narrower = [
        f"{column.name} ({column.type} to {columns[column.name].declared_type})"
        for column in input.shape.columns
        if column.name in columns and _is_narrower(columns[column.name].declared_type, column.type)
    ]
    return f"Values of '{input.name}' are rounded to fit: {_listed(narrower)}." if narrower else None


def _is_narrower(stored: str, given: str) -> bool:
    if stored == "date":
        return given.startswith("timestamp")
    if stored in ("real", "double precision"):
        return (
            given == "bigint"
            or given.startswith("numeric")
            or (stored, given) == ("real", "double precision")
        )
    return given.startswith(_FRACTIONAL) and _fraction_digits(stored) < _fraction_digits(given)


def _fraction_digits(type: str) -> float:
    if match := _DIGITS.fullmatch(type):
        return int(match[1] or match[2])
    return 6 if type.startswith("time") else float("inf")


def _deletes(destination: Destination, input: Input) -> bool:
    """Whether a row that a source table deletes leaves this one."""
    if input.is_polled and input.shape.hides_deletes:
        return False
    if input.is_mirrored:
        return destination.looks_for_deletes(input.shape)
    if input.is_polled or not destination.is_keyed:
        return destination.takes_found_deletes(input.shape)
    return destination.deletes != "none"


def _table_check(
    config: SinkOptions, destination: Destination, inputs: list[Input], progress: Progress
) -> str:
    """How the sink finds out what others do to its rows."""
    mirrored = [input for input in inputs if input.is_mirrored]
    is_other_key_ignored = (
        destination.on_conflict == "ignore"
        and bool(destination.table.unique_keys)
        and not destination.arbiter
    )
    skips_rows = (
        config.buffer.when_full == "drop_newest"
        or is_other_key_ignored
        or any(destination.table.columns[key].generated for key in destination.keys)
        or any(config.start == "latest" or progress.has_accepted_conflict(input.id) for input in mirrored)
        or any(not set(input.shape.keys) <= set(destination.keys) for input in mirrored)
    )
    if destination.compares_rows and not (destination.merges_inputs or skips_rows):
        has_values = not destination.keys or destination.on_conflict == "update"
        check = "rows and values" if has_values and not destination.table.rewrites_rows else "rows"
        exceptions = ["identical rows"] * (not destination.is_keyed)
        exceptions += ["expired rows"] * any(input.has_retention for input in inputs)
        return f"{check}, except {' and '.join(exceptions)}" if exceptions else check
    if destination.counts_rows:
        return "count"
    return "emptiness" if destination.checks_emptiness else "none"


def _warnings(destination: Destination, input: Input, progress: Progress) -> Iterator[str]:
    record, name = progress.inputs[input.uid], input.name
    if record.new_columns and not destination.template:
        yield f"The table lacks new columns of '{name}': {_listed(record.new_columns)}."
    if record.dropped:
        yield f"'{name}' no longer has {_listed(record.dropped)}, so the table keeps old values there."
    if input.is_mirrored and destination.owes_deletes(input.shape) and not _deletes(destination, input):
        reason = destination.why_deletes_are_kept(input.shape) or "the table's keys cannot be looked up there"
        yield f"Rows that '{name}' deletes stay, since {reason}. If they should, set on_source_delete: keep."
    if not destination.template and (rounding := rounding_warning(destination, input)):
        yield rounding


def _listed(names: list[str]) -> str:
    return ", ".join(names[:MAX_NAMES_SHOWN])
