"""How triggers are doing, and what they have fired."""

from spikeline.core.replies import decode_cursor, encode_cursor, that_fit
from spikeline.core.times import format_instant
from spikeline.postgres import Connection
from spikeline.runtime.health import read_health
from spikeline.store.jobs import Job
from spikeline.triggers import history
from spikeline.triggers.config import TriggerConfig
from spikeline.triggers.models import Firing, TriggerStatus

FIRINGS_A_PAGE = 100


async def read_statuses(
    connection: Connection, triggers: list[Job], *, in_full: bool = False
) -> list[TriggerStatus]:
    """`in_full` adds the config. A trigger that evaluates well is still not `ok` while a delivery fails."""
    ids = [trigger.id for trigger in triggers]
    healths = await read_health(connection, ids)
    totals = await history.totals(connection, ids)
    statuses = []
    for trigger in triggers:
        if not (health := healths.get(trigger.id)):
            continue
        total = totals[trigger.id]
        status = TriggerStatus(
            name=trigger.name,
            state=health.state,
            condition=TriggerConfig.model_validate(trigger.spec["config"]).condition.describe(),
            firings=total.firings,
            last_fired=format_instant(total.last_fired) if total.last_fired else None,
            pending=total.pending,
            failed=total.failed,
            last_error=health.last_error or total.retried_error or total.final_error,
            warning=" ".join(filter(None, [health.warning, *health.detail.get("unjudged", [])])) or None,
            retry_in_seconds=health.retry_in_seconds,
            config=trigger.spec["config"] if in_full else None,
        )
        if status.state == "ok" and total.retried_error:
            status.state, status.retry_in_seconds = "retrying", round(total.retry_in_seconds, 1)
        elif status.state == "ok" and total.final_error:
            status.state = "error"
            status.last_error = (
                f"{total.final_error} Once that is mended, `resume` sends the failed deliveries again."
            )
        statuses.append(status)
    return statuses


async def read_firings(
    connection: Connection, triggers: list[Job], cursor: str | None
) -> tuple[list[Firing], str | None]:
    """A page of firings, newest first, and the cursor of the rest."""
    before = decode_cursor(cursor, int) if cursor else None
    found = await history.newest(connection, [trigger.id for trigger in triggers], before, FIRINGS_A_PAGE + 1)
    page = that_fit([Firing.model_validate(firing) for firing in list(found.values())[:FIRINGS_A_PAGE]])
    return page, encode_cursor(list(found)[len(page) - 1]) if len(page) < len(found) else None
