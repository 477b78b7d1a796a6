"""What every command shares: logging, settings, the event loop and the exit code."""

import gc
import json
import logging
import re
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import anyio
import typer
from pydantic import ValidationError

from spikeline.core import platform
from spikeline.core.errors import InvalidInput, SpikelineError
from spikeline.core.settings import Settings
from spikeline.secrets import explain, install_log_redaction

Result = TypeVar("Result")

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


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
        faults = {
            str(fault["loc"][0]): fault["msg"].removeprefix("Value error, ") for fault in error.errors()
        }
        raise InvalidInput(
            " ".join(f"SPIKELINE_{name.upper()}: {fault}." for name, fault in faults.items())
        ) from None


def run(work: Callable[[], Awaitable[Result]], *, as_json: bool = False) -> Result:
    gc.freeze()
    gc.enable()
    with reporting_failure(as_json=as_json):
        return anyio.run(work, backend_options={"use_uvloop": platform.HAS_UVLOOP})


@contextmanager
def reporting_failure(*, as_json: bool = False) -> Iterator[None]:
    """A failure becomes a line for each fault on standard error, and exit code 1."""
    try:
        yield
    except typer.Exit:
        raise
    except Exception as error:
        from spikeline.catalog.models import InvalidCatalog
        from spikeline_server.web.responses import failure_json

        if not isinstance(error, SpikelineError | OSError):
            logging.getLogger(__name__).exception("The command failed unexpectedly")
        lines = (
            [error.summary, *map(str, error.faults)]
            if isinstance(error, InvalidCatalog)
            else [explain(error)]
        )
        typer.echo("Error: " + "\n".join(map(printable, lines)), err=True)
        if as_json:
            show_json(failure_json(error))
        raise typer.Exit(1) from None


def show_json(value: object) -> None:
    print(json.dumps(value, indent=2), flush=True)


def printable(text: str) -> str:
    """Spells out what a terminal would obey, such as an escape sequence or a change of direction."""
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)
