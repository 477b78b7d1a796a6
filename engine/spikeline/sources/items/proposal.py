"""Proposes options from a sample body."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timezone
from typing import Any

import msgspec

from spikeline.core.models import stored_form
from spikeline.core.times import now
from spikeline.normalize import scales
from spikeline.normalize.labels import Label
from spikeline.normalize.reading import Reading
from spikeline.normalize.report import Report, report_on
from spikeline.normalize.times import read_instant
from spikeline.normalize.zones import live_offset
from spikeline.sources.decode import decode, split_items
from spikeline.sources.items.options import ItemOptions
from spikeline.sources.items.shaping import Shaper

SAMPLE_ITEMS = 500
MAX_FIELD_DEPTH = 3
MAX_PROPOSED_LABELS = 6
MAX_LABEL_CHARACTERS = 100

# In each list the better name comes first. Names are compared in lower case, without separators.
_LISTS = "events items data results records incidents alerts entries logs rows hits value"
_BATCHES = ("events", "data", "results", "records")
_IDS = "eventid id uuid guid messageid deliveryid uid objectid"
_TIMES = "updated_at modified_at last_modified published_at created_at created date"
_STATES = "status state outcome result conclusion"
_TYPES = "eventtype type event kind"
_ENTITIES = (
    "tenantid tenant customerid customer accountid account organizationid orgid workspaceid "
    "service servicename app application project host hostname deviceid device userid"
)
_GROUPS = "status state environment env region zone version impact plan method route endpoint code action"
_PAGING = re.compile(r"next|prev|cursor|page|total|count|more|meta|links|offset|limit|^(ok|success|object)$")

Columns = dict[str, list[Any]]


@dataclass
class Proposal:
    options: dict[str, Any] = field(default_factory=dict)
    """Only what the user had not chosen."""
    reasons: dict[str, str] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    items: list[str] = field(default_factory=list)
    """The sample's items, under the chosen or proposed `payload_key`."""

    def add(self, option: str, value: Any, reason: str) -> None:
        self.options[option], self.reasons[option] = value, reason


def propose(body: bytes, chosen: ItemOptions, *, unbatches: bool = False) -> Proposal:
    """`unbatches` says that the source splits a log service's batches by itself, with no `payload_key`."""
    items = split_items(body, chosen.payload_key)
    proposal = Proposal(items=decode(body, chosen.payload_key) if unbatches else items)
    if (
        not chosen.payload_key
        and proposal.items == items
        and len(items) == 1
        and not body.lstrip().startswith(b"[")
    ):
        _propose_payload_key(proposal, body)
    if not proposal.items:
        proposal.warnings.append("The sample holds no items, so no fields could be proposed.")
        return proposal
    rows = [dict(_leaves(_decoded(item))) for item in proposal.items[:SAMPLE_ITEMS]]
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: [row.get(name) for row in rows] for name in list(names)[:1000]}
    sample = proposal.items[:SAMPLE_ITEMS]
    found = report_on(sample, Reading.of(chosen), chosen.event_time_field)
    if not chosen.id_field:
        _propose_id(proposal, columns, is_log=bool(found.fields["level"]))
    if not chosen.event_time_field:
        _propose_time(proposal, columns, found, len(sample))
    if not (chosen.severity_field or chosen.severity_map or found.has_severity):
        _propose_severity(proposal, columns)
    if not (chosen.event_type or chosen.event_type_field):
        types = [name for name in _named(columns, _TYPES) if "." not in name and _is_label(columns[name])]
        # In a log, `event` is the message.
        if types := [name for name in types if not (name == "event" and name in found.fields["text"])]:
            proposal.add("event_type_field", types[0], f"'{types[0]}' names the kind of each item.")
    if not chosen.labels:
        read = {*found.fields["text"], *found.fields["level"]}
        _propose_labels(
            proposal, {name: columns[name] for name in columns if name not in read}, chosen.key_label()
        )
    _describe(proposal, sample, type(chosen).model_validate(stored_form(chosen) | proposal.options))
    return proposal


def _describe(proposal: Proposal, sample: list[str], options: ItemOptions) -> None:
    """Says how the sample is read under the proposed options."""
    report, key = report_on(sample, Reading.of(options), options.event_time_field), options.key_label()
    proposal.roles = report.roles() | {
        "key": (key.read_field or key.name) if key else "none: the source's name"
    }
    proposal.warnings += report.warnings()
    shaper, arrival = Shaper(options, ""), now()
    if not (newest := shaper.newest_without_zone(sample)):
        return
    zone = shaper.zone_of(sample, arrival)
    proposal.roles["timezone"] = str(zone)
    if options.timezone:
        return
    warning = f"The times have no zone, and are read as {zone}. Set timezone if the sender uses another."
    if (offset := live_offset(newest, arrival)) and offset != arrival.astimezone(zone).utcoffset():
        warning += f" The newest would be the present at {timezone(offset)}."
    proposal.warnings.append(warning)


