"""Table to table, beside dlt."""

import tempfile

from bench.peers import dlt
from bench.rig import until_delivered
from bench.shapes import USUAL
from bench.tables import check_same_orders

DAY_BEFORE_LAST = "now() - interval '1 day' * (2 - share) - interval '1 minute'"
UPDATE_ALL = "UPDATE orders SET amount = amount + 1, updated_at = updated_at + interval '1 day'"


async def run(rig, report):
    await compare(rig, report, USUAL, "Mirror")


async def compare(rig, report, shape, title, at_least=2):
    async with (
        shape.database(rig) as (url, source),
        shape.database(rig) as (our_url, our_target),
        shape.database(rig) as (appended_url, appended),
        shape.database(rig) as (merged_url, merged),
        rig.spikeline() as spikeline,
    ):
        agent, rows = spikeline.agent, await shape.make_table(rig, source, updated_at=DAY_BEFORE_LAST)
        config = {"dsn": url, "table": "orders", "cursor_column": "updated_at", "timeline": False}
        # These load the code. dlt's imports are not timed either.
        await agent.test_source(connector="postgres", config=config)
        await agent.manage_sink(action="list")
        with rig.stopwatch() as first_load:
            await agent.create_source(name="orders", connector="postgres", config=config)
            sink = {"endpoint": our_url, "table": "orders", "inputs": ["orders"]}
            await agent.manage_sink(action="create", name="copy", config=sink)
            await until_delivered(our_target, rows)
        await check_same_orders(source, our_target)
        await agent.manage_sink(action="pause", name="copy")

        with tempfile.TemporaryDirectory() as appending, tempfile.TemporaryDirectory() as merging:
            with rig.stopwatch():
                append_seconds = await dlt.load(url, appended_url, "append", appending)
            await check_same_orders(source, appended, "loaded.orders")
            await dlt.load(url, merged_url, "merge", merging)
            await source.execute(UPDATE_ALL)
            await source.execute("VACUUM ANALYZE orders")
            with rig.stopwatch():
                merge_seconds = await dlt.load(url, merged_url, "merge", merging)
            await check_same_orders(source, merged, "loaded.orders")

        with rig.stopwatch() as update:
            await agent.manage_sink(action="resume", name="copy")
            await until_delivered(our_target, 2 * rows)
        await check_same_orders(source, our_target)
    for task, ours, peer, theirs in [
        ("first load", first_load.seconds, "dlt append", append_seconds),
        ("every row updated", update.seconds, "dlt merge", merge_seconds),
    ]:
        report.add(f"{title}, {task}", rows / ours, "rows/s", peer, rows / theirs, at_least=at_least)
