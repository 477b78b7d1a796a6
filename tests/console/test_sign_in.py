import asyncio
import json
import os
import signal
import socket
import sys
import webbrowser
from pathlib import Path
from urllib.parse import urlsplit

import anyio
import httpx2
import pytest
from playwright.async_api import expect

from spikeline_server.console.passes import sign_in_link
from tests.support.agent import ADMIN_TOKEN, SPIKELINE, eventually, is_alive
from tests.support.commands import spikeline


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture
async def stranger(settings):
    async with httpx2.AsyncClient(base_url=settings.url, trust_env=False) as client:
        yield client


async def spend(client, link):
    return await client.post("/session", headers=bearer(link.rpartition("/")[2]))


async def test_nothing_is_served_without_credentials(http, stranger):
    page = await stranger.get("/")
    assert page.status_code == 401
    assert "spikeline console" in page.text
    for path in ("/console/main.js", "/console/missing.js", "/sign-in/link_guessed", "/api/sources"):
        assert (await stranger.get(path)).status_code == 401
    assert (await stranger.post("/session", headers=bearer("wrong"))).status_code == 401
    assert (await stranger.delete("/session")).status_code == 401

    for answer in (page, await http.get("/"), await http.get("/console/main.js")):
        policy = answer.headers["content-security-policy"]
        assert "default-src 'none'" in policy
        assert "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy
    assert (await http.get("/console/..%2Froutes.py")).status_code == 404
    assert (await http.get("/", headers={"Host": "rebound.example"})).status_code == 403
    assert (await http.post("/session", headers={"Origin": "http://127.0.0.1:1"})).status_code == 403


async def test_a_link_works_once_and_each_pass_opens_only_its_own_door(agent, settings, stranger):
    link = await sign_in_link(agent.engine, settings.url)
    assert (await stranger.get(link)).status_code == 200  # A preview does not spend it.
    assert (await stranger.get("/api/sources", headers=bearer(link.rpartition("/")[2]))).status_code == 401
    answer = await spend(stranger, link)
    assert "HttpOnly" in answer.headers["set-cookie"]
    assert (await spend(stranger, link)).status_code == 401
    assert "has been used" in (await stranger.get(link)).text

    session, cookies = bearer(answer.json()["pass"]), dict(stranger.cookies)
    assert (await stranger.get("/")).status_code == 200
    assert (await stranger.get("/api/sources")).status_code == 401
    assert (await stranger.get("/api/sources", headers=bearer(*cookies.values()))).status_code == 401
    assert (await stranger.get("/api/sources", headers=session)).status_code == 200
    assert (await stranger.get("/metrics", headers=session)).status_code == 401
    assert (await stranger.post("/session", headers=session)).status_code == 401

    await stranger.delete("/session", headers=session)
    stranger.cookies.update(cookies)
    assert (await stranger.get("/")).status_code == 401
    assert (await stranger.get("/api/sources", headers=session)).status_code == 401


async def test_a_link_expires_and_a_new_admin_token_ends_sessions(agent, settings, stranger):
    session = (await spend(stranger, await sign_in_link(agent.engine, settings.url))).json()["pass"]
    link = await sign_in_link(agent.engine, settings.url)
    async with agent.engine.store.control() as connection:
        await connection.execute(
            "UPDATE spikeline.console_passes SET expires_at = expires_at - interval '301 s'"
        )
    assert (await spend(stranger, link)).status_code == 401
    assert (await stranger.get("/api/sources", headers=bearer(session))).status_code == 200

    settings.token = type(settings.token)("another-admin-token-0123456789")
    assert (await stranger.get("/api/sources", headers=bearer(session))).status_code == 401
    assert (await stranger.get("/")).status_code == 401


async def test_a_pasted_token_signs_in_at_the_view_asked_for_and_is_not_kept(agent, tab):
    tab.allow("401")
    await tab.open("sinks")
    token = tab.page.get_by_label("admin token")
    await token.fill("wrong")
    await tab.press("Sign in")
    await expect(tab.page.get_by_role("alert")).to_contain_text("neither the admin token")
    await token.fill(ADMIN_TOKEN)
    await token.press("Enter")
    await tab.shows("No sinks yet")
    assert ADMIN_TOKEN not in json.dumps(await tab.page.context.storage_state())

    await tab.field("Theme").select_option("dark")
    await tab.page.reload()
    await expect(tab.page.locator("html")).to_have_css("color-scheme", "dark")

    async with agent.engine.store.control() as connection:
        await connection.execute("DELETE FROM spikeline.console_passes")
    await tab.shows("This session has ended")
    await tab.press("Sign out")
    await tab.shows("Sign in to Spikeline")


async def test_the_command_signs_a_browser_in_with_no_link_on_its_command_line(
    agent, browser, tmp_path, monkeypatch
):
    opened = []

    def open_in_tab(url):
        opened.append((url, Path(urlsplit(url).path).stat().st_mode & 0o777))
        asyncio.run_coroutine_threadsafe(page.goto(url), loop)
        return True

    loop, page = asyncio.get_running_loop(), await browser.new_page()
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    monkeypatch.setattr(webbrowser, "open", open_in_tab)
    monkeypatch.setattr("platform.system", lambda: "Linux")
    monkeypatch.setattr("platform.release", lambda: "6.1.0")
    result = await spikeline("console")
    [(url, mode)] = opened
    assert (mode, Path(urlsplit(url).path).exists()) == (0o600, False)
    assert result.stdout.strip().rpartition("/")[2] not in url
    assert ADMIN_TOKEN not in result.output
    await expect(page.get_by_text("Sign out")).to_be_visible(timeout=30_000)
    await page.close()


async def test_the_command_says_when_another_program_holds_the_port(settings, monkeypatch):
    monkeypatch.setattr("spikeline.doctor.PORT_SECONDS", 0.1)
    with socket.create_server((settings.host, settings.port)):
        result = await spikeline("console", "--no-browser")
    assert result.exit_code == 1
    assert "Cannot listen" in result.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="It is stopped by a signal")
async def test_the_command_serves_until_interrupted_and_the_page_outlives_it(environment, tab):
    async def start():
        command = [*SPIKELINE, "console", "--no-browser", "--json"]
        return await anyio.open_process(command, env=os.environ | environment, stderr=None)

    tab.allow("ERR_")
    process = await start()
    try:
        await tab.page.goto(json.loads(await process.stdout.receive())["url"])
        await tab.shows("No sources yet")
        process.send_signal(signal.SIGINT)
        assert await process.wait() == 0
        await tab.shows("Spikeline does not answer")
        await tab.shows("No sources yet")
        await tab.open("sinks/+")

        process = await start()
        await eventually(lambda: is_alive(tab.url), timeout=60)
        await expect(tab.field("Endpoint")).to_be_visible()
        await expect(tab.page.locator("#connection")).to_be_hidden()
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def test_a_sign_out_that_cannot_reach_the_server_says_so_and_ends_the_session_later(console, stranger):
    page = console.page
    session = bearer(await page.evaluate("localStorage.pass"))
    console.allow("(ERR_FAILED|401)")
    await page.route("**/session", lambda route: route.abort())
    await console.press("Sign out")
    await console.shows("Not signed out yet")
    await page.reload()
    await console.shows("Not signed out yet")
    await page.unroute("**/session")
    await console.shows("Sign in to Spikeline")
    assert (await stranger.get("/api/sources", headers=session)).status_code == 401
