"""investigate_spike, step by step. The method is described in docs/investigating.md."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timedelta

import anyio.to_thread

from spikeline.analysis.attribution import Attribution, attribute
from spikeline.analysis.census import Census, take_census
from spikeline.analysis.changes import Change, announcements, changed_rows, feed_events
from spikeline.analysis.entities import Entities, judge_entities
from spikeline.analysis.episodes import Episode, expected_errors, find_episode, fixed_episode
from spikeline.analysis.investigation import Affected, Findings, Investigation, Spike, Trait, rounded
from spikeline.analysis.messages import new_messages
from spikeline.analysis.panel import Panel, earlier_days
from spikeline.analysis.roles import Source, load_sources
from spikeline.analysis.rows import ROWS_SHOWN, common_traits, latest_rows, shown_row
from spikeline.analysis.series import HISTORY_BUCKETS, Grid, Period, Series, pooled, survey
from spikeline.analysis.summary import chart_of, describe, describe_calm
from spikeline.analysis.suspects import rank_changes
from spikeline.errors import InvalidInput
from spikeline.postgres import Connection
from spikeline.replies import that_fit
from spikeline.store.database import Store
from spikeline.timeline.events import Event
from spikeline.timeline.hints import describe_emptiness, require_known_names
from spikeline.timeline.profile import Stream
from spikeline.timeline.selection import Selection
from spikeline.times import format_instant, now, parse_instant

DEFAULT_RANGE = timedelta(hours=1)
CHANGES_LOOKBACK = timedelta(hours=1)
MOST_AFFECTED = 20

# Each list's room in the reply, in characters.
AFFECTED_ROOM = 2_400
CAUSES_ROOM = 2_000
CHANGES_ROOM = 1_200


async def investigate(store: Store, request: Investigation) -> Findings:
    asked_at = now()
    period, fixed = _periods(request, asked_at)
    async with store.reading() as connection:
        scope = request.model_copy(update={"since": format_instant(period.since), "until": None})
        sources = await load_sources(connection)
        mixed = frozenset(source.stream.id for source in sources.values() if source.mixes_in_metrics)
        selection = period.of(await scope.select(connection, asked_at, without_metrics=mixed))
        measured = [s for s in selection.streams if s.name in sources and sources[s.name].role != "metrics"]
        # A baseline that was given by hand is kept to.
        given = fixed and "since" in request.model_fields_set and period.since < fixed.since
        readable = replace(selection, streams=measured)
        grid, series = await survey(connection, readable, period, 0 if given else HISTORY_BUCKETS)
        if not any(own.events[grid.index(period.since) :].any() for own in series.values()):
            await require_known_names(connection, selection, request.where)
            only_metrics = selection.streams and all(
                stream.name in sources and stream not in measured for stream in selection.streams
            )
            why = (
                "Metrics hold no errors." if only_metrics else await describe_emptiness(connection, selection)
            )
            return Findings(summary=f"No spike. {why}", spike=None)

        shift, calm = None, None
        for streams in _tiers(readable, sources, series, grid, fixed):
            tier = replace(selection, streams=streams)
            connected = min(sources[stream.name].first_time for stream in streams)
            panel = Panel(
                tier, sources, grid, [series, *await earlier_days(connection, tier, grid, connected)]
            )
            calm = calm or tier
            episode = (
                fixed_episode(panel, fixed) if fixed else await find_episode(connection, panel, period.since)
            )
            if episode:
                during = await take_census(connection, tier, episode.spike)
                before = await take_census(connection, tier, episode.baseline)
                attribution = await attribute(connection, episode, during, before)
                if fixed or episode.local_excess or not attribution.shift:
                    return await _explain(
                        connection, selection, episode, during, before, attribution, asked_at
                    )
                shift = attribution.shift
    calm = calm or readable
    whole = pooled(grid, (series[stream.name] for stream in calm.streams))
    chart = chart_of(whole, period)
    return Findings(summary=describe_calm(calm, whole, period, chart, shift), spike=None, series=chart)


def _periods(request: Investigation, asked_at: datetime) -> tuple[Period, Period | None]:
    """The range to look at, and the spike if it is fixed by hand."""
    since = parse_instant(request.since, asked_at)
    until = parse_instant(request.until or "now", asked_at)
    if not request.spike_start:
        if request.spike_end:
            raise InvalidInput("spike_end needs spike_start. Give both, or neither to have the spike found.")
        if "since" not in request.model_fields_set:
            since = until - min(DEFAULT_RANGE, until - datetime.min.replace(tzinfo=until.tzinfo))
        if until <= since:
            raise InvalidInput(f"until must be later than since, which is {format_instant(since)}.")
        return Period(since, until), None
    start = parse_instant(request.spike_start, asked_at)
    end = parse_instant(request.spike_end, asked_at) if request.spike_end else until
    if end <= start:
        raise InvalidInput(
            f"The spike must end after spike_start, which is {format_instant(start)}. Set spike_end."
        )
    margin = min(max(DEFAULT_RANGE, end - start), start - datetime.min.replace(tzinfo=start.tzinfo))
    if "since" not in request.model_fields_set or since >= start:
        since = start - margin
    if not request.until:
        until = end + min(margin / 4, max(asked_at - end, timedelta()))
    return Period(since, max(until, end)), Period(start, end)


def _tiers(
    selection: Selection,
    sources: Mapping[str, Source],
    series: Mapping[str, Series],
    grid: Grid,
    fixed: Period | None,
) -> list[list[Stream]]:
    """The sets of sources to judge, in turn. Those with no errors would only dilute the rate.

    Failed rows count where the logs show nothing, and alerts only where there is nothing else.
    """
    buckets = slice(*grid.indices(fixed)) if fixed else slice(None)
    tiers = []
    for role in ("logs", "rows", "alerts"):
        own = [stream for stream in selection.streams if sources[stream.name].role == role]
        erring = [stream for stream in own if series[stream.name].errors[buckets].any()]
        if erring and (role != "alerts" or len(own) == len(selection.streams)):
            tiers.append(erring)
    return tiers or ([selection.streams] if fixed else [])


async def _explain(
    connection: Connection,
    selection: Selection,
    episode: Episode,
    during: Census,
    before: Census,
    attribution: Attribution,
    asked_at: datetime,
) -> Findings:
    panel, spike = episode.panel, _spike(episode, during, asked_at)
    causes = attribution.causes[: len(that_fit([c.as_json() for c in attribution.causes], CAUSES_ROOM))]
    segments = causes[0].segments if causes else []
    key_names = {stream.key_label or "key" for stream in panel.selection.streams}
    named = [value for segment in segments for name, value in segment.items() if name in key_names]
    worst = causes[0] if causes else spike
    entities = await anyio.to_thread.run_sync(
        judge_entities, panel, during, before, named, worst.errors / max(worst.expected, 0.5)
    )
    hit = [entity.key for entity in entities.hit]
    tables = _context_tables(episode)
    traits = await common_traits(connection, [table.stream for table in tables], hit, entities.spared)
    logs = [stream for stream in selection.streams if stream.name in panel.sources]
    logs = [s for s in logs if panel.sources[s.name].role == "logs" or s in panel.selection.streams]
    messages = await new_messages(connection, replace(selection, streams=logs), episode, during, before)
    blamed = {value for segment in segments for value in segment.values()}
    assert selection.since and selection.until
    margin = max(episode.spike.length / 4, panel.grid.width * 5)
    shown = Period(
        min(selection.since, max(episode.spike.since, panel.grid.start + margin) - margin), selection.until
    )
    findings = Findings(
        summary="",
        spike=spike,
        causes=causes,
        affected=await _affected(connection, tables, entities, traits),
        affected_total=len(hit),
        in_common=traits,
        new_patterns=messages.patterns,
        changes=await _changes(connection, episode, entities, blamed),
        series=chart_of(panel.whole, shown),
    )
    findings.summary = describe(findings, episode, messages.period, sampled=attribution.sampled)
    return findings


def _spike(episode: Episode, during: Census, asked_at: datetime) -> Spike:
    panel, errors = episode.panel, during.whole.errors
    expected = episode.expected
    if expected is None:
        expected = expected_errors(episode, {name: sums.total for name, sums in during.sources.items()})
    if episode.local_excess:
        expected = max(min(expected, errors - episode.local_excess), 0)
    return Spike(
        onset=format_instant(episode.spike.since),
        end=format_instant(episode.spike.until),
        ongoing=asked_at - episode.spike.until < min(panel.grid.width, timedelta(minutes=5)),
        errors=errors,
        expected=rounded(expected),
        total=None if any(pool.errors_only for pool in panel.pools) else during.whole.total,
        sources=[stream.name for stream in panel.selection.streams],
    )


def _context_tables(episode: Episode) -> list[Source]:
    """The table sources, whether or not the question names them, but for any whose rows are the errors."""
    panel = episode.panel
    tables = (source for source in panel.sources.values() if source.role == "rows")
    return [table for table in tables if table.stream not in panel.selection.streams]


async def _affected(
    connection: Connection, tables: list[Source], entities: Entities, traits: list[Trait]
) -> list[Affected]:
    worst = entities.hit[:MOST_AFFECTED]
    keys, telling = [entity.key for entity in worst], {trait.field.partition(".")[0] for trait in traits}
    found = [await latest_rows(connection, table.stream, keys) for table in tables if keys]
    # A table with one row for each entity describes it, so it comes before its orders and the like.
    found.sort(key=lambda rows: max(map(len, rows.values()), default=0))
    each = ROWS_SHOWN if len(worst) <= 3 else 1
    affected = [
        Affected(
            key=entity.key,
            errors=entity.errors,
            expected=rounded(entity.expected),
            rows=that_fit(
                [shown_row(row, telling) for rows in found for row in rows.get(entity.key, [])[:each]],
                AFFECTED_ROOM // min(len(worst) + 1, 6),
            ),
        )
        for entity in worst
    ]
    return affected[: len(that_fit([entity.as_json() for entity in affected], AFFECTED_ROOM))]


async def _changes(
    connection: Connection, episode: Episode, entities: Entities, blamed: set[str]
) -> list[Event]:
    panel, onset = episode.panel, episode.spike.since
    # The onset is the start of a bucket, so what set it off may lie within that bucket.
    near = Period(
        onset - max(CHANGES_LOOKBACK, panel.grid.width), onset + min(panel.grid.width, episode.spike.length)
    )
    hit = [entity.key for entity in entities.hit]
    changes: list[Change] = []
    for table in _context_tables(episode):
        changes += await changed_rows(connection, table, near, hit)
    logs = [panel.sources[stream.name] for stream in panel.selection.streams]
    for log in logs:
        changes += await announcements(connection, log, near)
    feeds = [
        source
        for source in panel.sources.values()
        if source.role in ("logs", "alerts") and source not in logs
    ]
    changes += await feed_events(connection, feeds, near)
    return that_fit(
        await anyio.to_thread.run_sync(rank_changes, changes, entities, blamed, onset), CHANGES_ROOM
    )
