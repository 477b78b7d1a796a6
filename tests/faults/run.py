"""One seeded fault run, from an empty stage to the checker's verdict."""

import asyncio
import random
import re
import sys
import time
from collections import Counter
from contextlib import suppress
from functools import partial

import anyio

from tests.faults.backfills import Backfills
from tests.faults.checker import Checker, Finding
from tests.faults.extras import Extras
from tests.faults.faults import EVERY_KIND, WITH_PRIVATE_STORE, black_hole
from tests.faults.low_thresholds import BLOCK_LINE
from tests.faults.progress import Progress
from tests.faults.schema import NAMES
from tests.faults.stage import open_stage, unwell
from tests.faults.workload import Workload
from tests.support.agent import SPIKELINE, ToolFailed, eventually
from tests.support.api import MockApi

LOW_THRESHOLDS = [sys.executable, "-m", "tests.faults.low_thresholds"]
RECOVERY_SECONDS = 120
# After so many faults, no more come until every sink has taken new rows.
FAULTS_IN_A_ROUND = 40
MEAN_GAP_SECONDS = 0.5
SETTLE_SECONDS = 1
BULK_SOURCES = {"archive", "stock", "journal"}
"""A first load, a replicated table and a file."""


async def _answers(agent):
    with suppress(ToolFailed):
        return await agent.manage_source(action="list")


