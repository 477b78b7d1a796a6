"""Runs PromQL queries on a schedule, and stores each sample of each series."""

from spikeline.sources.prometheus.connector import PrometheusConnector

__all__ = ["PrometheusConnector"]
