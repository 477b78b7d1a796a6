"""What every command shares: logging, settings, the event loop and the exit code."""

import logging
import sys
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio
import typer
from pydantic import ValidationError

from spikeline.errors import InvalidInput, SpikelineError
from spikeline.secrets import explain, install_log_redaction
from spikeline.settings import Settings

Result = TypeVar("Result")


def set_up_logging() -> None:
    install_log_redaction()
    logging.basicConfig(stream=sys.stderr, format="%(asctime)s %(levelname)s %(message)s")
    for package in ("spikeline", "spikeline_server"):
        logging.getLogger(package).setLevel(logging.INFO)


def load_settings(**flags: Any) -> Settings:
    """The environment's settings, under the flags that were given."""
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        faults = (f"SPIKELINE_{str(fault['loc'][0]).upper()}: {fault['msg']}." for fault in error.errors())
        raise InvalidInput(" ".join(faults)) from None


def run(work: Callable[[], Awaitable[Result]]) -> Result:
    """Runs a command's work. A failure becomes one line on standard error, and exit code 1."""
    try:
        return anyio.run(work, backend_options={"use_uvloop": sys.platform != "win32"})
    except typer.Exit:
        raise
    except Exception as error:
        if not isinstance(error, SpikelineError):
            logging.getLogger(__name__).exception("The command failed unexpectedly")
        typer.echo(f"Error: {explain(error)}", err=True)
        raise typer.Exit(1) from None
