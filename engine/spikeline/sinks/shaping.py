"""Makes a table's rows from events."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, islice, repeat
from operator import itemgetter, or_
from typing import Any

import anyio.lowlevel
import msgspec
from msgspec import Raw

from spikeline.sinks.batch import Form, Stretch
from spikeline.sinks.destination import Destination
from spikeline.sinks.values import NULL, copy_fields
from spikeline.timeline.profile import Shape
from spikeline.writer.copy import Rows

# Small enough to stay in the processor's cache, and to keep the event loop answering.
CHUNK_EVENTS = 1024

Fields = dict[str, Raw]

_decode = msgspec.json.Decoder(list[Fields]).decode
_NO_KEY = "The sink has no key to delete by. Give the table a primary key, or name keys."
_SHARED = (
    "The source was truncated, and its rows cannot be told from those of the sink's other inputs. "
    "Delete them by hand, or give the table a source column."
)


@dataclass
class Shaper:
    """Shapes one batch of one source. An event begins with the three parts of an `Original`."""

    destination: Destination
    shape: Shape
    unmapped: Counter[str] = field(default_factory=Counter)

    async def stretches(self, events: Sequence[Sequence[Any]]) -> list[Stretch]:
        """One row for each event, in order."""
        pieces: list[tuple[Form, list[bytes]]] = []
        for start in range(0, len(events), CHUNK_EVENTS):
            for form, rows in self._by_form(events[start : start + CHUNK_EVENTS]):
                if not pieces or pieces[-1][0] != form:
                    pieces.append((form, []))
                pieces[-1][1].append(self._copy_text(form, rows))
            await anyio.lowlevel.checkpoint()
        joined = ((form, b"".join(texts)) for form, texts in pieces)
        return [Stretch(form, Rows(data, data.count(b"\n"))) for form, data in joined]

    def _by_form(self, events: Sequence[Sequence[Any]]) -> Iterator[tuple[Form, list[Fields]]]:
        try:
            payloads = rows = _objects(events, 1)
            if events[0][2] is not None:
                own = self._own_fields(events)
                rows = own if self.destination.template else list(map(or_, own, payloads))
        except RecursionError:
            if len(events) == 1:
                yield Form("refuse", reason="The payload is nested too deeply."), [{}]
            else:
                yield from chain.from_iterable(self._by_form([event]) for event in events)
            return
        signatures = zip(map(itemgetter(0), events), map(tuple, payloads), strict=True)
        forms: dict[object, tuple[Form, list[str]]] = {}
        counted, start = [], 0
        for signature, same in groupby(signatures):
            if signature not in forms:
                forms[signature] = (
                    self._form(signature[0], rows[start]),
                    self._unmapped(signature[1], rows[start]),
                )
            form, unmapped = forms[signature]
            count = len(list(same))
            for name in unmapped:
                self.unmapped[name] += count
            counted.append((form, count))
            start += count
        wider = self._widened({form for form, _ in forms.values()})
        remaining = iter(rows)
        for form, alike in groupby(counted, lambda pair: wider.get(pair[0], pair[0])):
            yield form, list(islice(remaining, sum(count for _, count in alike)))

    def _own_fields(self, events: Sequence[Sequence[Any]]) -> list[Fields]:
        own = _objects(events, 2)
        # A table's column that an event leaves out keeps its value, whatever it is called.
        if self.destination.template or not (taken := own[0].keys() & {c.name for c in self.shape.columns}):
            return own
        return [{name: value for name, value in fields.items() if name not in taken} for fields in own]

    def _form(self, op: str | None, row: Fields) -> Form:
        destination = self.destination
        if op == "truncate":
            if not destination.shared:
                return Form("truncate")
            told_apart = "source" in destination.types and "source" not in {
                c.name for c in self.shape.columns
            }
            return Form("truncate", ("source",)) if told_apart else Form("refuse", reason=_SHARED)
        if op == "delete":
            if not destination.keys:
                return Form("refuse", reason=_NO_KEY)
            if lacking := [key for key in destination.keys if key not in row]:
                return Form("refuse", reason=f"The delete lacks the key column '{lacking[0]}'.")
            return Form("delete", tuple(destination.keys))
        overrides = op == "update" and destination.on_conflict == "ignore"
        return Form("update" if overrides else "insert", tuple(filter(row.__contains__, destination.types)))

    def _unmapped(self, names: tuple[str, ...], row: Fields) -> list[str]:
        columns = self.destination.table.columns
        kept_whole = "payload" in columns and "payload" in row and "payload" not in names
        return (
            [] if kept_whole or self.destination.template else [name for name in names if name not in columns]
        )

    def _widened(self, forms: set[Form]) -> dict[Form, Form]:
        """Where no row is updated, a missing field with no default is a null, so more rows share a form."""
        destination = self.destination
        if len(forms) == 1 or (destination.keys and destination.on_conflict != "ignore"):
            return {}
        inserts = [form for form in forms if form.action == "insert"]
        given = {name for form in inserts for name in form.columns}
        nullable = {name for name in given if not destination.table.columns[name].has_default}
        return {
            form: replace(
                form, columns=tuple(n for n in destination.types if n in nullable or n in form.columns)
            )
            for form in inserts
        }

    def _copy_text(self, form: Form, rows: list[Fields]) -> bytes:
        if not form.columns:
            return b"\n" * len(rows)
        columns = [
            copy_fields(self.destination.type_of(name), list(map(dict.get, rows, repeat(name), repeat(NULL))))
            for name in form.columns
        ]
        return b"\n".join(map(b"\t".join, zip(*columns, strict=True))) + b"\n"


def _objects(events: Sequence[Sequence[Any]], part: int) -> list[Fields]:
    return _decode(f"[{','.join(map(itemgetter(part), events))}]")
