from spikeline.sources.models import SourceCommand, SourceReply
from spikeline_tools.tool import Tool

TOOL = Tool(
    name="manage_source",
    title="Manage sources",
    description="""
        Lists sources, shows one's status (state, events, lag, last error, config) or the fields of its events
        with their coverage, or updates, pauses, resumes or deletes it. A label added by `update` also reaches
        old events. `delete` keeps the events unless `purge` is true.
        """,
    request=SourceCommand,
    reply=SourceReply,
    call=lambda engine, command: engine.sources.manage(command, by_person=False),
    destructive=True,
    reaches_out=True,
)
