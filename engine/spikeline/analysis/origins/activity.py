"""How many spans, logs and metric points each service sent in each bucket of time, and evidence from that."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from spikeline.analysis.arrays import Floats, Mask
from spikeline.analysis.origins.events import Events, type_sql
from spikeline.analysis.origins.evidence import (
    EventType,
    Evidence,
    Figure,
    Share,
    rate_z_squared,
    share_z_squared,
    surprise,
)
from spikeline.analysis.parameters import OriginParameters
from spikeline.timeline.relation import TOTAL_SQL

MAX_ACTIVITIES = 3_000


@dataclass(frozen=True)
class Activity:
    """One service's events of one type. Each array has an entry for each bucket."""

    service: str
    type: EventType
    source_ids: list[int]
    totals: Floats
    failures: Floats
    first_failures: Floats
    """In seconds since 1970, and 0 where there is none."""


async def read_activity(events: Events) -> list[Activity]:
    rows = events.where(lambda _: "true").union(
        lambda relation: (
            f"{events.columns(relation)}, {type_sql(relation)} AS type, source_id, time, {TOTAL_SQL} AS total"
        ),
        row_wise=True,
    )
    found = await events.selection.snapshot.fetch(
        f"""
        SELECT service, type, list_sort(list(DISTINCT source_id)), list(bucket),
            list([total, failures, first_failure]::DOUBLE[])
        FROM (
            SELECT service, type, source_id, {events.grid.bucket_sql} AS bucket, sum(total) AS total,
                sum(failures) AS failures, coalesce(epoch(min(time) FILTER (failures > 0)), 0) AS first_failure
            FROM ({rows}) GROUP BY ALL
        ) GROUP BY ALL ORDER BY sum(total) DESC, 1, 2 LIMIT {MAX_ACTIVITIES}
        """
    )
    activity = []
    for service, event_type, source_ids, buckets, figures in found:
        totals, failures, firsts = np.transpose(figures)
        summed = [
            np.bincount(buckets, counts, events.grid.size).astype(np.float64) for counts in (totals, failures)
        ]
        first_failures = np.zeros(events.grid.size)
        np.maximum.at(first_failures, buckets, firsts)
        activity.append(Activity(service, event_type, source_ids, summed[0], summed[1], first_failures))
    return activity


def silence_evidence(
    activity: list[Activity], during: Mask, maybe_idle: Collection[str], parameters: OriginParameters
) -> Iterator[Evidence]:
    """A service is silent if it stops sending while the others go on.

    Spans and logs also stop when nobody calls it, so only the metrics of those that are `maybe_idle` count.
    """
    by_type: dict[EventType, list[Activity]] = defaultdict(list)
    for each in activity:
        by_type[each.type].append(each)
    for event_type, peers in by_type.items():
        everyone = np.sum([each.totals for each in peers], axis=0)
        for each in peers:
            if event_type != "metric" and each.service in maybe_idle:
                continue
            observed, sent = everyone > each.totals, each.totals > 0
            quiet = observed & during & (np.arange(len(sent)) > np.flatnonzero(sent).max(initial=-1))
            before = Share(int((observed & ~during & sent).sum()), int((observed & ~during).sum()))
            if z2 := share_z_squared(before, Share(0, int(quiet.sum())), parameters):
                yield Evidence(
                    each.service,
                    "silence",
                    surprise(z2, len(peers), parameters),
                    f"It stopped sending {event_type}s",
                    Figure(each.service, event_type, "count"),
                )


def traffic_evidence(
    activity: list[Activity], during: Mask, seconds: tuple[float, float], parameters: OriginParameters
) -> Iterator[Evidence]:
    """`seconds` are the lengths of the baseline and the window."""
    for each in (each for each in activity if each.type != "metric"):
        before, now = map(Share, (each.totals[~during].sum(), each.totals[during].sum()), seconds)
        yield Evidence(
            each.service,
            "traffic",
            surprise(rate_z_squared(before, now, parameters), len(activity), parameters),
            f"It sent {'more' if now.rate > before.rate else 'fewer'} {each.type}s",
            Figure(each.service, each.type, "count"),
        )