def _propose_payload_key(proposal: Proposal, body: bytes) -> None:
    document = _decoded(proposal.items[0])
    lists = {
        name: value
        for name, value in _leaves(document)
        if isinstance(value, list) and all(isinstance(item, dict) for item in value)
    }
    # An order with its lines is one event, and not an envelope. But a batch may have an id too.
    is_event = any(_folded(name) in _IDS.split() for name in document) and not any(map(lists.get, _BATCHES))
    only_paging = all(
        _PAGING.search(name.lower()) or any(path.partition(".")[0] == name for path in lists)
        for name in document
    )
    usual = _named(lists, _LISTS)
    if is_event or not lists or not (usual or only_paging):
        return
    longest_first = sorted(lists, key=lambda name: -len(lists[name]))
    ranked = [*usual, *(name for name in longest_first if not _PAGING.search(name.lower())), *longest_first]
    key = next((name for name in ranked if lists[name] and "link" not in name), ranked[0])
    proposal.add("payload_key", key, f"'{key}' holds the list of items ({len(lists[key])} in the sample).")
    proposal.items = split_items(body, key)
    if others := [name for name in lists if name != key][:5]:
        proposal.warnings.append(f"These lists are not read: {', '.join(others)}. Each needs its own source.")


def _propose_id(proposal: Proposal, columns: Columns, *, is_log: bool) -> None:
    # A name such as user_id points at something else, however distinct it is in a small sample.
    for name in _named(columns, _IDS):
        values = columns[name]
        is_whole = "." not in name and all(type(value) in (str, int) and value != "" for value in values)
        # These name a kind of message, as .NET's EventId and journald's MESSAGE_ID do, or the sender's user.
        is_numbered = all(str(value).isdecimal() and len(str(value)) < 10 for value in values)
        is_kind = name in ("MESSAGE_ID", "_UID") or (
            is_numbered
            and (name in ("EventId", "EventID") or (is_log and _folded(name) != "id" and name != "event_id"))
        )
        if is_whole and not is_kind and len(set(values)) == len(values):
            proposal.add("id_field", name, f"Every item has '{name}', and no two share a value.")
            return
    proposal.warnings.append(
        "No field plainly identifies an item. Set id_field if one does, to drop repeats."
    )


def _propose_time(proposal: Proposal, columns: Columns, found: Report, items: int) -> None:
    def holds_times(name: str) -> bool:
        return all(map(read_instant, columns[name]))

    endings = [name for name in columns if re.search(r"(_at|At|[tT]ime|[tT]imestamp|[dD]ate)$", name)]
    # A nested time usually belongs to something that the item refers to.
    candidates = [name for name in [*_named(columns, _TIMES), *endings] if "." not in name]
    if found.fields["time"].total() == items:
        candidates = [
            name for name, count in found.fields["time"].items() if count == items and name in columns
        ]
    if name := next(filter(holds_times, candidates), None):
        proposal.add("event_time_field", name, f"'{name}' reads as a time in every item.")
    elif found.fields["time"].total() < items:
        proposal.warnings.append(
            "No field holds a time in every item. An item without one takes its time of arrival."
        )


def _propose_severity(proposal: Proposal, columns: Columns) -> None:
    for name in _named(columns, _STATES):
        if severity_map := scales.failures_among(value for value in columns[name] if isinstance(value, str)):
            proposal.add("severity_field", name, f"'{name}' tells whether each item failed.")
            proposal.add("severity_map", severity_map, "These values of it are failures.")
            return


def _propose_labels(proposal: Proposal, columns: Columns, key: Label | None) -> None:
    usable = {name: values for name, values in columns.items() if _is_label(values)}
    entities = _named(usable, _ENTITIES)
    repeating = [
        name
        for name, values in usable.items()
        if all(isinstance(value, str) for value in values)
        and 1 < len(set(values)) <= min(20, len(values) // 3)
        and not read_instant(values[0])
    ]
    taken = [*proposal.options.values(), key and key.read_field]
    names = [
        name for name in dict.fromkeys([*entities, *_named(usable, _GROUPS), *repeating]) if name not in taken
    ]
    labels: list[dict[str, Any]] = [{"name": name, "field": name} for name in names[:MAX_PROPOSED_LABELS]]
    if not labels:
        return
    reason = "These have short values that items share, to filter and group by."
    if key is None and names[0] in entities:
        labels[0]["primary"] = True
        reason += f" '{names[0]}' names an entity, so it is the key."
    proposal.add("labels", labels, reason)


def _is_label(values: list[Any]) -> bool:
    present = [value for value in values if value not in (None, "", "-")]
    return len(present) * 2 > len(values) and all(
        isinstance(value, str | int) and len(str(value)) <= MAX_LABEL_CHARACTERS for value in present
    )


def _named(columns: Columns, wanted: str) -> list[str]:
    """The fields that go by one of these names: the shallowest first, then the best name."""
    ranks = {_folded(name): rank for rank, name in reversed(list(enumerate(wanted.split())))}
    found = {}
    for name in columns:
        rank = ranks.get(_folded(name), ranks.get(_folded(name.rpartition(".")[2])))
        if rank is not None:
            found[name] = (name.count("."), rank)
    return sorted(found, key=found.__getitem__)


def _folded(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _decoded(item: str) -> dict[str, Any]:
    try:
        document: dict[str, Any] = msgspec.json.Decoder(float_hook=str).decode(item)
    except msgspec.ValidationError:  # An integer with more digits than Python converts.
        return {}
    return document


def _leaves(document: dict[str, Any], prefix: str = "", depth: int = 1) -> Iterator[tuple[str, Any]]:
    for name, value in document.items():
        if not isinstance(value, dict):
            if 0 < len(prefix + name) <= MAX_LABEL_CHARACTERS:
                yield prefix + name, value
        elif depth < MAX_FIELD_DEPTH:
            yield from _leaves(value, f"{prefix}{name}.", depth + 1)
