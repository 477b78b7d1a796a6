"""The way in for everything that is pushed."""

from spikeline.sources.intake.receiving import Intake, Receipt

__all__ = ["Intake", "Receipt"]
