"""Spikeline, sealing each log every few seconds, so that faults strike sealing and merging."""

from spikeline.timeline import upkeep
from spikeline_server.cli import main

if __name__ == "__main__":
    upkeep.MAX_OPEN_SECONDS = 4
    main()
