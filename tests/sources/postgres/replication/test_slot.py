"""What replication asks of a database, and what it leaves there."""

import asyncio
import re
import secrets

import anyio
import asyncpg
import httpx2
import pytest

from spikeline.sources.models import Declaration, SourceCommand
from spikeline.store import key_index
from tests.sources.postgres.replication.conftest import BY_TENANT, ORDERS, Replica
from tests.support.agent import ServerProcess, ToolFailed, admin_http, eventually
from tests.support.pgbouncer import PgBouncer
from tests.support.postgres import Postgres, connected

WAITING_FOR_LOCKS = "SELECT count(*) FROM pg_locks WHERE NOT granted"


@pytest.fixture
async def keep_size(app):
    async def change(size):
        await app.execute(f"ALTER SYSTEM SET max_slot_wal_keep_size = '{size}'")
        await app.execute("SELECT pg_reload_conf()")
        await eventually(lambda: app.fetchval("SHOW max_slot_wal_keep_size"), size.__eq__)

    yield change
    await change("2GB")


async def test_discovery_gives_the_sql_for_all_that_is_missing(replica, app, agent, reader_url, keep_size):
    owner = f"owner_{secrets.token_hex(4)}"
    await app.execute(
        f"CREATE TABLE orders (note text); CREATE ROLE {owner}; ALTER TABLE orders OWNER TO {owner}"
    )
    await keep_size("-1")
    replica.dsn = reader_url
    found = await agent.discover_source(connector="postgres", config=replica.config(mode="cursor"))
    assert "cursor_column" not in found["proposed_config"]
    [offer] = [warning for warning in found["warnings"] if warning.startswith("mode: replication")]
    with pytest.raises(ToolFailed, match="REPLICA IDENTITY FULL"):
        await replica.create()
    assert not await replica.leftovers()

    statements = re.findall(r"(?<!or else: )((?:ALTER|GRANT|SELECT) [^;]*);", offer)
    assert len(statements) == 6
    for statement in statements:
        await app.execute(statement)
    await app.execute("INSERT INTO orders VALUES ('first')")
    found = await agent.discover_source(connector="postgres", config=replica.config())
    trial = await agent.test_source(connector="postgres", config=found["proposed_config"])
    assert [event["op"] for event in trial["sample"]] == ["insert"]
    assert not await replica.leftovers()
    await replica.start()
    await app.execute("UPDATE orders SET note = 'second'")
    assert (await replica.events("op", "previous"))[-1] == ("update", {"note": "first"})
    assert not (await replica.manage("delete"))["warnings"]
    assert not await replica.leftovers()


async def test_a_server_that_logs_too_little_is_told_so(agent):
    with Postgres({"wal_level": "replica", "max_replication_slots": 0}) as server:
        server.psql(server.url(), ORDERS)
        config = {"dsn": server.url(), "table": "orders"}
        found = await agent.discover_source(connector="postgres", config=config)
        assert "mode" not in found["proposed_config"]
        assert "ALTER SYSTEM SET wal_level = logical;" in found["warnings"][-1]
        with pytest.raises(ToolFailed, match=r"wal_level = logical.*max_replication_slots = 10"):
            await agent.test_source(connector="postgres", config=config | {"mode": "replication"})


async def test_what_cannot_be_replicated_safely_is_refused(replica, app):
    await app.execute(
        f"""
        {ORDERS} CREATE VIEW seen AS TABLE orders; CREATE UNLOGGED TABLE fleeting (id int PRIMARY KEY);
        CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE heir () INHERITS (parent);
        CREATE TABLE keyless (id int) PARTITION BY LIST (id); CREATE TABLE late (id int PRIMARY KEY DEFERRABLE);
        CREATE TABLE split (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE leaf PARTITION OF split DEFAULT;
        ALTER TABLE leaf REPLICA IDENTITY NOTHING
        """
    )
    for options, advice in [
        ({"table": "seen"}, "is a view"),
        ({"table": "fleeting"}, "SET LOGGED"),
        ({"table": "parent"}, "inherit"),
        ({"table": "keyless"}, "needs a primary key"),
        ({"table": "late"}, "deferrable"),
        ({"table": "split"}, '"leaf" REPLICA IDENTITY DEFAULT'),
        ({"timeline": False}, "short retention"),
    ]:
        with pytest.raises(ToolFailed, match=advice):
            await replica.create(**options)
    assert not await replica.leftovers()


async def test_only_a_person_waives_a_limit_on_retained_wal(replica, app, agent, keep_size):
    await app.execute(ORDERS)
    await keep_size("-1")
    with pytest.raises(ToolFailed, match="ALTER SYSTEM SET max_slot_wal_keep_size"):
        await replica.create()
    with pytest.raises(ToolFailed, match="Only a person"):
        await replica.create(allow_unlimited_wal=True)
    config = replica.config(allow_unlimited_wal=True)
    declaration = Declaration(name="orders", connector="postgres", config=config, poll="50ms")
    await agent.engine.sources.create(declaration, by_person=True)
    await replica.manage("update", config={"labels": BY_TENANT})
    assert "unlimited" in (await replica.catch_up())["warning"]


