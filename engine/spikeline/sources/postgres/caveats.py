"""What a user should know before a table is read. For many tables, each kind of caveat is said once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from spikeline.postgres.sql import identifier
from spikeline.sources.postgres.catalog import Table, TableColumn
from spikeline.sources.postgres.config import PostgresConfig
from spikeline.sources.postgres.discovery import is_named_like_update
from spikeline.sources.postgres.plan import Plan
from spikeline.sources.postgres.transactions import CursorWriters

MAX_COLUMNS_LISTED = 100
MAX_TABLES_LISTED = 15
LARGE_TABLE_ROWS = 10_000

_ONLY_A_PERSON = (
    "Only a person can include one, by naming it in `columns` "
    "from the command line, a catalog or the console."
)


class Caveat(NamedTuple):
    text: str
    """For one table."""
    summary: str | None = None
    """For many tables, before their names. None if it is not worth saying then."""
    columns: Sequence[str] = ()

    @classmethod
    def general(cls, text: str) -> "Caveat":
        return cls(text, text)


def caveats_of(config: PostgresConfig, plan: Plan, writers: CursorWriters) -> list[Caveat]:
    if config.mode == "replication":
        return _of_table(plan)
    no_key = (
        "No primary key or unique NOT NULL index can be read, so a row that changes is stored as a new row, and its "
        "old version as a delete. Finding those takes a scan of the table."
    )
    of_table = [*[Caveat.general(no_key)] * (not plan.keys), *_of_table(plan)]
    if plan.cursor:
        return [*_of_cursor(plan, plan.cursor, writers), *of_table]
    no_cursor = (
        "No column suits as a cursor, so the whole table is compared with its last reading after each write. "
        "For a large table, add an indexed updated_at, or use mode: replication."
    )
    return [Caveat.general(no_cursor), *of_table]


def summarized(by_table: Mapping[str, Sequence[Caveat]]) -> list[str]:
    subjects: dict[str, list[str]] = defaultdict(list)
    for table, caveats in by_table.items():
        for caveat in caveats:
            if caveat.summary:
                subjects[caveat.summary] += [f"{table}.{column}" for column in caveat.columns] or [table]
    summaries = []
    for summary, names in subjects.items():
        is_all = len(names) > 1 and names == list(by_table)
        summaries.append(f"{summary} ({'All tables' if is_all else listed(names, MAX_TABLES_LISTED)}.)")
    return summaries


def listed(names: Sequence[str], most: int = MAX_COLUMNS_LISTED) -> str:
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more} more" if more > 0 else "")


def _of_table(plan: Plan) -> list[Caveat]:
    caveats = []
    if withheld := plan.withheld:
        text = "These columns look like credentials, and are not read"
        caveats.append(
            Caveat(f"{text}: {listed(withheld)}. {_ONLY_A_PERSON}", f"{text}. {_ONLY_A_PERSON}", withheld)
        )
    if denied := [column.name for column in plan.table.columns.values() if not column.readable]:
        text = "The role may not SELECT these columns, so they are not read"
        caveats.append(Caveat(f"{text}: {listed(denied)}.", f"{text}.", denied))
    if plan.table.hides_rows:
        caveats.append(
            Caveat.general(
                "Row-level security applies to the role, so only the rows that a policy shows it are read. "
                "To read them all, give it a SELECT policy or BYPASSRLS."
            )
        )
    if plan.time is None:
        caveats.append(
            Caveat.general("There is no time column, so events take the time at which they are read.")
        )
    elif plan.possible_zones:
        other = next(zone for zone in plan.possible_zones if zone != plan.zone)
        caveats.append(
            Caveat.general(
                f"Times have no zone, and are read as {plan.zone}, until new rows show them to be {other}. "
                "Set timezone to fix the zone."
            )
        )
    return caveats


def _of_cursor(plan: Plan, cursor: TableColumn, writers: CursorWriters) -> list[Caveat]:
    table, name, caveats = plan.table, cursor.name, []
    if table.is_stored and not cursor.indexed:
        caveats.append(_no_index(table, name))
    if table.is_stored and cursor.nullable:
        caveats.append(
            Caveat(
                f"The cursor '{name}' is nullable. Changes to rows where it is NULL are found only by reading them "
                "all again, which lags when they are many."
            )
        )
    late = "Those are found by reading rows again, which can take minutes."
    summary = f"The cursor misses updates that do not set it. {late}"
    if not (writers.has_update_trigger or is_named_like_update(name)):
        caveats.append(Caveat(f"The cursor '{name}' misses updates. {late}", summary))
    elif table.is_stored and not writers.has_update_trigger:
        text = f"No trigger sets the cursor '{name}', so it misses updates that do not set it. {late}"
        caveats.append(Caveat(text, summary))
    if cursor.is_one_of("uuid") or cursor.category == "S":
        caveats.append(
            Caveat(
                f"The cursor '{name}' is {cursor.type}. New rows come at once only if they sort after old ones."
            )
        )
    if not (guarantee := writers.guarantee(plan)).startswith("exact"):
        text = f"The guarantee is {guarantee}"
        caveats.append(Caveat(text, None if table.shows_writers else text))
    return caveats


def _no_index(table: Table, cursor: str) -> Caveat:
    concurrently = "" if table.kind == "partitioned table" else " CONCURRENTLY"
    summary = "These cursors have no index, so each poll after a write scans the table. CREATE INDEX on each."
    return Caveat(
        f"The cursor '{cursor}' has no index that gives its order, so each poll scans the table. "
        f"Run: CREATE INDEX{concurrently} ON {table.sql} ({identifier(cursor)});",
        summary if table.estimated_rows >= LARGE_TABLE_ROWS else None,
        [cursor],
    )
