"""JSON that is posted to Spikeline."""

from spikeline.sources.webhook.connector import WebhookConnector

__all__ = ["WebhookConnector"]
