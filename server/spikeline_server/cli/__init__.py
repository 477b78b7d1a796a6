"""The command line. Each command imports what it needs when it runs, so that help is quick."""

import gc
import io
import sys
from typing import Annotated

import typer

from spikeline_server.cli import (
    backup,
    catalog,
    console,
    demo,
    files,
    health,
    install,
    questions,
    resync,
    secret,
    serve,
    token,
)

_COMMANDS_WITHOUT_SCHEMAS = ("status", "query", "sql", "investigate", "push", "token", "apply", "export")

app = typer.Typer(
    help="Tables, APIs and telemetry on one timeline, and why errors spiked.",
    no_args_is_help=True,
    add_completion=False,
    # A traceback's local variables could hold a secret.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo.demo)
app.command()(serve.serve)
app.command()(install.install)
app.add_typer(secret.app, name="secret")
app.command()(token.token)
app.command()(files.allow)
app.command()(files.push)
app.command()(health.status)
app.command()(questions.query)
app.command()(questions.sql)
app.command()(questions.investigate)
app.command()(resync.resync)
app.command()(catalog.apply)
app.command()(catalog.export)
app.command()(backup.backup)
app.command()(backup.restore)
app.command()(console.console)
app.command()(health.doctor)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"spikeline {version('spikeline')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    _: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    from spikeline_server.cli.running import set_up_logging

    set_up_logging()


def main() -> None:
    # What is imported lives as long as the process, so collecting waits until a command's work begins.
    gc.disable()
    if sys.argv[1:2] and sys.argv[1] in _COMMANDS_WITHOUT_SCHEMAS:
        from spikeline.core.models import skip_field_descriptions

        skip_field_descriptions()
    # Redirected output on Windows has a legacy code page. What that lacks is written as an escape, such as \u2192.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # On Windows the parser would expand `shop*`, `~` and `%NAME%` in every argument, even a quoted one.
    app(prog_name="spikeline", windows_expand_args=False)
