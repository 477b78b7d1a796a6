"""Runs the queries that a reply gives, and checks that they reproduce its figures."""

import json
import re
from datetime import datetime

import pytest


async def run_checks(agent, reply):
    """Each call of the summary, with its answer."""
    lines = [line for line in reply["summary"].splitlines() if line.startswith("query_timeline ")]
    queries = [json.loads(line.partition(" ")[2]) for line in lines]
    return [(query, await answer_to(agent, query)) for query in queries]


async def answer_to(agent, query):
    return await agent.query_timeline(**{"limit": 1000} | query)


def amount(group, counts_errors):
    return group["errors"] if counts_errors else group.get("total", group["count"])


def numbers_in(answer):
    groups = answer.get("groups", [])
    measures = [
        float(value) for group in groups for value in group.get("measures", {}).values() if value is not None
    ]
    return [*measures, *(amount(group, errors) for group in groups for errors in (False, True))] or [0]


async def assert_reproducible(agent, reply):
    spike, checks = reply["spike"], await run_checks(agent, reply)
    assert len(json.dumps(reply)) < 10_000
    counts_errors = spike["measure"] == "errors"

    def groups(since, until, wanted):
        return [
            group
            for query, answer in checks
            if (query["since"], query.get("until")) == (since, until) and wanted(query.get("group_by", []))
            for group in answer.get("groups", [])
        ]

    window = spike["onset"], spike["end"]
    figures = [number for _, answer in checks for number in numbers_in(answer)]
    assert spike["value"] in figures
    assert spike["errors"] in [0, *figures]
    if spike["signal"] in ("latency", "metrics"):
        assert spike["usual"] in figures
    elif counts_errors and "total" in spike and "baseline" in spike:
        now, before = (groups(*period, lambda by: by == ["source"]) for period in (window, spike["baseline"]))
        if not now:
            now, before = [{"count": spike["total"]}], groups(*spike["baseline"], lambda by: not by)[-1:]
        rates = {str(group.get("values") or None): group["errors"] / amount(group, False) for group in before}
        expected = sum(amount(group, False) * rates[str(group.get("values") or None)] for group in now)
        assert spike["expected"] == pytest.approx(expected, rel=0.02)

    for cause in reply["causes"][:1]:
        segments = [set(segment.values()) for segment in cause["segments"]]
        listed = [
            group
            for query, answer in checks
            if _is_about(query, cause) and (query["since"], query.get("until")) == window
            for group in answer["groups"]
        ]
        unique = {json.dumps(group["values"]): group for group in listed}.values()
        inside = [
            group for group in unique if any(each <= set(group["values"].values()) for each in segments)
        ]
        assert sum(amount(group, counts_errors) for group in inside) == cause["errors"]

    for entity in reply["affected"]:
        own = [
            g
            for g in groups(*window, lambda by: len(by) == 1)
            if list(g["values"].values()) == [entity["key"]]
        ]
        assert entity["errors"] in [0, *(amount(group, counts_errors) for group in own)]
    for trait in reply["in_common"][:1]:
        [holders] = [
            a["groups"]
            for q, a in checks
            if q.get("current") and q["sources"] == [trait["source"]] and trait["field"] in q["where"]
        ]
        assert len(holders) == trait["affected"][0] + trait["unaffected"][0]
    patterns = [a["groups"] for q, a in checks if q.get("group_by") == ["pattern"]]
    for pattern in reply["new_patterns"]:
        start = pattern["pattern"].removesuffix("…")
        assert [g["count"] for g in patterns[0] if g["values"]["pattern"].startswith(start)] == [
            pattern["count"]
        ]
    for change in reply["changes"][:1]:
        times = [datetime.fromisoformat(event["time"]) for event in checks[-1][1]["events"]]
        assert min(times) <= datetime.fromisoformat(change["time"])
    for moved in reply["also_moved"] + reply["other_spikes"]:
        stated = float(re.search(r"(?::| is) ([\d,.]*\d)", moved["summary"])[1].replace(",", ""))
        assert pytest.approx(stated, rel=0.01) in numbers_in(await answer_to(agent, moved["query"]))


def _is_about(query, cause):
    names = {name for segment in cause["segments"] for name in segment}
    values = {value for segment in cause["segments"] for value in segment.values()}
    given = {
        each
        for value in query.get("where", {}).values()
        for each in (value if isinstance(value, list) else [str(value)])
    }
    return len(query.get("group_by", [])) == len(names) and (
        bool(given & values) or set(query["group_by"]) == names
    )
