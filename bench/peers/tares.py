"""A fresh Tares daemon on loopback."""

import os
import subprocess
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import httpx2
from mcp import Client, StdioServerParameters, stdio_client

from bench.peers.environment import programs
from bench.rig import BY_TENANT
from tests.support.agent import eventually, free_port

LABELS = [{"field": label["name"], **label} for label in BY_TENANT]


class Tares:
    def __init__(self, http, environment):
        self.http = http
        self.port = int(environment["TARES_PORT"])
        self._environment = environment

    async def create(self, name, connector, config, poll="5s"):
        declaration = {"name": name, "connector": connector, "poll": poll, "config": config}
        reply = await self.http.post("/api/sources", json=declaration)
        assert reply.is_success, reply.text
        return reply.json()

    async def events(self, name):
        return (await self.http.get(f"/api/sources/{name}")).json()["health"]["events_total"]

    async def backfill(self, url, table, rows):
        """Its best settings are one fetch for the whole table, and a short poll."""
        config = {"dsn": url, "table": table, "cursor_column": "updated_at", "limit": rows, "labels": LABELS}
        await self.create(table, "postgres", config, poll="1s")
        while await self.events(table) < rows:
            await anyio.sleep(0.25)

    def mcp(self):
        command = StdioServerParameters(command=str(programs() / "tares-mcp"), env=self._environment)
        return Client(stdio_client(command, errlog=subprocess.DEVNULL), mode="legacy")

    async def _answers(self):
        try:
            return (await self.http.get("/health")).is_success
        except httpx2.TransportError:
            return False


@asynccontextmanager
async def running_tares():
    port = free_port()
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        url = f"http://127.0.0.1:{port}"
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": folder,
            "TARES_DB": f"{folder}/tares.duckdb",
            "TARES_HOST": "127.0.0.1",
            "TARES_PORT": str(port),
            "TARESD_URL": url,
            "TARES_OTLP_GRPC_PORT": "off",
            "TARES_TRACING_ENABLED": "0",
        }
        daemon = subprocess.Popen(
            [programs() / "taresd"], env=environment, cwd=folder, stdout=log, stderr=log
        )
        try:
            async with httpx2.AsyncClient(base_url=url, timeout=600, trust_env=False) as http:
                tares = Tares(http, environment)
                await eventually(tares._answers, timeout=60)
                yield tares
        finally:
            daemon.kill()
            daemon.wait()
