"""Walks an API's pages. Each page's events commit with its ETag and with the place to go on from."""

import time
from typing import NamedTuple

import anyio.to_thread
import msgspec
from xxhash import xxh3_128_hexdigest

from spikeline.errors import InvalidInput
from spikeline.outbound.client import Client
from spikeline.outbound.response import Rejected, Response
from spikeline.secrets import Vault, redact_bytes
from spikeline.sources.feed import Feed
from spikeline.sources.http_poll.config import HttpPollConfig
from spikeline.sources.http_poll.pages import FIRST, Endpoint, Envelope, Page, has_more
from spikeline.sources.http_poll.repeats import Repeats
from spikeline.sources.items import Shaper, split_items
from spikeline.store.log import NewEvent
from spikeline.times import now

# A page can gain a Link to a next one and keep its ETag, so a last page is read in full this often.
LAST_PAGE_SECONDS = 600

_REPEATS_MEMO = "items without an id"
_REQUEST_OPTIONS = {"url", "method", "body", "headers", "credential", "payload_key", "id_field", "pagination"}

UNFOLLOWED = "The API says that it has more pages, but not how to reach them. Set pagination to read them."


class _Known(NamedTuple):
    """A page whose items are stored. A 304 has no body, so its next page is remembered too."""

    etag: str
    next: Page | None
    read_at: float


class _Read(NamedTuple):
    next: Page | None
    is_empty: bool = False
    warning: str | None = None


def items_of(response: Response, payload_key: str | None) -> list[str]:
    try:
        return split_items(response.body, payload_key) if response.body.strip() else []
    except InvalidInput as error:
        raise Rejected(f"The API's reply cannot be read. {error}") from None


class Poller:
    def __init__(self, config: HttpPollConfig, vault: Vault, feed: Feed, shaper: Shaper) -> None:
        self._config = config
        self._vault = vault
        self._feed = feed
        self._shaper = shaper
        self._memos = dict(feed.memos)
        self._repeats = Repeats(b"")
        self._saw_everything = False
        """Whether this poll has had every page's body."""
        # What was learned under other options says nothing of these.
        self._request = xxh3_128_hexdigest(config.model_dump_json(include=_REQUEST_OPTIONS).encode())
        position = self._position = feed.position or {}
        left_off = position.get("resume") if position.get("request") == self._request else None
        self._resume = Page(*left_off) if left_off else None
        """Where a walk was cut short, by the page limit, a failure or a restart."""
        self._walked: set[str] = set()
        """The pages of this walk, which may take several polls."""

    async def poll(self) -> None:
        endpoint = await Endpoint.of(self._config, self._vault)
        self._repeats = Repeats(self._memos.get(_REPEATS_MEMO, b""))
        self._saw_everything = self._resume is None
        if self._resume is None:
            self._walked.clear()
        async with Client() as client:
            # News tends to come on the first page, so it is read even while a long walk is under way.
            read = await self._read(client, endpoint, FIRST)
            if self._resume:
                # If it fails, the walk starts over: a cursor can expire.
                read, self._resume = _Read(self._resume), None
                self._walked.discard(self._name(read.next))
            pages = 1
            while read.next and self._name(read.next) not in self._walked:
                if pages == self._config.pagination.max_pages:
                    self._resume = read.next
                    warning = (
                        f"More pages remain after {pages} (max_pages). The next poll goes on from there."
                    )
                    self._feed.report("backfilling", pages=pages, warning=warning)
                    return
                read = await self._read(client, endpoint, read.next)
                self._resume = read.next
                pages += 1
        await self._end_walk()
        looped = f"Page {pages} leads back to one already read. If items are missing, check pagination."
        self._feed.report(
            "ok", pages=pages, warning=looped if read.next and not read.is_empty else read.warning
        )

    async def _read(self, client: Client, endpoint: Endpoint, page: Page) -> _Read:
        known = self._known(page)
        response = await client.send(endpoint.request(page, known.etag if known else None))
        if known and response.status == 304:
            self._saw_everything = False
            read = _Read(endpoint.page_after(response) or known.next)
        else:
            response.require_success()
            read = await self._store(page, response, endpoint.page_after(response))
        self._walked.add(self._name(page))
        return read

    async def _store(self, page: Page, response: Response, following: Page | None) -> _Read:
        items = await anyio.to_thread.run_sync(items_of, response, self._config.payload_key)
        events = self._repeats.drop_from(await anyio.to_thread.run_sync(self._shaper.events, items, now()))
        resume = self._resume if page == FIRST and self._resume else following
        left_unread = not following and self._config.pagination.type != "none"
        left_unread &= bool(has_more(Envelope(response.body), self._config.pagination))
        etag = response.headers.get("etag") if self._config.method == "GET" else None
        # The last of several linked pages is the one to gain a successor, which a 304 would hide.
        is_reliable = (following or not page.link) and not left_unread
        known = _storable(_Known(etag, following, time.time())) if etag and is_reliable else b""
        present = self._repeats.memo(saw_everything=self._saw_everything and not following)
        memos = {self._name(page): known, _REPEATS_MEMO: present}
        await self._commit(memos, resume if _storable(resume) else None, events)
        return _Read(following, not items, UNFOLLOWED if left_unread else None)

    async def _end_walk(self) -> None:
        self._resume = None
        gone = self._memos.keys() - self._walked - {_REPEATS_MEMO}
        await self._commit(dict.fromkeys(gone, b""), None, [])

    async def _commit(self, memos: dict[str, bytes], resume: Page | None, events: list[NewEvent]) -> None:
        """An empty memo is forgotten."""
        changed = {name: data for name, data in memos.items() if data != self._memos.get(name, b"")}
        position = {"request": self._request, "resume": resume and list(resume)}
        if not (events or changed or position != self._position):
            return
        async with self._feed.appending() as append:
            await append.write(events)
            for name, data in changed.items():
                await (append.remember(name, data) if data else append.forget([name]))
            append.position = position
        self._position = position
        self._memos = {name: data for name, data in (self._memos | changed).items() if data}

    def _known(self, page: Page) -> _Known | None:
        memo = self._memos.get(self._name(page))
        known = msgspec.json.decode(memo, type=_Known) if memo else None
        return known if known and (known.next or time.time() - known.read_at < LAST_PAGE_SECONDS) else None

    def _name(self, page: Page | None) -> str:
        return xxh3_128_hexdigest(msgspec.json.encode([self._request, page]))


def _storable(value: object) -> bytes:
    """Its JSON, or nothing if that holds a secret."""
    data = msgspec.json.encode(value)
    return data if redact_bytes(data) == data and b"\\u0000" not in data else b""
