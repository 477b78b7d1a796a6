"""The one way that Spikeline calls out over HTTP."""
