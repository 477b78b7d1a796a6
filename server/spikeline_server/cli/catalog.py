"""`spikeline apply` and `spikeline export`."""

from typing import Annotated

import typer

from spikeline_server.cli.flags import AsJson


def apply(
    file: Annotated[typer.FileBinaryRead, typer.Argument(help="A catalog, or - for standard input.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would change, and stop.")] = False,
    as_json: AsJson = False,
) -> None:
    """Create or update what a catalog declares. If any part is invalid, nothing changes."""
    from spikeline.catalog.applying import apply_catalog
    from spikeline.catalog.document import MAX_CATALOG_BYTES
    from spikeline.catalog.models import Application
    from spikeline_server.cli.opening import with_engine
    from spikeline_server.cli.running import show_json
    from spikeline_server.cli.terminal import say, show_table

    application = Application(catalog=file.read(MAX_CATALOG_BYTES + 1), dry_run=dry_run)
    applied = with_engine(lambda engine: apply_catalog(engine, application), as_json=as_json)
    if as_json:
        show_json(applied.as_json())
        return
    show_table("", ("kind", "name", "outcome"), map(dict, applied.changes))
    for heading, remarks in (("Skipped", applied.skipped), ("Warning", applied.warnings)):
        for remark in remarks:
            say(f"{heading}, line {remark.line}: {remark.message}", "yellow")
    if dry_run or not applied.changes:
        say("This was a dry run: nothing was changed." if dry_run else "The catalog has nothing to apply.")


def export(as_json: AsJson = False) -> None:
    """Print the sources, sinks and triggers as a catalog. It holds references, never secrets."""
    from spikeline.catalog.exporting import declared, export_catalog
    from spikeline_server.cli.opening import with_engine
    from spikeline_server.cli.running import show_json

    if as_json:
        show_json(with_engine(lambda engine: declared(engine.store), as_json=True))
    else:
        typer.echo(with_engine(lambda engine: export_catalog(engine.store)).encode(), nl=False)
