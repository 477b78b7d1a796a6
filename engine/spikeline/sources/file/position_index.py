"""Finds positions by their first checksums, so that a new file is not compared with each that has the same header."""

from collections.abc import Iterator, Mapping
from itertools import islice

from spikeline.sources.file.content import Content

DEPTH = 3
_END = 0

_Start = tuple[tuple[int, int], ...]
"""Offsets with their checksums."""


class PositionIndex:
    def __init__(self) -> None:
        self._starts: dict[str, _Start] = {}
        self._names: dict[_Start, dict[int, set[str]]] = {}
        """The positions that have a start, by the offset of their next checksum."""

    def put(self, name: str, checksums: Mapping[int, int]) -> None:
        self.remove(name)
        self._starts[name] = tuple(islice(checksums.items(), DEPTH))
        for start, offset in _steps(self._starts[name]):
            self._names.setdefault(start, {}).setdefault(offset, set()).add(name)

    def remove(self, name: str) -> None:
        for start, offset in _steps(self._starts.pop(name)) if name in self._starts else ():
            by_offset = self._names[start]
            by_offset[offset].remove(name)
            if not by_offset[offset]:
                del by_offset[offset]
            if not by_offset:
                del self._names[start]

    def find(self, content: Content, start: _Start = ()) -> Iterator[str]:
        """Those whose first checksums the content has, as far as it goes."""
        for offset, names in self._names.get(start, {}).items():
            if offset != _END and (checksum := content.checksum(offset)) is not None:
                yield from self.find(content, (*start, (offset, checksum)))
            elif start:
                yield from names


def _steps(start: _Start) -> Iterator[tuple[_Start, int]]:
    for depth, (offset, _) in enumerate([*start, (_END, 0)]):
        yield start[:depth], offset
