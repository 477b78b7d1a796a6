"""The command line. Each command imports what it needs when it runs, so that help is quick."""

import typer

from spikeline_server.cli import serve

app = typer.Typer(
    help="Tables, APIs and telemetry on one timeline, and why errors spiked.",
    no_args_is_help=True,
    add_completion=False,
    # A traceback's local variables could hold a secret.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(serve.serve)


@app.callback()
def _before_any_command() -> None:
    from spikeline_server.cli.running import set_up_logging

    set_up_logging()


def main() -> None:
    app(prog_name="spikeline")
