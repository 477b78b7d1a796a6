"""Names the service where an incident began. The method is described in docs/causes.md."""

from spikeline.analysis.origins.search import Origins, Question, find_origins

__all__ = ["Origins", "Question", "find_origins"]
