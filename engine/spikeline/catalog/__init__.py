"""Catalogs: sources, sinks and triggers declared in one YAML file."""
