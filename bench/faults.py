"""Breaks processes, databases and connections at random under load, then checks that no row is lost or doubled."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import uvloop

from tests.faults.faults import EVERY_KIND, WITH_PRIVATE_STORE
from tests.faults.run import FAULTS_IN_A_ROUND, Run


def summary(run):
    checker, pushes = run.checker, run.workload.pushes
    unacknowledged = sum(not push.is_acknowledged for push in pushes)
    return [
        f"{run.struck.total()} faults in {run.fault_seconds:.0f} s",
        *(f"  {count:5}  {name}" for name, count in sorted(run.struck.items())),
        f"Every sink took rows in each of {run.rounds} rounds of {FAULTS_IN_A_ROUND} faults",
        *(
            f"  {name}: {checker.events.get(name, 'no')} events, {commits} commits, "
            f"longest pause {run.progress.longest_pause[name]:.0f} s"
            for name, commits in run.progress.commits.items()
        ),
        f"Transactions: {dict(run.workload.transactions)}",
        f"Pushes: {len(pushes)}, with the answers {dict(run.workload.answers)}",
        f"Never acknowledged: {unacknowledged}, of which stored: {checker.stored_unacknowledged}",
        f"Rotations: {run.extras.rotations}; firings: {run.extras.firings}",
        f"First loads: {len(run.backfills.names)}; blocks written directly: {dict(run.direct_blocks)}",
        f"Dead letters: {checker.dead_letters}",
        f"Checked {run.recovery_seconds:.0f} s after the last fault",
        *(map(str, run.findings) if run.findings else ["Nothing lost, nothing doubled"]),
    ]


def main():
    parser = argparse.ArgumentParser("python -m bench.faults", description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="default: 1000")
    parser.add_argument("--seed", type=int, default=1, help="default: 1")
    parser.add_argument("--processes", type=int, choices=(2, 3), default=3, help="default: 3")
    parser.add_argument("--private", action="store_true", help="on the private store, which is killed too")
    arguments = parser.parse_args()
    say = partial(print, file=sys.stderr, flush=True)
    folder = Path(tempfile.mkdtemp(prefix="spikeline-faults-"))
    say(f"The log of the processes is kept in {folder}")
    kinds = WITH_PRIVATE_STORE if arguments.private else EVERY_KIND
    run = Run(
        arguments.seed, arguments.faults, kinds=kinds, processes=arguments.processes, is_long=True, say=say
    )
    uvloop.run(run.play(folder))
    print("\n".join(summary(run)))
    sys.exit(1 if run.findings else 0)


if __name__ == "__main__":
    main()
