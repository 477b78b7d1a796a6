"""Triggers: conditions over the timeline that tell a receiver, with the investigation attached."""