async def test_the_slot_advances_when_only_others_write_and_shows_what_it_holds(
    replica, app, source_postgres
):
    await app.execute(ORDERS)
    await replica.start()
    await replica.pause()
    source_postgres.psql(
        source_postgres.create_database(), "CREATE TABLE other AS SELECT generate_series(1, 50000) AS n"
    )
    assert (await replica.agent.source("orders"))["retained_wal_bytes"] > 2_000_000
    await replica.manage("resume")

    async def retained():
        await app.execute("CHECKPOINT")  # It logs a restart point, as Postgres does by itself every 15 s.
        return (await replica.catch_up())["retained_wal_bytes"]

    await eventually(retained, lambda size: size < 100_000)
    assert await replica.events("op") == []


async def test_a_lost_slot_is_made_good(replica, app, warehouse, warehouse_url, keep_size):
    await app.execute(f"{ORDERS} INSERT INTO orders VALUES (1, 'acme'), (2, 'globex'), (3, 'initech')")
    await replica.start(labels=BY_TENANT, limit=1)
    await replica.add_sink(warehouse_url)
    await replica.pause()
    await app.execute(
        "DELETE FROM orders WHERE id > 1; UPDATE orders SET status = 'x'; INSERT INTO orders VALUES (4)"
    )
    await keep_size("1MB")

    async def status():
        for statement in ("SELECT pg_logical_emit_message(true, '', ''), pg_switch_wal()", "CHECKPOINT"):
            await app.execute(statement)
        return await app.fetchval(
            "SELECT wal_status FROM pg_replication_slots WHERE database = current_database()"
        )

    await eventually(status, "lost".__eq__)
    await keep_size("2GB")
    await replica.manage("resume")
    await replica.until_sink_is_equal(warehouse)
    assert (await replica.events("op", "key"))[3:] == [
        ("gap", "orders"),
        ("update", "acme"),
        ("insert", "acme"),
        ("delete", "globex"),
        ("delete", "initech"),
    ]


async def test_a_plan_for_a_small_key_index_does_not_go_over_all_of_it(agent, store):
    await store.execute(
        "INSERT INTO spikeline.key_index VALUES (1, 1, '1', 'acme'); ANALYZE spikeline.key_index"
    )
    async with store.transaction():
        await store.execute(key_index._BY_INDEX)
        for query, *arguments in [(key_index._KEYS, 1, "1\t2"), (key_index._APPLY, 1)]:
            plan = [row[0].strip() for row in await store.fetch(f"EXPLAIN {query}", *arguments)]
            assert not [step for step in plan if step.startswith("Filter") or "Seq Scan" in step]


async def test_a_table_that_loses_its_identity_is_unpublished(replica, app, agent):
    await app.execute(f"{ORDERS} INSERT INTO orders VALUES (1)")
    await replica.start()
    await app.execute("ALTER TABLE orders DROP CONSTRAINT orders_pkey")
    await eventually(
        lambda: agent.source("orders"), lambda source: "IDENTITY" in (source["last_error"] or "")
    )
    await app.execute("UPDATE orders SET status = 'failed'; ALTER TABLE orders REPLICA IDENTITY FULL")
    await replica.manage("resume")
    assert await replica.events("op") == ["insert", "gap", "truncate", "insert"]


async def test_no_change_of_config_leaves_a_slot_behind(replica, app, store, http):
    await app.execute(f"{ORDERS} INSERT INTO orders VALUES (1)")
    await replica.start()
    first = await replica.leftovers()
    await replica.manage("update", config={"dsn": f"{replica.dsn}?connect_timeout=9"})
    assert await replica.events("op") == ["insert"]
    await app.execute("ALTER TABLE orders RENAME TO sales; UPDATE sales SET status = 'failed'")
    await replica.manage("update", config={"table": "sales"})
    assert await replica.events("op") == ["insert", "update"]
    assert len(first) == 2 and await replica.leftovers() == first
    await replica.pause()
    catalog = [
        {"name": "orders", "connector": "postgres", "config": replica.config(mode="cursor", table="sales")}
    ]
    (await http.post("/api/catalog/apply", json=catalog)).raise_for_status()
    assert not await replica.leftovers()
    await replica.manage("update", config={"mode": "replication"}, poll="50ms")
    await replica.manage("resume")
    await replica.catch_up()
    await replica.manage("delete", purge=True)
    assert not await replica.leftovers()
    assert not await store.fetch(
        "SELECT FROM spikeline.key_index UNION ALL SELECT FROM spikeline.key_index_batches"
    )


