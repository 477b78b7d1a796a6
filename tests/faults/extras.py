"""What only the long fault run has: a whole database on one slot, a rotated file, a polled API and a trigger."""

import asyncio
import gzip
import itertools
import json
import random
from contextlib import suppress
from datetime import UTC, datetime

from tests.faults.checker import compare
from tests.faults.schema import POLL, SINK_OPTIONS
from tests.faults.workload import DATABASE_FAULTS, Push
from tests.support.agent import every_page

TABLES = {f"depot__{table}": table for table in ("bins", "crates")}
ITEM_SOURCES = ("journal", "tickets")
PAGE_ITEMS = 100
PAUSE_SECONDS = 0.3
BURST_LINES = 120
BURST_SHARE = 0.015

_TABLE = """
    CREATE TABLE {0} (LIKE stock INCLUDING ALL);
    CREATE TRIGGER note AFTER INSERT OR UPDATE OR DELETE ON {0} FOR EACH ROW EXECUTE FUNCTION note()
"""
_CHANGES = [
    "INSERT INTO {0} (amount) VALUES (1), (2)",
    "UPDATE {0} SET version = version + 1 WHERE id = (SELECT max(id) FROM {0})",
    "DELETE FROM {0} WHERE id = (SELECT min(id) FROM {0})",
]


class Extras:
    names = (*TABLES, *ITEM_SOURCES)

    def __init__(self, stage, api, seed):
        self.firings = self.rotations = 0
        self._stage, self._api, self._dice = stage, api, random.Random(seed)
        self._log = stage.files / "journal.log"
        self._tickets, self._ids = [], itertools.count(1)
        self._log.touch()
        api.answer = self._answer

    async def declare(self):
        source, sink = self._stage.databases["source"], self._stage.databases["sink"]
        async with source.connection() as tables, sink.connection() as copies:
            for table in TABLES.values():
                await tables.execute(_TABLE.format(table))
            for name in ITEM_SOURCES:
                await copies.execute(f"CREATE TABLE {name} (LIKE beacons INCLUDING ALL)")
        depot = {
            "dsn": source.proxied_url,
            "mode": "replication",
            "tables": {table: {} for table in TABLES.values()},
        }
        tickets = {"url": f"{self._api.url}/tickets", "id_field": "id", "payload_key": "items"}
        condition = {"aggregate": "count", "op": "gt", "threshold": 0, "window": "1m"}
        async with self._stage.servers[0].agent() as agent:
            await agent.create_source(name="depot", connector="postgres", config=depot, poll=POLL)
            await agent.create_source(name="journal", connector="file", config={"path": f"{self._log}*"})
            await agent.create_source(name="tickets", connector="http_poll", config=tickets, poll="10s")
            for name in self.names:
                config = {"endpoint": sink.proxied_url, "table": name, "inputs": [name], **SINK_OPTIONS}
                await agent.manage_sink(action="create", name=name, config=config)
            alarm = {"sources": ["beacons"], "condition": condition, "cooldown": "10s"}
            await agent.manage_trigger(
                action="create", name="alarm", config=alarm | {"webhook_url": f"{self._api.url}/alarm"}
            )

    async def work(self, workload):
        while not workload.is_stopping:
            is_burst = self._dice.random() < BURST_SHARE
            ticket, *lines = (
                {"id": next(self._ids), "amount": self._dice.randrange(-100, 900)}
                for _ in range(1 + (BURST_LINES if is_burst else 1))
            )
            self._append(lines)
            self._tickets.append(ticket)
            workload.pushes += [Push("journal", lines, True), Push("tickets", [ticket], True)]
            with suppress(*DATABASE_FAULTS):
                async with self._stage.databases["source"].connection() as connection:
                    for table in TABLES.values():
                        await connection.execute(self._dice.choice(_CHANGES).format(table))
            await asyncio.sleep(PAUSE_SECONDS)

    def _append(self, items):
        """Rotates as logrotate does with `delaycompress`."""
        written = datetime.now(UTC).isoformat()
        with self._log.open("a") as log:
            log.write("".join(json.dumps(item | {"time": written}) + "\n" for item in items))
        if self._dice.random() < 0.03:
            previous = self._log.with_suffix(".log.1")
            if previous.exists():
                compressed = self._log.with_suffix(f".log.{self.rotations + 1}.gz")
                compressed.write_bytes(gzip.compress(previous.read_bytes()))
            self._log.replace(previous)
            self.rotations += 1

    def _answer(self, call):
        start = int(call.query.get("cursor", 0))
        end, tickets = start + PAGE_ITEMS, self._tickets[:]
        return {"items": tickets[start:end], "next_cursor": str(end) if tickets[end:] else None}

    async def check(self, checker, agent):
        for name, table in TABLES.items():
            await checker.replicated_changes(name, table)
        for name in ITEM_SOURCES:
            await checker.pushed_items(name)
        # A delivery may be repeated, under the same id.
        received = {call.json["id"] for call in self._api.calls if call.path == "/alarm"}
        firings = await every_page(agent.manage_trigger, "firings", action="firings", name="alarm")
        checker.findings += compare("trigger", received, [firing["id"] for firing in firings])
        self.firings = len(firings)
