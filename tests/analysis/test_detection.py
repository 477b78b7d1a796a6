import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from spikeline.analysis.spikes.detection import Counts, find_rises, with_edges


def series(seed, lift=1.0, traffic=2000):
    """Bursty traffic, and an error rate that itself swings."""
    rng = np.random.default_rng(seed)
    totals = rng.poisson(traffic * rng.lognormal(0, 0.6, 60))
    errors = rng.binomial(totals, np.minimum(0.01 * rng.lognormal(0, 0.25, 60) * lift, 1))
    return Counts(errors.astype(float), totals.astype(float))


def edges(counts):
    rise = with_edges(counts, find_rises(counts)[0])
    return rise.start, rise.end


def test_swings_far_beyond_poisson_are_seldom_a_spike():
    assert sum(bool(find_rises(series(seed, traffic=10 ** (2 + seed % 5)))) for seed in range(200)) <= 2


@settings(max_examples=40)
@given(st.integers(0, 1000), st.integers(5, 55), st.integers(1, 20))
def test_a_tenfold_step_is_placed_within_a_bucket(seed, onset, length):
    lift = np.ones(60)
    lift[onset : onset + length] = 10

    start, end = edges(series(seed, lift))

    assert abs(start - onset) <= 1
    assert abs(end - min(onset + length, 60)) <= 1


def test_a_ramp_starts_at_its_foot():
    lift = 1 + np.clip(np.arange(60) - 29, 0, 20) * 1.5
    assert all(abs(edges(series(seed, lift))[0] - 30) <= 1 for seed in range(10))


def test_an_earlier_incident_does_not_hide_one_that_goes_on():
    lift = np.ones(60)
    lift[10:16] = lift[55:] = 12
    counts = series(1, lift)
    even = Counts(np.round(counts.errors / counts.exposure * 2000), np.full(60, 2000.0))
    assert edges(even) == (55, 60)
