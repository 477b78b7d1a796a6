import json
import re

import anyio
import duckdb
import psutil
import pytest

from spikeline.core.errors import InvalidInput
from spikeline.core.times import now
from spikeline.secrets import Vault
from spikeline.timeline.sql import worker
from spikeline.timeline.sql.models import SqlQuery
from spikeline.timeline.sql.statement import checked
from tests.support.agent import ToolFailed, every_page
from tests.support.commands import spikeline
from tests.support.timeline import add_source, append, event
from tests.timeline.rows import add_table


@pytest.fixture
async def shop(agent):
    columns = {"id": "integer", "type": "text", "total": "numeric(12,2)", "at": "timestamp with time zone"}
    row = {"type": "card", "at": "2026-03-01T13:00:00+01:00"}
    changes = [(10**6, "insert", {"id": n, "total": 0.1, **row}) for n in (1, 2, 3)]
    changes += [(5, "update", {"id": 2, "total": 0.2, **row}), (5, "delete", {"id": 3})]
    await add_table(agent, "orders", columns, changes)
    logs = [
        event(now(), text="é paid", order=n % 3, http={"status": 200 + n}, id=1, ID="x") for n in range(6)
    ]
    await append(agent.engine, await add_source(agent.engine, "app.logs"), logs)


async def test_views_are_typed_and_join(agent, http, shop):
    joined = await agent.query_sql(
        sql="""SELECT 'é', o.id, sum(total), max(l.http.status) + 1, min(ID_2), min(o.at), min(o.type), min(o._type)
               FROM orders o JOIN app.logs l ON l.order = o.id WHERE http.status > 0 GROUP BY ALL ORDER BY 2;"""
    )
    assert joined["rows"] == [
        ["é", 1, 0.2, 205, "x", "2026-03-01T12:00:00Z", "card", "orders"],
        ["é", 2, 0.4, 206, "x", "2026-03-01T12:00:00Z", "card", "orders"],
    ]
    recent = (await http.post("/api/sql", json={"sql": "FROM orders", "since": "1h"})).json()
    assert recent == {
        "columns": ["id", "type", "total", "at"],
        "rows": [[2, "card", 0.2, "2026-03-01T12:00:00Z"]],
    }
    versions = (
        "SELECT count(*) AS n, max(payload ->> 'id') AS id, 2::HUGEINT << 70 AS big FROM events WHERE op > ''"
    )
    assert (await spikeline("sql", versions)).stdout.split() == ["n", "id", "big", "5", "3", str(2**71)]
    views = {view["name"]: view["columns"] for view in (await agent.query_sql())["views"]}
    assert list(views) == ["events", "app.logs", "orders"]
    assert {"time TIMESTAMP", "http.status BIGINT"} <= set(views["app.logs"])


async def test_errors_name_the_nearest_view_and_column(agent, shop):
    for sql, refusal in [
        ("SELECT o.totl FROM orders o", "Did you mean 'total'"),
        ("SELECT http.staus FROM app.logs", "Did you mean 'http.status'"),
        ("SELECT * FROM order_s", "Did you mean 'orders'"),
        (f"DESCRIBE '{__file__}'", "no view named"),
    ]:
        with pytest.raises(ToolFailed, match=refusal):
            await agent.query_sql(sql=sql)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT 1; SELECT 2",
        "COPY (SELECT 1) TO 'out.csv'",
        "SET enable_external_access = true",
        "EXPLAIN SELECT 1",
        "SHOW TABLES",
        "WITH gone AS (DELETE FROM logs RETURNING *) SELECT 1",
        "SELECT (SELECT max(content) FROM read_text('a'))",
        "FROM logs, LATERAL query('SELECT 1')",
        "SELECT message.stats() FROM logs",
        "SELECT current_setting('allowed_paths')",
        'FROM (WITH "a.parquet" AS (SELECT 1) SELECT 1), "a.parquet"',
        "FROM (WITH duckdb_views AS (SELECT 1) SELECT 1), duckdb_views",
    ],
)
def test_all_but_one_select_from_views_is_refused(sql):
    with pytest.raises(InvalidInput):
        checked(duckdb.default_connection(), sql)


def test_every_built_in_macro_that_reads_the_catalog_is_refused():
    connection = duckdb.connect()
    macros = connection.execute("SELECT function_name, macro_definition FROM duckdb_functions()").fetchall()
    reading = {
        name for name, body in macros if re.search(r"(duckdb|pragma)_|pg_catalog|current_setting", body or "")
    }
    assert reading
    for name in reading:
        with pytest.raises(InvalidInput):
            checked(connection, f"SELECT {name}(1)")


