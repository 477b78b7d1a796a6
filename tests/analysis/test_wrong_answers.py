"""Timelines that invite a confident wrong answer. They share one server, since each is small."""

from bench.quality.driver import Driver
from bench.quality.scenarios import Hour, at, log, table
from spikeline.analysis.views import both
from tests.analysis.answers import wrong_answers

ROUTES = ["/cart", "/checkout", "/search"]


def a_flooding_client_is_blamed_and_not_its_path(hour):
    events = [
        {"time": at(minute), "caller": f"c{hour.randrange(500)}", "path": hour.choice(ROUTES), "status": 200}
        for minute in hour.minutes(20)
    ]
    events += [
        {"time": at(minute), "caller": "bot", "path": "/search", "status": 429}
        for minute in hour.minutes(30, 50)
    ]
    return [log("edge", events)], "of the excess is in caller=bot", "path="


def paths_with_ids_are_not_everywhere(hour):
    events = [
        hour.line(minute, hour.fails(minute, route == "/cart"), path=f"{route}/{hour.randrange(10**6)}")
        for minute in hour.minutes(8)
        for route in ROUTES
    ]
    return [log("api", events)], "path has too many values to tell", "everywhere"


def more_of_what_is_always_slow_is_not_everywhere(hour):
    events = [hour.line(minute, size="small", duration_ms=30) for minute in hour.minutes(30)]
    events += [
        hour.line(minute, size="large", duration_ms=3000)
        for minute in [*hour.minutes(1), *hour.minutes(12, 45)]
    ]
    return [log("api", events)], "It comes from more events with size=large", "everywhere"


def a_segment_that_holds_a_secret_is_still_measured(hour):
    events = [
        hour.line(
            minute, route=f"https://app:password{n}@host{n}/", duration_ms=900 if n and minute > 45 else 40
        )
        for minute in hour.minutes(10)
        for n in range(2)
    ]
    return [log("api", events)], "is 900 ms against 40 before", "password"


def a_young_tables_last_state_is_no_pile(hour):
    changes = [
        (minute + delay, {"id": number, "status": status})
        for number, minute in enumerate(hour.minutes(6))
        for delay, status in [(0, "placed"), (2, "paid"), (25, "shipped")]
        if minute + delay < 60
    ]
    return [table("orders", changes)], "No spike", "piled"


def rows_that_are_diverted_to_a_rare_final_state_pile_up(hour):
    rows = [
        (
            minute,
            {"id": number, "status": "declined" if hour.random() < 0.03 + 0.4 * (minute > 45) else "paid"},
        )
        for number, minute in enumerate(hour.minutes(20))
    ]
    return [table("payments", rows)], "piled up in status=declined", "No spike"


def a_quiet_logs_routine_line_is_no_change(hour):
    events = [
        hour.line(minute, hour.fails(minute, True), tenant=hour.choice("abc")) for minute in hour.minutes(20)
    ]
    routine = [
        {"time": at(minute), "tenant": key, "message": "synced"}
        for minute in range(0, 60, 3)
        for key in "abc"
    ]
    return [log("api", events, "tenant"), log("sync", routine, "tenant")], "Errors spiked", "change"


def a_version_that_was_replaced_is_not_lost(hour):
    events = [
        hour.line(minute, colour="blue" if minute < 40 or hour.random() < 0.01 else "green")
        for minute in hour.minutes(30)
    ]
    return [log("api", events, "colour")], "No spike", "fell"


def a_host_that_was_replaced_is_not_silent(hour):
    events = [
        hour.line(minute, host=hour.choice(["web-1" if minute < 40 else "web-7", "web-2"]))
        for minute in hour.minutes(30)
    ]
    return [log("api", events, "host")], "No spike", "silent"


def a_field_that_names_the_outcome_is_no_shift_in_the_mix(hour):
    events = [
        hour.line(minute, failed, event="request_failed" if failed else "request_done")
        for minute in hour.minutes(60)
        for failed in [hour.random() < (0.1 if minute > 45 else 0.01)]
    ]
    return [log("api", events)], "Errors spiked", "It comes from more events"


def a_time_in_milliseconds_is_no_duration(hour):
    events = [
        hour.line(minute, timeMillis=1_800_000_000_000 + int(minute * 60_000)) for minute in hour.minutes(20)
    ]
    return [log("api", events)], "No spike", "timeMillis"


