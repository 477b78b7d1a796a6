"""A Postgres cluster that Spikeline runs for itself."""