async def test_no_function_reveals_a_secret(agent, settings):
    await Vault(settings.home).set("own", "QZ7-plain-words")
    payload = {
        "url": "postgres://app:QZ7QZ7@db",
        "note": "sent QZ7-plain-words",
        "db": {"password": "QZ7 long QZ7"},
        "pin_code_secret": 77777777,
        "list": [{"api_key": "QZ7"}],
        "setting": {"name": "DB_PASSWORD", "value": "QZ7"},
    }
    logs = await add_source(agent.engine, "logs", [{"name": "who", "field": "db.password", "primary": True}])
    await append(agent.engine, logs, [event(now(), "QZ7 long QZ7", text="in as QZ7 long QZ7", **payload)] * 2)

    for selected in ("SELECT *, db, setting, labels, payload FROM logs", "FROM events"):
        answer = await agent.query_sql(sql=f"SELECT hex(COLUMNS(*)::VARCHAR) FROM ({selected}) LIMIT 1")
        shown = [bytes.fromhex(value or "").decode() for value in answer["rows"][0]]
        assert "***" in json.dumps(shown)
        assert not [value for value in shown if "QZ7" in value or "7777" in value]
    caught = await agent.query_sql(sql="SELECT count(*) FROM logs WHERE TRY(url LIKE '%app:***@db')")
    assert caught["rows"] == [[2]]


async def test_pages_hold_each_row_once(agent):
    rows = await every_page(
        agent.query_sql, "rows", sql="SELECT range, repeat('x', 90) FROM range(1500) GROUP BY 1"
    )
    assert sorted(row[0] for row in rows) == list(range(1500))
    assert "cut at" in (await agent.query_sql(sql="FROM range(10_000_000_000)"))["note"]


async def test_one_huge_value_is_stopped_by_the_memory_limit(agent):
    with pytest.raises(ToolFailed, match="memory"):
        await agent.query_sql(sql="SELECT length(md5(repeat('x', 900_000_000 + range::INT))) FROM range(2)")
    assert (await agent.query_sql(sql="SELECT 1"))["rows"] == [[1]]


async def test_a_slow_query_is_stopped_by_the_time_limit(agent, monkeypatch):
    monkeypatch.setattr(worker, "MAX_SECONDS", 1)
    with pytest.raises(ToolFailed, match="cancelled after"):
        await agent.query_sql(sql="SELECT max(hash(range)) FROM range(1e12::BIGINT)")


async def test_what_the_samples_missed_is_found_or_told(agent):
    events = [event(now(), ms=n, ok=True, size="big" if n % 2 else n) for n in range(20_000)]
    events[1234] = event(now(), ms="timeout", ok="maybe", oom={"mb": 900})
    await append(agent.engine, await add_source(agent.engine, "shop__logs"), events)

    answer = await agent.query_sql(sql="SELECT max(ms), count(ok), max(l.oom.mb) + 1 FROM logs l")
    assert answer["rows"] == [[19_999, 19_999, 901]]
    assert "1 in ms (DOUBLE), 1 in ok (BOOLEAN)" in answer["note"]
    assert "sort as text, in: size" in (await agent.query_sql(sql="SELECT max(size) FROM logs"))["note"]
    assert "note" not in await agent.query_sql(sql="SELECT count(*) FROM shop__logs")

    changes = [(1, "insert", {"id": n, "total": total}) for n, total in enumerate([1, 2.25, 10**20])]
    await add_table(agent, "retyped", {"id": "integer", "total": "integer"}, changes)
    answer = await agent.query_sql(sql="SELECT sum(total)::VARCHAR FROM retyped")
    assert (answer["rows"], answer.get("note")) == ([["100000000000000000003.25"]], None)


async def test_queries_share_a_process_and_nothing_else(agent, shop):
    others = {*psutil.Process().children()}

    def workers():
        return {each for each in {*psutil.Process().children()} - others if worker.__name__ in each.cmdline()}

    assert (await agent.query_sql(sql="SELECT count(*) FROM orders"))["rows"] == [[2]]
    [first] = workers()
    with pytest.raises(ToolFailed, match="no column"):
        await agent.query_sql(sql="SELECT nothing FROM orders")
    assert (await agent.query_sql(sql="SELECT count(*) FROM orders", since="1h"))["rows"] == [[1]]
    assert workers() == {first}

    with anyio.move_on_after(0.5):
        await agent.engine.query_sql(SqlQuery(sql="SELECT max(hash(range)) FROM range(1e12::BIGINT)"))
    assert not workers()
