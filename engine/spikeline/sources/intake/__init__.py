"""The way in for everything that is pushed."""

from spikeline.sources.intake.commits import Receipt
from spikeline.sources.intake.receiving import Intake

__all__ = ["Intake", "Receipt"]
