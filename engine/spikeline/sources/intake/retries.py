"""Tells the retry of a push that has no key from an equal push, by what became of the first one's answer.

It is only for pushes with times of their own. Without those, an equal body may well be a new event.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import anyio

from spikeline.sources.intake.commits import UnconfirmedCommit

MAX_REMEMBERED = 10_000
WATCH_AFTER_SECONDS = 0.1
"""Most pushes are answered sooner than this, and are spared the cost of watching their connection."""

_PROXY_HEADERS = {"forwarded", "via", "x-forwarded-for", "x-forwarded-proto", "x-real-ip"}

Key = TypeVar("Key")
Value = TypeVar("Value")


class Sender(NamedTuple):
    connection: Hashable | None = None
    """Equal for requests on one connection."""
    gives_up: Callable[[], Awaitable[object]] = anyio.sleep_forever
    """Returns when the sender has stopped waiting for its answer."""


class ReceivedAnswers:
    """For senders that always retry, as OpenTelemetry's do.

    A body that was stored is taken for a retry, unless its first sender is still waiting or had the answer. The sign
    of that is another request on its connection, since a sender that times out closes it.
    """

    def __init__(self) -> None:
        self._waiting: set[str] = set()
        self._received: dict[str, None] = {}
        self._answered: dict[Hashable, list[str]] = {}
        """For each connection, the bodies that were answered since its last request. gRPC has several at once."""

    @contextmanager
    def answering(self, digest: str, sender: Sender, headers: Mapping[str, str]) -> Iterator[bool]:
        """Gives whether the body may be a retry. If the block fails or is cancelled, it counts as unanswered."""
        # A proxy goes on using its connection, whatever became of its client.
        if sender.connection is None or not _PROXY_HEADERS.isdisjoint(headers):
            yield True
            return
        for answered in self._answered.pop(sender.connection, ()):
            _put(self._received, answered, None)
        if is_replay := digest in self._waiting or digest in self._received:
            _put(self._received, digest, None)
        self._waiting.add(digest)
        is_answered = True

        def forget(_seconds_watched: float = 0) -> None:
            nonlocal is_answered
            is_answered = False
            self._waiting.discard(digest)
            self._received.pop(digest, None)

        try:
            with _watching(sender, forget):
                yield not is_replay
        except BaseException:
            forget()
            raise
        self._waiting.discard(digest)
        if is_answered:
            _put(self._answered, sender.connection, [*self._answered.get(sender.connection, ()), digest])


class UnansweredPushes:
    """For all other senders. A body is a retry only of a push that timed out, or was told that it may be stored."""

    def __init__(self) -> None:
        self._commits: dict[str, asyncio.Future[int]] = {}

    async def store_once(self, digest: str, sender: Sender, submit: Callable[[], asyncio.Future[int]]) -> int:
        """Returns how many events were new."""
        earlier = self._commits.pop(digest, None)
        commit = asyncio.create_task(_unless_stored(earlier, submit)) if earlier else submit()

        def note_time_out(seconds_watched: float) -> None:
            # A sender that had left already never waits for answers, and so does not retry.
            if seconds_watched >= WATCH_AFTER_SECONDS:
                _put(self._commits, digest, commit)

        try:
            with _watching(sender, note_time_out):
                return await commit
        except UnconfirmedCommit:
            _put(self._commits, digest, commit)
            raise


async def _unless_stored(earlier: asyncio.Future[int], submit: Callable[[], asyncio.Future[int]]) -> int:
    await asyncio.wait([earlier])
    if not earlier.cancelled():
        failure = earlier.exception()
        if failure is None or (isinstance(failure, UnconfirmedCommit) and await failure.was_stored()):
            return 0
    return await submit()


@contextmanager
def _watching(sender: Sender, on_giving_up: Callable[[float], None]) -> Iterator[None]:
    """If the sender gives up within the block, the callback gets the seconds for which it was watched."""
    tasks: list[asyncio.Task[None]] = []

    async def watch() -> None:
        start = time.monotonic()
        await sender.gives_up()
        on_giving_up(time.monotonic() - start)

    loop = asyncio.get_running_loop()
    timer = loop.call_later(WATCH_AFTER_SECONDS, lambda: tasks.append(loop.create_task(watch())))
    try:
        yield
    finally:
        timer.cancel()
        for task in tasks:
            task.cancel()


def _put(recent: dict[Key, Value], key: Key, value: Value) -> None:
    recent[key] = value
    if len(recent) > MAX_REMEMBERED:
        del recent[next(iter(recent))]
