import json

from tests.support.agent import eventually, over_stdio


async def test_pagila_payments_reach_the_timeline_and_another_database_over_stdio(
    environment, postgres, public_data, app, app_url, warehouse, warehouse_url
):
    for part in ("schema", "data"):
        postgres.psql(app_url, public_data / "pagila" / f"pagila-{part}.sql")
    rows = await app.fetchval("SELECT count(*) FROM payment")
    wish = {"dsn": app_url, "table": "payment", "labels": [{"name": "customer_id", "primary": True}]}

    async with over_stdio({**environment, "SPIKELINE_STORE": ""}) as agent:
        found = await agent.discover_source(connector="postgres", config=wish)
        trial = await agent.test_source(connector="postgres", config=found["proposed_config"])
        declaration = {
            "name": "payments",
            "connector": "postgres",
            "config": found["proposed_config"],
            "poll": "1s",
        }
        created = await agent.create_source(**declaration)
        await agent.create_source(**declaration)
        await agent.until_events("payments", rows)
        payment_id = await app.fetchval(
            "INSERT INTO payment VALUES (DEFAULT, 7, 1, 1, 9.99, '2022-07-30') RETURNING payment_id"
        )
        await agent.until_events("payments", rows + 1)
        timeline = await agent.query_timeline(key=7, since="2022-01-01", include_payload=True)
        sink = {"endpoint": warehouse_url, "table": "payments", "inputs": ["payments"]}
        made = await agent.manage_sink(action="create", name="copy", config=sink)
        await eventually(lambda: agent.sink("copy"), lambda status: status["sent"] == rows + 1)

    assert trial["sample"]
    assert "spikeline serve --http" in " ".join(created["notes"])
    assert timeline["events"][0]["payload"]["payment_id"] == payment_id
    everything = (
        "SELECT payment_id, customer_id, staff_id, rental_id, amount, payment_date FROM {} ORDER BY 1"
    )
    assert await warehouse.fetch(everything.format("payments")) == await app.fetch(
        everything.format("payment")
    )
    assert postgres.password not in json.dumps([found, trial, created, timeline, made])
