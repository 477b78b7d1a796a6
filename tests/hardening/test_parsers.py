"""What is written reads back, and anything else is refused with one of Spikeline's own errors.

Addresses, catalogs and the times within pushed items have their properties beside their other tests.
"""

import gzip
import json
import re
import struct
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone
from types import SimpleNamespace

import pytest
from google.protobuf.json_format import MessageToJson
from hypothesis import assume, given
from hypothesis import strategies as st
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from spikeline.core.errors import InvalidInput
from spikeline.core.replies import MAX_REPLY_CHARACTERS, decode_cursor, encode_cursor, fitted
from spikeline.core.times import format_instant, parse_duration, parse_instant
from spikeline.normalize.labels import Label
from spikeline.sources.connector import Context, Push
from spikeline.sources.intake.bodies import decompress
from spikeline.sources.otlp.encoding import JSON, PROTOBUF, SIGNALS
from spikeline.sources.postgres.framing import BinaryFraming, TextFraming
from spikeline.sources.postgres.replication import pgoutput
from spikeline.sources.postgres.replication.position import Position
from spikeline.sources.registry import connector_named
from spikeline.timeline.shown_events import Place

NOW = datetime(2027, 1, 1, tzinfo=UTC)
COPY_HEADER, COPY_TRAILER = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff"

any_text = st.text(st.characters(exclude_categories=()), max_size=12)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | any_text


def documents(names):
    """JSON that mostly has the names that a format looks for, with anything under them."""
    keys = st.sampled_from(names.split())
    return st.recursive(
        scalars | keys, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=5)
    )


@st.composite
def damaged(draw, originals):
    data = bytearray(draw(originals))
    for _ in range(draw(st.integers(0, 2))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 2))] = draw(st.binary(max_size=2))
    return bytes(data)


def as_body(document):
    return json.dumps(document).encode()


def read_or_refuse(connector, body, config=None, path="/ingest/hook", **headers):
    """The events of a push, each of which Postgres must be able to store and to read."""
    kind = connector_named(connector)
    reader = kind(kind.config_model.model_validate(config or {}), Context("hook", None, None))
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    try:
        events = list(reader.read(Push(body, headers, path, NOW)).events)
    except InvalidInput:
        return None
    for event in events:
        payload = json.loads(event.payload, parse_constant=pytest.fail)
        texts = [event.key, event.type, event.text, payload, json.loads(event.previous or "0")]
        assert isinstance(payload, dict) and event.time.astimezone(UTC) and len(event.key) <= 500
        assert not re.search(
            r"(?<!\\)(\\\\)*\\u0000", json.dumps(texts, ensure_ascii=False).encode().decode()
        )
    return events


@given(st.integers(0, 400), st.integers(0, 59), st.integers(1, 59))
def test_a_duration_is_the_sum_of_its_parts(days, minutes, seconds):
    span = timedelta(days=days, minutes=minutes, seconds=seconds)
    assert parse_duration(f"{days}d{minutes}m{seconds}s") == span
    assert parse_instant(f"{days} days {minutes} min {seconds} s ago", NOW) == NOW - span


@given(st.datetimes(datetime(2, 1, 1), datetime(9998, 1, 1)), st.integers(-1439, 1439))  # noqa: DTZ001
def test_an_instant_reads_back_from_any_zone(moment, offset):
    instant = moment.replace(tzinfo=timezone(timedelta(minutes=offset)))
    assert parse_instant(instant.isoformat(), NOW) == parse_instant(format_instant(instant), NOW) == instant


@given(st.text() | st.text("0123456789-:.+TZ smhdy", max_size=30))
def test_any_text_is_a_time_or_is_refused_with_examples(text):
    try:
        assert parse_instant(text, NOW).utcoffset() == timedelta(0)
    except ValueError as error:
        assert "such as" in str(error)


@given(
    st.builds(Place, st.datetimes(timezones=st.just(UTC)), st.integers(0, 2**63), st.integers(0)), st.data()
)
def test_a_cursor_reads_back_and_a_damaged_one_is_refused(place, data):
    cursor = encode_cursor(place)
    assert decode_cursor(cursor, Place) == place
    with suppress(InvalidInput):
        assert isinstance(
            decode_cursor(data.draw(damaged(st.just(cursor.encode()))).decode("latin-1"), Place), Place
        )


