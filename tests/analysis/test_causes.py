import csv
import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spikeline.analysis.causes import Cube, search_segments
from tests.analysis.incidents import KINDS, generate

BASELINE, SPIKE = range(10), range(10, 12)
TENANTS = [f"t{number}" for number in range(8)]


def cube_of(rows, spike=SPIKE, baseline=BASELINE, **options):
    """Each row is (labels, bucket, total, errors)."""
    labels, bucket, total, errors = zip(*rows, strict=True)
    names = dict.fromkeys(name for row in labels for name in row)
    columns = {name: [row.get(name) for row in labels] for name in names}
    return Cube(columns, bucket=bucket, total=total, errors=errors, spike=spike, baseline=baseline, **options)


def steady(labels, before, now):
    """Rows with one (total, errors) in each baseline bucket, and another in each spike bucket."""
    return [(labels, bucket, *(now if bucket in SPIKE else before)) for bucket in [*BASELINE, *SPIKE]]


def healthy(tenants=TENANTS, **labels):
    return [row for tenant in tenants for row in steady({"tenant": tenant, **labels}, (1000, 10), (1000, 10))]


def rank_causes(cube, limit=5):
    return search_segments(cube, limit).causes


def first_segments(cube):
    causes = rank_causes(cube)
    return causes[0].segments if causes else []


def same(segments, others):
    return {frozenset(s.items()) for s in segments} == {frozenset(s.items()) for s in others}


def test_a_cause_carries_its_evidence():
    cause = rank_causes(cube_of(healthy() + steady({"tenant": "acme"}, (1000, 10), (1000, 200))))[0]
    assert cause.segments == [{"tenant": "acme"}]
    assert (cause.errors, cause.rate, cause.rate_before) == (400, 0.2, 0.01)
    assert (cause.expected, cause.share) == pytest.approx((20, 1), rel=0.01)
    assert cause.strength > 10


def test_the_biggest_and_sickest_tenant_is_not_blamed():
    rows = healthy() + steady({"tenant": "giant"}, (50_000, 5000), (100_000, 10_000))
    rows += steady({"tenant": "small"}, (500, 5), (500, 250))
    assert first_segments(cube_of(rows)) == [{"tenant": "small"}]


def test_a_combination_that_always_fails_is_not_blamed():
    rows = []
    for region in "abc":
        for version in "123":
            errors = 300 if (region, version) == ("a", "1") else 10
            now = 100 if (region, version) == ("b", "2") else errors
            rows += steady({"region": region, "version": version}, (1000, errors), (1000, now))
    assert first_segments(cube_of(rows)) == [{"region": "b", "version": "2"}]


@pytest.mark.parametrize(
    "rise", [lambda usual: usual * 5, lambda usual: usual + 200], ids=["factor", "amount"]
)
def test_a_rise_in_every_tenant_names_none(rise):
    usual = dict(zip(TENANTS, [2, 3, 5, 10, 20, 40, 80, 160], strict=True))
    rows = [
        row
        for t, errors in usual.items()
        for row in steady({"tenant": t}, (1000, errors), (1000, rise(errors)))
    ]
    assert rank_causes(cube_of(rows)) == []


def test_in_a_log_of_errors_the_same_rise_in_every_tenant_names_none_though_one_was_always_sick():
    rows = [row for tenant in TENANTS for row in steady({"tenant": tenant}, (100, 100), (500, 500))]
    assert first_segments(cube_of(rows + steady({"tenant": "sick"}, (1000, 1000), (1800, 1800)))) == []


def test_a_new_version_that_always_fails_is_named():
    rows = healthy(version="1") + [({"tenant": t, "version": "2"}, 10, 50, 50) for t in TENANTS]
    cause = rank_causes(cube_of(rows))[0]
    assert (cause.segments, cause.rate, cause.rate_before) == ([{"version": "2"}], 1, None)


