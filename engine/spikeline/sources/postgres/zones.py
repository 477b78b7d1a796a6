"""Works out the zone of a `timestamp` column, which has none.

It holds either UTC or the server's local time, and its default does not tell which: an application may write UTC
to a column whose default is now(). But a row that was just written is about the present in only one of the two.
"""

from dataclasses import replace
from typing import NamedTuple

from spikeline.postgres import Connection
from spikeline.postgres.sql import literal
from spikeline.sources.postgres.plan import UTC, Plan

MAX_CLOCK_SKEW_SECONDS = 300
RECENT_SECONDS = 1800
NEWEST_ROWS = 100


class ZoneEvidence(NamedTuple):
    zone: str
    newest: str | None
    """The newest time when the zone was chosen. It is no evidence later: an old time is the present in some zone."""


async def with_zone(
    connection: Connection, plan: Plan, earlier: ZoneEvidence | None = None, unread: str | None = None
) -> tuple[Plan, ZoneEvidence | None]:
    """The plan with the zone that the newest row shows. `unread` is a condition for the rows about to be read."""
    if not (plan.time and plan.possible_zones):
        return plan, None
    value, table, zones = plan.time.sql, f"{plan.table.sql} AS t", plan.possible_zones
    ahead = ", ".join(
        f"extract(epoch FROM newest AT TIME ZONE {literal(zone)} - now())::float" for zone in zones
    )
    is_live = " OR ".join(is_present_sql(value, zone) for zone in zones)
    all_live = f"NOT EXISTS (SELECT FROM {table} WHERE ({unread}) AND NOT ({is_live}))" if unread else "false"
    row = await connection.fetchrow(
        f"SELECT newest::text, {all_live}, {ahead} FROM ({newest_time_sql(plan)}) AS found(newest)"
    )
    assert row is not None
    newest, is_all_live, *seconds = row
    zone = earlier.zone if earlier and earlier.zone in zones else plan.zone
    if newest and not (earlier and earlier.newest == newest):
        zone = _likeliest(zone, dict(zip(zones, seconds, strict=True)))
    # Writers that differ can share a table. Among rows that were all just written, each shows its own zone.
    other = next(each for each in zones if each != zone) if is_all_live else None
    return replace(plan, zone=zone, other_zone=other), ZoneEvidence(zone, newest)


def newest_time_sql(plan: Plan) -> str:
    """A query for the latest time among the newest rows that could be the present in some zone."""
    assert plan.time is not None
    value = plan.time.sql
    newest_first = f"ORDER BY {plan.cursor.sql} DESC LIMIT {NEWEST_ROWS}" if plan.cursor else ""
    is_possible = f"{value} BETWEEN '1970-01-01' AND localtimestamp + interval '15 h'"
    times = f"SELECT {value} FROM {plan.table.sql} AS t WHERE {is_possible} {newest_first}"
    return f"SELECT max({value}) FROM ({times}) AS t"


def _likeliest(usual: str, seconds_ahead: dict[str, float]) -> str:
    past = {zone: seconds for zone, seconds in seconds_ahead.items() if seconds <= MAX_CLOCK_SKEW_SECONDS}
    latest = max(past, key=lambda zone: (past[zone], zone == usual), default=usual)
    return latest if usual not in past or past[latest] >= -RECENT_SECONDS else usual


def is_present_sql(value: str, zone: str) -> str:
    skew = f"interval '{MAX_CLOCK_SKEW_SECONDS} s'"
    local_now = f"(now() AT TIME ZONE {literal(zone)})"
    return f"{value} BETWEEN {local_now} - {skew} AND {local_now} + {skew}"


def instant_sql(plan: Plan, value: str) -> str:
    """A `timestamp` or a `date`, as a `timestamptz`."""
    if plan.zone == UTC and not plan.other_zone:
        return f"{value}::timestamptz"
    usual = f"({value}::timestamp AT TIME ZONE {literal(plan.zone)})"
    if not plan.other_zone:
        return usual
    other = f"{value} AT TIME ZONE {literal(plan.other_zone)}"
    return f"CASE WHEN {is_present_sql(value, plan.other_zone)} THEN {other} ELSE {usual} END"
