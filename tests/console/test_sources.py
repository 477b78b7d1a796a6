import json

from playwright.async_api import expect

from tests.support.api import Answer, MockApi

ORDERS = """
    CREATE TABLE customers (id int PRIMARY KEY);
    CREATE TABLE orders (
        id serial PRIMARY KEY, tenant_id text, status text, amount int, note text, api_key text,
        updated_at timestamptz NOT NULL DEFAULT now()
    );
    INSERT INTO orders (tenant_id, status, amount, api_key)
    SELECT 'tenant-' || n % 3, 'paid', CASE WHEN n % 2 = 0 THEN n END, 'never-shown' FROM generate_series(1, 30) n
"""


async def test_a_table_is_discovered_adjusted_saved_edited_paused_and_deleted(console, agent, app, app_url):
    await app.execute(ORDERS)
    page = console.page
    await console.follow("Add source")
    await page.get_by_role("link", name="postgres").click()
    await console.field("DSN").fill(app_url)
    await console.press("Discover")
    await console.field("Filter tables").fill("ORD")
    await expect(page.get_by_role("button", name="customers")).to_be_hidden()
    await page.get_by_role("button", name="orders").click()

    await console.shows("'updated_at' is the time of a row's last change")
    await console.shows("'tenant_id' names the entity")
    await console.shows("look like credentials, and are not read: api_key")
    await console.press("amount")
    await page.get_by_role("group", name="Labels").get_by_label("Primary").last.check()
    await console.field("Poll").fill("200ms")
    await console.press("Test")
    await expect(console.card("Sample events").locator("details")).to_have_count(5)
    assert (await agent.manage_source(action="list"))["sources"] == []
    await console.press("Save")

    await expect(console.card("Health")).to_contain_text("Events30")
    await expect(console.card("Fields").get_by_role("row", name="amount")).to_contain_text("50%")
    config = (await agent.source("orders"))["config"]
    assert config["columns"] == ["amount"]
    assert [label["name"] for label in config["labels"] if label.get("primary")] == ["status"]
    assert app_url not in await page.content()

    # News arrives without taking the focus.
    pause = page.get_by_role("button", name="Pause")
    await pause.focus()
    await app.execute("UPDATE orders SET amount = 777, updated_at = now() WHERE id = 2")
    await expect(console.card("Health")).to_contain_text("Events31")
    await expect(pause).to_be_focused()
    await console.card("Recent events").get_by_text("amount=777").click()
    await expect(console.field("Changed fields")).to_contain_text("amount2→777")

    await console.follow("Edit")
    await console.field("Columns").fill("")
    await page.get_by_text("More options").click()
    await console.field("Retention").fill("soon")
    console.allow("400")
    await console.press("Save")
    await expect(page.locator("main").get_by_role("alert")).to_contain_text("retention")
    await console.field("Retention").fill("30d")
    await console.press("Save")
    await console.press("Pause")
    await expect(page.get_by_role("heading", level=1)).to_contain_text("paused")
    del config["columns"]
    assert (await agent.source("orders"))["config"] == config | {"retention": "30d"}

    console.allow("404")  # A refresh may cross the deletion.
    await console.press("Delete")
    await page.keyboard.press("Escape")
    await console.press("Delete")
    await page.get_by_label("Also erase its events").check()
    await console.press("Delete", page.get_by_role("dialog"))
    await console.shows("Its events are erased")
    await console.shows("No sources yet")


async def test_an_api_shows_its_reply_and_then_its_wait(console, agent):
    deploys = [{"id": n, "created_at": f"2026-01-0{n}T00:00:00Z", "message": f"release {n}"} for n in (1, 2)]
    with MockApi(Answer(status=401)) as api:
        await console.open("sources/+?connector=http_poll")
        await console.field("URL").fill(api.url)
        await console.field("Credential").fill("Bearer key-0123456789")
        console.allow("40[01]")
        await console.press("Discover")
        await expect(console.page.locator("main").get_by_role("alert")).to_contain_text("401")
        await expect(console.page.locator("#connection")).to_be_hidden()

        api.answer = {"data": deploys}
        await console.press("Discover")
        await expect(console.card("The API's reply")).to_contain_text('"message": "release 2"')
        await console.field("Name").first.fill("deploys")
        await console.press("Save")
        await expect(console.card("Recent events")).to_contain_text("release 2")
        assert api.calls[-1].headers["Authorization"] == "Bearer key-0123456789"
        assert (await agent.source("deploys"))["config"]["id_field"] == "id"

        api.answer = Answer(status=429, headers={"Retry-After": 600})
        await console.press("Pause")
        await console.press("Resume")
        await expect(console.page.get_by_role("heading", level=1)).to_contain_text("waiting")
        await console.shows("Next try in 10 min")


async def test_a_push_source_says_where_to_send(console, agent):
    await console.open("sources/+?connector=webhook")
    await console.field("Sample").fill(
        json.dumps({"service": "cart", "level": "error", "message": "it broke"})
    )
    await console.press("Discover")
    await console.press("Test")
    await expect(console.card("Sample events")).to_contain_text("it broke")
    await console.field("Name").first.fill("hooks")
    await console.press("Save")
    await console.shows(f"{console.url}/ingest/hooks")
    await console.shows("spikeline token hooks")

    for connector, path in {"otlp": "", "alertmanager": "/ingest/alertmanager"}.items():
        await console.open(f"sources/+?connector={connector}")
        await console.press("Fill it in by hand")
        await console.field("Name").first.fill(connector)
        await console.press("Save")
        await expect(console.card("Send events to it")).to_contain_text(console.url + path)


async def test_saving_a_form_untouched_changes_nothing(console, agent):
    label = {"name": "zone", "field": "a,b", "pattern": " +", "replace": " ", "map": {"eu": "Europe"}}
    config = {"labels": [label], "text_template": " two\nlines ", "severity_map": {"500": "error"}}
    before = (await agent.create_source(name="odd", connector="webhook", config=config))["source"]["config"]
    await console.open("sources/odd/edit")
    await console.press("Save")
    await expect(console.card("Health")).to_be_visible()
    assert (await agent.source("odd"))["config"] == before


async def test_a_backfill_shows_its_progress(console, agent):
    await agent.create_source(name="big", connector="webhook", config={})
    async with agent.engine.store.control() as connection:
        detail = {"progress": {"rows": 2500, "estimated_rows": 10_000}}
        await connection.execute("UPDATE spikeline.health SET detail = $1", detail)
    await console.open("sources/big")
    await console.shows("2,500 of about 10,000 rows")
    await expect(console.page.get_by_role("meter", name="Backfill")).to_have_attribute("aria-valuenow", "25")
