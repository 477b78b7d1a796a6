"""The decoder and the router, on generated streams whose values imitate the protocol's own bytes."""

import struct
from contextlib import suppress

from hypothesis import example, given, settings
from hypothesis import strategies as st

from spikeline.sources.postgres.catalog import Table, TableColumn
from spikeline.sources.postgres.plan import Plan
from spikeline.sources.postgres.replication.change_block import as_csv
from spikeline.sources.postgres.replication.layout import LeafTable, TableLayout
from spikeline.sources.postgres.replication.pgoutput import ABSENT, NULL, Decoder, UnreadableMessage
from spikeline.sources.postgres.replication.position import Position
from spikeline.sources.postgres.replication.routing import Router
from spikeline.sources.postgres.replication.slot import MESSAGE_START

NAMES = ("id", "t", "né")
OIDS = (0x74000000, 0x74)  # Each holds the byte that marks a text value.
LENGTHS = (0, 1, 0x74, 0x6E, 255, 256, 0x7400)

texts = st.one_of(
    st.text("tnuNKOé\t\\", max_size=4).map(str.encode), st.sampled_from([b"t" * size for size in LENGTHS])
)
rows = st.tuples(texts, *[st.one_of(texts, st.just(NULL))] * 2)
changes = st.tuples(
    st.sampled_from(OIDS), st.sampled_from(["I", "U", "U toasted", "U full", "D", "D key", "T"]), rows
)
streams = st.lists(st.lists(changes, min_size=1, max_size=4), max_size=4)


def layout_of(oid, identity="f"):
    columns = [
        TableColumn(name, "text", "text", "text", "S", False, True, True, False, None, "") for name in NAMES
    ]
    table = Table(oid, "", "", "", "table", 0, {c.name: c for c in columns}, False, [], True, "UTC", "", True)
    part = LeafTable(oid, "", "", "r", True, identity, [], 1, "", False, False)
    return TableLayout(Plan(table, columns, columns[:1], None, None), [part], {}, {}, (0, 0))


KEYS_ONLY = layout_of(OIDS[0], "d")


def tuple_of(marker, row):
    spelt = (
        {NULL: b"n", ABSENT: b"u"}.get(value, b"t" + struct.pack(">I", len(value)) + value) for value in row
    )
    return marker + struct.pack(">H", len(row)) + b"".join(spelt)


def encoded(stream):
    """The messages, and each table's changes as (commit position, op, row)."""
    messages, expected, described = [], {oid: [] for oid in OIDS}, set()
    for lsn, transaction in enumerate(stream, 1):
        messages.append(b"B" + struct.pack(">QqI", lsn, lsn * 999_999, lsn))
        for oid, kind, row in transaction:
            table, toasted = struct.pack(">I", oid), (*row[:2], ABSENT)
            if oid not in described:
                described.add(oid)
                columns = b"".join(b"\0" + name.encode() + b"\0" + bytes(8) for name in NAMES)
                messages.append(b"R" + table + b"public\0orders\0f" + struct.pack(">H", len(NAMES)) + columns)
            message, results = {
                "I": (table + tuple_of(b"N", row), [(b"insert", row)]),
                "U": (table + tuple_of(b"N", row), [(b"update", row)]),
                "U toasted": (table + tuple_of(b"N", toasted), [(b"update", toasted)]),
                "U full": (
                    table + tuple_of(b"O", row) + tuple_of(b"N", toasted),
                    [(b"before", row), (b"update", row)],
                ),
                "D": (table + tuple_of(b"O", row), [(b"delete", row)]),
                "D key": (
                    table + tuple_of(b"K", (row[0], NULL, NULL)),
                    [(b"delete", (row[0], ABSENT, ABSENT))],
                ),
                "T": (struct.pack(">IB", 1, 0) + table, [(b"truncate", ())]),
            }[kind]
            messages.append(kind[0].encode() + message)
            expected[oid] += [(lsn, *result) for result in results]
    return [bytes(MESSAGE_START) + message for message in messages], expected


@settings(max_examples=100)
@given(streams, st.integers(1, 5), st.integers(0, 3), st.booleans())
@example([[(OIDS[0], "I", (b"tn", NULL, b"n")), (OIDS[0], "U", (b"t" * 0x01007400, b"", b"t"))]], 1, 0, True)
def test_each_table_gets_its_unstored_changes_however_the_stream_is_cut(
    stream, piece, stored_up_to, is_shared
):
    """A slot of its own has other tables' changes too, if someone adds them to its publication."""
    messages, expected = encoded(stream)
    router = Router(dict.fromkeys(OIDS, stored_up_to))
    position = Position("slot", [], ["id"], lsn=stored_up_to)
    decoders = {oid: Decoder(layout_of(oid), position, 2) for oid in OIDS}
    found = {oid: [] for oid in OIDS}
    for start in range(0, len(messages), piece):
        some = messages[start : start + piece]
        for oid, own in (router.route(some) if is_shared else dict.fromkeys(OIDS, some)).items():
            for batch in [*decoders[oid].decode(own), *decoders[oid].rest()]:
                unread_csv = as_csv(batch, KEYS_ONLY)
                batch.read_all()
                assert unread_csv == as_csv(batch, KEYS_ONLY)
                found[oid] += [(op, tuple(batch.values[3 * n : 3 * n + 3])) for n, op in enumerate(batch.ops)]
                assert batch.partial == [
                    n for n in range(len(batch.ops)) if ABSENT in batch.values[3 * n : 3 * n + 3]
                ]
                found[oid] += [(b"truncate", ())] if batch.truncated_at else []
    assert found == {
        oid: [(op, row) for lsn, op, row in own if lsn >= stored_up_to] for oid, own in expected.items()
    }


damage = st.tuples(st.integers(0, 20), st.integers(0, 40), st.integers(0, 50), st.binary(max_size=4))


@settings(max_examples=100)
@given(streams.filter(bool), st.lists(damage, min_size=1, max_size=3), st.booleans())
@example([[(OIDS[0], "I", (b"", NULL, NULL))]], [(1, 0, 1, b"Y")], False)  # No Relation.
@example([[(OIDS[0], "I", (b"", b"", b""))]], [(0, 0, 1, b"Y")], False)  # No Begin.
def test_a_damaged_stream_gives_whole_rows_or_a_clear_error(stream, damages, is_shared):
    messages, _ = encoded(stream)
    for number, start, length, replacement in damages:
        message, start = messages[number % len(messages)], MESSAGE_START + start
        messages[number % len(messages)] = message[:start] + replacement + message[start + length :]
    decoder = Decoder(layout_of(OIDS[0]), Position("slot", [], ["id"]), 2)
    with suppress(UnreadableMessage):
        own = Router(dict.fromkeys(OIDS, 0)).route(messages)[OIDS[0]] if is_shared else messages
        for batch in [*decoder.decode(own[:2]), *decoder.decode(own[2:]), *decoder.rest()]:
            as_csv(batch, KEYS_ONLY)
            batch.read_all()
            assert len(batch.values) == len(NAMES) * len(batch.ops) == len(NAMES) * len(batch.times)
            assert all(batch.times)
