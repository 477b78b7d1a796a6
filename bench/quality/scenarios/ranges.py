"""Ranges and windows that hold more, or less, than the incident."""

from bench.quality.scenarios.case import SERVICES, Case, at, log, minute_of, scenario


@scenario(ages=())
def second_incident(hour):
    """In little traffic, an hour after another."""
    hour.end, earlier = 60, hour.onset - hour.uniform(60, 80)
    events = [
        hour.line(
            minute,
            hour.fails(minute, True, chance=0.9) or ("disk full" if 0 <= minute - earlier < 15 else None),
        )
        for minute in hour.minutes(hour.uniform(4, 12), since=-120)
    ]

    def check(reply):
        hour.assert_spike(reply, "errors")
        assert reply["spike"]["expected"] < 0.1 * reply["spike"]["errors"]
        assert [abs(minute_of(each["onset"]) - earlier) < 2 for each in reply["other_spikes"]] == [True]

    return Case([log("logs", events)], check, {"since": at(-120)})


@scenario(ages=())
def wide_window(hour):
    """The window is fixed some minutes too early, before the deploy that broke things."""
    events = [
        hour.line(minute, hour.fails(minute, True, chance=0.2))
        for minute in hour.minutes(hour.uniform(50, 150))
    ]
    deploys = [
        {"time": at(hour.onset - ago), "message": f"deployed {app}"}
        for ago, app in [(0.7, "api"), (19, "blog")]
    ]

    def check(reply):
        hour.assert_spike(reply, "errors")
        assert reply["changes"][0]["text"] == "deployed api"

    window = {"spike_start": at(hour.onset - hour.uniform(4, 9)), "spike_end": at(hour.end)}
    return Case([log("logs", events), log("deploys", deploys)], check, window)


@scenario(ages=())
def long_range(hour):
    """Thirty days are asked for, of which three hours have data."""
    events = [
        hour.line(minute, hour.fails(minute, True, chance=0.3))
        for minute in hour.minutes(hour.uniform(20, 50), since=-120)
    ]
    stray = [hour.line(-hour.uniform(2_000, 40_000))] * (hour.random() < 0.5)
    return Case(
        [log("logs", stray + events)],
        lambda reply: hour.assert_spike(reply, "errors"),
        {"since": at(-43_200)},
    )


@scenario(ages=())
def outage_before_the_range(hour):
    hour.onset, hour.end = -hour.uniform(80, 130), -hour.uniform(1, 60)
    events = [
        hour.line(minute, hour.fails(minute, True))
        for minute in hour.minutes(hour.uniform(10, 40), since=-180)
    ]

    def check(reply):
        assert reply["spike"] is None

    return Case([log("logs", events)], check)


@scenario(ages=())
def incident_within_another(hour):
    """One tenant has long been failing, and meanwhile a service that it does not use has a short outage."""
    hour.onset, hour.end, outage = hour.uniform(15, 25), 60, hour.uniform(38, 52)
    events = [
        hour.line(minute, hour.fails(minute, tenant == "acme"), service="api", tenant=tenant)
        for tenant in ["acme", "initech", "globex", "hooli"]
        for minute in hour.minutes(hour.uniform(10, 20))
    ]
    events += [
        hour.line(minute, "index missing" * (name == "search" and 0 <= minute - outage < 3), service=name)
        for name in SERVICES[2:5]
        for minute in hour.minutes(hour.uniform(10, 20))
    ]

    def check(reply):
        hour.assert_spike(reply, "errors")
        assert [abs(minute_of(each["onset"]) - outage) < 2 for each in reply["other_spikes"]] == [True]

    return Case([log("logs", events)], check)
