"""Logical replication: draining a backlog, and keeping up with pgbench."""

import time
from functools import partial
from urllib.parse import unquote, urlsplit

import anyio

from bench.rig import BY_TENANT, check_timeline, peak_megabytes, until, until_stored
from bench.tables import ORDER_COLUMNS, ORDER_VALUES

BARE_BATCH = 50_000  # A source's default `limit`.
PGBENCH_SECONDS_A_MILLION_ROWS = 40

INSERT = f"""
    INSERT INTO orders SELECT {", ".join(ORDER_VALUES.values())}
    FROM generate_series(first, last) AS n, (SELECT 0.5 AS share) AS progress
"""
UPDATE = "UPDATE orders SET amount = amount + 1, status = 'paid' WHERE id BETWEEN first AND last"
DELETE = "DELETE FROM orders WHERE id BETWEEN first AND last"
# Each with the rows in a transaction, and each statement's share of the changes.
BACKLOGS = {
    "inserts, one a transaction": (1, {INSERT: 1}),
    "mixed changes, 100 a transaction": (100, {INSERT: 0.6, UPDATE: 0.3, DELETE: 0.1}),
}


async def run(rig, report):
    for name, backlog in BACKLOGS.items():
        await _drain(rig, report, name, *backlog)
    await _keep_up(rig, report)


async def _replicate(agent, url, table, **options):
    config = {"dsn": url, "table": table, "mode": "replication", **options}
    await agent.create_source(name=table, connector="postgres", config=config)
    return await until(lambda: agent.source(table), lambda source: source["state"] == "ok")


async def _drain(rig, report, name, rows_a_transaction, shares):
    changes = rig.sizes.rows
    async with rig.database() as (url, source), rig.spikeline() as spikeline:
        agent = spikeline.agent
        await source.execute(
            f"CREATE TABLE orders ({ORDER_COLUMNS}); CREATE PUBLICATION bare FOR TABLE orders"
        )
        await _replicate(agent, url, "orders", labels=BY_TENANT)
        await agent.manage_source(action="pause", name="orders")
        for slot in BARE:
            await source.execute("SELECT pg_create_logical_replication_slot($1, 'pgoutput')", slot)
        await source.execute("SET synchronous_commit = off")
        for statement, share in shares.items():
            await source.execute(
                f"""
                DO $$ DECLARE last bigint; first bigint := 1; BEGIN WHILE first <= {round(changes * share)} LOOP
                    last := first + {rows_a_transaction - 1}; {statement}; COMMIT; first := last + 1;
                END LOOP; END $$
                """
            )
        bare_rates = {}
        for slot, (title, drain) in BARE.items():
            with rig.stopwatch() as bare:
                await drain(source, slot)
            bare_rates[title] = changes / bare.seconds
            await source.execute("SELECT pg_drop_replication_slot($1)", slot)
        with rig.stopwatch() as ours:
            await agent.manage_source(action="resume", name="orders")
            await until_stored(agent, "orders", changes)
        megabytes = peak_megabytes(spikeline.server.process)
        await check_timeline(agent, "orders", changes)
        await agent.manage_source(action="delete", name="orders")
    for against in bare_rates.items():
        report.add(f"Replication, a backlog of {name}", changes / ours.seconds, "changes/s", *against)
    report.add(f"Peak memory in a backlog of {name}", megabytes, "MB")


def _peek(slot, end, most_messages):
    options = "'proto_version', '1', 'publication_names', 'bare'"
    return f"pg_logical_slot_peek_binary_changes('{slot}', {end}, {most_messages}, {options})"


async def _drain_at_once(source, slot):
    """The fastest that there is: its COPY bytes are dropped unread."""

    async def discard(_):
        pass

    end = await source.fetchval("SELECT quote_literal(pg_current_wal_flush_lsn())")
    await source.copy_from_query(
        f"SELECT data FROM {_peek(slot, end, 'NULL')}", output=discard, format="binary"
    )
    await source.execute(f"SELECT pg_replication_slot_advance('{slot}', {end})")


async def _drain_in_batches(source, slot):
    while messages := await source.fetch(f"SELECT lsn, data FROM {_peek(slot, 'NULL', BARE_BATCH)}"):
        await source.execute("SELECT pg_replication_slot_advance($1, $2)", slot, messages[-1]["lsn"])


BARE = {
    "at_once": ("one bare peek and advance", _drain_at_once),
    "in_batches": (f"bare peeks and advances of {BARE_BATCH:,} messages", _drain_in_batches),
}


async def _keep_up(rig, report):
    """Each of pgbench's transactions updates one account."""
    seconds = max(2, PGBENCH_SECONDS_A_MILLION_ROWS * rig.sizes.rows // 1_000_000)
    scale = max(1, rig.sizes.rows // 250_000)
    async with rig.database() as (url, source), rig.spikeline() as spikeline:
        agent = spikeline.agent
        await _pgbench(rig, url, "--initialize", f"--scale={scale}")
        copied = (await _replicate(agent, url, "pgbench_accounts"))["events"]
        await _pgbench(rig, url, "--client=4", "--jobs=2", f"--time={seconds}", "--no-vacuum")
        ended = time.perf_counter()
        written = await source.fetchval("SELECT count(*) FROM pgbench_history")
        await until_stored(agent, "pgbench_accounts", copied + written)
        behind = time.perf_counter() - ended
        await check_timeline(agent, "pgbench_accounts", copied + written)
        await agent.manage_source(action="delete", name="pgbench_accounts")
    report.add("pgbench beside replication", written / seconds, "transactions/s")
    report.add("Replication's lag as pgbench ends, with polls 5 s apart", behind, "s", at_most=10)


async def _pgbench(rig, url, *arguments):
    password = urlsplit(url).password
    command = ["pgbench", *arguments, url.replace(f":{password}@", "@", 1)]
    variables = {"PGPASSWORD": unquote(password)}
    result = await anyio.to_thread.run_sync(partial(rig.postgres.programs.run, *command, variables=variables))
    assert result.returncode == 0, result.stdout
