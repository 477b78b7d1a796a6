"""Writes events to CSV files, which is how they get from Postgres to DuckDB."""

import csv
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

import msgspec

from spikeline.store.columnar.cache import Cache
from spikeline.store.columnar.encode import sampling_interval
from spikeline.store.columnar.inference import infer_layout
from spikeline.store.columnar.layout import Template
from spikeline.store.columnar.part import CSV_DELIMITER, CSV_QUOTE, OWN_COLUMNS, Part

# DuckDB works on 2,048 rows at once however large they are, but never on rows of two files.
FILE_BYTES = 4 << 20


class CsvFiles:
    """Takes rows of OWN_COLUMNS and a payload, with `after < seq <= last_seq`."""

    def __init__(self, cache: Cache, after: int, last_seq: int, *, is_rollup: bool = False) -> None:
        self._cache = cache
        self._is_rollup = is_rollup
        self._after, self._last_seq = after, last_seq
        self._chunks: list[bytes] = []
        self._size = 0
        self._parts: list[Part] = []

    def write(self, chunk: bytes) -> None:
        """A chunk holds whole rows."""
        self._chunks.append(bytes(chunk))
        self._size += len(chunk)
        if self._size >= FILE_BYTES:
            self._flush()

    def write_row(self, values: Sequence[object]) -> None:
        self.write((CSV_DELIMITER.join(map(_cell, values)) + "\n").encode())

    def finish(self) -> list[Part]:
        self._flush()
        return self._parts

    def _flush(self) -> None:
        if not self._chunks:
            return
        lines, longest = sum(chunk.count(b"\n") for chunk in self._chunks), max(map(len, self._chunks))
        with self._cache.drafting(".csv") as path, path.open("wb") as file:
            file.writelines(self._chunks)
        part = Part(
            path,
            self._after,
            self._last_seq,
            lines,
            self._size,
            longest_line=longest,
            is_rollup=self._is_rollup,
        )
        self._parts.append(self._cache.keep_while_used(part))
        self._chunks, self._size = [], 0


def described(part: Part) -> Part:
    """The same file, with the fields and statistics that encoding would find, so that it can serve any question.

    Raises `csv.Error` if a value is longer than 128 KiB.
    """
    with part.path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file, delimiter=CSV_DELIMITER, quotechar=CSV_QUOTE))
    columns = dict(zip([*OWN_COLUMNS, "raw"], zip(*rows, strict=True), strict=True))
    one_in = sampling_interval(len(rows), part.bytes)
    layout = msgspec.structs.replace(
        infer_layout([(payload, None) for payload in columns["raw"][::one_in]], is_whole=one_in == 1),
        template=Template(),
        text_column=None,
        id_columns=[],
        all_null=frozenset(name for name in ("previous", "total", "errors") if not any(columns[name])),
        all_have_text=all(columns["text"]),
        may_have_deletes="delete" in columns["op"],
    )
    times = list(map(datetime.fromisoformat, columns["time"]))
    return replace(part, events=len(rows), layout=layout, time_range=(min(times), max(times)))


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        value = value.astimezone(UTC).isoformat()
    return "" if value is None else CSV_QUOTE + f"{value}".replace(CSV_QUOTE, 2 * CSV_QUOTE) + CSV_QUOTE
