"""The routes that take pushes. They are plain ASGI, ahead of the router, since a push may be a single event."""

import asyncio

from starlette.types import ASGIApp, Receive, Scope, Send

from spikeline.core.errors import InvalidInput, Unconfirmed
from spikeline.secrets import explain
from spikeline.sources.intake import Intake, Sender
from spikeline.sources.otlp import replies
from spikeline.sources.otlp.encoding import JSON, PROTOBUF, SIGNALS, media_type
from spikeline_server.web.responses import error_response, json_response

_PREFIX = "/ingest/"
_STOPPED = "The server stopped before the store had answered"


def is_push(path: str) -> bool:
    return path.removesuffix("/") in SIGNALS or path.startswith(_PREFIX)


class Ingest:
    def __init__(self, app: ASGIApp, intake: Intake) -> None:
        self._app = app
        self._intake = intake

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].removesuffix("/")
        signal = SIGNALS.get(path)
        if not is_push(path):
            await self._app(scope, receive, send)
            return
        if scope["method"] != "POST":
            await json_response({"error": "Send pushes with POST."}, 405, {"Allow": "POST"})(
                scope, receive, send
            )
            return

        async def read_chunk() -> tuple[bytes, bool]:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise InvalidInput("The sender left before its body had arrived.")
            return message.get("body", b""), message.get("more_body", False)

        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        source = (headers.get("x-spikeline-source") or None) if signal else path[len(_PREFIX) :]
        content_type = PROTOBUF if signal and media_type(headers) == PROTOBUF else JSON
        # Once the body is read, `receive` returns only when the sender hangs up.
        sender = Sender(scope.get("client"), receive)
        try:
            receipt = await self._intake.receive(source, path, headers, read_chunk, sender)
        except (Exception, asyncio.CancelledError) as failure:
            # A server that is stopping cancels what outlasts its grace period.
            error = failure if isinstance(failure, Exception) else Unconfirmed(_STOPPED)
            refusal = error_response(error)
            status = refusal.status_code
            more_headers = [header for header in refusal.raw_headers if not header[0].startswith(b"content-")]
            body = replies.failure(content_type, status, explain(error)) if signal else bytes(refusal.body)
        else:
            status, more_headers = 200, []
            if signal:
                body = replies.success(content_type, signal, receipt.rejected)
            else:
                body = b'{"accepted":%d,"duplicates":%d}' % (receipt.stored, receipt.duplicates)
        described = [(b"content-type", content_type.encode()), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": described + more_headers})
        await send({"type": "http.response.body", "body": body})
