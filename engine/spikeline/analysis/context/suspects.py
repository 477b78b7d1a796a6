"""Ranks edits by how rare they are, how specific to what failed, and how near to the onset."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from math import log, log1p, sqrt
from typing import NamedTuple

from spikeline.analysis.context.changes import Edit
from spikeline.analysis.context.populations import Population
from spikeline.analysis.context.rows import names_a_row, shown_row
from spikeline.analysis.parameters import PARAMETERS
from spikeline.core.replies import clipped
from spikeline.core.severity import SEVERITY_NAMES, Severity
from spikeline.core.times import format_instant
from spikeline.timeline.events import Event
from spikeline.timeline.fields import flatten

MAX_CHANGES = 4
MAX_ALIKE = 2
MAX_DIFF_FIELDS = 6

_COMMIT = re.compile(r"(?=\d*[a-f])(?:[0-9a-f]{8,12}|[0-9a-f]{40})")
_DIGITS = re.compile(r"\d+")
_TOKEN = re.compile(r"[\w.\-]*\w")

GroupName = tuple[str, ...]


class SuspectedEdit(NamedTuple):
    edit: Edit
    alike: int
    """How many of the entities that were hit had such an edit."""
    hit: int


@dataclass
class _Group:
    """Edits that are alike: of one field of one table, to one value there, or one type of event."""

    on_hit: float = 0
    elsewhere: float = 0
    hit_keys: set[str | None] = field(default_factory=set)
    mentions: float = 0
    """How many of them name something that failed."""


def rank_edits(
    edits: Sequence[Edit], populations: Sequence[Population], blamed: Collection[str], onset: datetime
) -> list[SuspectedEdit]:
    """`blamed` are the origin and the values in the first cause, which a deploy's or an alert's fields may name."""
    hit = {each.kind: set(each.hit) for each in populations}
    sizes = {each.kind: len(each.keys) for each in populations}
    concerned = {each.kind: hit[each.kind] or set(each.keys) for each in populations}
    places = {"service", *(each.kind for each in populations if each.is_place)}
    named = [blamed, *(each.hit[:100] for each in populations[:1])]
    named = [list(map(_comparable, group)) for group in named]
    groups: dict[GroupName, _Group] = defaultdict(_Group)
    mentions = [_mention(edit, named) for edit in edits]
    row_names = shared_row_names(edits)
    names = _without_unique_values([_groups_of(edit, row_names) for edit in edits])
    for edit, mention, own_names in zip(edits, mentions, names, strict=True):
        for group in map(groups.__getitem__, own_names):
            group.mentions += edit.weight * (mention > 0)
            if edit.owner in hit.get(edit.kind, ()):
                group.on_hit += edit.weight
                group.hit_keys.add(edit.owner)
            else:
                group.elsewhere += edit.weight

    def worth(edit: Edit, group: _Group) -> float:
        count, own = group.on_hit + group.elsewhere, hit.get(edit.kind, set())
        if edit.owner not in own:
            return PARAMETERS.unrelated_worth / sqrt(count)
        by_chance = len(own) / sizes[edit.kind]
        # Where all were hit, or only one is in view, a change to them is as specific as any can be.
        specific = max(group.on_hit / count - by_chance, 0) / (1 - by_chance) if by_chance < 1 else 1
        if edit.kind in places:
            # All that happens to the only service happens to a service that was hit.
            specific *= sizes[edit.kind] > 1
        else:
            # The less likely it is to have met these very entities by chance, the more it outweighs a deploy.
            specific *= 1 + log1p(-len(group.hit_keys) * log(by_chance))
        coverage, repeats = len(group.hit_keys) / len(own), count / len(group.hit_keys)
        return (PARAMETERS.unrelated_worth + specific) * coverage / (1 + log(repeats)) / sqrt(sqrt(repeats))

    routine = _routine_lines(edits)
    announcers = {edit.source for edit in edits if edit.is_announcement}
    scored = []
    for edit, mention, own_names in zip(edits, mentions, names, strict=True):
        # A service's change may break others, but one tenant's row is nothing to another tenant.
        is_anothers = (
            edit.owner is not None and edit.kind not in places and edit.owner not in concerned[edit.kind]
        )
        if edit.diff == {} or is_anothers or _is_first_load(edit) or (edit.source, edit.seq) in routine:
            continue
        name = max(own_names, key=lambda name: worth(edit, groups[name]))
        score = worth(edit, groups[name]) + mention / max(groups[name].mentions, 1)
        score *= PARAMETERS.doubtful_worth if _is_doubtful(edit, announcers) else 1
        nearness = 0.5 ** (abs(onset - edit.time) / PARAMETERS.change_half_life)
        score *= nearness + (1 - nearness) * PARAMETERS.distant_worth
        if score >= PARAMETERS.min_worth:
            scored.append((edit.role == "alert" and edit.time >= onset, -score, edit.seq, name, edit))
    suspects, listed = [], Counter[GroupName]()
    for *_, name, edit in sorted(scored, key=lambda entry: entry[:3]):
        listed[name] += 1
        if listed[name] <= MAX_ALIKE:
            own = hit.get(edit.kind, set())
            suspects.append(SuspectedEdit(edit, len(groups[name].hit_keys) * (edit.owner in own), len(own)))
    return suspects[:MAX_CHANGES]


def shown_change(suspect: SuspectedEdit) -> Event:
    edit = suspect.edit
    event: Event = {
        "time": format_instant(edit.time),
        "source": edit.source,
        "key": edit.key,
        "type": clipped(edit.type),
        "severity": SEVERITY_NAMES[edit.severity],
        "op": edit.op,
        "text": clipped(edit.text, 160),
        "affected_alike": suspect.alike if suspect.alike > 1 else None,
    }
    if edit.diff:
        fields = list(edit.diff.items())[:MAX_DIFF_FIELDS]
        event["diff"] = {clipped(name): [clipped(value) for value in values] for name, values in fields}
        event["payload"] = {name: clipped(value) for name, value in identity_of(edit).items()} or None
    else:
        payload = edit.payload
        if edit.text and edit.role != "table":
            # The text has the point, and the first few characters of each nested object add nothing to it.
            payload = {name: value for name, value in payload.items() if not isinstance(value, dict | list)}
        event |= shown_row({"payload": payload}, ())
    return {name: value for name, value in event.items() if value is not None}


def identity_of(edit: Edit) -> dict[str, object]:
    """The columns that say which row it is: its key, and any that names a flag or a setting."""
    keys = edit.stream.profile.shape.keys
    return {
        name: value
        for name, value in edit.payload.items()
        if name in keys or (isinstance(value, str) and names_a_row(name) and name not in (edit.diff or ()))
    }


def _routine_lines(edits: Sequence[Edit]) -> set[tuple[str, int]]:
    """The source and number of each line that a quiet log keeps repeating, and of such a log's ordinary errors."""
    logged = [edit for edit in edits if edit.role == "log" and not (edit.is_announcement or edit.diff)]
    lines = [(edit.source, _DIGITS.sub("", edit.text or str(edit.payload))) for edit in logged]
    repeated = {line for line, count in Counter(lines).items() if count > PARAMETERS.routine_repeats}
    sources = {source for source, _ in repeated}
    return {
        (edit.source, edit.seq)
        for edit, line in zip(logged, lines, strict=True)
        if line in repeated or (edit.source in sources and edit.severity >= Severity.ERROR)
    }


