"""Which entities were hit, each judged against its own baseline."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from math import log
from typing import NamedTuple

import numpy as np

from spikeline.analysis.census import Census, Sums, added
from spikeline.analysis.spikes.detection import gain
from spikeline.analysis.spikes.panel import Panel, View

EVIDENCE = 2.5
"""The log odds that an entity needs, on top of the cost of there being many."""
# Entities' rates swing more than the whole's, so a hit one's must double, unless the spike is milder than that.
LIFT = 2.0
MILDEST_LIFT = 1.3


class Hit(NamedTuple):
    key: str
    errors: int
    expected: float


@dataclass(frozen=True)
class Entities:
    hit: list[Hit]
    """Most excess errors first."""
    spared: list[str]
    """The others that had events, busiest first."""


def judge_entities(
    panel: Panel, now: Census, before: Census, named: Collection[str], lift: float
) -> Entities:
    """`named` are the keys that the first cause lists, and `lift` is how many times its usual errors it has."""
    errors: dict[str, int] = defaultdict(int)
    expected: dict[str, float] = defaultdict(float)
    traffic: dict[str, int] = defaultdict(int)
    hit = set(named)
    least_lift = min(LIFT, max(lift**0.5, MILDEST_LIFT))
    for pool in panel.pools:
        for key, sums, usual, is_hit in _judged(pool, now, before, least_lift):
            errors[key] += sums.errors
            expected[key] += usual
            traffic[key] += sums.total
            if is_hit:
                hit.add(key)
    hits = [Hit(key, errors[key], expected[key]) for key in hit if errors.get(key)]
    return Entities(
        sorted(hits, key=lambda entity: (entity.expected - entity.errors, entity.key)),
        sorted(traffic.keys() - hit, key=lambda key: (-traffic[key], key)),
    )


def _by_key(pool: View, census: Census) -> dict[str, Sums]:
    merged: dict[str, Sums] = {}
    for stream in pool.selection.streams:
        for key, sums in census.by_source[stream.name].items():
            # An event with no key takes its source's name, which is no entity.
            if key != stream.name:
                merged[key] = added([merged[key], sums]) if key in merged else sums
    return merged


def _judged(
    pool: View, now: Census, before: Census, least_lift: float
) -> Iterator[tuple[str, Sums, float, bool]]:
    present, past = _by_key(pool, now), _by_key(pool, before)
    keys = list(present | past)
    if not keys:
        return
    sums = [present.get(key, Sums()) for key in keys]
    _, exposure, errors = np.array(sums, np.float64).T
    _, old_exposure, old_errors = np.array([past.get(key, Sums()) for key in keys], np.float64).T
    if pool.errors_only:
        exposure, old_exposure = (
            np.full(len(keys), now.seconds),
            np.full(len(keys), before.seconds or now.seconds),
        )
        rates = (old_errors + 0.5) / old_exposure
    else:
        # An entity with little history is taken to be like the others.
        overall = (old_errors.sum() + 0.5) / (old_exposure.sum() or exposure.sum() + 1)
        rates = (old_errors + 1) / (old_exposure + 1 / overall)
    usual = rates * exposure + 1e-9
    # A rate that was learnt from few errors is itself uncertain.
    odds = gain(errors, usual) / (1 + usual / (old_errors + 1))
    raised = errors >= least_lift * usual
    hit = raised & (odds > EVIDENCE + log(len(keys)))
    if hit.any() and not pool.errors_only:
        # A small entity cannot prove much alone, but it can fail as the sure ones do.
        failing = np.median(errors[hit] / np.maximum(exposure[hit], 1)) * exposure + 1e-9
        likeness = errors * np.log(failing / usual) - (failing - usual)
        hit |= raised & (errors > 1) & (np.minimum(likeness, odds) > 1 + max(log(len(keys) / hit.sum()), 1))
    yield from zip(keys, sums, usual.tolist(), hit.tolist(), strict=True)
