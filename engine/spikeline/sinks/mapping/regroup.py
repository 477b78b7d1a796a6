"""Sorts a batch of mixed rows into long runs, where the table cannot tell the difference."""

from collections import Counter, defaultdict
from collections.abc import Callable
from uuid import UUID

from spikeline.sinks.batch import EQUAL_ROW, RowForm, RowRun
from spikeline.sinks.tables.destination import Destination
from spikeline.writer.copy import Rows

# For these types it is known here when two spellings are the same key.
_KEY_READERS: dict[str, Callable[[bytes], object]] = {
    **dict.fromkeys(("pg_catalog.int2", "pg_catalog.int4", "pg_catalog.int8"), int),
    **dict.fromkeys(("pg_catalog.text", 'pg_catalog."varchar"'), bytes.rstrip),
    "pg_catalog.uuid": lambda field: UUID(field.decode()),
}


def regrouped(destination: Destination, runs: list[RowRun]) -> list[RowRun]:
    """The first change of every key, by form, then the second, and so on. Otherwise the same runs."""
    forms = {run.form for run in runs}
    if not _order_is_hidden(destination, forms):
        return runs
    readers = [_KEY_READERS[destination.type_of(key).cast] for key in destination.keys]
    places = {
        form: list(zip(readers, map(form.columns.index, destination.keys), strict=True)) for form in forms
    }
    changes: Counter[object] = Counter()
    rounds: defaultdict[tuple[int, RowForm], list[bytes]] = defaultdict(list)
    for run in runs:
        for line in run.rows.data.split(b"\n")[:-1]:
            fields = line.split(b"\t")
            try:
                key = tuple([read(fields[place]) for read, place in places[run.form]])
            except ValueError:
                return runs
            changes[key] += bool(key)
            rounds[changes[key], run.form].append(line)
    return [
        RowRun(form, Rows(b"\n".join([*lines, b""]), len(lines)))
        for (_, form), lines in sorted(rounds.items(), key=lambda item: item[0][0])
    ]


def _order_is_hidden(destination: Destination, forms: set[RowForm]) -> bool:
    """Triggers, foreign keys, other unique keys and serial numbers would all show the order of different keys."""
    table, keys = destination.table, set(destination.keys)
    if (
        destination.template
        or not table.is_plain
        or any(set(key.columns) != keys for key in table.unique_keys)
    ):
        return False
    needed = keys | {name for name, column in table.columns.items() if column.is_serial}
    return all(destination.type_of(key).cast in _KEY_READERS for key in keys) and all(
        form.action in ("insert", "update", "delete")
        and form.reason != EQUAL_ROW
        and (form.action == "delete" or needed <= set(form.columns))
        for form in forms
    )
