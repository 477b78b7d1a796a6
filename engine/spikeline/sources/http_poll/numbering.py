"""Pages that a reply does not point to, and that are reached by counting: page numbers and offsets."""

import re
from collections.abc import Iterable

from spikeline.outbound.response import Response
from spikeline.sources.http_poll.config import Pagination
from spikeline.sources.http_poll.envelope import Envelope
from spikeline.sources.http_poll.pages import FIRST, Endpoint, Page

_PAGE_PARAMS = ("page", "page_number", "pageNumber", "pageNum", "page_no", "pageNo", "page[number]")
_OFFSET_PARAMS = ("offset", "skip", "$skip", "$offset", "startAt", "startIndex", "page[offset]")
_SIZE_PARAMS = ("limit", "$limit", "$top", "take", "count", "maxResults", "page[limit]")
_PAGE_SIZE_NAMES = ("limit", "per_page", "perPage", "page_size", "pageSize", "page[size]", "maxResults")
_CURRENT_PAGE_FIELDS = ("page", "current_page", "currentPage")
_PAGE_COUNT_FIELDS = ("total_pages", "totalPages", "page_count", "pageCount", "last_page", "pages", "nbPages")
_ITEM_COUNT_FIELDS = (
    *("total", "total_count", "totalCount", "total_results", "totalResults", "total_items", "totalItems"),
    *("total_entries", "total_records", "totalRecords", "totalElements"),
)


class Numbering:
    """What one reply shows of its place among the pages."""

    def __init__(
        self, pagination: Pagination, payload_key: str | None, response: Response, page: Page, items: int
    ) -> None:
        self._pagination = pagination
        self._page = page
        self._items = items
        envelope = Envelope(response.body)
        self._reply, self._response = envelope, response
        self._is_listing = bool(payload_key) or envelope.is_list or items > 1
        self._said_more = envelope.has_more(pagination.more_field)
        # With no payload_key the body is itself the item, so its numbers are data.
        self._envelope = envelope if payload_key else Envelope(b"{}")
        self._total_pages = self._stated(*_PAGE_COUNT_FIELDS)
        # `count` is as often a page's size, so it can start a walk but never end one.
        totals = (*_ITEM_COUNT_FIELDS, "count") if page == FIRST else _ITEM_COUNT_FIELDS
        self._total_items = _largest([response.headers.get("x-total-count"), self._stated(*totals)])

    @property
    def has_more(self) -> bool | None:
        """Whether items lie past this page. None if the reply does not tell."""
        page, total_pages, total_items = self._page, self._total_pages, self._total_items
        if self._said_more is not None or not (page == FIRST or page.numbered_by):
            return self._said_more
        items_so_far = page.items_before + self._items
        if total_items is not None and total_items > items_so_far:
            return True
        if page == FIRST:  # Here a total that equals the items may count this page alone.
            return None if total_pages is None else total_pages > 1
        # Where pages count from 0, this is the empty one past the last.
        has_last_number = page.numbered_by == "page" and page.cursor == total_pages
        return False if has_last_number or total_items == items_so_far else None

    @property
    def hints_at_more(self) -> bool:
        """Whether the reply seems to point to a next page, in a way that the source may not follow."""
        if self.has_more is False:
            return False
        is_listing = self._is_listing or self._reply.holds_objects()
        return bool(self._response.next_link) or (is_listing and self._reply.names_a_next_page())

    def is_full_first_page(self, endpoint: Endpoint) -> bool:
        """Whether it has as many items as a page holds, and gives no other sign of whether more follow."""
        if self._page != FIRST or self.has_more is not None or self._total_items is not None:
            return False
        asked = _largest(map(endpoint.parameter, {*_SIZE_PARAMS, *_PAGE_SIZE_NAMES}))
        return self._items > 1 and self._items in (asked, self._stated(*_PAGE_SIZE_NAMES))

    def following(self, endpoint: Endpoint) -> Page | None:
        page = self._page
        may_count = self._pagination.type in ("auto", "page", "offset")
        if not (may_count and self._items) or self.has_more is False:
            return None
        if page == FIRST:
            return self._second_page(endpoint)
        if not page.numbered_by:
            return None
        step = 1 if page.numbered_by == "page" else self._items
        return page._replace(
            cursor=int(page.cursor) + step, items_before=page.items_before + self._items, is_guess=False
        )

    def names_a_place(self, endpoint: Endpoint) -> bool:
        """Whether the request or the reply holds a page number or an offset."""
        return bool(self._position(endpoint, _PAGE_PARAMS + _CURRENT_PAGE_FIELDS + _OFFSET_PARAMS))

    def _second_page(self, endpoint: Endpoint) -> Page | None:
        style, param = self._pagination.type, self._pagination.param
        if style == "auto" and not self._is_listing:
            return None
        second = Page(items_before=self._items, is_guess=style == "auto")
        if style != "offset":
            current = self._stated(*_CURRENT_PAGE_FIELDS)
            name, number = self._position(endpoint, _PAGE_PARAMS) or (param or "page", current)
            if number is not None or style == "page":
                return second._replace(numbered_by="page", param=name, cursor=(number or 0) + 1)
        named = self._position(endpoint, _OFFSET_PARAMS)
        # An `offset` with no size beside it may be a time zone's.
        is_sized = any(endpoint.parameter(name) or self._stated(name) for name in _SIZE_PARAMS)
        if style == "offset" or self.has_more or (named and is_sized):
            name, offset = named or (param or "offset", 0)
            return second._replace(numbered_by="offset", param=name, cursor=offset + self._items)
        return None

    def _position(self, endpoint: Endpoint, usual_names: tuple[str, ...]) -> tuple[str, int] | None:
        """The parameter that the first request gives or its reply repeats, and its value."""
        names = (self._pagination.param,) if self._pagination.param else usual_names
        for value_of in (endpoint.parameter, self._stated):
            for name in names:
                if (number := _largest([value_of(name)])) is not None:
                    return name, number
        return None

    def _stated(self, *names: str) -> int | None:
        return _largest(self._envelope[field] for field in self._envelope.usual(*names))


def instead_of(page: Page) -> Page | None:
    """What to try when a numbered or guessed page was refused, or only repeated an earlier one."""
    if page.other_params:
        return page._replace(param=page.other_params[0], other_params=page.other_params[1:])
    # Page 1 is the second page of an API that counts from 0, and the first of any other.
    if page.numbered_by == "page" and page.cursor == 1:
        return page._replace(cursor=2)
    if page.is_guess and page.numbered_by == "offset":
        return page._replace(cursor=1, param="page", numbered_by="page")
    return None


def _largest(values: Iterable[object]) -> int | None:
    return max((int(text) for text in map(str, values) if re.fullmatch("[0-9]{1,15}", text)), default=None)