@pytest.mark.parametrize("hit", [["t3"], TENANTS], ids=["one tenant", "everywhere"])
def test_symptoms_are_not_named(hit):
    rows = []
    for tenant in TENANTS:
        rows += steady({"status": "200", "tenant": tenant}, (1000, 0), (1000, 0))
        rows += steady({"status": "500", "tenant": tenant}, (10, 10), (10, 10))
        if tenant in hit:
            rows.append(({"status": "504", "code": "timeout", "tenant": tenant}, 10, 300, 300))
    causes = rank_causes(cube_of(rows))
    assert [cause.segments for cause in causes] == ([] if hit == TENANTS else [[{"tenant": "t3"}]])


@pytest.mark.parametrize("names", [("id", "name"), ("name", "id")])
def test_of_two_aliases_only_the_earlier_is_named(names):
    rows = []
    for tenant in TENANTS:
        rows += steady(dict.fromkeys(names, tenant), (1000, 10), (1000, 300 if tenant == "t3" else 10))
    assert [cause.segments for cause in rank_causes(cube_of(rows))] == [[{names[0]: "t3"}]]


@pytest.mark.parametrize(("errors", "joined"), [(400, True), (70, False)])
def test_a_second_cause_joins_the_first_or_follows_it(errors, joined):
    rows = steady({"tenant": "acme"}, (1000, 10), (1000, 500))
    for region in "abc":
        for version in "123":
            now = errors if (region, version) == ("b", "2") else 10
            rows += steady({"region": region, "version": version}, (1000, 10), (1000, now))
    first, second = {"tenant": "acme"}, {"region": "b", "version": "2"}
    ranked = [cause.segments for cause in rank_causes(cube_of(rows))]
    assert ranked[:2] == ([[first, second], [first]] if joined else [[first], [second]])


def test_a_segment_that_falls_short_is_a_candidate():
    rows = [
        row for t in TENANTS for row in steady({"tenant": t}, (1000, 10), (1000, 150 if t == "t3" else 100))
    ]
    causes, candidates = search_segments(cube_of(rows))
    assert (causes, candidates[0].segments) == ([], [{"tenant": "t3"}])


def test_a_new_client_that_holds_all_errors_is_named_if_its_field_is_an_identity():
    rows = [row for t in TENANTS for row in steady({"ip": t}, (1000, 0), (1000, 0))]
    rows += [({"ip": "10.0.0.9"}, bucket, 400, 400) for bucket in SPIKE]
    assert first_segments(cube_of(rows, identities=["ip"])) == [{"ip": "10.0.0.9"}]


def test_a_missing_field_is_not_named():
    assert rank_causes(cube_of(healthy() + steady({}, (1000, 10), (1000, 300)))) == []


def test_an_earlier_flare_up_does_not_hide_its_repeat():
    rows = healthy() + [({"tenant": "acme"}, b, 1000, 10 if b in (2, 5) else 600) for b in range(12)]
    cause = rank_causes(cube_of(rows))[0]
    assert (cause.segments, cause.rate_before) == ([{"tenant": "acme"}], 0.01)


def test_a_bursty_history_weakens_the_evidence():
    def strength(history):
        rows = healthy() + [({"tenant": "acme"}, b, 1000, e) for b, e in enumerate([*history, 150, 150])]
        return rank_causes(cube_of(rows))[0].strength

    assert strength([2, 38] * 5) < strength([20] * 10) / 3


def test_a_sample_weighs_less_than_full_counts():
    cube_rows = healthy() + steady({"tenant": "acme"}, (1000, 10), (1000, 200))
    full, sample = (rank_causes(cube_of(cube_rows, other_weight=weight))[0] for weight in (1, 100))
    assert (sample.segments, sample.errors) == (full.segments, full.errors)
    assert sample.expected == pytest.approx(full.expected, rel=0.01)
    assert sample.strength < full.strength / 3


def test_a_source_that_logs_only_errors_is_judged_against_time():
    rows = healthy(source="web")
    for job in ("mail", "billing", "export"):
        rows += steady({"source": "worker", "job": job}, (40, 40), (400, 400) if job == "mail" else (40, 40))
    cause = rank_causes(cube_of(rows))[0]
    assert (cause.segments, cause.errors, cause.expected, cause.rate) == ([{"job": "mail"}], 800, 80, None)


