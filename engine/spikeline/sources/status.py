"""How sources are doing."""

from spikeline.postgres import Connection
from spikeline.runtime.health import read_health
from spikeline.sources.intake.refusals import read_refusals
from spikeline.sources.models import SourceStatus
from spikeline.store.jobs import Job


async def read_statuses(
    connection: Connection, sources: list[Job], *, in_full: bool = False
) -> list[SourceStatus]:
    """`in_full` adds the config and the connector's own entries, which a long list has no room for."""
    ids = [source.id for source in sources]
    healths = await read_health(connection, ids)
    logs = await connection.fetch(
        "SELECT source_id, last_seq - removed AS events FROM spikeline.logs WHERE source_id = ANY($1)", ids
    )
    events = {log["source_id"]: log["events"] for log in logs}
    refusals = await read_refusals(connection, ids)
    return [
        SourceStatus(
            name=source.name,
            connector=source.spec["connector"],
            state=health.state,
            events=events.get(source.id, 0),
            lag_seconds=health.lag_seconds if source.spec["poll"] else 0,
            last_error=health.last_error,
            retry_in_seconds=health.retry_in_seconds,
            poll=source.spec["poll"],
            **({"config": source.spec["config"], **health.detail} if in_full else {}),
        ).model_copy(update=refusals.get(source.id) if health.state == "ok" else None)
        for source in sources
        if (health := healths.get(source.id))
    ]
