import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.quality.detection import has_false_alarm
from spikeline.analysis.detection import Panel, find_anomalies, judge_window
from spikeline.analysis.signals.gauges import metric_tests


def errors(seed, lift=1.0, traffic=2000):
    """Bursty traffic, and an error rate that itself swings."""
    rng = np.random.default_rng(seed)
    totals = rng.poisson(traffic * rng.lognormal(0, 0.6, (1, 60)))
    failed = rng.binomial(totals, np.minimum(0.01 * rng.lognormal(0, 0.25, 60) * lift, 1))
    return Panel(failed.astype(float), totals.astype(float), "binomial", may_lead=True)


def step(*windows, lift=10):
    lifts = np.ones(60)
    for start, end in windows:
        lifts[start:end] = lift
    return lifts


def test_swings_far_beyond_poisson_are_seldom_an_anomaly():
    assert sum(bool(find_anomalies(errors(seed, traffic=10 ** (2 + seed % 5)))) for seed in range(200)) <= 2


def test_a_thousand_healthy_gauges_are_seldom_an_anomaly():
    assert not any(map(has_false_alarm, range(10)))


@settings(max_examples=40, derandomize=True)
@given(st.integers(0, 1000), st.integers(10, 55), st.integers(1, 20))
def test_a_tenfold_step_is_placed_within_a_bucket(seed, onset, length):
    found = find_anomalies(errors(seed, step((onset, onset + length))))[0]

    assert abs(found.start - onset) <= 1
    assert abs(found.end - min(onset + length, 60)) <= 1


def test_a_ramp_starts_at_its_foot():
    lift = 1 + np.clip(np.arange(60) - 29, 0, 20) * 1.5
    assert all(abs(find_anomalies(errors(seed, lift))[0].start - 30) <= 1 for seed in range(10))


def test_an_earlier_incident_is_no_part_of_a_later_ones_baseline():
    panel = errors(1, step((10, 25), (55, 60), lift=12))

    earlier, later = sorted(find_anomalies(panel), key=lambda anomaly: anomaly.start)
    [by_hand] = judge_window(panel, 50, 60)

    assert [(each.start, each.end) for each in (earlier, later, by_hand)] == [(10, 25), (55, 60), (55, 60)]
    assert not (later.baseline | by_hand.baseline)[10:25].any()


def test_two_bursts_in_a_short_series_do_not_hide_each_other():
    errors = np.array([[240, 1000, 200, 180, 170, 830]], float)

    found = find_anomalies(Panel(errors, np.full_like(errors, 10_000), "binomial", may_lead=True))

    assert sorted(each.start for each in found) == [1, 5]


def test_a_sawtooth_that_leaves_its_range_is_an_anomaly_and_a_random_walk_is_not():
    minutes = np.arange(60)
    walks = np.exp(np.random.default_rng(1).normal(0, 0.06, (999, 60)).cumsum(axis=1))
    leak = (1 + 1.5 * (minutes % 13) / 13) * (1 + 4 * np.clip((minutes - 40) / 8, 0, 1))
    values = np.vstack([leak, walks])

    found = find_anomalies(
        Panel(values, np.ones_like(values), "gauge", min_buckets=3), tests=metric_tests(1_000)
    )

    assert [each.row for each in found] == [0]


def test_a_gauge_that_swings_around_zero_is_no_anomaly_until_it_leaves():
    values = np.random.default_rng(1).normal(0, 1, (200, 60))
    values[7, 45:] -= 15

    found = find_anomalies(Panel(values, np.ones_like(values), "gauge", -1, min_buckets=3))

    assert [(each.row, each.start) for each in found] == [(7, 45)]
