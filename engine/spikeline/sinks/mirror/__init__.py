"""Feeds a sink straight from a source's table, with no timeline between them."""
