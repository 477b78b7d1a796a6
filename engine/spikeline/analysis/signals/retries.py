"""Tells a few retried requests, each of which logs a burst of errors, from a rise."""

from collections import Counter

from spikeline.analysis.conventions import sender_name
from spikeline.analysis.parameters import PARAMETERS
from spikeline.analysis.periods import MINUTE, Period
from spikeline.analysis.signals.scan import Scan
from spikeline.analysis.signals.signal import Finding
from spikeline.timeline.relation import Relation


async def without_retries(scan: Scan, findings: list[Finding]) -> list[Finding]:
    kept: list[Finding] = []
    for finding in sorted(findings, key=lambda each: -each.excess):
        # What begins with a larger rise is a part of it.
        is_part = any(
            abs(each.anomaly.start - finding.anomaly.start) < PARAMETERS.calm_buckets for each in kept
        )
        if is_part or not await _is_only_retries(scan, finding):
            kept.append(finding)
    return [each for each in findings if each in kept]


async def _is_only_retries(scan: Scan, finding: Finding) -> bool:
    """A burst is a few errors of one entity in a short time, with none just before or after."""
    sizes, signal = PARAMETERS.retry_burst, finding.signal
    if scan.fixed or finding.excess > PARAMETERS.max_bursts * sizes[-1]:
        return False
    around = Period(finding.window.shifted_back(MINUTE).since, finding.window.until + MINUTE)
    errors = finding.part.during(around).union(
        lambda _: "key, time", signal.is_case_sql, "total IS NULL", _has_entity_sql, row_wise=True
    )
    span = f"INTERVAL {PARAMETERS.retry_span.seconds} SECOND"
    bursts = await finding.part.snapshot.fetch(
        f"""
        SELECT date_trunc('minute', min(time)), count(*) FROM (
            SELECT key, time, count_if(gap > {span}) OVER (PARTITION BY key ORDER BY time) AS burst
            FROM (SELECT key, time, time - lag(time) OVER (PARTITION BY key ORDER BY time) AS gap FROM ({errors}))
        ) GROUP BY key, coalesce(burst, 0)
        HAVING count(*) BETWEEN {sizes[0]} AND {sizes[-1]} AND max(time) - min(time) < {span}
        """
    )
    at_once = Counter(minute for minute, _ in bursts)
    repeats = sum(size - 1 for minute, size in bursts if at_once[minute] < PARAMETERS.min_bursts)
    is_explained = repeats > min(
        PARAMETERS.retry_share * finding.excess, finding.excess - PARAMETERS.min_excess
    )
    if not (repeats and is_explained):
        return False
    scan.dismissed.append("A few short bursts of errors, each from one entity, were taken for retries.")
    return True


def _has_entity_sql(relation: Relation) -> str:
    """A key that is the name of the source, or of a service or host, is shared by everyone's requests."""
    sender = sender_name(relation)
    is_own = "key <> source_name"
    return f"{is_own} AND key IS DISTINCT FROM {relation.value(sender)}" if sender else is_own
