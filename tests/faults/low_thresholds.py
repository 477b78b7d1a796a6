"""Spikeline with low thresholds, so that a light load gives the faults sealing, merging and bulk loads to strike."""

import sys
from unittest.mock import patch

from spikeline.store.log import Append
from spikeline_server.cli import main

THRESHOLDS = {
    "timeline.upkeep.MAX_OPEN_SECONDS": 4,
    "store.columnar.draft.FULL_EVENTS": 500,
    "sources.postgres.reader.RECENT_ROWS": 1_000,
    "sources.postgres.replication.change_block.MIN_BYTES": 10_000,
    "sources.file.decoding.CHUNK_BYTES": 1_024,
    "sources.bulk.loader.MIN_PIECE_BYTES": 512,
}
BLOCK_LINE = "A load goes straight into a block: "


def log_direct_blocks():
    add_block = Append.add_block

    async def logging(append, part):
        sys.stderr.write(f"{BLOCK_LINE}{append.source.name}\n")
        await add_block(append, part)

    Append.add_block = logging


if __name__ == "__main__":
    for name, value in THRESHOLDS.items():
        patch(f"spikeline.{name}", value).start()
    log_direct_blocks()
    main()
