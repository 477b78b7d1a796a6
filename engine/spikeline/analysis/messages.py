"""Message templates that are new or have surged, in the spike or just before it."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime, timedelta

import anyio.to_thread
import asyncpg

from spikeline.analysis.census import Census
from spikeline.analysis.detection import contrast
from spikeline.analysis.episodes import Episode
from spikeline.analysis.investigation import NewPattern, clipped
from spikeline.analysis.patterns import collapse_sql, mine_patterns
from spikeline.analysis.series import Period
from spikeline.postgres import Connection
from spikeline.postgres.sql import timestamp
from spikeline.severity import SEVERITY_NAMES, Severity
from spikeline.store.segments import TROUBLE_SQL
from spikeline.timeline.selection import Selection, union
from spikeline.times import format_instant

LEAD = timedelta(minutes=10)
"""How long before the onset a message counts as a forerunner."""
# Among more events than this, only warnings and errors are read.
MOST_EVENTS_IN_FULL = 40_000
# Of a spike with more errors than this, only the start is read.
MOST_ERRORS = 40_000
MOST_WORDINGS = 3_000
MOST_PATTERNS = 5
LONGEST_TEXT = 160
SURGE = 3
EVIDENCE = 7
NEW_WARNING_EVIDENCE = 3

_BASELINE, _LEAD, _SPIKE = range(3)


@dataclass(frozen=True)
class Messages:
    patterns: list[NewPattern]
    period: Period
    """Over which they are counted."""


@dataclass
class _Template:
    counts: list[int] = field(default_factory=lambda: [0, 0, 0])
    severity: int = 0
    first: tuple[datetime, str] | None = None


async def new_messages(
    connection: Connection, selection: Selection, episode: Episode, now: Census, before: Census
) -> Messages:
    spike, baseline = episode.spike, episode.baseline
    if not baseline or not selection.streams:
        return Messages([], spike)
    lead = min(LEAD, baseline.length / 2) if baseline.until == spike.since else timedelta()
    lead = timedelta(seconds=lead // timedelta(seconds=1))
    read = max(
        spike.length * min(MOST_ERRORS / max(min(now.whole.errors, now.whole.events), 1), 1), LEAD / 10
    )
    end = min(spike.until, spike.since + timedelta(seconds=-(-read // timedelta(seconds=1))))
    periods = [
        Period(baseline.since, baseline.until - lead),
        Period(spike.since - lead, spike.since),
        Period(spike.since, end),
    ]
    recent = Period(periods[_LEAD].since, end)
    in_full = now.whole.events + before.whole.events <= MOST_EVENTS_IN_FULL
    judged = {stream.id for stream in episode.panel.selection.streams} if in_full else set()
    wanted = " OR ".join([TROUBLE_SQL, *(f"source_id = {source_id}" for source_id in sorted(judged))])
    scans = [
        scan
        for period in (periods[_BASELINE], recent)
        for scan in period.of(selection).scans(lambda _: "time, severity, text", "text IS NOT NULL", wanted)
    ]
    lead_start, onset = timestamp(recent.since), timestamp(spike.since)
    rows = await connection.fetch(
        f"""
        SELECT min(text COLLATE "C") AS example, max(severity) AS severity,
            min(time) FILTER (WHERE part > 0) AS first_time,
            count(*) FILTER (WHERE part = 0), count(*) FILTER (WHERE part = 1), count(*) FILTER (WHERE part = 2)
        FROM (
            SELECT time, severity, left(text, 2000) AS text,
                CASE WHEN time < {lead_start} OR time >= {timestamp(end)} THEN 0 WHEN time < {onset} THEN 1 ELSE 2 END
                AS part
            FROM ({union(scans)}) AS scans
        ) AS messages
        GROUP BY {collapse_sql("text")} ORDER BY count(*) DESC, example LIMIT {MOST_WORDINGS}
        """
    )
    exposures = [period.length.total_seconds() for period in periods]
    if not any(pool.errors_only for pool in episode.panel.pools) and before.whole.total:
        exposures[_SPIKE] *= max(now.whole.total / now.seconds / (before.whole.total / before.seconds), 1)
    return Messages(await anyio.to_thread.run_sync(_risen, rows, exposures), recent)


def _risen(rows: list[asyncpg.Record], exposures: list[float]) -> list[NewPattern]:
    patterns = mine_patterns(Counter(row["example"] for row in rows))
    templates: dict[str, _Template] = defaultdict(_Template)
    for example, severity, first_time, *counts in rows:
        template = templates[patterns[example]]
        template.counts = [old + new for old, new in zip(template.counts, counts, strict=True)]
        template.severity = max(template.severity, severity)
        if first_time and (not template.first or first_time < template.first[0]):
            template.first = first_time, example
    ranked = []
    for pattern, template in templates.items():
        odds = _odds(template.counts, exposures)
        is_new, is_trouble = not template.counts[_BASELINE], template.severity >= Severity.WARNING
        if template.first and odds > (NEW_WARNING_EVIDENCE if is_new and is_trouble else EVIDENCE):
            shown = NewPattern(
                pattern=clipped(pattern, LONGEST_TEXT),
                example=clipped(template.first[1], LONGEST_TEXT),
                severity=SEVERITY_NAMES[template.severity],
                count=template.counts[_LEAD] + template.counts[_SPIKE],
                before=template.counts[_BASELINE],
                first_seen=format_instant(template.first[0].replace(microsecond=0)),
            )
            is_forerunner = is_new and is_trouble and template.counts[_LEAD] > 0
            ranked.append(((not is_forerunner, not is_new, -odds), shown))
    # The strongest always has a place, however many forerunners there are.
    strongest = sorted(ranked, key=lambda entry: entry[0][2])[:1]
    rest = sorted((entry for entry in ranked if entry not in strongest), key=lambda entry: entry[0])
    return [shown for _, shown in [*strongest, *rest][:MOST_PATTERNS]]


def _odds(counts: list[int], exposures: list[float]) -> float:
    """The best case for a surge: in the lead, in the spike, or in both."""
    usual, span = counts[_BASELINE], exposures[_BASELINE]
    parts = (slice(_LEAD, _SPIKE), slice(_SPIKE, None), slice(_LEAD, None))
    cases = [(sum(counts[part]), sum(exposures[part])) for part in parts]
    surges = (case for case in cases if case[0] * span >= SURGE * usual * case[1])
    return max((float(contrast(*case, usual, span)) for case in surges), default=0)
