"""Questions about stored events, and the upkeep that keeps them quick."""