@given(st.lists(st.binary(), min_size=1, max_size=3), st.data())
def test_gzip_members_decompress_in_order_and_damage_is_refused(members, data):
    packed = b"".join(gzip.compress(member, mtime=0) for member in members)
    assert decompress(packed) == b"".join(members)
    with suppress(InvalidInput):
        assert b"".join(members).startswith(decompress(data.draw(damaged(st.just(packed)))))


@given(
    st.lists(st.dictionaries(st.text('ab"\\{}[],\n'), st.text('é"\\{}[],\n ') | st.integers()), min_size=2)
)
def test_an_array_and_lines_give_the_same_items(items):
    for body in (json.dumps(items, indent=1), "\n".join(map(json.dumps, items))):
        assert [json.loads(event.payload) for event in read_or_refuse("webhook", body.encode())] == items


@given(
    damaged(documents("id level message time op before after c u d log metric name payload").map(as_body)),
    st.sampled_from([{}, {"format": "changes"}, {"format": "vector"}, {"payload_key": "payload"}]),
    st.sampled_from(["", "", "push", "workflow_run"]),
)
def test_any_webhook_body_is_storable_or_refused(body, config, github_event):
    read_or_refuse(
        "webhook", body, {"id_field": "id", "key_field": "name", **config}, x_github_event=github_event
    )


@given(
    st.dictionaries(
        *[
            st.sampled_from(["status", "labels", "annotations", "startsAt", "endsAt"]),
            documents("firing resolved alertname severity summary"),
        ]
    )
)
def test_any_alert_is_storable_or_refused(alert):
    read_or_refuse("alertmanager", as_body({"alerts": [alert]}))


OTLP_NAMES = (
    "timeUnixNano startTimeUnixNano severityNumber body attributes key value stringValue intValue doubleValue "
    "bytesValue arrayValue kvlistValue values name status code traceId gauge sum histogram dataPoints asInt count"
)


@given(
    st.sampled_from(list(SIGNALS)),
    st.dictionaries(st.sampled_from(OTLP_NAMES.split()), documents(OTLP_NAMES), max_size=2),
)
def test_any_otlp_json_is_storable_or_refused(path, record):
    signal = SIGNALS[path].title()
    records = "logRecords" if signal == "Logs" else signal.lower()
    body = {f"resource{signal}": [{f"scope{signal}": [{records: [record]}]}]}
    read_or_refuse("otlp", as_body(body), path=path, content_type=JSON)


@given(
    st.text(),
    st.integers(-(2**63), 2**63 - 1),
    st.integers(0, 2**63 - 1),
    st.sampled_from(list(SIGNALS)),
    st.data(),
)
def test_both_otlp_encodings_agree_and_damaged_protobuf_is_refused(text, number, nanoseconds, path, data):
    request = ExportLogsServiceRequest()
    record = request.resource_logs.add().scope_logs.add().log_records.add(time_unix_nano=nanoseconds)
    record.body.string_value = text
    record.attributes.add(key="n").value.int_value = number
    [binary], [spelt] = (
        read_or_refuse("otlp", body, path="/v1/logs", content_type=media)
        for body, media in ((request.SerializeToString(), PROTOBUF), (MessageToJson(request).encode(), JSON))
    )
    assert (binary[:5], json.loads(binary.payload)) == (spelt[:5], json.loads(spelt.payload))
    read_or_refuse(
        "otlp", data.draw(damaged(st.just(request.SerializeToString()))), path=path, content_type=PROTOBUF
    )


cells = st.none() | st.binary(max_size=20) | st.sampled_from([COPY_TRAILER, b"\0\3\0\0\0\x10", b"\n"])
fingerprinted_rows = st.lists(st.tuples(st.integers(0, 2**64 - 1), st.tuples(cells, cells)), min_size=1)


def binary_row(*fields):
    values = (b"\xff" * 4 if field is None else len(field).to_bytes(4) + field for field in fields)
    return len(fields).to_bytes(2) + b"".join(values)


