"""Addresses of, and connections to, Postgres servers."""

from spikeline.postgres.address import Address
from spikeline.postgres.connection import Connection, connect, open_database
from spikeline.postgres.queries import catalog_rows, copy_query, finds_rows, rows_affected
from spikeline.postgres.tls import TlsMaterial, TlsOptions

__all__ = [
    "Address",
    "Connection",
    "TlsMaterial",
    "TlsOptions",
    "catalog_rows",
    "connect",
    "copy_query",
    "finds_rows",
    "open_database",
    "rows_affected",
]
