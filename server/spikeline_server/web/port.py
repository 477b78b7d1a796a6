"""Listens on the HTTP port, which only one copy on a machine can hold."""

import asyncio
import errno
import logging
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import anyio
import uvicorn

from spikeline.core.errors import Unavailable
from spikeline.core.settings import Settings
from spikeline.core.tasks import background
from spikeline.engine import Engine
from spikeline_server.web.app import open_app
from spikeline_server.web.grpc_port import GrpcPort

logger = logging.getLogger(__name__)

RETRY_SECONDS = 1
GRACE_SECONDS = 2


class _PortTaken(Unavailable):
    """Another process holds it, and may give it up."""


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are for the whole process to handle, since it has more to stop than this."""
        yield


def _is_no_cancelled_request(_record: logging.LogRecord) -> bool:
    """uvicorn says how many requests outlasted the grace period, and then logs each as if it had crashed."""
    # Redaction has already turned the record's own exception into text.
    return not isinstance(sys.exception(), asyncio.CancelledError)


def listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        refusal = f"Cannot listen on {settings.host}:{settings.port}"
        if error.errno == errno.EADDRINUSE:
            raise _PortTaken(f"{refusal}: another process holds the port.") from None
        raise Unavailable(f"{refusal}: {error.strerror}. Check SPIKELINE_HOST and SPIKELINE_PORT.") from None
    # Connections inherit it. asyncio's own loop leaves it off for such a listener, and each reply then waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


async def serve_port(engine: Engine, *, lives_with_client: bool) -> None:
    """Serves until cancelled. While another copy holds the port, waits to take it over."""
    settings = engine.settings
    # A stdio client needs no port. Without one, a service should fail, so that its manager says so.
    with await _listen_when_free(settings, Unavailable if lives_with_client else _PortTaken) as listener:
        logger.info("Listening on %s:%s. The console is at %s", settings.host, settings.port, settings.url)
        async with open_app(engine, lives_with_client=lives_with_client) as app:
            config = uvicorn.Config(
                app,
                interface="asgi3",
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=75,
                timeout_graceful_shutdown=GRACE_SECONDS,
            )
            logging.getLogger("uvicorn.error").addFilter(_is_no_cancelled_request)
            server = _Server(config)
            stopped = anyio.Event()

            async def serve() -> None:
                await server.serve([listener])
                stopped.set()

            async with background(serve), background(GrpcPort(engine).run):
                try:
                    await stopped.wait()
                finally:
                    # Pushes in flight get their answers before the store closes.
                    server.should_exit = True
                    with anyio.move_on_after(GRACE_SECONDS + 1, shield=True):
                        await stopped.wait()


async def _listen_when_free(settings: Settings, waited_out: type[Unavailable]) -> socket.socket:
    warned = False
    while True:
        try:
            return listen(settings)
        except waited_out as error:
            if not warned:
                logger.warning("%s This process keeps trying for it.", error)
            warned = True
        await anyio.sleep(RETRY_SECONDS)
