"""OTLP over gRPC, and exports that are sent again."""

import asyncio
import socket

import anyio
import grpc
import pytest
from opentelemetry.exporter.otlp.proto.grpc.log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.grpc.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import SimpleLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from spikeline.sources.decode import MAX_BODY_BYTES
from spikeline_server.web import grpc_port
from tests.sources.test_otlp import IDS, NANOS, PROTOBUF, as_message, request
from tests.support.agent import ADMIN_TOKEN, admin_http, eventually, free_port, in_process

EXPORT = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
DIRECT = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
SPAN = {**IDS, "name": "pay", "startTimeUnixNano": NANOS}


@pytest.fixture
def settings(settings):
    return settings.model_copy(update={"grpc_port": free_port()})


def spans(*records):
    return as_message(request("Spans", *records)).SerializeToString()


async def export(settings, message, token=ADMIN_TOKEN, **options):
    """The answer, or the code of the refusal."""
    async with grpc.aio.insecure_channel(f"127.0.0.1:{settings.grpc_port}", DIRECT) as channel:
        try:
            metadata = [("authorization", f"Bearer {token}")]
            return await channel.unary_unary(EXPORT)(message, metadata=metadata, **options)
        except grpc.aio.AioRpcError as error:
            return error.code().name


async def test_the_real_sdk_exports_every_signal_with_only_a_token(agent, settings):
    await agent.create_source(name="otel", connector="otlp")
    status = await eventually(lambda: agent.source("otel"), lambda source: "grpc_endpoint" in source)
    options = {
        "endpoint": f"http://{status['grpc_endpoint']}",
        "headers": {"authorization": f"Bearer {await agent.engine.intake.token('otel')}"},
        "compression": grpc.Compression.Gzip,
        "channel_options": tuple(DIRECT),
    }

    def work():
        resource = Resource({"service.name": "checkout"})
        traces, logs = TracerProvider(resource=resource), LoggerProvider(resource=resource)
        traces.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(**options)))
        logs.add_log_record_processor(SimpleLogRecordProcessor(OTLPLogExporter(**options)))
        metrics = MeterProvider([PeriodicExportingMetricReader(OTLPMetricExporter(**options))], resource)
        with traces.get_tracer("shop").start_as_current_span("pay"):
            logs.get_logger("shop").emit(body="card declined")
            metrics.get_meter("shop").create_counter("orders").add(2)
        for provider in (traces, logs, metrics):
            provider.shutdown()

    await anyio.to_thread.run_sync(work)
    events = await agent.all_events()
    assert sorted((event["type"], event["key"]) for event in events) == [
        (type, "checkout") for type in ("log", "metric", "span")
    ]


async def test_refusals_have_the_codes_that_tell_an_exporter_whether_to_retry(agent, settings):
    await agent.create_source(name="otel", connector="otlp")
    answer = await export(settings, spans(SPAN, {"name": "no ids"}), wait_for_ready=True)
    assert ExportTraceServiceResponse.FromString(answer).partial_success.rejected_spans == 1
    assert await export(settings, b"") == b""
    assert await export(settings, spans(SPAN), token="wrong") == "UNAUTHENTICATED"
    assert await export(settings, b"\xff") == "INVALID_ARGUMENT"
    huge = bytes(MAX_BODY_BYTES + 1)
    for compression in (grpc.Compression.NoCompression, grpc.Compression.Gzip):
        assert await export(settings, huge, compression=compression) == "RESOURCE_EXHAUSTED"
    await agent.manage_source(action="pause", name="otel")
    assert await export(settings, spans(SPAN)) == "UNAVAILABLE"
    assert (await agent.source("otel"))["events"] == 1


async def test_the_port_is_open_only_while_a_source_needs_it_and_nobody_else_has_it(
    agent, http, settings, monkeypatch
):
    monkeypatch.setattr(grpc_port, "CHECK_SECONDS", 0.05)
    await agent.create_source(name="hooks", connector="webhook")
    with socket.create_server(("127.0.0.1", settings.grpc_port)):
        await agent.create_source(name="otel", connector="otlp")
        status = await eventually(lambda: agent.source("otel"), lambda source: "warning" in source)
        assert (status["state"], f"{settings.grpc_port}: another program" in status["warning"]) == (
            "ok",
            True,
        )
        assert (await http.post("/v1/traces", content=spans(SPAN), headers=PROTOBUF)).status_code == 200
    await eventually(lambda: agent.source("otel"), lambda source: "grpc_endpoint" in source)
    assert await export(settings, b"") == b""
    await agent.manage_source(action="delete", name="otel")
    await eventually(lambda: export(settings, b""), lambda answer: answer == "UNAVAILABLE")


async def test_an_export_is_stored_again_only_if_its_sender_had_an_answer(settings, store):
    async with in_process(settings) as agent:
        await agent.create_source(name="otel", connector="otlp")
        for _ in range(2):  # On a new connection, as after an answer that was lost on the way.
            await export(settings, spans(SPAN), wait_for_ready=True)
        assert (await agent.source("otel"))["events"] == 1
        async with admin_http(settings.url) as http:
            for headers in (PROTOBUF, PROTOBUF, PROTOBUF | {"X-Forwarded-For": "192.0.2.1"}):
                await http.post("/v1/traces", content=spans(SPAN), headers=headers)
        assert (await agent.source("otel"))["events"] == 2

        late, later = (spans({**SPAN, "name": name}) for name in ("late", "later"))
        async with store.transaction():
            await store.execute("SELECT FROM spikeline.logs FOR UPDATE")
            assert await export(settings, late, timeout=0.5) == "DEADLINE_EXCEEDED"
            _, sender = await asyncio.open_connection("127.0.0.1", settings.port)
            head = f"POST /v1/traces HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {ADMIN_TOKEN}\r\n"
            sender.write(
                f"{head}Content-Type: application/x-protobuf\r\nContent-Length: {len(later)}\r\n\r\n".encode()
                + later
            )
            await anyio.sleep(0.3)
            sender.close()
        await agent.until_events("otel", 4)
        assert [await export(settings, message) for message in (late, later)] == [b"", b""]
        assert (await agent.source("otel"))["events"] == 4

    async with in_process(settings) as agent:  # A server that was killed cannot know what it answered.
        assert await export(settings, spans(SPAN), wait_for_ready=True) == b""
        assert (await agent.source("otel"))["events"] == 4
