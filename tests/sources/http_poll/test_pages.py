"""Every page is reached."""

import pytest

from tests.sources.http_poll.conftest import conditional, create, items, linked, poll_again, stored_ids
from tests.support.agent import eventually
from tests.support.api import Answer


async def test_the_last_item_of_a_bare_list_can_be_the_cursor(agent, api):
    rows = [{"id": number + 0.5} for number in range(5)]
    api.answer = lambda call: [row for row in rows if row["id"] > float(call.query.get("after", 0))][:2]
    await create(agent, api, pagination={"field": "-1.id", "param": "after"})
    assert await stored_ids(agent) == [0.5, 1.5, 2.5, 3.5, 4.5]


@pytest.mark.parametrize(
    ("envelope", "pagination"),
    [
        (lambda at: {"next": at and f"/?at={at}"}, {"type": "next_url", "field": "next"}),
        (
            lambda at: {"meta": {"next_cursor": at and str(at)}},
            {"type": "cursor", "field": "meta.next_cursor", "param": "cursor"},
        ),
        (
            lambda at: {"has_more": bool(at)},
            {"type": "cursor", "field": "data.-1.id", "param": "starting_after"},
        ),
        (None, {"type": "link"}),
    ],
)
async def test_discovery_finds_the_way_to_every_page(agent, api, envelope, pagination):
    def answer(call):
        query = call.query
        start = int(query.get("at") or query.get("cursor") or int(query.get("starting_after", -1)) + 1)
        return {"data": items(start, start + 2), **envelope(start + 2 if start < 4 else None)}

    api.answer = answer if envelope else linked(items(0, 6))
    found = await agent.discover_source(connector="http_poll", config={"url": api.url})
    assert (found["proposed_config"]["pagination"], len(api.calls)) == (pagination, 1)
    source = await create(agent, api, **found["proposed_config"])
    assert (source["state"], source["pages"], source.get("warning")) == ("ok", 3, None)
    assert await stored_ids(agent) == list(range(6))


def numbered(rows, param, first, envelope):
    """An API with two rows a page, whose `param` counts from `first`. With no envelope it gives bare lists."""

    def answer(call):
        sent = call.query | (call.json if call.body.startswith(b"{") else call.form)
        number = int(sent.get(param, first))
        start = (number - first) * (2 if param.startswith("p") else 1)
        page = rows[start : start + 2]
        return conditional(call, {"data": page, **envelope(number)} if envelope else page)

    return answer


@pytest.mark.parametrize(
    ("param", "first", "envelope", "config", "calls"),
    [
        ("page", 1, lambda page: {"page": page, "total_pages": 3}, {}, 3),
        ("page", 0, lambda page: {"meta": {"current_page": page}}, {}, 4),
        ("page", 1, lambda page: {"page": page, "has_more": page < 3}, {}, 3),
        ("page", 1, lambda _: {"total": 5}, {}, 5),
        ("page", 0, lambda _: {"totalPages": 3}, {}, 5),
        ("page", 1, lambda _: {"count": 2}, {"query": "?page=1"}, 4),
        ("page", 1, None, {"query": "?page=1"}, 4),
        ("page", 1, None, {"method": "POST", "body": "page=1&q=x"}, 4),
        ("offset", 0, lambda _: {"count": 5}, {}, 4),
        ("offset", 0, None, {"method": "POST", "body": {"offset": 0, "limit": 2}}, 4),
        ("startAt", 0, lambda at: {"startAt": at, "total": 5}, {}, 3),
        ("startIndex", 1, lambda at: {"startIndex": at, "totalResults": 5}, {}, 3),
        ("p", 1, None, {"pagination": {"type": "page", "param": "p"}}, 5),
        ("from", 0, lambda _: {"total": 2}, {"pagination": {"type": "offset", "param": "from"}}, 4),
    ],
)
async def test_numbered_pages_are_all_read_once(agent, api, param, first, envelope, config, calls):
    api.answer = numbered(items(0, 5), param, first, envelope)
    config = {"url": api.url + config.pop("query", ""), **config}
    proposed = (await agent.discover_source(connector="http_poll", config=config))["proposed_config"]
    source = await create(agent, api, **proposed | {"id_field": None})
    assert (source["state"], source["pages"], source.get("warning")) == ("ok", calls, None)
    await poll_again(agent)
    assert await stored_ids(agent) == list(range(5))


