"""Delivers events to users' Postgres tables, exactly once."""