@given(fingerprinted_rows, st.data())
def test_binary_copy_loses_only_its_fingerprints_wherever_it_is_cut(rows, data):
    framing = BinaryFraming(2)
    marker = bytes.fromhex(re.search("[0-9a-f]{16}", framing.first_field("0"))[0])
    sent = [binary_row(marker + fingerprint.to_bytes(8), *fields) for fingerprint, fields in rows]
    cut = data.draw(st.integers(0, len(rows)))
    split = framing.split(COPY_HEADER + b"".join(sent[:cut]), is_last=False)
    split += framing.split(b"".join(sent[cut:]) + COPY_TRAILER, is_last=True)
    assert framing.fingerprints(split).tolist() == [fingerprint for fingerprint, _ in rows]
    assert (
        framing.join(split).data == COPY_HEADER + b"".join(binary_row(*row) for _, row in rows) + COPY_TRAILER
    )


@given(fingerprinted_rows)
def test_text_copy_loses_only_its_fingerprints(rows):
    framing, lines = TextFraming(), [f"{fields[0]!r}\t{fields[1]!r}\n".encode() for _, fields in rows]
    split = framing.split(
        b"".join(b"%016x\t%b" % (row[0], line) for row, line in zip(rows, lines, strict=True)), is_last=True
    )
    assert framing.fingerprints(split).tolist() == [fingerprint for fingerprint, _ in rows]
    assert framing.join(split).data == b"".join(lines)


@given(
    st.permutations(["id", "né", "c"]),
    st.lists(st.tuples(st.sampled_from("IUD"), st.tuples(cells, cells, cells))),
    st.integers(0, 5),
)
def test_pgoutput_gives_each_change_after_the_position_whatever_the_order_of_columns(order, changes, stored):
    names, oid = ["id", "né", "c"], (7).to_bytes(4)
    table = SimpleNamespace(oid=7, columns=dict.fromkeys(names))
    carried = [SimpleNamespace(name=name, type_oid=0, number=0) for name in names]
    layout = SimpleNamespace(
        carried=carried,
        plan=SimpleNamespace(keys=[], table=table),
        named=set(),
        has_old_rows=True,
        initial_texts={},
        names_among=lambda sent: {name: name for name in sent},
    )
    columns = b"".join(b"\0" + name.encode() + b"\0" + bytes(8) for name in order)
    messages = [b"B" + struct.pack(">QqI", 100, 0, 1), b"R" + oid + b"public\0t\0f\0\3" + columns]
    for kind, row in changes:
        values = [row[names.index(name)] for name in order]
        data = b"".join(b"n" if value is None else b"t" + len(value).to_bytes(4) + value for value in values)
        messages.append(kind.encode() + oid + (b"O" if kind == "D" else b"N") + b"\0\3" + data)

    decoder = pgoutput.Decoder(layout, Position("slot", [], [], lsn=100, ordinal=stored), batch_rows=3)
    decoded = [
        *decoder.decode([bytes(pgoutput.MESSAGE_START) + message for message in messages]),
        *decoder.rest(),
    ]

    assert [op[:1].upper().decode() for part in decoded for op in part.ops] == [
        kind for kind, _ in changes[stored:]
    ]
    assert [value for part in decoded for value in part.values] == [
        pgoutput.NULL if value is None else value for _, row in changes[stored:] for value in row
    ]


@given(
    st.lists(
        st.sampled_from([*"aé.-", r"\d+", r"\w", r"[\w-]+", "a*", "(a|é)", "^", "$"]), min_size=1, max_size=4
    ),
    st.text("aé1- ", max_size=8),
)
def test_a_labels_pattern_means_what_it_does_in_python(parts, text):
    pattern = "".join(parts)
    assert Label(name="a", pattern=pattern, replace="ü\\").value(text) == re.sub(
        pattern, lambda _: "ü\\", text
    )


@given(
    documents("a b c"), st.sampled_from(["x" * 50_000, [0] * 30_000, dict.fromkeys(map(str, range(9000)))])
)
def test_any_reply_is_made_to_fit(document, huge):
    assume("\\ud" not in json.dumps(document))
    reply = fitted({"source": {"name": "a", "config": [document, huge], "huge": huge}, "next_cursor": "abc"})
    assert len(json.dumps(reply)) <= MAX_REPLY_CHARACTERS
    assert (reply["source"]["name"], reply["next_cursor"], "cut" in reply) == ("a", "abc", True)