async def test_a_refused_guess_and_a_404_past_the_end_are_no_failures(agent, api):
    rows = items(0, 4)

    def answer(call):
        page = int(call.query.get("page", 1))
        if "offset" in call.query or 2 * page - 2 >= len(rows):
            return Answer(status=400 if page == 1 else 404)
        return {"data": rows[2 * page - 2 : 2 * page], "total_pages": 9}

    api.answer = answer
    source = await create(agent, api, payload_key="data", pagination={"max_pages": 3})
    rows += items(4, 7)
    source = await eventually(lambda: poll_again(agent), lambda source: source["state"] != "backfilling")
    assert (source["state"], source.get("warning")) == ("ok", None)
    assert await stored_ids(agent) == list(range(7))


async def test_a_total_in_a_header_leads_on_and_nothing_else_is_guessed_at(agent, api):
    rows = items(0, 3)
    api.answer = lambda call: Answer(
        rows[int(call.query.get("offset", 0)) :][:2], headers={"X-Total-Count": 3}
    )
    assert (await create(agent, api))["events"] == 3
    api.answer = {"page": 1, "total": 70, "offset": 0}
    assert (await create(agent, api, "item", url=f"{api.url}/?page=1"))["pages"] == 1
    api.answer = rows
    assert (await create(agent, api, "zone", url=f"{api.url}/?offset=2"))["pages"] == 1


async def test_a_cursor_goes_into_the_json_body_of_a_post(agent, api):
    def answer(call):
        start = call.json["variables"].get("after", 0)
        return {"rows": items(start, start + 2), "info": {"end": start + 2, "hasNextPage": start < 2}}

    api.answer = answer
    pagination = {"type": "cursor", "field": "info.end", "param": "variables.after"}
    await create(agent, api, method="post", body={"variables": {}}, payload_key="rows", pagination=pagination)
    assert await stored_ids(agent) == [0, 1, 2, 3]


async def test_the_page_limit_is_reported_and_later_polls_go_on_from_it(agent, api):
    api.answer = linked(items(0, 12))
    source = await create(agent, api, id_field="id", pagination={"max_pages": 3})
    assert (source["state"], source["events"]) == ("backfilling", 6)
    assert "More pages remain" in source["warning"]
    await poll_again(agent)
    source = await poll_again(agent)
    assert (source["state"], source.get("warning")) == ("ok", None)
    assert await stored_ids(agent) == list(range(12))


@pytest.mark.parametrize("config", [{}, {"id_field": "id"}])
async def test_pages_that_loop_or_cannot_be_reached_are_reported(agent, api, config):
    api.answer = {"data": items(0, 2), "next_cursor": "same"}
    source = await create(agent, api, payload_key="data", **config)
    assert (source["events"], len(api.calls)) == (2, 2)
    assert source["state"] == "error"
    for more in ({"has_more": True}, {"total": 3}, {"meta": {"total_pages": 2}}, {"NextMarker": "b"}):
        api.answer = {"data": items(0, 2), **more}
        source = await poll_again(agent)
        assert (source["state"], "Set pagination" in source["warning"]) == ("error", True)
    api.answer = {"data": items(0, 2), "total": 2, "total_pages": 1, "NextMarker": None}
    source = await poll_again(agent)
    assert (source["state"], source.get("warning")) == ("ok", None)


