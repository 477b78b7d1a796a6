"""`spikeline demo`."""

import logging


def demo() -> None:
    """Ingest a sample shop, deliver it to a table and explain an incident, all on a throwaway store."""
    from spikeline_server.cli.running import run
    from spikeline_server.demo.story import tell

    logging.getLogger("spikeline_server").setLevel(logging.WARNING)
    run(tell)
