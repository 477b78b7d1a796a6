"""Reads a Postgres table or view by following a cursor column. See docs/postgres.md."""
