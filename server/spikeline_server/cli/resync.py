"""`spikeline resync`."""

from typing import Annotated

import typer

from spikeline_server.cli.flags import AsJson


def resync(
    sink: Annotated[str, typer.Argument(help="The sink's name.")],
    accept: Annotated[bool, typer.Option("--accept", help="Take the table as it is instead.")] = False,
    as_json: AsJson = False,
) -> None:
    """Fill a sink's table again, from the timeline and the source's table."""
    from spikeline.engine import Engine
    from spikeline.sinks.models import SinkCommand, SinkReply
    from spikeline.validation import validate
    from spikeline_server.cli.opening import with_engine
    from spikeline_server.cli.running import show_json
    from spikeline_server.cli.terminal import say

    async def ask(engine: Engine) -> SinkReply:
        command = validate(SinkCommand, {"action": "accept" if accept else "resync", "name": sink})
        return await engine.sinks.manage(command, by_person=True)

    reply = with_engine(ask, as_json=as_json)
    if as_json:
        show_json(reply.as_json())
    elif status := reply.sink:
        for line in (f"{status.name}: {status.state}", status.last_error, *(reply.notes or ())):
            if line:
                say(line)