@pytest.mark.parametrize(("hit", "segment"), [(["t3"], {"tenant": "t3"}), (TENANTS, {"field": "new"})])
def test_without_traffic_payload_fields_are_the_last_resort(hit, segment):
    rows = [row for t in TENANTS for row in steady({"tenant": t, "field": "old"}, (10, 10), (10, 10))]
    rows += [({"tenant": tenant, "field": "new"}, 10, 300, 300) for tenant in hit]
    assert first_segments(cube_of(rows, declared=1)) == [segment]


def test_request_ids_with_many_error_lines_are_not_listed():
    rows = [({"request": f"{b}-{n}"}, b, 9, 9) for b in range(12) for n in range(400 if b in SPIKE else 40)]
    assert rank_causes(cube_of(rows)) == []


def test_columns_of_unequal_length_are_refused():
    with pytest.raises(ValueError, match="one entry for each row"):
        Cube({"tenant": ["a"]}, bucket=[0, 1], total=[1, 1], errors=[0, 1], spike=[1], baseline=[0])


@pytest.mark.parametrize(
    ("options", "least"),
    [({}, 0.95), ({"sampled": True, "payload": True}, 0.95), ({"errors_only": True}, 0.9)],
    ids=["full counts", "sampled with payload fields", "errors only"],
)
def test_generated_incidents_get_the_right_first_cause(options, least):
    incidents = (generate(kind, seed, **options) for kind in KINDS for seed in range(10))
    assert np.mean([same(first_segments(cube), planted) for cube, planted in incidents]) >= least


@pytest.fixture
def real_incidents(public_data):
    folder = public_data / "incidents"
    incidents = []
    for label in map(json.loads, (folder / "labels.jsonl").read_text().splitlines()):
        with (folder / "data" / label["file"]).open(encoding="utf-8") as file:
            rows = [
                (
                    row,
                    (int(row.pop("min")) - label["minute"]) // 60,
                    float(row.pop("cnt")),
                    float(row.pop("value")),
                )
                for row in csv.DictReader(file)
            ]
        incidents.append((rows, label["segments"]))
    return incidents


@pytest.mark.parametrize(
    ("spike", "baseline", "first", "within_five"),
    [([0], range(-16, 0), 37, 40), ([0], range(-4, 0), 36, 39), ([-1, 0, 1], range(-16, -1), 33, 39)],
    ids=["as labelled", "short baseline", "wide spike"],
)
def test_real_incidents(real_incidents, spike, baseline, first, within_five):
    solved = [
        [same(cause.segments, labelled) for cause in rank_causes(cube_of(rows, spike, baseline))]
        for rows, labelled in real_incidents
    ]
    assert sum(any(answers[:1]) for answers in solved) >= first
    assert sum(any(answers) for answers in solved) >= within_five


counts = st.sampled_from([0, 0, 1, 3, 50, 1e4, 1e9])
values = st.sampled_from(["a", "b", "", None])
any_row = st.tuples(
    st.fixed_dictionaries({"source": values, "x": values, "y": values}), st.integers(0, 4), counts, counts
)


@pytest.mark.filterwarnings("error")
@settings(max_examples=300)
@given(
    st.lists(any_row, min_size=1, max_size=30),
    st.integers(0, 3),
    st.sampled_from([1, 1000]),
    st.integers(0, 3),
)
def test_any_cube_gets_sound_figures(rows, before, weight, limit):
    rows = [(labels, bucket, others + errors, errors) for labels, bucket, others, errors in rows]
    causes = rank_causes(cube_of(rows, [3, 4], range(before), other_weight=weight, declared=2), limit)
    assert len(causes) <= limit
    for cause in causes:
        matched = [
            errors
            for labels, bucket, _, errors in rows
            if bucket >= 3 and any(segment.items() <= labels.items() for segment in cause.segments)
        ]
        assert cause.errors == pytest.approx(sum(matched))
        assert 0 <= cause.expected < cause.errors
        assert 0 < cause.share <= 1
        # Errors with no traffic and no past have nothing to be measured against.
        assert 0 < cause.strength < math.inf or (cause.strength, cause.rate) == (0, None)
