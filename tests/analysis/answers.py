"""Investigates small timelines on one server, and checks what each summary says."""

from bench.quality.driver import Driver
from bench.quality.scenarios import Hour, at
from tests.analysis.figures import assert_reproducible


async def wrong_answers(agent, http, timelines):
    """Each timeline gives its sources, words that the summary must have, and words that it must not."""
    wrong = {}
    for build in timelines:
        sources, said, not_said = build(Hour(1))
        async with Driver(agent, http).holding(*sources):
            reply = await agent.investigate_spike(since=at(0), until=at(60))
            if reply["spike"]:
                await assert_reproducible(agent, reply)
        sentences = reply["summary"].splitlines()[0]
        if said not in sentences or not_said in sentences:
            wrong[build.__name__] = sentences
    return wrong