async def test_a_source_is_ok_only_if_nothing_shows_that_items_are_missing(agent, api):
    paged = {"data": items(0, 2), "next_cursor": "b"}
    listed = {"payload_key": "data"}
    mistyped = listed | {"pagination": {"field": "nxt", "param": "cursor"}}

    def second_is(answer, first):
        return lambda call: answer if call.query else first

    cases = [
        ("error", paged, {}),
        ("error", paged, mistyped),
        ("error", second_is(Answer(status=404), {"data": items(0, 2), "total": 9}), listed),
        ("ok", paged, listed | {"pagination": "none"}),
        ("ok", {"id": 1, "next": "2027-01-01"}, {}),
        ("ok", second_is({"data": items(2, 4), "next_cursor": "b"}, paged), listed),
        ("ok", second_is({"data": items(1, 2), "next_cursor": "b"}, paged), listed),
        ("ok", second_is(Answer(status=400), {"data": items(0, 2), "page": 1}), listed),
    ]
    for number, (state, api.answer, config) in enumerate(cases):
        assert (number, (await create(agent, api, f"api{number}", **config))["state"]) == (number, state)


async def test_a_page_with_no_list_is_empty_unless_it_holds_something_else(agent, api):
    api.answer = {}
    assert (await create(agent, api, payload_key="data.rows"))["state"] == "ok"
    pages = {
        None: {"next_page_token": "b", "kind": "list"},
        "b": {"data": {"rows": items(0, 2)}, "next_page_token": "c"},
        "c": {"data": {}, "ok": True, "next_page_token": "d"},
        "d": {"data": {"rows": items(2, 3)}},
    }
    api.answer = lambda call: pages[call.query.get("page_token")]
    assert ((await poll_again(agent))["state"], await stored_ids(agent)) == ("ok", [0, 1, 2])
    for api.answer in ({"error": "quota"}, {"ok": False}, {"data": {"pages": items(0, 1)}}):
        assert "no 'data.rows'" in (await poll_again(agent))["last_error"]


@pytest.mark.parametrize(
    ("header", "param", "config"),
    [
        ("X-Next-Cursor", "cursor", {}),
        ("X-Next-Page-Token", "after", {}),
        ("x-ms-continuation", "x-ms-continuation", {}),
        ("Bookmark", "from", {"pagination": {"field": "Bookmark", "param": "from"}}),
    ],
)
async def test_a_cursor_in_a_header_is_followed(agent, api, header, param, config):
    def answer(call):
        start = int((call.headers if param == header else call.query).get(param, "at0")[2:])
        return Answer(items(start, start + 2), headers={header: f"at{start + 2}"} if start < 4 else {})

    api.answer = answer
    source = await create(agent, api, **config)
    assert (source["state"], source.get("warning"), await stored_ids(agent)) == ("ok", None, [*range(6)])


async def test_a_cursor_in_a_header_that_no_guess_sends_back_is_reported(agent, api):
    api.answer = Answer(items(0, 2), headers={"X-Next-Cursor": "b"})
    source = await create(agent, api)
    assert (source["events"], source["state"], "Set pagination" in source["warning"]) == (2, "error", True)


async def test_an_item_that_shifts_onto_the_next_page_is_stored_once(agent, api):
    pages = {"1": items(0, 3), "2": items(2, 5)}
    api.answer = lambda call: pages.get(call.query["page"], [])
    await create(agent, api, url=f"{api.url}/?page=1")
    assert await stored_ids(agent) == [*range(5)]


async def test_a_full_first_page_is_a_sign_of_more(agent, api):
    api.answer = items(0, 3)
    queries = {"ignored": "page=1&per_page=3", "short": "page=1&per_page=4", "unnumbered": "per_page=3"}
    sources = [await create(agent, api, name, url=f"{api.url}?{query}") for name, query in queries.items()]
    assert [source["state"] for source in sources] == ["error", "ok", "ok"]
    assert "as many items" in sources[2]["warning"]
