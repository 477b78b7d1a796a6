"""Stores the rows whose values an ALTER TABLE changed, since Postgres publishes nothing of a rewrite."""

from contextlib import aclosing
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

from spikeline.postgres import Connection
from spikeline.sources.postgres.comparison import RowComparison, Verdict
from spikeline.sources.postgres.database import BULK
from spikeline.sources.postgres.events import EventSql
from spikeline.sources.postgres.framing import TextFraming, unescaped
from spikeline.sources.postgres.replication.casting import Caster, Lines, line_fields
from spikeline.sources.postgres.replication.change_writer import ChangeWriter

_XIDS = 1 << 32


class Moment(NamedTuple):
    snapshot: str
    lsn: int
    """The transactions that the snapshot saw had committed before this point in the WAL."""

    @classmethod
    async def now(cls, connection: Connection) -> "Moment":
        row = await connection.fetchrow(
            "SELECT txid_current_snapshot()::text, (pg_current_wal_flush_lsn() - '0/0')::bigint"
        )
        assert row is not None
        return cls(*row)

    @property
    def written_before(self) -> str:
        """A condition for the rows that nothing has written since."""
        _, upcoming, running = self.snapshot.split(":")
        others = "".join(f" AND NOT t.xmin = '{int(xid) % _XIDS}'::xid" for xid in running.split(",") if xid)
        return f"age(t.xmin) > age('{int(upcoming) % _XIDS}'::xid){others}"


async def store_rewritten_rows(writer: ChangeWriter, caster: Caster, seen: Moment) -> bool:
    """Call it once the stream has passed a moment after the rewrite. Rows written since then come by the stream.

    Returns False if a row that changed cannot be matched with its old version, so that a new copy is needed.
    """
    plan, database = replace(caster.layout.plan, time=None, cursor=None), caster.database
    events, comparison = (
        EventSql(database.config, plan, caster.source_name),
        RowComparison(writer.stored, plan),
    )
    fields = line_fields(events, without={"op"})
    projection = replace(events.projection, fields=[caster.identity.sql, *fields.values()])
    query = projection.over(f"{plan.rows_sql} WHERE {seen.written_before}")
    async with aclosing(database.rows(query, BULK, TextFraming(), unaltered=plan.table)) as batches:
        async for lines in batches:
            verdicts = await comparison.verdicts([unescaped(line.split(b"\t", 3)[2]) for line in lines])
            changed = list(compress(lines, (verdict is not Verdict.STORED for verdict in verdicts)))
            if changed and not await writer.store_rewritten(Lines(list(fields), changed)):
                return False
    return True