async def test_a_change_of_mode_stores_only_what_changed(replica, app, agent):
    await app.execute(f"{ORDERS} INSERT INTO orders VALUES (1, 'acme'), (2, 'glo\tbex'), (3, 'ini\\tech')")
    await app.execute(
        "ALTER TABLE orders DROP CONSTRAINT orders_pkey, ADD UNIQUE (id), REPLICA IDENTITY FULL"
    )
    await replica.create(mode="cursor", labels=BY_TENANT)
    await agent.until_events("orders", 3)
    await replica.manage("pause")
    await app.execute("DELETE FROM orders WHERE id = 2; UPDATE orders SET status = 'x' WHERE id = 1")
    await replica.manage("update", config={"mode": "replication"})
    await replica.manage("resume")
    assert (await replica.events("op", "key"))[3:] == [("insert", "acme"), ("delete", "glo\tbex")]
    await replica.manage("update", config={"mode": "cursor"})
    await app.execute("INSERT INTO orders VALUES (4)")
    assert (await agent.until_events("orders", 6))["events"] == 6


async def test_it_works_behind_pgbouncer(replica, app, app_url, source_postgres):
    await app.execute(f"{ORDERS} INSERT INTO orders VALUES (1)")
    with PgBouncer(source_postgres) as pooler:
        replica.dsn = pooler.url(app_url)
        await replica.start()
        await app.execute("DELETE FROM orders")
        assert await replica.events("op") == ["insert", "delete"]
        await replica.manage("delete")
    assert not await replica.leftovers()


async def test_a_delete_ends_the_wait_for_an_open_transaction(replica, app, app_url, other):
    await app.execute(ORDERS)
    await other.execute("BEGIN; INSERT INTO orders VALUES (1)")
    await replica.create()
    source = await eventually(lambda: replica.agent.source("orders"), lambda s: s["state"] == "waiting")
    assert "transactions" in source["last_error"]
    # As a run in another process would, which no cancellation reaches.
    [name] = set(await replica.leftovers())
    async with connected(app_url) as holder:
        holding = asyncio.create_task(
            holder.execute(f"SELECT pg_create_logical_replication_slot('{name}_', 'pgoutput')")
        )
        await eventually(replica.leftovers, lambda names: len(names) == 3)
        assert not (await replica.manage("delete"))["warnings"]
        with pytest.raises(asyncpg.PostgresError):
            await holding
    await other.close()
    assert not await replica.leftovers()


async def test_a_delete_whose_caller_gives_up_still_drops_the_slot(replica, app, other):
    await app.execute(ORDERS)
    await replica.start()
    [name] = set(await replica.leftovers())
    await other.execute(f"BEGIN; COMMENT ON PUBLICATION {name} IS 'locked'")
    async with anyio.create_task_group() as tasks:
        delete = SourceCommand(action="delete", name="orders")
        tasks.start_soon(lambda: replica.agent.engine.sources.manage(delete, by_person=False))
        await eventually(lambda: app.fetchval(WAITING_FOR_LOCKS))
        tasks.cancel_scope.cancel()
        with anyio.CancelScope(shield=True):
            await other.execute("ROLLBACK")
    assert not await replica.leftovers()


@pytest.mark.parametrize("purge", [False, True])
async def test_a_delete_that_is_killed_can_be_repeated(environment, store, app, app_url, other, purge):
    await app.execute(ORDERS)
    async with ServerProcess(environment) as server:
        async with server.agent() as agent:
            replica = Replica(agent, app, app_url, store)
            await replica.start()
        [name] = set(await replica.leftovers())
        await other.execute(f"BEGIN; COMMENT ON PUBLICATION {name} IS 'locked'")
        async with admin_http(server.url) as http:
            deleting = asyncio.create_task(http.delete("/api/sources/orders", params={"purge": purge}))
            await eventually(lambda: app.fetchval(WAITING_FOR_LOCKS))
            server.kill()
            with pytest.raises(httpx2.TransportError):
                await deleting
        await other.execute("ROLLBACK")

        await server.start()
        async with server.agent() as replica.agent:
            source = await replica.agent.source("orders")
            assert (source["state"], source["slot"]) == ("paused", name)
            assert not (await replica.manage("delete", purge=purge))["warnings"]
    assert not await replica.leftovers()


async def test_a_table_that_gains_an_heir_stops_its_source(replica, app):
    await app.execute(ORDERS)
    await replica.start()
    await app.execute("CREATE TABLE heir () INHERITS (orders)")
    await eventually(lambda: replica.agent.source("orders"), lambda s: "inherit" in (s["last_error"] or ""))
    assert not await replica.leftovers()


async def test_a_delete_says_what_to_run_when_the_database_is_down(replica, app, app_url, source_postgres):
    await app.execute(ORDERS)
    await replica.start()
    source_postgres.stop()
    try:
        [warning] = (await replica.manage("delete"))["warnings"]
    finally:
        source_postgres.start()
    source_postgres.psql(app_url, re.search("DROP PUBLICATION.*;", warning)[0])
    async with connected(app_url) as replica.app:
        assert not await replica.leftovers()
