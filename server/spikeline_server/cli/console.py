"""`spikeline console`."""

import json
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from spikeline_server.cli.flags import AsJson

if TYPE_CHECKING:
    from anyio.abc import TaskGroup

    from spikeline.engine import Engine


def console(
    browser: Annotated[bool, typer.Option(help="Open the link, besides printing it.")] = True,
    host: Annotated[str | None, typer.Option(help="The server's address. Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(help="The HTTP port. Default: 8750.")] = None,
    as_json: AsJson = False,
) -> None:
    """Open the console in a browser, signed in. If no server is running, be one until interrupted."""
    from spikeline.doctor import is_served
    from spikeline.engine import open_engine
    from spikeline_server import serving
    from spikeline_server.cli.running import load_settings, run
    from spikeline_server.web.port import listen

    invite = partial(_invite, browser=browser, as_json=as_json)

    async def invite_once_listening(engine: "Engine", tasks: "TaskGroup") -> None:
        await engine.store.ready()
        tasks.start_soon(invite, engine)

    async def open_console() -> None:
        settings = load_settings(host=host, port=port)
        if await is_served(settings):
            async with open_engine(settings, run_jobs=False) as engine:
                await invite(engine)
            return
        # A server would wait for a port that another program holds. A person wants to be told.
        listen(settings).close()
        typer.echo("No server is running, so this is one. Press Ctrl+C to stop it.", err=True)
        await serving.serve(settings, stdio=False, on_start=invite_once_listening)

    run(open_console, as_json=as_json)


async def _invite(engine: "Engine", *, browser: bool, as_json: bool) -> None:
    import anyio

    from spikeline.doctor import is_served
    from spikeline_server.console.browser import open_signed_in
    from spikeline_server.console.passes import LINK_MINUTES, sign_in_link

    while not await is_served(engine.settings):
        await anyio.sleep(0.05)
    link = await sign_in_link(engine, engine.settings.url)
    typer.echo(json.dumps({"url": link}) if as_json else link)
    typer.echo(f"The link signs one browser in, within {LINK_MINUTES} minutes.", err=True)
    if browser:
        await open_signed_in(engine, link)
