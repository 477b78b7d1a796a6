"""What a server answered, and what that means for the caller."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import cached_property
from urllib.parse import urljoin

import httpx2

from spikeline.core.errors import SpikelineError, Unauthorized, Unavailable
from spikeline.core.times import now
from spikeline.secrets import Scope, redact, redact_bytes

MAX_WAIT_SECONDS = 86_400
QUOTED_CHARACTERS = 200

_LINK = re.compile(r'<([^<>]*)>((?:"[^"]*"|[^<"])*)')
_RELATION = re.compile(r';\s*rel\s*=\s*(?:"([^"]*)"|([^\s;,]+))', re.IGNORECASE)


class Rejected(SpikelineError):
    """The server will not serve this request as it stands."""


@dataclass(frozen=True, repr=False)
class Response:
    url: str
    """Where the redirects ended. It may hold a secret."""
    status: int
    headers: httpx2.Headers
    unmasked_body: bytes
    """Only for what goes back to the server, such as the link to the next page."""
    shown: str = ""
    """That of the request."""

    @cached_property
    def body(self) -> bytes:
        """Safe to store and to show, even where the server echoes a credential."""
        return redact_bytes(self.unmasked_body, self.shown)

    @property
    def next_link(self) -> str | None:
        """The `next` of the Link header (RFC 8288)."""
        for target, parameters in _LINK.findall(self.headers.get("link", "")):
            relation = _RELATION.search(parameters)
            if relation and "next" in (relation[1] or relation[2] or "").lower().split():
                return self.absolute(target)
        return None

    def absolute(self, link: str) -> str:
        """The URL that a link in this reply leads to."""
        try:
            return urljoin(self.url, link.strip())
        except ValueError:
            raise Rejected(f"{Scope.of(self.url)} points on to a URL that is not valid.") from None

    def require_success(self, *, quote_body: bool = True) -> None:
        """Raises `Unavailable` if a later try may do better, and else `Unauthorized` or `Rejected`."""
        if 200 <= self.status < 300:
            return
        reason = httpx2.codes.get_reason_phrase(self.status)
        said = f"{Scope.of(self.url)} answered HTTP {self.status} {reason}".rstrip()
        if quote_body and (excerpt := self._excerpt()):
            said += f" ({excerpt})"
        wait = wait_asked(self.headers, now())
        if self.status in (408, 425, 429) or self.status >= 500 or (self.status == 403 and wait is not None):
            asked = "" if wait is None else f", and asked for a wait of {wait:.0f} s"
            raise Unavailable(f"{said}{asked}.", wait)
        if self.status in (401, 403):
            raise Unauthorized(f"{said}. Check the credential, and what it is allowed to do.")
        raise Rejected(f"{said}. Check the URL and the request.")

    def _excerpt(self) -> str:
        if "html" in self.headers.get("content-type", ""):
            return ""
        # Masked before it is cut, since half a secret would match no mask.
        text = redact(self.body[: 50 * QUOTED_CHARACTERS].decode(errors="replace"))
        return "".join(filter(str.isprintable, " ".join(text.split())[:QUOTED_CHARACTERS]))


def wait_asked(headers: httpx2.Headers, received_at: datetime) -> float | None:
    """The seconds in Retry-After, or else those until a spent rate limit is reset."""
    # A date is on the server's clock, which may not agree with this one.
    server_time = _date(headers.get("date", "")) or received_at
    retry_after = headers.get("retry-after", "").strip()
    reset = headers.get("x-ratelimit-reset", "")
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after):
        seconds = float(retry_after)
    elif date := _date(retry_after):
        seconds = (date - server_time).total_seconds()
    elif headers.get("x-ratelimit-remaining") == "0" and re.fullmatch("[0-9]{10}", reset):
        seconds = int(reset) - server_time.timestamp()
    else:
        return None
    return min(max(seconds, 0), MAX_WAIT_SECONDS)


def _date(text: str) -> datetime | None:
    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return date if date.tzinfo else date.replace(tzinfo=UTC)
