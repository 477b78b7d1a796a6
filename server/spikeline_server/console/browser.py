"""Opens a sign-in link in the user's browser, without showing it to the machine's other users."""

import html
import platform
import tempfile
import webbrowser
from contextlib import suppress
from pathlib import Path

import anyio

from spikeline.engine import Engine
from spikeline_server.console.passes import is_good

BROWSER_START_SECONDS = 30


async def open_signed_in(engine: Engine, link: str) -> None:
    """On Linux anyone can read a browser's command line, so it is given a private file that leads to the link."""
    # Under WSL the browser is a Windows program, which could not open the file.
    if platform.system() != "Linux" or "microsoft" in platform.release().lower():
        await _open(link)
        return
    # A browser in a snap can read neither /tmp nor hidden folders. If the file cannot be made, the link is printed.
    with (
        suppress(OSError),
        tempfile.NamedTemporaryFile(
            "w", prefix="spikeline-sign-in-", suffix=".html", dir=Path.home()
        ) as page,
    ):
        page.write(f'<!doctype html><meta http-equiv="refresh" content="0; url={html.escape(link)}">')
        page.flush()
        with anyio.move_on_after(BROWSER_START_SECONDS):
            if await _open(Path(page.name).as_uri()):
                while await is_good(engine, "link", link.rpartition("/")[2]):
                    await anyio.sleep(0.1)


async def _open(url: str) -> bool:
    return await anyio.to_thread.run_sync(webbrowser.open, url, abandon_on_cancel=True)
