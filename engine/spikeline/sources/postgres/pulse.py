"""Tells a long read from a dead connection, which no time-out on the whole read can."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

import anyio

from spikeline.errors import SpikelineError
from spikeline.writer.retry import DATABASE_FAULTS

SILENCE_SECONDS = 30
CHECKS_IN_A_SILENCE = 6


class Pulse:
    """A read is alive while its rows arrive, or while the server says that it is working on them."""

    _scope: anyio.CancelScope | None = None

    @contextmanager
    def required(self) -> Iterator[None]:
        """Raises TimeoutError after too long without a beat."""
        with anyio.fail_after(SILENCE_SECONDS) as self._scope:
            yield

    def beat(self, *, excused_seconds: float = 0) -> None:
        if self._scope:
            self._scope.deadline = anyio.current_time() + excused_seconds + SILENCE_SECONDS

    async def listen(self, is_working: Callable[[], Awaitable[bool]]) -> None:
        while True:
            await anyio.sleep(SILENCE_SECONDS / CHECKS_IN_A_SILENCE)
            with suppress(SpikelineError, *DATABASE_FAULTS):
                if await is_working():
                    self.beat()
