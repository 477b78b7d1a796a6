"""Kinds of entity, so that tenant 11 and order 11 are never taken for one thing.

A name's kind comes from the first of these that applies:

1. its label's `entity`;
2. the table that its foreign key points to: `orders.buyer` -> `users.id` is a `user`;
3. its own table, if it is the primary key: `tenants.id` is a `tenant`;
4. its spelling: `tenant_id`, `tenantId`, `tenant.id` and `tenant` are all a `tenant`.

Foreign keys also teach synonyms. If `customer_id` always points to `users`, a log's `customer_id` is a `user`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

from spikeline.normalize.labels import Label
from spikeline.timeline.profile import Stream

WHOLE_NUMBER = "-?[0-9]+"

_WORD = re.compile(r"[A-Z]+(?![a-z])[0-9]*|[A-Z]?[^\W_A-Z]+")
_ID_WORDS = {"id", "ids", "uuid", "guid", "pk", "fk"}
_NAMING_WORDS = _ID_WORDS | {"key", "name", "number", "no", "code", "slug"}
_IRREGULAR_PLURALS = {"people": "person", "children": "child", "movies": "movie", "caches": "cache"}
_PLURAL_ENDINGS = (("ies$", "y"), ("(ss|x|ch|sh|stat[u]s|bus|alias)es$", r"\1"), ("(?<![sui])s$", ""))


def identifies_itself(key: str) -> bool:
    """A name or a UUID means one thing in every source. A whole number does only within its kind."""
    return not re.fullmatch(WHOLE_NUMBER, key)


def kind_of_name(name: str) -> str | None:
    """The kind that a name's spelling suggests. None for a bare `id` or the like."""
    for part in reversed(name.split(".")):
        words = _words(part)
        while words and words[-1] in _NAMING_WORDS:
            words.pop()
        if words and words[0] in _ID_WORDS:
            words.pop(0)
        if words:
            return "_".join([*words[:-1], _singular(words[-1])])
    return None


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _singular(word: str) -> str:
    for ending, replacement in _PLURAL_ENDINGS:
        if re.search(ending, word):
            return _IRREGULAR_PLURALS.get(word) or re.sub(ending, replacement, word) or word
    return _IRREGULAR_PLURALS.get(word, word)


def _is_spelt_as_id(name: str) -> bool:
    words = _words(name)
    return len(words) > 1 and not _ID_WORDS.isdisjoint((words[0], words[-1]))


def _kind_of_row(table: str, key_column: str) -> str:
    """`app_users.user_id` is a `user`, while `app_users.id` and `app_users.email` are an `app_user`."""
    spelt = kind_of_name(key_column) if _is_spelt_as_id(key_column) else None
    return spelt or kind_of_name(table.replace(".", "_")) or table


class Entities:
    """The kinds that these sources speak of."""

    def __init__(self, streams: Iterable[Stream]) -> None:
        self._streams = list(streams)
        meanings: dict[str | None, set[str]] = defaultdict(set)
        for stream in self._streams:
            shape = stream.profile.shape
            for column, kind in _foreign_kinds(stream).items():
                meanings[kind_of_name(column)].add(kind)
            if shape.table and len(shape.keys) == 1:
                meanings[kind_of_name(shape.table)].add(_kind_of_row(shape.table, shape.keys[0]))
        self._synonyms = {
            word: next(iter(kinds)) for word, kinds in meanings.items() if word and len(kinds) == 1
        }

    def named(self, name: str) -> str | None:
        """The kind that a word means here, such as `user` for `Customers`."""
        kind = kind_of_name(name)
        return self._synonyms.get(kind or "", kind)

    def of_key(self, stream: Stream) -> str | None:
        """What the source's keys name. None if it has no primary label."""
        primary = stream.profile.primary
        return self._of_label(stream, primary) if primary else None

    def of_row(self, stream: Stream) -> str | None:
        keys = stream.profile.shape.keys
        return self._of_field(stream, keys[0]) if len(keys) == 1 else None

    def of(self, stream: Stream, name: str) -> str | None:
        """The kind of a label or field. None if nothing suggests that it identifies anything."""
        labels = stream.profile.labels
        label = next((each for each in labels if each.name == name), None)
        label = label or next((each for each in labels if each.read_field == name and each.entity), None)
        if label and (label.entity or label.primary or _is_spelt_as_id(label.name)):
            return self._of_label(stream, label)
        if label and label.read_field:
            name = label.read_field
        return self._of_field(stream, name) or (self.named(name) if _is_spelt_as_id(name) else None)

    def references(self, stream: Stream, fields: Iterable[str] = ()) -> dict[str, str]:
        """The kind of each label, column and given field that names an entity."""
        profile = stream.profile
        names = [
            *(label.name for label in profile.labels),
            *(column.name for column in profile.shape.columns),
        ]
        kinds = {name: self.of(stream, name) for name in [*names, *profile.shape.keys, *fields]}
        return {name: kind for name, kind in kinds.items() if kind}

    def _of_label(self, stream: Stream, label: Label) -> str:
        field = label.read_field or ""
        return (
            self.named(label.entity or "")
            or _foreign_kinds(stream).get(field)
            or (self._of_field(stream, field) if label.name == field or stream.profile.shape.table else None)
            or self.named(label.name)
            or self.named(field)
            or _kind_of_row(stream.profile.shape.table or stream.name, field)
        )

    def _of_field(self, stream: Stream, field: str) -> str | None:
        """The kind that the source's foreign keys or primary key give the field."""
        shape = stream.profile.shape
        if kind := _foreign_kinds(stream).get(field):
            return kind
        return self.named(_kind_of_row(shape.table or stream.name, field)) if shape.keys == [field] else None


def _foreign_kinds(stream: Stream) -> dict[str, str]:
    """The kind of each column that is a foreign key by itself."""
    return {
        key.columns[0]: _kind_of_row(key.target_table, key.target_columns[0])
        for key in stream.profile.shape.foreign_keys
        if len(key.columns) == 1
    }
