"""An even sample of a large source, for signals that are shares and so need not be counted in full."""

from math import ceil

from spikeline.analysis.periods import Period
from spikeline.timeline.relation import Relation

MAX_EVENTS = 1_500_000


def sample_step(relation: Relation, period: Period) -> int:
    """One event in so many is read."""
    parts = (part for part in relation.files.parts if part.may_hold(0, relation.files.end, *period))
    return max(ceil(sum(part.events for part in parts) / MAX_EVENTS), 1)


def sample_sql(relation: Relation, period: Period) -> str:
    step = sample_step(relation, period)
    return f"hash(seq) < {2**64 // step}::UBIGINT" if step > 1 else "true"
