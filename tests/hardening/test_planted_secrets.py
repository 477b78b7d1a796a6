"""Plants every kind of secret, takes every error path with them, and then looks for them everywhere."""

import json
import os
import re
import subprocess
from functools import partial
from urllib.parse import quote

import anyio
import psutil

from spikeline_server.web.api.table import OPERATIONS
from tests.support.agent import ADMIN_TOKEN, SPIKELINE, ServerProcess, admin_http, eventually, free_port
from tests.support.api import Answer, MockApi
from tests.support.certificates import Certificates
from tests.support.commands import spikeline
from tests.support.postgres import default_programs

PASSWORD = "Zq7Kx2/Wv9Jm4#Hb3Tn8@Rc5Yd1[Lf6Gs0,Pu2Ne7 Xo4Ai9'Dk8Mw3"
API_KEY = "sk_Vb82QzLr71XcMn50TyHg36WdKp"
SIGNING_SECRET = "Jt49FsUe27BoCi63RaZy81NqGx"
HOOK_KEY = "Ey35DhSw90KvPl48OmUb72XjTc"
PIECE = 6


def pieces_of(secret):
    runs = re.findall(r"[A-Za-z0-9]+", secret)
    return {run[start : start + PIECE].lower() for run in runs for start in range(len(run) - PIECE + 1)}


class Sweep:
    """Everything that the server has said."""

    def __init__(self, agent, http):
        self.agent, self.http, self.heard = agent, http, []

    async def call(self, tool, **arguments):
        result = await self.agent.client.call_tool(tool, arguments)
        self.heard.append(result.model_dump_json())
        return result

    async def request(self, method, path, **options):
        response = await self.http.request(method, path, **options)
        assert response.status_code != 500, response.text
        self.heard.append(f"{response.headers} {response.text}")

    async def command(self, *words, **options):
        self.heard.append((await spikeline(*words, **options)).output)

    async def source(self, name, connector, config):
        for tool in ("discover_source", "test_source"):
            await self.call(tool, connector=connector, config=config)
        return await self.call("create_source", name=name, connector=connector, config=config)


async def declare_and_break(sweep, app, dsn, api, tls):
    """Jobs that work at first, and then fail while they hold their secrets."""
    request = {"url": f"{api.url}/items?api_key={API_KEY}", "credential": f"Bearer {API_KEY}"}
    signed = {"signature_scheme": "hmac_sha256", "signing_secret": SIGNING_SECRET}
    trigger = {"condition": {"threshold": 1}, "webhook_url": f"{api.url}/hooks/{HOOK_KEY}"}
    sink = {"endpoint": dsn, "table": "copies", "inputs": ["hook"], "batch.timeout_secs": 0}
    for made in (
        await sweep.source("orders", "postgres", {"dsn": dsn, "table": "orders"}),
        await sweep.source("api", "http_poll", request),
        await sweep.source("hook", "webhook", signed),
        await sweep.call("manage_sink", action="create", name="out", config=sink),
        await sweep.call("manage_trigger", action="create", name="alarm", config=trigger),
    ):
        assert not made.is_error, made

    api.answer = lambda call: Answer({"error": f"bad {call.target} {call.headers['Authorization']}"}, 401)
    await app.execute("DROP TABLE orders, copies")
    await sweep.request("POST", "/ingest/hook", json={"n": 1})
    await sweep.request("POST", "/ingest/hook", json={}, headers={"X-Signature": SIGNING_SECRET})
    for name in ("orders", "api"):
        await sweep.call("manage_source", action="resume", name=name)
        await eventually(partial(sweep.agent.source, name), lambda source: source["last_error"])
    await eventually(lambda: sweep.agent.sink("out"), lambda sink: sink["last_error"])
    await eventually(lambda: any(HOOK_KEY in call.path for call in api.calls))

    await sweep.source("again", "http_poll", request)
    await sweep.source("metrics", "prometheus", {"url": api.url, "bearer_token": API_KEY})
    await sweep.source(
        "tls", "postgres", {"dsn": dsn, "ssl_client_pem": tls.certificate, "ssl_client_key": tls.key}
    )
    await sweep.source("tls", "postgres", {"dsn": dsn, "ssl_ca_pem": tls.key})


def broken_addresses(dsn, port):
    quoted = PASSWORD.replace("'", r"\'")
    return [
        f"postgresql://nobody:{PASSWORD}@127.0.0.1:{port}/shop",
        f"postgresql://nobody:{PASSWORD}@127.0.0.1:{free_port()}/shop",
        f"postgresql://nobody@127.0.0.1:{port}/shop?password={quote(PASSWORD, safe='')}",
        f"host=127.0.0.1 port={port} user=nobody password='{quoted}'",
        f"host=127.0.0.1 port={port} user=nobody password={PASSWORD}",
        f"{dsn}_missing",
        f"{dsn}?passfile=x",
    ]