def the_commonest_value_is_no_cause_of_a_rise_everywhere(hour):
    events = [
        hour.line(minute, hour.fails(minute, True, chance=0.3), method="GET" if n % 12 else "POST")
        for n, minute in enumerate(hour.minutes(30))
    ]
    return [log("api", events)], "everywhere", "method=GET"


def tenants_are_counted_in_a_log_that_is_keyed_by_service(hour):
    events = [
        hour.line(minute, hour.fails(minute, tenant in "ab"), service="api", tenant=tenant)
        for tenant in "abcdef"
        for minute in hour.minutes(4)
    ]
    return [log("api", events, "service")], "2 tenants were hit", "service was hit"


def a_shared_change_names_the_tenants_in_a_log_of_errors(hour):
    rows = [(-1000, {"id": f"t{n}", "plan": "team"}) for n in range(30)]
    rows += [(39, {"id": f"t{n}", "plan": "enterprise"}) for n in range(3)]
    events = [hour.line(minute, "failed", tenant_id=f"t{minute}") for minute in (3, 17, 28)]
    events += [
        hour.line(minute, "failed", tenant_id=f"t{hour.randrange(3)}") for minute in hour.minutes(6, 40)
    ]
    return [log("api", events, "tenant_id"), table("tenants", rows)], "in 3 values of tenant_id", "stands out"


def latency_is_stated_by_a_figure_that_rose(hour):
    """The quick routes slow down, and stay far below the p95."""
    events = [
        hour.line(minute, route=f"/r{n}", duration_ms=round(hour.uniform(1, 1.3) * took))
        for n, minute in ((hour.randrange(60), each) for each in hour.minutes(20))
        for took in [5000 if n < 10 else 100 if minute > 45 else 10]
    ]
    return [log("api", events)], "p50(duration_ms) is 1", "p95"


TIMELINES = [
    the_commonest_value_is_no_cause_of_a_rise_everywhere,
    tenants_are_counted_in_a_log_that_is_keyed_by_service,
    a_shared_change_names_the_tenants_in_a_log_of_errors,
    latency_is_stated_by_a_figure_that_rose,
    a_host_that_was_replaced_is_not_silent,
    a_field_that_names_the_outcome_is_no_shift_in_the_mix,
    a_time_in_milliseconds_is_no_duration,
    a_flooding_client_is_blamed_and_not_its_path,
    paths_with_ids_are_not_everywhere,
    more_of_what_is_always_slow_is_not_everywhere,
    a_segment_that_holds_a_secret_is_still_measured,
    a_young_tables_last_state_is_no_pile,
    rows_that_are_diverted_to_a_rare_final_state_pile_up,
    a_quiet_logs_routine_line_is_no_change,
    a_version_that_was_replaced_is_not_lost,
]


async def test_each_gets_the_right_answer(agent, http):
    assert await wrong_answers(agent, http, TIMELINES) == {}


def test_a_query_keeps_the_questions_own_conditions():
    asked = {"duration_ms": {"gte": 100}, "type": {"neq": "span"}}
    assert both(asked, {"duration_ms": {"gte": 0}, "type": {"neq": "metric"}}) == {
        "duration_ms": {"gte": 100},
        "type": {"neq": ["span", "metric"]},
    }


async def test_a_fixed_window_with_no_spike_claims_nothing_false(agent, http):
    hour = Hour(1)
    events = [hour.line(minute, minute < 10 and hour.random() < 0.33) for minute in hour.minutes(30)]
    async with Driver(agent, http).holding(log("api", events)):
        reply = await agent.investigate_spike(spike_start=at(0), spike_end=at(10))
    assert "usual swings" not in reply["summary"]

    # Nobody was hit, but the question still says whose changes matter.
    events = [hour.line(minute, tenant_id=hour.choice([1, 2])) for minute in hour.minutes(6)]
    rows = [(minute, {"id": key, "pool": minute}) for key in (1, 2) for minute in (-1000, 38)]
    async with Driver(agent, http).holding(log("api", events, "tenant_id"), table("tenants", rows)):
        reply = await agent.investigate_spike(where={"tenant_id": 1}, spike_start=at(40), spike_end=at(50))
    assert [each["key"] for each in reply["changes"]] == ["1"]
