"""Guesses from logs which service passed trouble to which, where no trace connects them.

A callee fails, and logs it, before its caller does, and the caller's errors often name it.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from spikeline.analysis.arrays import Mask
from spikeline.analysis.origins.activity import Activity
from spikeline.analysis.origins.events import Events, is_log_sql
from spikeline.analysis.origins.spans import Calls
from spikeline.analysis.parameters import OriginParameters
from spikeline.timeline.wordings import wording_sql

MESSAGES_PER_SERVICE = 8


class Failures(NamedTuple):
    """By service."""

    messages: dict[str, list[str]]
    """The commonest in the window."""
    first_seen: dict[str, float]
    """When any that is common there was first logged, in seconds since 1970."""

    def names(self, service: str, other: str) -> bool:
        """Whether the errors of one service name the other."""
        name = re.compile(rf"(?<![^\W_]){re.escape(other)}(?![^\W_])", re.IGNORECASE)
        return service != other and any(map(name.search, self.messages.get(service, ())))


class Spread(NamedTuple):
    calls: Calls
    clear: Calls
    """Those in which the caller names the callee, or fails later than chance would have it."""
    is_clear: bool
    """Whether that holds for the first two services to fail."""


async def read_failures(events: Events, parameters: OriginParameters) -> Failures:
    return Failures(await _common_messages(events), await _first_seen(events, parameters))


async def _common_messages(events: Events) -> dict[str, list[str]]:
    logs = events.where(lambda relation: f"{events.window.sql} AND {is_log_sql(relation)}")
    rows = logs.union(
        lambda relation: f"{events.columns(relation)}, left({relation.full_text}, 300) AS message",
        row_wise=True,
    )
    sql = f"SELECT service, approx_top_k(message, {MESSAGES_PER_SERVICE}) FROM ({rows}) WHERE failures > 0 GROUP BY 1"
    return dict(await logs.snapshot.fetch(sql))


async def _first_seen(events: Events, parameters: OriginParameters) -> dict[str, float]:
    rows = events.where(is_log_sql).union(
        lambda relation: f"{events.columns(relation)}, time, {wording_sql(relation)} AS wording",
        row_wise=True,
    )
    sql = f"""
        SELECT service, epoch(min(first)) FROM (
            SELECT service, min(time) AS first, count_if(during) AS number FROM ({rows}) WHERE failures > 0
            GROUP BY service, wording
            QUALIFY number >= {parameters.common_message_share} * max(number) OVER (PARTITION BY service)
        ) GROUP BY service
    """
    return dict(await events.selection.snapshot.fetch(sql))


def spread(
    failing: list[Activity],
    troubled: Collection[str],
    failures: Failures,
    during: Mask,
    bucket_seconds: float,
    parameters: OriginParameters,
) -> Spread:
    """`troubled` are services that are slow or silent. They are linked only to those whose errors name them."""
    logs = {each.service: each for each in failing}
    # An ordinary error just before the incident is not its start.
    onsets = {
        name: max(_onset(each, during), failures.first_seen.get(name, 0)) for name, each in logs.items()
    }

    def is_clearly_before(first: str, second: str) -> bool:
        rate = min(logs[each].failures[during].mean() for each in (first, second)) / bucket_seconds
        # What is taken for the first failure may be an ordinary one in the same bucket.
        is_own = onsets[first] == failures.first_seen.get(first)
        doubt = bucket_seconds if logs[first].failures[~during].any() and not is_own else 0
        return bool((onsets[second] - onsets[first] - doubt) * rate > parameters.clear_lead)

    def follows(one: str, other: str) -> bool:
        is_one_way = failures.names(one, other) and not failures.names(other, one)
        return is_one_way and not is_clearly_before(one, other)

    waiting = sorted(logs, key=lambda service: (onsets[service], service))
    leaders = {service: {other for other in logs if follows(service, other)} for service in logs}
    order: list[str] = []
    links: dict[tuple[str, str], bool] = {}
    while waiting:
        service = next((each for each in waiting if leaders[each].isdisjoint(waiting)), waiting[0])
        if named := [earlier for earlier in order if failures.names(service, earlier)]:
            links[service, named[-1]] = True
        elif order:
            links[service, order[-1]] = is_clearly_before(order[-1], service)
        waiting.remove(service)
        order.append(service)
    is_clear = next(iter(links.values()), True)
    links |= {(one, other): True for one in logs for other in troubled if failures.names(one, other)}
    return Spread(set(links), {link for link, is_known in links.items() if is_known}, is_clear)


def _onset(logs: Activity, during: Mask) -> float:
    """The first failure after the point that best divides the usual rate from the window's, by Poisson likelihood."""
    usual, raised = (logs.failures[~during].sum() + 0.5) / (~during).sum(), logs.failures[during].mean()
    gains = logs.failures * np.log(raised / usual) - (raised - usual)
    start = int(np.argmax(np.cumsum(gains[::-1])[::-1]))
    firsts = logs.first_failures[start:]
    return float(firsts[firsts > 0].min(initial=np.inf))
