from collections import Counter

from hypothesis import example, given
from hypothesis import strategies as st

from spikeline.runtime.assignment import Lease, assign

WORKERS = ["a", "b", "c", "d"]
owners = st.lists(st.sampled_from([*WORKERS, "dead", None]), max_size=20)
live = st.sets(st.sampled_from(WORKERS), min_size=1)


def leases_of(owners):
    return [Lease(job, "source", owner) for job, owner in enumerate(owners)]


@given(owners, live)
def test_jobs_are_spread_evenly_and_then_stay(owners, live):
    workers = dict.fromkeys(live, ())

    assigned = assign(leases_of(owners), workers)

    load = Counter(assigned.values())
    assert len(assigned) == len(owners)
    assert max(load[worker] for worker in live) - min(load[worker] for worker in live) <= 1
    assert assign(leases_of(assigned[job] for job in sorted(assigned)), workers) == assigned


@given(owners, st.dictionaries(st.sampled_from(WORKERS), st.sets(st.integers(0, 19)), min_size=1))
def test_a_job_goes_to_a_worker_that_has_its_secrets_and_settles(owners, unable):
    rounds = [dict(enumerate(owners))]
    for _ in range(6):
        rounds.append(assign(leases_of(rounds[-1][job] for job in range(len(owners))), unable))

    assert rounds[-1] == rounds[-2]
    for job, worker in rounds[1].items():
        assert job not in unable[worker] or all(job in lacking for lacking in unable.values())


def take_turns(owners, unable):
    """As workers really do it: in turn, each lets go of what is not its own, and takes only what is free."""
    for worker in unable:
        assigned = assign(leases_of(owners), unable)
        for job, owner in enumerate(owners):
            if assigned[job] == worker and owner not in unable:
                owners[job] = worker
            elif assigned[job] != worker and owner == worker:
                owners[job] = None


@example(["a", "b", "a", "b", "a"], {"a": (), "b": (), "c": ()})
@given(owners, st.dictionaries(st.sampled_from(WORKERS), st.sets(st.integers(0, 19)), min_size=1))
def test_jobs_come_to_rest_although_a_move_takes_two_turns(owners, unable):
    for _ in range(8):
        take_turns(owners, unable)

    assert assign(leases_of(owners), unable) == dict(enumerate(owners))
