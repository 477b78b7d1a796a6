"""Sends requests to checked addresses only, and credentials to their own server only.

It works on httpx2's transports and not its client, which would add cookies, .netrc, proxies and a log of URLs.
"""

import base64
import re
import ssl
from collections.abc import Mapping
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Self

import anyio
import httpx2

from spikeline.core.errors import InvalidInput, TooLarge, Unavailable
from spikeline.core.json_text import as_utf8
from spikeline.outbound.addresses import origin_of, resolve
from spikeline.outbound.response import Rejected, Response
from spikeline.secrets import Scope, explain, redact_bytes, remember

CONNECT_SECONDS = 5
REQUEST_SECONDS = 30
MAX_REPLY_BYTES = 32 << 20
MAX_REDIRECTS = 5

_USUAL_HEADERS = {"User-Agent": "spikeline", "Accept": "application/json", "Accept-Encoding": "gzip, deflate"}
_REDIRECTS = (301, 302, 303, 307, 308)


@dataclass(frozen=True, repr=False)
class Request:
    url: str
    method: str = "GET"
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes | None = None
    shown: str = ""
    """Values of the request that the user has declared to be no secrets. The reply keeps them."""

    def moved_to(self, url: str) -> "Request":
        """The same request at a URL that a server named. Headers and body do not leave their own origin."""
        origin = origin_of(url)
        if origin == origin_of(self.url):
            return replace(self, url=url)
        if self.method != "GET" or redact_bytes(url.encode()) != url.encode():
            raise Rejected(
                f"{origin_of(self.url)} points on to {origin}, which is not sent the request's body or "
                "credentials. If that is the right server, give its address."
            )
        return Request(url)


def basic_authorization(user: str, password: str) -> str:
    value = "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()
    remember(value)
    return value


class Client:
    """Keeps its connections until the `async with` block ends."""

    def __init__(self, *, seconds: float = REQUEST_SECONDS, max_bytes: int = MAX_REPLY_BYTES) -> None:
        self._seconds = seconds
        self._max_bytes = max_bytes
        self._open = AsyncExitStack()
        # A transport pools by address, but a certificate is checked by name, so names do not share one.
        self._routes: dict[Scope, tuple[httpx2.AsyncHTTPTransport, list[str]]] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._open.aclose()

    async def send(self, request: Request) -> Response:
        """Follows redirects, and returns any other answer. Errors name a URL's origin and no more of it."""
        origin = origin_of(request.url)
        with anyio.move_on_after(self._seconds):
            for _ in range(MAX_REDIRECTS + 1):
                response = await self._exchange(request)
                if response.status not in _REDIRECTS or "location" not in response.headers:
                    return response
                request = _redirected(request, response)
            raise Rejected(f"{origin} redirects more than {MAX_REDIRECTS} times. Give the final address.")
        raise Unavailable(f"{origin} did not answer in full within {self._seconds:g} s.")

    async def _exchange(self, request: Request) -> Response:
        origin = origin_of(request.url)
        try:
            async with aclosing(await self._begin(request, origin)) as reply:
                body = bytearray()
                # The chunks are decompressed, and of a bounded size.
                async for chunk in reply.aiter_bytes():
                    body += chunk
                    if len(body) > self._max_bytes:
                        raise TooLarge(
                            f"The reply of {origin} is larger than {self._max_bytes:,} bytes. "
                            "Ask for less at a time."
                        )
        except (httpx2.InvalidURL, UnicodeError):
            raise InvalidInput(
                f"A URL of {origin} is not valid. Percent-encode its odd characters."
            ) from None
        except (httpx2.RequestError, OSError) as error:
            raise Unavailable(f"The request to {origin} failed. {explain(error)}") from None
        content = bytes(body)
        # Secrets are masked, and the next page is looked for, in UTF-8. An error page may be in anything.
        with suppress(UnicodeDecodeError):
            content = as_utf8(content)
        return Response(request.url, reply.status_code, reply.headers, content, request.shown)

    async def _begin(self, request: Request, origin: Scope) -> httpx2.Response:
        url = httpx2.URL(request.url)
        name = url.raw_host.decode()
        if origin not in self._routes:
            transport = httpx2.AsyncHTTPTransport(verify=_trust_store())
            self._routes[origin] = await self._open.enter_async_context(transport), await resolve(name)
        transport, addresses = self._routes[origin]
        while True:
            pinned = httpx2.Request(
                request.method,
                url.copy_with(host=addresses[0]),
                headers=_headers(request, url),
                content=request.body,
                extensions={"sni_hostname": name, "timeout": {"connect": CONNECT_SECONDS}},
            )
            try:
                return await transport.handle_async_request(pinned)
            except (httpx2.ConnectError, httpx2.ConnectTimeout):
                if len(addresses) == 1:
                    raise
                del addresses[0]


def _redirected(request: Request, response: Response) -> Request:
    if response.status == 303:
        request = replace(request, method="GET", body=None)
    elif request.method != "GET" and response.status not in (307, 308):
        # Browsers go on with a GET, which would drop the body and still look like success.
        raise Rejected(f"{origin_of(request.url)} redirects the {request.method}. Give the final address.")
    return request.moved_to(response.absolute(response.headers["location"]))


def _headers(request: Request, url: httpx2.URL) -> httpx2.Headers:
    headers = httpx2.Headers({"Host": url.netloc.decode(), **_USUAL_HEADERS}, encoding="utf-8")
    if url.userinfo:
        headers["Authorization"] = basic_authorization(url.username, url.password)
    for name, value in request.headers.items():
        if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", value.strip()):
            raise InvalidInput(f"The header {name} holds a line break or a control character. Remove it.")
        headers[name] = value.strip()
    return headers


@cache
def _trust_store() -> ssl.SSLContext:
    """The system's certificate authorities, or those that SSL_CERT_FILE names."""
    return httpx2.create_ssl_context()
