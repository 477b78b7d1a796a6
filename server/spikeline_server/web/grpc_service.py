"""OTLP's three gRPC services. A message is passed on undecoded, as the body of the same export over HTTP."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import anyio
import grpc
from grpc import StatusCode

from spikeline.core.errors import InvalidInput
from spikeline.secrets import explain
from spikeline.sources.decode import MAX_BODY_BYTES
from spikeline.sources.intake import Intake, Sender
from spikeline.sources.otlp import replies
from spikeline.sources.otlp.encoding import PROTOBUF, SIGNALS
from spikeline_server.web.responses import error_response

GRACE_SECONDS = 2

_SERVICES = {
    "/v1/logs": "opentelemetry.proto.collector.logs.v1.LogsService",
    "/v1/traces": "opentelemetry.proto.collector.trace.v1.TraceService",
    "/v1/metrics": "opentelemetry.proto.collector.metrics.v1.MetricsService",
}
# Exporters retry UNAVAILABLE, and drop their batch after any of the others.
_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    404: StatusCode.NOT_FOUND,
    413: StatusCode.RESOURCE_EXHAUSTED,
    429: StatusCode.UNAVAILABLE,
    503: StatusCode.UNAVAILABLE,
}
_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_BODY_BYTES),
    # By default a second server may share the port, and would get half of the exports.
    ("grpc.so_reuseport", 0),
)
_NO_MESSAGE = f"The request was cut off, or is larger than {MAX_BODY_BYTES >> 20} MiB. Send smaller batches."


@asynccontextmanager
async def serving(intake: Intake, address: str) -> AsyncIterator[None]:
    # Declared as streams, which is the same on the wire, so that no message is read before its token is checked.
    handlers = [
        grpc.method_handlers_generic_handler(
            service, {"Export": grpc.stream_unary_rpc_method_handler(partial(_export, intake, path))}
        )
        for path, service in _SERVICES.items()
    ]
    server = grpc.aio.server(handlers=handlers, options=_OPTIONS)
    try:
        server.add_insecure_port(address)
        await server.start()
        yield
    finally:
        # Exports in flight get their answers before the store closes.
        with anyio.CancelScope(shield=True):
            await server.stop(GRACE_SECONDS)


async def _export(
    intake: Intake, path: str, _messages: object, context: "grpc.aio.ServicerContext[bytes, bytes]"
) -> bytes:
    async def read_message() -> tuple[bytes, bool]:
        message = await context.read()
        if not isinstance(message, bytes):
            raise InvalidInput(_NO_MESSAGE)
        return message, False

    async def near_deadline() -> None:
        """Returns after three quarters of the call's time, when an answer may no longer reach the sender."""
        await anyio.sleep(math.inf if (seconds := context.time_remaining()) is None else seconds * 3 / 4)

    headers = {name: value for name, value in context.invocation_metadata() or () if isinstance(value, str)}
    headers["content-type"] = PROTOBUF
    source = headers.get("x-spikeline-source") or None
    try:
        receipt = await intake.receive(
            source, path, headers, read_message, Sender(context.peer(), near_deadline)
        )
    except Exception as error:
        await context.abort(
            _CODES.get(error_response(error).status_code, StatusCode.INTERNAL), explain(error)
        )
    return replies.success(PROTOBUF, SIGNALS[path], receipt.rejected)
