import anyio

from spikeline.secrets.redaction import install_log_redaction
from spikeline_server.web import port
from tests.support.agent import ADMIN_TOKEN, in_process, is_alive


async def test_a_request_that_outlasts_the_grace_period_is_no_crash(settings, monkeypatch, caplog):
    install_log_redaction()
    monkeypatch.setattr(port, "GRACE_SECONDS", 0.05)
    async with in_process(settings):
        stream = await anyio.connect_tcp(settings.host, settings.port)
        headers = [f"Host: {settings.host}:{settings.port}", f"Authorization: Bearer {ADMIN_TOKEN}"]
        headers += ["Content-Type: application/json", "Content-Length: 9"]
        await stream.send("\r\n".join(["POST /mcp HTTP/1.1", *headers, "", "{"]).encode())
        assert await is_alive(settings.url)
    await stream.aclose()
    assert "running task" in caplog.text and "Traceback" not in caplog.text
