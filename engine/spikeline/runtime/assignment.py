"""Which worker should run each job. Every worker computes the same answer, so none has to lead."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple


class Lease(NamedTuple):
    job_id: int
    kind: str
    worker: str | None


def assign(leases: Sequence[Lease], unable: Mapping[str, Collection[int]]) -> dict[int, str]:
    """Spreads each kind of job evenly and moves as few as it can.

    `unable` has every live worker, with the jobs whose secrets it lacks.
    """
    assigned: dict[int, str] = {}
    for kind in {lease.kind for lease in leases}:
        jobs = sorted(lease for lease in leases if lease.kind == kind)
        # A job that nobody can run still needs an owner, to say so in its status.
        able = {
            job: [worker for worker in unable if job.job_id not in unable[worker]] or list(unable)
            for job in jobs
        }
        # Jobs with the least choice go first, then those that have an owner to stay with.
        jobs.sort(key=lambda job: (len(able[job]), job.worker not in unable))
        load: Counter[str] = Counter()
        share = len(jobs) // len(unable)
        for job in jobs:
            if job.worker and job.worker in able[job] and load[job.worker] < share:
                assigned[job.job_id] = job.worker
                load[job.worker] += 1
        for job in jobs:
            if job.job_id not in assigned:
                *_, worker = min((load[worker], worker != job.worker, worker) for worker in able[job])
                assigned[job.job_id] = worker
                load[worker] += 1
    return assigned
