"""Reads every change to a table, by logical replication. See docs/replication.md."""
