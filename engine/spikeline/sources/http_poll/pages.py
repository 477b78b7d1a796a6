"""Which page comes next, and the request for it."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple
from urllib.parse import parse_qsl, quote, unquote_plus

from spikeline.outbound.addresses import origin_of
from spikeline.outbound.client import Request
from spikeline.outbound.response import Response
from spikeline.secrets import Vault
from spikeline.sources.http_poll import header_cursors, keys
from spikeline.sources.http_poll.config import HttpPollConfig, Pagination
from spikeline.sources.http_poll.envelope import Envelope
from spikeline.sources.http_poll.header_cursors import IN_HEADER

_URL_STARTS = ("http://", "https://", "/", "?")
_URL_FIELDS = (
    *("next", "next_url", "nextUrl", "next_link", "nextLink", "@odata.nextLink", "next_page", "nextPage"),
    *("next_page_url", "nextPageUrl", "next_page_uri", "next.href", "next.link", "next.url"),
)
# Each field, and the parameter that APIs with such a field take it back in.
_CURSOR_FIELDS = {
    **dict.fromkeys(("next_cursor", "nextCursor", "next", "cursor"), "cursor"),
    **dict.fromkeys(("next_page", "nextPage"), "page"),
    **dict.fromkeys(("endCursor", "end_cursor", "after", "next.after"), "after"),
    "next_page_token": "page_token",
    "nextPageToken": "pageToken",
    "next_offset": "offset",
    **{name: name for name in ("next_token", "nextToken", "NextToken", "continuation_token")},
}


class Page(NamedTuple):
    """How to reach a page. The first has neither a link nor a cursor."""

    link: str = ""
    cursor: str | int = ""
    param: str = ""
    numbered_by: Literal["page", "offset"] | None = None
    """Set where the cursor is a number that is counted here, and not one that the API gave."""
    items_before: int = 0
    is_guess: bool = False
    """Whether it is yet to be seen that the API takes this parameter."""
    other_params: Sequence[str] = ()
    """Those to try for a cursor, if it does not."""


FIRST = Page()


def detect(response: Response, payload_key: str | None) -> Pagination | None:
    """How a reply leads to its next page, if it shows that there is one."""
    if response.next_link:
        return Pagination(type="link")
    if not payload_key:
        return None  # The body is itself the item, so its `next` is data.
    envelope = Envelope(response.unmasked_body)
    for field in envelope.usual(*_URL_FIELDS):
        if str(envelope[field]).startswith(_URL_STARTS):
            return Pagination(type="next_url", field=field)
    for name, param in _CURSOR_FIELDS.items():
        for field in envelope.usual(name):
            if type(envelope[field]) is not bool:
                return Pagination(type="cursor", field=field, param=param)
    return None


class Endpoint:
    """The API with its secrets revealed, for one poll."""

    def __init__(self, config: HttpPollConfig, key_parameters: set[str], shown: str) -> None:
        self._config = config
        self._key_parameters = key_parameters
        self._shown = shown

    @classmethod
    async def of(cls, config: HttpPollConfig, vault: Vault) -> "Endpoint":
        return cls(
            await keys.revealed(config, vault), keys.key_parameters(config.url), await keys.shown(config)
        )

    @property
    def url(self) -> str:
        return self._config.url

    def request(self, page: Page = FIRST, etag: str | None = None) -> Request:
        config = self._config
        url, body = config.url, config.body
        headers = dict(config.headers)
        if page.param.startswith(IN_HEADER) or (page.param and config.pagination.param_in == "header"):
            headers[page.param.removeprefix(IN_HEADER)] = str(page.cursor)
        elif page.param:
            pair = f"{quote(page.param)}={quote(str(page.cursor), safe='')}"
            if not self._goes_in_body(page.param):
                url = _with_query(url, {page.param}, [pair])
            elif isinstance(body, str):
                body = _with_pairs(body, {page.param}, [pair])
            else:
                body = _with_member(body, page.param, page.cursor)
        if config.credential:
            headers[config.credential_header] = config.credential
        if body is not None:
            kind = "x-www-form-urlencoded" if isinstance(body, str) else "json"
            headers = {"Content-Type": f"application/{kind}", **headers}
            body = body if isinstance(body, str) else json.dumps(body)
        request = Request(url, config.method, headers, None if body is None else body.encode(), self._shown)
        if page.link:
            request = request.moved_to(self._keyed(page.link, self._key_pairs()))
        return replace(request, headers={**request.headers, "If-None-Match": etag}) if etag else request

    def parameter(self, name: str) -> object:
        """Its value in the first request, if it has one there."""
        body = self._config.body
        if not self._goes_in_body(name):
            return _fields(self.url.partition("?")[2]).get(name)
        return _fields(body).get(name) if isinstance(body, str) else Envelope(json.dumps(body).encode())[name]

    def page_after(self, page: Page, response: Response) -> Page | None:
        """The page that the reply points to. A walk that began by counting goes on so."""
        pagination: Pagination | None = self._config.pagination
        if self._config.pagination.type == "auto":
            pagination = detect(response, self._config.payload_key)
            if not (pagination or page.numbered_by):
                return self._page_in_header(page, response)
        if page.numbered_by or pagination is None or pagination.type in ("none", "page", "offset"):
            return None
        if pagination.type == "link":
            return Page(self._keyed(response.next_link, [])) if response.next_link else None
        envelope = Envelope(response.unmasked_body)
        value = envelope[pagination.field or ""]
        if value is None:
            value = header_cursors.value_in(response, pagination.field or "")
        is_last = envelope.has_more(self._config.pagination.more_field) is False
        if is_last or value in (None, "") or type(value) is bool:
            return None
        if pagination.type == "next_url":
            return Page(self._keyed(response.absolute(str(value)), []))
        return Page(cursor=value, param=pagination.param or "cursor")

    def _page_in_header(self, page: Page, response: Response) -> Page | None:
        header = header_cursors.find(response)
        if (
            not header
            or Envelope(response.unmasked_body).has_more(self._config.pagination.more_field) is False
        ):
            return None
        value = response.headers[header].strip()
        if value.startswith(_URL_STARTS):
            return Page(self._keyed(response.absolute(value), []))
        if param := page.param or self._config.pagination.param:
            return Page(cursor=value, param=param)
        param, *others = header_cursors.likely_params(header)
        return Page(cursor=value, param=param, is_guess=True, other_params=others)

    def _goes_in_body(self, param: str) -> bool:
        body, place = self._config.body, self._config.pagination.param_in
        if place:
            return place == "body"
        if isinstance(body, str):
            return param in _fields(body)
        return isinstance(body, dict) and param not in _fields(self.url.partition("?")[2])

    def _keyed(self, link: str, pairs: list[str]) -> str:
        """Links are kept without the URL's keys, and get them back when sent to the API's own origin."""
        if self._key_parameters and origin_of(link) == origin_of(self.url):
            return _with_query(link, self._key_parameters, pairs)
        return link

    def _key_pairs(self) -> list[str]:
        pairs = self.url.partition("?")[2].split("&")
        return [pair for pair in pairs if pair.partition("=")[0] in self._key_parameters]


def _fields(query: str) -> dict[str, str]:
    return dict(parse_qsl(query))


def _with_query(url: str, without: set[str], pairs: list[str]) -> str:
    base, _, query = url.partition("#")[0].partition("?")
    return f"{base}?{_with_pairs(query, without, pairs)}"


def _with_pairs(query: str, without: set[str], pairs: list[str]) -> str:
    names = set(map(unquote_plus, without))
    kept = [pair for pair in query.split("&") if pair and unquote_plus(pair.partition("=")[0]) not in names]
    return "&".join([*kept, *pairs])


def _with_member(document: Any, name: str, value: object) -> dict[str, Any]:
    members = document if isinstance(document, dict) else {}
    first, _, rest = name.partition(".")
    return members | {first: _with_member(members.get(first), rest, value) if rest else value}
