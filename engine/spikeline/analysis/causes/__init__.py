"""Which label values explain a spike. The method is described in docs/causes.md."""

from spikeline.analysis.causes.cube import Cause, Column, Cube
from spikeline.analysis.causes.ranking import rank_causes

__all__ = ["Cause", "Column", "Cube", "rank_causes"]
