"""OpenTelemetry's logs, spans and metrics, over HTTP."""

from spikeline.sources.otlp.connector import OtlpConnector

__all__ = ["OtlpConnector"]
