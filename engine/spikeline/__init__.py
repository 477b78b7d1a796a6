"""The Spikeline engine: sources, the timeline store, analysis and sinks."""