class Run:
    """The seed fixes what is drawn, but not how the processes interleave."""

    def __init__(self, seed, faults, *, kinds=EVERY_KIND, processes=3, is_long=False, say=print):
        """A long run also has the `Extras`, `Backfills`, PgBouncer, and low thresholds for sealing and bulk loads."""
        self.struck = Counter()
        self.rounds = 0
        self.findings = []
        self.extras = self.backfills = None
        self.direct_blocks = Counter()
        """By source, how many blocks were written with no rows in between. Not all of them committed."""
        self._seed, self._faults, self._kinds = seed, faults, kinds
        self._processes, self._is_long, self._say = processes, is_long, say
        self._dice = random.Random(seed)
        # Each kind comes once before any comes twice, so a short run has them all.
        self._unmet = self._dice.sample(kinds, len(kinds))
        self._under_way = {}

    async def play(self, folder):
        program, private = LOW_THRESHOLDS if self._is_long else SPIKELINE, self._kinds is WITH_PRIVATE_STORE
        async with open_stage(
            folder, self._processes, program, pooled=self._is_long, private=private
        ) as stage:
            with MockApi() as api:
                if self._is_long:
                    self.extras = Extras(stage, api, self._seed)
                    await self.extras.declare()
                    self.backfills = Backfills(stage, self._seed)
                    await self.backfills.declare()
                await self._play(stage)

    async def _play(self, stage):
        async with asyncio.TaskGroup() as tasks:
            self._stage, self._started = stage, time.monotonic()
            self.workload = Workload(stage, self._seed)
            self.progress = Progress(
                stage.databases["sink"], [*NAMES, *(Extras.names if self.extras else ())]
            )
            working = [tasks.create_task(self.workload.run())]
            if self.extras:
                working += [
                    tasks.create_task(each.work(self.workload)) for each in (self.extras, self.backfills)
                ]
            watching = tasks.create_task(self.progress.watch())
            await self._strike_all(tasks)
            ended = time.monotonic()
            self.fault_seconds = ended - self._started
            await self._until_all_move(ended)
            self.workload.stop()
            await asyncio.gather(*working)
            watching.cancel()
            await self._until_all_answer(ended)
            await self._check(ended)
            self._check_conduct()

    async def _strike_all(self, tasks):
        round_began = time.monotonic()
        while self.struck.total() < self._faults:
            await asyncio.sleep(self._dice.expovariate(1 / MEAN_GAP_SECONDS))
            if self.struck.total() >= (self.rounds + 1) * FAULTS_IN_A_ROUND:
                await self._until_all_move(round_began)
                round_began, self.rounds = time.monotonic(), self.rounds + 1
            if self.struck.total() + len(self._under_way) < self._faults and (drawn := self._draw()):
                fault, target, claim = drawn
                self._under_way[claim] = tasks.create_task(self._strike(fault, target, claim))
        # A later kill would end a hang, and so hide it. After these there is none.
        for fault in (fault for fault in self._kinds if fault.strike is black_hole):
            self._stage.databases[fault.target].proxy.black_hole()
            self.struck[f"last {fault.name}"] += 1

    def _draw(self):
        """A fault that can strike now, its target, and what it claims of that target meanwhile."""
        weights = [fault.weight for fault in self._kinds]
        for fault in [*self._unmet, *self._dice.choices(self._kinds, weights, k=10)]:
            if fault.target == "process":
                up = [server for server in self._stage.servers if server not in self._under_way]
                if len(up) < 2:
                    continue
                target = claim = self._dice.choice(up)
            else:
                target, claim = self._stage.databases.get(fault.target, self._stage), fault
            if claim not in self._under_way:
                self._unmet = [other for other in self._unmet if other != fault]
                return fault, target, claim
        return None

    async def _strike(self, fault, target, claim):
        began = time.monotonic() - self._started
        if fault.target == "process":
            assert target.process.poll() is None, "A process has ended by itself"
        if await fault.strike(target, random.Random(self._dice.random())):
            self.struck[fault.name] += 1
            self._say(f"{self.struck.total():5} at {began:6.1f} s  {fault.name}")
        del self._under_way[claim]

    async def _until_all_move(self, since):
        began = time.monotonic()
        try:
            await eventually(
                lambda: self.progress.still_since(since), lambda still: not still, RECOVERY_SECONDS
            )
        except AssertionError as stuck:
            async with self._stage.servers[0].agent() as agent:
                raise AssertionError(f"Sinks take no rows, {stuck}: {await unwell(agent)}") from None
        self._say(f"every sink has moved, after a wait of {time.monotonic() - began:.1f} s")

    async def _until_all_answer(self, ended):
        with anyio.fail_after(ended + RECOVERY_SECONDS - time.monotonic()):
            for server in self._stage.servers:
                async with server.agent() as agent:
                    await eventually(partial(_answers, agent), timeout=RECOVERY_SECONDS)

    async def _check(self, ended):
        """What is missing may yet come, so it looks again until the time is up. What is doubled stays so."""
        async with (
            self._stage.servers[0].agent() as agent,
            self._stage.databases["source"].connection() as source,
            self._stage.databases["sink"].connection() as sink,
        ):
            while True:
                await asyncio.sleep(SETTLE_SECONDS)
                self.recovery_seconds = time.monotonic() - ended
                is_late, failing = self.recovery_seconds > RECOVERY_SECONDS, await unwell(agent)
                if failing and not is_late:
                    continue
                self.checker = Checker(agent, source, sink, self.workload.pushes)
                await self.checker.check()
                if self.extras:
                    await self.extras.check(self.checker, agent)
                    self.checker.findings += await self.backfills.check(agent, source)
                self.findings = [
                    *self.checker.findings,
                    *(Finding("status", "unwell", job) for job in failing),
                ]
                if is_late or not self.findings or any(found.problem == "doubled" for found in self.findings):
                    return

    def _check_conduct(self):
        log = self._stage.log.read_text()
        self.direct_blocks.update(re.findall(f"{BLOCK_LINE}([a-z]+)", log))
        for name in sorted(BULK_SOURCES - self.direct_blocks.keys() if self._is_long else ()):
            self.findings.append(Finding(name, "not covered", "no load went straight into a block"))
        for name, database in self._stage.databases.items():
            if database.postgres.password in log:
                self.findings.append(Finding("log", "secret shown", f"the password of the {name}"))
        if tracebacks := log.count("Traceback (most recent call last)"):
            self.findings.append(Finding("log", "unexpected failure", f"{tracebacks} in {self._stage.log}"))
        for status in self.workload.answers.keys() - {200, 503, "none"}:
            self.findings.append(Finding("pushes", "wrong answer", f"status {status}"))
        if any(server.process.poll() is not None for server in self._stage.servers):
            self.findings.append(Finding("process", "ended by itself", f"see {self._stage.log}"))
