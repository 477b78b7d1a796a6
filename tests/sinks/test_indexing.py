"""A new table gets its index after the first load, and no row waits for one that cannot be built."""

import random
import re

import pytest

from spikeline.sinks.delivery import ledger
from spikeline.sinks.tables import indexes
from spikeline.sinks.tables.catalog import QualifiedName
from spikeline.sinks.tables.indexes import PendingIndex
from tests.sinks.conftest import plain
from tests.support.agent import eventually
from tests.support.proxy import Proxy

PLACE = QualifiedName("public", "t")
PROMISE = 'Spikeline is loading this table, and will then index it on ["key", "time"]'
HALF_LOADED = f"CREATE TABLE t (n int, key text, time timestamptz); COMMENT ON TABLE t IS '{PROMISE}'"
STATE = "SELECT count(*), obj_description('t'::regclass) FROM pg_indexes WHERE tablename = 't'"
INDEXED = [(1, None)]
# Notes how many rows each index is built on. The first build can be made to lose its connection.
WATCH_BUILDS = """
    CREATE TABLE builds (rows int); CREATE SEQUENCE tries;
    CREATE FUNCTION watch() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
        IF nextval('tries') = 1 AND {crash} THEN PERFORM pg_terminate_backend(pg_backend_pid()); END IF;
        INSERT INTO builds SELECT count(*) FROM t;
    END $$;
    CREATE EVENT TRIGGER watch ON ddl_command_end WHEN TAG IN ('CREATE INDEX') EXECUTE FUNCTION watch();
"""


@pytest.fixture(autouse=True)
def small_scale(monkeypatch):
    monkeypatch.setattr(indexes, "BULK_ROWS", 10)
    monkeypatch.setattr(indexes, "LOCK_SECONDS", 0.05)
    monkeypatch.setattr(indexes, "FIRST_WAIT_SECONDS", 0.05)


async def test_a_small_load_is_indexed_first_and_two_sinks_build_one_index(rig):
    await rig.send({"n": 1})
    await rig.create(WATCH_BUILDS.format(crash=False))
    await rig.drained()
    assert await rig.rows("TABLE builds") == [(0,)] and await rig.rows(STATE) == INDEXED

    await rig.warehouse.execute(f"DROP TABLE t; TRUNCATE builds; {HALF_LOADED}")
    async with rig.warehouse.transaction():
        # Both then know of the debt before either can pay it.
        await rig.warehouse.execute("LOCK t IN ROW EXCLUSIVE MODE")
        await rig.act("resume")
        await rig.create(name="second", where={"n": {"gt": 0}})
        for name in ("out", "second"):
            await rig.until(lambda sink: "upkeep_error" in sink, name)
        assert (await rig.deliver({"n": 2}))["metrics"]["component_errors_total"] == 0
    for name in ("out", "second"):
        await rig.until(lambda sink: "upkeep_error" not in sink, name)
    assert await rig.rows(STATE) == INDEXED and len(await rig.rows("TABLE builds")) == 1


async def test_a_large_load_is_indexed_last_despite_a_pause_an_edited_comment_and_a_crash(rig):
    await rig.send(*({"n": n} for n in range(65)))
    await rig.create(
        f"""
        {WATCH_BUILDS.format(crash=True)} {ledger.ddl(ledger.LEDGER_TABLE)};
        CREATE FUNCTION gate() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NEW; END';
        CREATE TRIGGER gate BEFORE UPDATE ON {ledger.LEDGER_TABLE} FOR EACH ROW WHEN (NEW.commits = 3)
        EXECUTE FUNCTION gate();
        SELECT pg_advisory_lock(1)
        """,
        batch_size=10,
        request={"concurrency": "none"},
    )
    await rig.until(lambda sink: sink["sent"] == 20)
    await rig.act("pause")
    assert await rig.rows(STATE) == [(0, PROMISE)]
    await rig.warehouse.execute(f"COMMENT ON TABLE t IS '{PROMISE} Ask sales.'; SELECT pg_advisory_unlock(1)")
    await rig.act("resume")
    await eventually(lambda: rig.rows(STATE), lambda state: state == [(1, "Ask sales.")])
    assert await rig.rows("SELECT rows, last_value FROM builds, tries") == [(65, 2)]
    assert (await rig.drained())["sent"] == 65


@pytest.mark.parametrize(("remedy", "indexes"), [("DELETE FROM t", 1), ("COMMENT ON TABLE t IS NULL", 0)])
async def test_rows_go_on_past_an_index_that_cannot_be_built(rig, remedy, indexes):
    await rig.warehouse.execute(HALF_LOADED)
    await rig.warehouse.execute("INSERT INTO t VALUES (0, $1)", random.Random(0).randbytes(4000).hex())
    await rig.create()
    sink = await rig.deliver({"n": 1})
    assert sink["sent"] == 1 and re.search("CREATE INDEX.*index row size.*resume", sink["upkeep_error"])
    await rig.warehouse.execute(remedy)
    await rig.act("resume")
    await rig.until(lambda sink: "upkeep_error" not in sink)
    assert await rig.rows(STATE) == [(indexes, None)]


async def test_a_build_that_meets_a_silent_network_is_tried_again(rig, postgres):
    async with Proxy(postgres.port) as proxy:
        proxy.black_hole_at(re.compile(rb"statement_timeout = 0;"), delivered=False)
        await rig.create(endpoint=plain(proxy.url(rig.url)), request={"timeout_secs": 0.5})
        await eventually(lambda: rig.rows(STATE), lambda state: state == INDEXED)
        assert proxy.trapped.is_set()


@pytest.mark.parametrize(
    ("comment", "index"),
    [
        (f"Orders. {PROMISE}", PendingIndex(PLACE, ["key", "time"], "Orders.")),
        ("Orders.", None),
        (PROMISE[:-3], None),
        (PROMISE.replace('"key"', "1"), None),
    ],
)
def test_an_edited_comment_keeps_the_debt_as_long_as_it_can_be_read(comment, index):
    assert PendingIndex.in_comment(PLACE, comment) == index
