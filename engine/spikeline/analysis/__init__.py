"""Statistics that explain a spike."""
