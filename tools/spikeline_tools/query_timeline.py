from spikeline.timeline.query import Answer, Query
from spikeline_tools.tool import Tool

TOOL = Tool(
    name="query_timeline",
    title="Query the timeline",
    description="""
        Reads events from all sources as one timeline, newest first, or counts them exactly with `group_by` or
        `bucket`. One entity's history: {key: "acme", since: "7d"}. Errors by minute: {min_severity: "error",
        bucket: "1m"}. It looks at the last hour unless `since` says otherwise, and a row's time is its own time
        column, so old rows need a long `since`. To explain a rise in errors, use investigate_spike.
        """,
    request=Query,
    reply=Answer,
    call=lambda engine, query: engine.query(query),
    read_only=True,
)
