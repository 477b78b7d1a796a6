"""Tables of other shapes, into the timeline and on to a new table, held against the usual one byte for byte."""

from dataclasses import replace

from bench.rig import milliseconds, until_delivered, until_upkeep_rests
from bench.shapes import OF_EVENTS, OF_ROWS, USUAL
from bench.suites.backfill import backfill
from bench.tables import check_same_orders

SHARE = 0.3
"""Of the usual number of rows, since there are eleven tables."""


async def _measure(rig, shape):
    shape = replace(shape, share=shape.share * SHARE)
    async with (
        shape.database(rig) as (source_url, source),
        shape.database(rig) as (target_url, target),
        rig.spikeline() as spikeline,
    ):
        agent, rows = spikeline.agent, await shape.make_table(rig, source)
        megabytes = await source.fetchval(
            "SELECT sum(length(to_json(orders)::text)) / 1e6::float FROM orders"
        )
        reading = await backfill(rig, agent, source_url, rows) / rows * megabytes
        await until_upkeep_rests(spikeline.store_url)
        query = await milliseconds(lambda _: agent.query_timeline(key="tenant-7", since="20y"), 3)
        with rig.stopwatch() as watch:
            config = {"endpoint": target_url, "table": "orders", "inputs": ["orders"]}
            await agent.manage_sink(action="create", name="copy", config=config)
            await until_delivered(target, rows)
        await check_same_orders(source, target)
    return reading, megabytes / watch.seconds, query


async def run(rig, report):
    usual_reading, usual_writing, query = await _measure(rig, USUAL)
    report.add("One entity: usual", query, "ms")
    for shape in OF_ROWS + OF_EVENTS:
        reading, writing, query = await _measure(rig, shape)
        report.add(f"Backfill: {shape.name}", reading, "MB/s", "usual", usual_reading, at_least=0.33)
        report.add(f"Sink: {shape.name}", writing, "MB/s", "usual", usual_writing, at_least=0.33)
        report.add(f"One entity: {shape.name}", query, "ms")
