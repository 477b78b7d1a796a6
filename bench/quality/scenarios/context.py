"""Who was hit, and what changed."""

from bench.quality.scenarios.case import LONG_AGO, Case, assert_first_cause, at, log, scenario, table


@scenario
def flag_through_users(hour):
    """Logs name only users. A flag flips for some of their tenants, and a harmless deploy follows."""
    tenants, flipped_at = range(1, 41), hour.onset - hour.uniform(0.3, 3)
    hit, users = (
        set(hour.sample(tenants, 8)),
        {user: 1 + user % 40 for user in range(1, hour.randrange(120, 900))},
    )
    # A flag's row may also name the user who last set it.
    flags, audit = [], hour.choice([{}, {"user_id": 1}])
    for tenant in tenants:
        for number, name in enumerate(["new_pricing", "dark_mode"]):
            row = {"id": 2 * tenant + number, "tenant_id": tenant, "flag": name, "enabled": False} | audit
            flags.append((LONG_AGO, row))
            if tenant in hit and name == "new_pricing":
                flags.append((flipped_at, row | {"enabled": True}))
            elif name == "dark_mode" and hour.random() < 0.3:
                flags.append((hour.uniform(hour.since, 60), row | {"enabled": True}))
    events, service = [], hour.choice([{}, {"service": "api"}])
    for minute in hour.minutes(hour.uniform(80, 200)):
        user = hour.choice(list(users))
        error = hour.fails(minute, users[user] in hit, hour.choice(["card declined", "price not found"]))
        events.append(hour.line(minute, error, user_id=user, **service))

    def check(reply):
        hour.assert_spike(reply, "errors")
        assert (reply["changes"][0]["source"], reply["changes"][0]["payload"]["flag"]) == (
            "flags",
            "new_pricing",
        )
        assert "enabled=true for flag=new_pricing in flags, against 0 of 32" in reply["summary"]
        rows = [(each["key"], row) for each in reply["affected"] for row in each["rows"]]
        assert all(row["source"] == "users" and str(row["payload"]["id"]) == key for key, row in rows)

    return Case(
        [
            log("logs", events, "user_id" if hour.random() < 0.7 else None),
            table("users", [(LONG_AGO, {"id": user, "tenant_id": tenant}) for user, tenant in users.items()]),
            table("flags", flags, "tenant_id"),
            table("payments", [(hour.uniform(0, 60), {"id": order, "cents": 500}) for order in range(900)]),
            log("deploys", [{"time": at(hour.onset - 0.5), "message": "deployed api"}]),
        ],
        check,
    )


@scenario
def own_row_change(hour):
    """The question names one tenant. Other tenants' rows changed too, and nearer to the onset."""
    tenants, own = range(1, 21), hour.randrange(1, 21)
    rows = [(LONG_AGO, {"id": tenant, "pool": 20, "seats": 1}) for tenant in tenants]
    rows += [(hour.onset - 1.5, {"id": own, "pool": 2, "seats": 1})]
    rows += [
        (hour.onset - hour.random(), {"id": other, "pool": 20, "seats": 2})
        for other in hour.sample(tenants, 3)
        if other != own
    ]
    events = [
        hour.line(minute, hour.fails(minute, tenant == own), tenant_id=tenant)
        for tenant in tenants
        for minute in hour.minutes(8)
    ]

    def check(reply):
        hour.assert_spike(reply, "errors")
        assert [(each["key"], each["diff"]) for each in reply["changes"]] == [(str(own), {"pool": [20, 2]})]

    return Case(
        [log("logs", events, "tenant_id"), table("tenants", rows)], check, {"where": {"tenant_id": own}}
    )


@scenario
def half_a_region(hour):
    regions, events, hit = ["eu", "us", "ap", "sa"], [], set()
    for minute in hour.minutes(hour.uniform(200, 400)):
        tenant = hour.randrange(2000)
        error = hour.fails(minute, tenant % 4 == 0, "card declined", 0.5)
        hit |= {tenant} if error else set()
        events.append(hour.line(minute, error, tenant_id=tenant, region=regions[tenant % 4]))

    def check(reply):
        assert_first_cause(reply, {"region": "eu"})
        assert abs(reply["affected_total"] / len(hit) - 1) < 0.1

    return Case([log("logs", events, "tenant_id")], check)
