"""Errors that cascade, or that sources describe differently. Plain rises in one log are in `bench.quality.shop`."""

from bench.quality.driver import COUNTED, Source
from bench.quality.scenarios.case import ROUTES, SERVICES, Case, assert_first_cause, at, log, scenario


@scenario
def cascade_in_logs(hour):
    """Inventory fails, then checkout, and the gateway logs three retries each time."""
    events = [
        hour.line(minute, service=name) for name in SERVICES for minute in hour.minutes(hour.uniform(10, 30))
    ]
    for minute in filter(hour.during, hour.minutes(hour.uniform(8, 20))):
        events.append(hour.line(minute, "database connection refused", service="inventory"))
        if minute > hour.onset + 1:
            events.append(hour.line(minute + 0.001, "call to inventory failed", service="checkout"))
            events += [
                hour.line(minute + 0.002 * n, f"checkout returned 503, retry {n}", service="gateway")
                for n in (1, 2, 3)
            ]

    def check(reply):
        hour.assert_spike(reply, "errors", slack=2)
        assert reply["new_patterns"][0]["pattern"] == "database connection refused"
        assert [each["key"] for each in reply["origins"][:1]] == ["inventory"], "origin"

    return Case([log("logs", events, "service")], check)


@scenario
def throttled_client(hour):
    field = hour.choice(["remote_addr", "clientip", "src"])

    def request(minute, ip, path, status):
        return {"time": at(minute), field: ip, "path": path, "status": status, "method": "GET"}

    clients, culprit = [f"10.0.{n // 200}.{n % 200}" for n in range(hour.randrange(50, 2000))], "203.0.113.9"
    events = [
        request(minute, hour.choice(clients), hour.choice(ROUTES), 404 if hour.random() < hour.usual else 200)
        for minute in hour.minutes(hour.uniform(60, 200))
    ]
    events += [request(hour.uniform(hour.onset, hour.end), culprit, "/items", 429) for _ in range(800)]

    def check(reply):
        hour.assert_spike(reply, "errors")
        assert_first_cause(reply, {field: culprit})

    return Case([log("nginx", events)], check, {"bad": {"status": 429}} if hour.random() < 0.5 else {})


@scenario
def route_under_two_names(hour):
    broken, app, nginx = hour.choice(ROUTES), [], []
    for minute in hour.minutes(hour.uniform(40, 120)):
        route = hour.choice(ROUTES)
        app.append(hour.line(minute, hour.fails(minute, route == broken), route=route))
        nginx.append(
            {"time": at(minute), "path": route, "status": 502 if app[-1]["level"] == "error" else 200}
        )

    def check(reply):
        hour.assert_spike(reply, "errors")
        assert_first_cause(reply, {"route": broken}, {"path": broken})
        assert reply["causes"][0]["share"] > 0.9

    return Case([log("app", app), log("nginx", nginx)], check)


@scenario
def message_in_event_field(hour):
    events = [
        hour.line(minute, hour.fails(minute, True, "ledger is locked", 0.2)) for minute in hour.minutes(60)
    ]
    events = [{"time": each["time"], "level": each["level"], "event": each["message"]} for each in events]

    def check(reply):
        assert "ledger is locked" in reply["new_patterns"][0]["pattern"]

    return Case([log("logs", events)], check)


@scenario
def canary_in_heavy_traffic(hour):
    """Hundreds of requests a second, counted by the minute. A new version takes a sliver of them, and fails."""
    rate, share, failing = 10 ** hour.uniform(4, 5.5), hour.uniform(0.005, 0.03), hour.uniform(0.2, 0.6)
    hour.onset, events = round(hour.onset), []
    for minute in range(hour.since, 60):
        load = rate * hour.lognormvariate(0, 0.1) / len(ROUTES)
        versions = [("2.3.0", 1, hour.usual), *[("2.4.0", share, failing)] * hour.during(minute)]
        for route in ROUTES:
            for version, part, chance in versions:
                n = round(load * part * hour.lognormvariate(0, 0.1))
                failed = max(round(hour.gauss(n * chance, (n * chance) ** 0.5)), 0)
                events.append(
                    {"time": at(minute), "route": route, "version": version, "n": n, "failed": failed}
                )

    def check(reply):
        hour.assert_spike(reply, "errors")
        assert_first_cause(reply, {"version": "2.4.0"})

    return Case([Source("requests", events, COUNTED)], check)


@scenario
def tenant_in_an_error_log(hour):
    """Only errors are logged."""
    tenants = [f"tenant-{number}" for number in range(hour.randrange(10, 60))]
    hit = hour.choice(tenants)
    events = [
        hour.line(minute, "card declined", tenant_id=hour.choice(tenants), route=hour.choice(ROUTES))
        for minute in hour.minutes(hour.uniform(2, 30))
    ]
    events += [
        hour.line(minute, "card declined", tenant_id=hit, route=hour.choice(ROUTES))
        for minute in filter(hour.during, hour.minutes(hour.uniform(10, 40)))
    ]

    def check(reply):
        hour.assert_spike(reply, "errors")
        assert_first_cause(reply, {"tenant_id": hit})
        assert [each["key"] for each in reply["affected"]] == [hit], "affected"

    return Case([log("errors", events, hour.choice(["tenant_id", None]))], check)
