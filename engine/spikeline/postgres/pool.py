"""A bounded pool that never waits on a broken connection.

asyncpg's own pool talks to the server on release, which hangs when the network has stalled. This one drops any
connection that is not plainly reusable.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import anyio
import asyncpg

from spikeline.core.errors import SpikelineError
from spikeline.postgres import Connection
from spikeline.postgres.abandoned import AbandonedSessions

IDLE_SECONDS = 60


def ignore_abandoned_statements() -> None:
    """Dropping a connection can leave asyncpg a failed future, which asyncio would log as a crash."""
    loop = asyncio.get_running_loop()
    earlier = loop.get_exception_handler() or type(loop).default_exception_handler

    def handle(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        future, error = context.get("future"), context.get("exception")
        if future is None or isinstance(future, asyncio.Task) or not _is_dropped(error):
            earlier(loop, context)

    loop.set_exception_handler(handle)


def _is_dropped(error: BaseException | None) -> bool:
    """asyncpg raises a bare ConnectionError for a drop before TLS is agreed, and the other class for one in a COPY."""
    return type(error) in (ConnectionError, asyncpg.ConnectionDoesNotExistError)


class Pool:
    def __init__(
        self,
        connect: Callable[[], Awaitable[Connection]],
        size: int,
        abandoned: AbandonedSessions | None = None,
    ) -> None:
        self._connect = connect
        self._abandoned = AbandonedSessions() if abandoned is None else abandoned
        self._slots = anyio.Semaphore(size, fast_acquire=True)
        self._idle: dict[Connection, asyncio.TimerHandle] = {}

    @asynccontextmanager
    async def connection(self, timeout: float | None) -> AsyncIterator[Connection]:
        """Lends a connection. The time-out covers the whole loan, but not the wait for a free slot."""
        async with self._slots:
            with anyio.fail_after(timeout):
                connection = self._take_idle() or await self._connect()
                process_id, reusable = connection.get_server_pid(), False
                try:
                    if self._abandoned:
                        await self._abandoned.end(connection)
                    yield connection
                    reusable = True
                except (asyncpg.PostgresError, SpikelineError):
                    reusable = True
                    raise
                except asyncpg.InterfaceError as error:
                    # asyncpg has one class for misuse and for a connection lost between two statements.
                    if connection.is_closed():
                        raise asyncpg.ConnectionDoesNotExistError("the connection was closed") from error
                    raise
                finally:
                    self._take_back(connection, process_id, reusable)

    def close(self) -> None:
        for connection in list(self._idle):
            self._drop(connection)

    def _take_idle(self) -> Connection | None:
        while self._idle:
            connection, expiry = self._idle.popitem()
            expiry.cancel()
            if not connection.is_closed():
                return connection
        return None

    def _take_back(self, connection: Connection, process_id: int, reusable: bool) -> None:
        if reusable and not connection.is_closed() and not connection.is_in_transaction():
            self._idle[connection] = asyncio.get_running_loop().call_later(
                IDLE_SECONDS, self._drop, connection
            )
            return
        connection.terminate()
        self._abandoned.add(process_id)
        if not reusable:
            # A network fault that stalls one connection often stalls all, and each would cost a time-out of its own.
            self.close()

    def _drop(self, connection: Connection) -> None:
        self._idle.pop(connection).cancel()
        connection.terminate()
