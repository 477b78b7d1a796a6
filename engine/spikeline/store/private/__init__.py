"""A Postgres cluster that Spikeline runs for itself, shared by all the copies that use one home."""

from spikeline.store.private.lifetime import PrivateStore, private_store

__all__ = ["PrivateStore", "private_store"]
