from tests.faults.faults import PASSING
from tests.faults.run import Run


async def test_nothing_is_lost_or_doubled_under_each_kind_of_passing_fault(tmp_path):
    run = Run(seed=1, faults=25, kinds=PASSING)
    await run.play(tmp_path)
    assert run.findings == []
    assert {"kill: process", "freeze: process", "crash: store"} <= run.struck.keys()
    assert all(run.checker.events.values()) and run.checker.dead_letters
