"""Which series left their baseline, and when. Pure functions on arrays; docs/investigating.md has the method."""

from spikeline.analysis.detection.anomalies import Anomaly, find_anomalies, judge_window, screen
from spikeline.analysis.detection.panel import Distribution, Panel

__all__ = ["Anomaly", "Distribution", "Panel", "find_anomalies", "judge_window", "screen"]
