"""Runs the command line."""

import anyio
from typer.testing import CliRunner

from spikeline_server.cli import app


async def spikeline(*arguments, input=None):
    """In this process, which is far quicker than starting another. It sees the test's environment."""
    words = list(map(str, arguments))
    return await anyio.to_thread.run_sync(
        lambda: CliRunner().invoke(app, words, input=input, catch_exceptions=False)
    )
