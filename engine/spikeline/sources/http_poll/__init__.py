"""Polls a JSON API, and stores each item that is new or has changed."""

from spikeline.sources.http_poll.connector import HttpPollConnector

__all__ = ["HttpPollConnector"]