def _is_first_load(edit: Edit) -> bool:
    """Such a source's rows are timed by when they were first read, which says nothing of when they changed."""
    return edit.stream.profile.clock == "poll" and edit.diff is None and edit.op == "upsert"


def _is_doubtful(edit: Edit, announcers: Collection[str]) -> bool:
    """A row with no earlier version, or the chatter of a source that also announces its changes."""
    if edit.role == "table":
        return edit.diff is None and edit.op not in ("delete", "truncate")
    return edit.source in announcers and not edit.is_announcement


def shared_row_names(edits: Sequence[Edit]) -> set[str]:
    """Names such as a flag's, which the rows of several entities have."""
    pairs = {
        (value, edit.owner)
        for edit in edits
        for value in identity_of(edit).values()
        if isinstance(value, str)
    }
    return {name for name, owners in Counter(name for name, _ in pairs).items() if owners > 1}


def by_new_value(edit: Edit, row_names: Collection[str]) -> list[GroupName]:
    """For each changed field: the source, the row's name, the field and its new value."""
    row = [value for value in identity_of(edit).values() if isinstance(value, str) and value in row_names]
    return [(edit.source, *row, name, repr(after)) for name, (_, after) in (edit.diff or {}).items()]


def _groups_of(edit: Edit, row_names: Collection[str]) -> list[GroupName]:
    if not edit.diff:
        return [(edit.source, edit.op or edit.type)]
    by_value = by_new_value(edit, row_names)
    # One row's one value is always rare, so only the entities' own edits are told apart so finely.
    return [group[:-1] for group in by_value] + (by_value if edit.owner else [])


def _without_unique_values(names: list[list[GroupName]]) -> list[list[GroupName]]:
    """A new value is no rare change if most of the field's values are new, as a counter's are."""
    counts = Counter(name for own in names for name in own)
    unique = Counter(name[:-1] for name, count in counts.items() if count == 1)

    def is_telling(name: GroupName, own: list[GroupName]) -> bool:
        return name[:-1] not in own or counts[name] > 1 or 2 * unique[name[:-1]] <= counts[name[:-1]]

    return [[name for name in own if is_telling(name, own)] for own in names]


def _mention(edit: Edit, named: Sequence[Collection[str]]) -> float:
    """How much of what failed the edit names, from 0 to 1. `named` is in comparable form."""
    if edit.role == "table" and edit.owner:
        values = {str(after) for _, after in (edit.diff or {}).values()}
    else:
        values = {str(value) for _, value in flatten(edit.payload)} | set(_TOKEN.findall(edit.text or ""))
    # A number, or a short value, turns up anywhere.
    values = {_comparable(value) for value in values if len(value) > 2 and not value.isdigit()}
    return max(
        (sum(map(values.__contains__, group)) / len(group) for group in named if group),
        default=0,
    )


def _comparable(value: str) -> str:
    """A deploy and a log may spell one version differently: `v2.4` and `2.4`, or a commit and its short form."""
    return value[:7] if _COMMIT.fullmatch(value) else value.removeprefix("v")
