"""Emits deletes for rows that left the table with no word in the stream."""

from collections.abc import Iterable
from dataclasses import dataclass

from spikeline.sources.postgres.replication.casting import Caster
from spikeline.sources.postgres.replication.identity import values_of
from spikeline.sources.postgres.replication.pgoutput import ABSENT, DELETE, Changes
from spikeline.sources.postgres.replication.recording import Recorder
from spikeline.times import now


@dataclass(frozen=True)
class Sweeper:
    recorder: Recorder
    caster: Caster

    async def sweep(self, *, asks_table: bool) -> None:
        """Those that the latest copy did not meet, or with `asks_table` all that the table no longer has."""
        copy, after = self.recorder.position.copy + asks_table, b""
        while page := list(
            await self.recorder.roster.missed_by(copy, after, self.caster.database.config.limit)
        ):
            after = page[-1]
            if asks_table:
                present = await self.caster.present(self._deletes(page))
                page = [identity for row, identity in enumerate(page) if row not in present]
            if page:
                deletes = self._deletes(page)
                await self.recorder.store_changes(deletes, await self.caster.cast(deletes))

    def _deletes(self, identities: Iterable[bytes]) -> Changes:
        names = [column.name for column in self.caster.layout.carried]
        changes, time = Changes(), now().replace(tzinfo=None).isoformat().encode()
        for row, identity in enumerate(identities):
            known = dict(zip(self.recorder.position.keys, values_of(identity), strict=True))
            changes.values += [known.get(name, ABSENT) for name in names]
            changes.ops.append(DELETE)
            changes.times.append(time)
            changes.partial.append(row)
        return changes
