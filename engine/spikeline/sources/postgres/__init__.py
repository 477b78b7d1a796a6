"""Reads a Postgres table or view by following a cursor column, or a table by `replication`. See docs/postgres.md."""
