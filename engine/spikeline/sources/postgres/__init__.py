"""Reads a Postgres table or view by following a cursor column. See docs/postgres.md."""

from spikeline.sources.postgres.connector import PostgresConnector

__all__ = ["PostgresConnector"]
