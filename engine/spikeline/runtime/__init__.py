"""Runs each job in exactly one of the processes that share a store."""
