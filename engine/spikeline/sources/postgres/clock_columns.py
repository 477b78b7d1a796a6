"""Finds the columns of a view whose values move with the clock, from the expressions in its query plan."""

import re

import msgspec

from spikeline.postgres import Connection
from spikeline.sources.postgres.plan import Plan

_CLOCK = re.compile(
    r"\b(now|random|gen_random_uuid|timeofday|(clock|statement|transaction)_timestamp)\(\)"
    r"|\b(CURRENT_(DATE|TIME|TIMESTAMP)|LOCALTIME|LOCALTIMESTAMP)\b"
)
_LITERAL = re.compile(r"'[^']*'")
# What is decided by comparing with the clock, such as `due < now()`, is a state. Its changes are news.
_COMPARISON = re.compile(r" [<>]=? ")


class _Node(msgspec.Struct, rename="pascal"):
    output: list[str] = []
    plans: list["_Node"] = []


class _Explained(msgspec.Struct, rename="pascal"):
    plan: _Node


async def clock_columns(connection: Connection, plan: Plan) -> frozenset[str]:
    explained = await connection.fetchval(f"EXPLAIN (VERBOSE, FORMAT JSON) {plan.rows_sql}")
    if isinstance(explained, str):
        explained = msgspec.json.decode(explained)
    [top] = msgspec.convert(explained, list[_Explained])
    # A UNION ALL has no output of its own.
    branches = [top.plan] if top.plan.output else top.plan.plans
    return frozenset(
        column.name
        for branch in branches
        for column, expression in zip(plan.columns, branch.output, strict=False)
        if _CLOCK.search(code := _LITERAL.sub("", expression)) and not _COMPARISON.search(code)
    )