async def misplace(sweep, secret, dsn):
    """The secret, wherever it does not belong."""
    for config in (
        *({option: secret} for option in ("table", "columns", "cursor_column", "mode", "retention")),
        {secret: 1},
    ):
        await sweep.call(
            "test_source", connector="postgres", config={"dsn": dsn, "table": "orders", **config}
        )
    for config in (
        *({"labels": [{"name": "a", part: secret}]} for part in ("name", "const", "pattern")),
        {"text_template": secret},
        {"severity_map": {secret: "error"}},
    ):
        await sweep.call("create_source", name="misplaced", connector="webhook", config=config)
        await sweep.call("manage_source", action="update", name="hook", config=config)
    await sweep.call("create_source", name=secret, connector="webhook")
    await sweep.call("create_source", connector=secret, config={"dsn": secret})
    for option in ("table", "inputs", "sql_template"):
        config = {"endpoint": dsn, "table": "t", "inputs": ["hook"], option: secret}
        await sweep.call("manage_sink", action="create", name="misplaced", config=config)
    for option in ("description", "sources"):
        config = {"condition": {"threshold": 1}, option: secret}
        await sweep.call("manage_trigger", action="create", name="misplaced", config=config)
    for tool in ("query_timeline", "investigate_spike"):
        for argument in ("sources", "group_by", "since", "cursor", "key"):
            await sweep.call(tool, **{argument: secret})
        await sweep.call(tool, where={secret: 1})
    await sweep.call(secret)


async def take_every_route(sweep, secret):
    for operation in OPERATIONS:
        path = operation.path.format(name=quote(secret, safe=""))
        await sweep.request(operation.method, path, json={"name": secret, "config": {secret: secret}})
        await sweep.request(operation.method, path, content=f'{{"dsn": {secret}', params={secret: secret})
    for path in (f"/ingest/{quote(secret, safe='')}", "/v1/logs"):
        await sweep.request("POST", path, content=secret, headers={"Content-Encoding": "gzip"})
    await sweep.request("POST", "/ingest/hook", headers={"Authorization": f"Bearer {API_KEY}"})


async def run_every_command(sweep, secret):
    catalog = [{"name": "bad", "connector": "postgres", "config": {"dsn": secret, "table": secret}}]
    await sweep.command("apply", "-", input=json.dumps(catalog))
    await sweep.command("apply", "-", "--json", input=f"- name: [{secret}")
    await sweep.command("secret", "set", "planted", input=secret)
    for command in (["secret", "delete"], ["token"], ["query", "--since"], ["investigate", "--since"]):
        await sweep.command(*command, secret)
    for command in (["status"], ["status", "--json"], ["export"], ["doctor"], ["secret", "list"]):
        await sweep.command(*command)


async def test_no_piece_of_a_planted_secret_shows_anywhere(
    environment, settings, tmp_path, postgres, app, app_url
):
    role = f"planted_{os.getpid()}"
    await app.execute(f"CREATE ROLE {role} SUPERUSER LOGIN PASSWORD $${PASSWORD}$$")
    await app.execute("CREATE TABLE orders (id serial PRIMARY KEY); CREATE TABLE copies (n int)")
    address = app_url.rpartition("@")[2]
    dsn, tls = f"postgresql://{role}:{quote(PASSWORD, safe='')}@{address}", Certificates().client(role)
    addresses = broken_addresses(dsn, re.search(r":(\d+)", address)[1])

    with MockApi([{"id": 1}]) as api, (tmp_path / "server.log").open("w") as log:
        async with (
            ServerProcess(environment, log=log) as server,
            server.agent() as agent,
            admin_http(server.url) as http,
        ):
            sweep = Sweep(agent, http)
            await declare_and_break(sweep, app, dsn, api, tls)
            token = (await spikeline("token", "hook")).stdout.strip()
            await sweep.request(
                "POST", "/ingest/hook", content="{", headers={"Authorization": f"Bearer {token}"}
            )
            for broken in addresses:
                await sweep.call(
                    "test_source", connector="postgres", config={"dsn": broken, "table": "orders"}
                )
                await sweep.call("manage_sink", action="update", name="out", config={"endpoint": broken})
            for secret in (addresses[0], addresses[3], API_KEY, tls.key, token):
                await misplace(sweep, secret, dsn)
            for secret in (addresses[0], API_KEY):
                await take_every_route(sweep, secret)
            await run_every_command(sweep, addresses[0])
            for path in (
                "sources/orders",
                "sources/api",
                "sinks/out",
                "triggers/alarm/firings",
                "catalog/export",
            ):
                await sweep.request("GET", f"/api/{path}")
            await sweep.request("GET", "/metrics")
            family = psutil.Process(server.process.pid)
            processes = [process.cmdline() for process in (family, *family.children(recursive=True))]

    opening = partial(subprocess.run, [*SPIKELINE, "status"], capture_output=True, text=True)
    refused = await anyio.to_thread.run_sync(
        partial(opening, env=os.environ | {"SPIKELINE_STORE": addresses[0]})
    )
    dump = default_programs().run(
        "pg_dump", "--schema=spikeline", f"--dbname={environment['SPIKELINE_STORE']}"
    )
    assert (refused.returncode, "secret:auto-" in dump.stdout) == (1, True)
    files = [path for path in (tmp_path / "server.log", *settings.home.rglob("*")) if path.is_file()]
    places = [*sweep.heard, str(processes), refused.stderr, dump.stdout]

    key_text = tls.key.splitlines()[2]  # The line before it is the same in every key of this kind.
    # A token is in hex, so a short piece of it could turn up in any hash.
    pieces = {ADMIN_TOKEN[:24], token[:12], token[-12:], key_text[:12].lower(), key_text[-12:].lower()}
    pieces = pieces.union(*map(pieces_of, (PASSWORD, API_KEY, SIGNING_SECRET, HOOK_KEY)))
    places += [path.read_text(errors="replace") for path in files]
    leaks = [
        text[max(0, at - 200) : at + 100]
        for text in map(str.lower, places)
        if (at := max(text.find(piece) for piece in pieces)) >= 0
    ]
    assert not leaks, "\n".join(leaks)
    assert "Traceback" not in (tmp_path / "server.log").read_text()
