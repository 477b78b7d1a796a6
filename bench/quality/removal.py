"""python -m bench.quality.removal [CASES [FIRST_SEED]]

What each rule about incidents, entities and changes is worth. Each case is loaded once, and then investigated without
each rule in turn. `bench.quality.detection` does the same for the detector's rules.
"""

import json
import logging
import sys
from collections import Counter, defaultdict
from contextlib import contextmanager
from copy import deepcopy
from datetime import timedelta
from unittest.mock import patch

import anyio

from bench.quality.detection import parameter
from bench.quality.driver import throwaway_server
from bench.quality.generated import CASES, fault_of
from spikeline.analysis.investigation import investigate
from spikeline.analysis.models import Investigation
from spikeline.timeline.relation import Snapshot

NEVER = 1e9
# For some kinds of incident, the rules that they put to use, each with the value at which it has no effect.
STUDIES = [
    (
        ["cascade in logs", "gauge before errors", "failing service", "incident within another"],
        {"priority_weight": 1, "lead_share": 0, "onset_evidence_share": NEVER, "ongoing_weight": 1},
    ),
    (
        ["throttled client", "everywhere", "second incident", "slow service"],
        {"priority_weight": 1, "lead_share": 0, "ongoing_weight": 1},
    ),
    (
        ["row change", "flag through users", "half a region", "tenant in an error log"],
        {
            "spared_shape": NEVER,
            "own_message_share": NEVER,
            "vouching_share": NEVER,
        },
    ),
    (
        ["row change", "flag through users", "own row change", "wide window"],
        {"doubtful_worth": 1, "min_worth": 0, "change_half_life": timedelta(days=1000)},
    ),
]


@contextmanager
def remembered_queries():
    """Most of a case's queries are the same under every removal."""
    ask, results = Snapshot._ask, {}

    async def remembering(snapshot, sql, parameters, read):
        key = snapshot.complete(sql), repr(parameters)
        if key not in results:
            results[key] = await ask(snapshot, sql, parameters, read)
        return deepcopy(results[key]) if isinstance(results[key], dict) else list(results[key])

    with patch.object(Snapshot, "_ask", remembering):
        yield


async def study(driver, case, removals, marks):
    async def reply():
        findings = await investigate(driver.agent.engine.store, Investigation(**case.request))
        return json.loads(json.dumps(findings.as_json()))

    async with driver.holding(*case.sources):
        with remembered_queries():
            usual = await reply()
            was_right = not fault_of(case, usual)
            for name, value in removals.items():
                with parameter(name, value):
                    without = await reply()
                is_right = not fault_of(case, without)
                marks[name].update(
                    cases=1, changed=without != usual, lost=was_right > is_right, won=is_right > was_right
                )
    return usual


async def main(count=5, first_seed=200_000):
    removals, marks = defaultdict(dict), defaultdict(Counter)
    for kinds, neutral in STUDIES:
        for kind in kinds:
            removals[kind] |= neutral
    async with throwaway_server() as driver:
        for seed in range(int(first_seed), int(first_seed) + int(count)):
            for kind, own in removals.items():
                case = CASES[kind](seed)
                if fault := fault_of(case, await study(driver, case, own, marks)):
                    print(f"  miss: {kind}, seed {seed} {fault}")
            print(f"after seed {seed}", flush=True)
            for name, own in marks.items():
                print(f"  without {name}:", ", ".join(f"{what} {number:d}" for what, number in own.items()))


if __name__ == "__main__":
    logging.disable(logging.INFO)
    anyio.run(main, *sys.argv[1:])
