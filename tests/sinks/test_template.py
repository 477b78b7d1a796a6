"""sql_template."""

import pytest

from tests.support.agent import ToolFailed

INSERT = "INSERT INTO t (time, device_id, topic, metrics) VALUES"


async def test_a_template_fills_a_new_table_and_a_bad_row_costs_one(rig):
    await rig.create(
        sql_template=f"{INSERT} ($1, lower($2), $3 || ' $5;', to_jsonb(($4 ->> 'n')::int) /* $6 */); -- $7"
    )
    await rig.deliver(
        {"n": 1}, {"n": "x"}, {"n": 2, "topic": "Hall"}, {"n": 3, "topic": "a", "device_id": "D"}
    )
    assert await rig.rows("SELECT device_id, topic, metrics FROM t ORDER BY metrics") == [
        ("feed", "feed $5;", "1"),
        ("hall", "Hall $5;", "2"),
        ("d", "a $5;", "3"),
    ]
    assert len(await rig.letters()) == 1


async def test_a_template_may_upsert(rig):
    await rig.create(
        keys="device_id",
        sql_template=f"{INSERT} ($1, $2, $3, $4) ON CONFLICT (device_id) DO UPDATE SET metrics = t.metrics || $4",
    )
    await rig.deliver({"a": 1}, {"b": 2})
    assert await rig.rows("SELECT metrics FROM t") == [('{"a": 1, "b": 2}',)]


async def test_anything_but_one_plain_insert_into_the_table_is_refused(rig):
    await rig.warehouse.execute(
        """
        CREATE TABLE t (time timestamptz, device_id text, topic text, metrics jsonb); CREATE TABLE other (LIKE t);
        CREATE FUNCTION lower(jsonb) RETURNS jsonb RETURN $1
        """
    )
    for template, reason in [
        (f"{INSERT} ($1, $2, $3, $4); DELETE FROM other", "exactly one INSERT"),
        (f"{INSERT} ($1, $2, $3, $4); DROP TABLE other", "refused by Postgres"),
        (f"{INSERT} ($1, $2, $3, $4); END; DROP TABLE other; --", "refused by Postgres"),
        ("INSERT INTO other VALUES ($1, $2, $3, $4)", "own table"),
        ("UPDATE t SET time = $1, device_id = $2, topic = $3, metrics = $4", "exactly one INSERT"),
        (f"{INSERT} ($1, $2, '$3', $4)", "exactly \\$1"),
        (f"{INSERT} ($1, $2, $3 || $5, $4)", "refused by Postgres"),
        (f"{INSERT} ($1, $2, $3 || (SELECT 'x'), $4)", "subquery"),
        (f"WITH gone AS (DELETE FROM other) {INSERT} ($1, $2, $3, $4)", "CTE"),
        ("INSERT INTO t SELECT $1, $2, $3, $4 FROM other", "SELECT"),
        (f"{INSERT} ($1, $2, current_setting($3), $4)", "current_setting"),
        (f"{INSERT} ($1, $2, $3, lower($4))", "lower"),
        (f"{INSERT} ($1, $2, $3, $4) RETURNING pg_sleep(1)", "pg_sleep"),
    ]:
        with pytest.raises(ToolFailed, match=reason):
            await rig.create(sql_template=template)
    assert await rig.rows("TABLE other") == []
