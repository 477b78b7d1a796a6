"""Keeps a digest of each line that is read, and leaves out the old records of a file that was written again."""

from array import array
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from datetime import UTC
from itertools import pairwise

from spikeline.core.errors import InvalidInput
from spikeline.core.times import now
from spikeline.sources.chunk_shaping import ChunkShaper
from spikeline.sources.decode.chunk import FRAGMENT_WAIT, LINE_WAIT, TRACE_WAIT, Chunk, one_line_each
from spikeline.sources.decode.text import TextDecoder
from spikeline.sources.file.content import Content
from spikeline.sources.file.decoding import Piece, parquet_chunks_up_to, pieces
from spikeline.sources.file.listing import ListedFile, name_before_rotation
from spikeline.sources.file.matching import Match
from spikeline.sources.file.positions import Position, Positions
from spikeline.sources.file.states import FileState, clock
from spikeline.sources.file.versions import Comparison, Digests, Overlap, Spans, digests_of, repeats_itself

PAGE_LINES = 1 << 17
TIMED_RECORDS = 100
"""How many shared records are asked for their times."""

ReadDigests = Callable[[str, range], bytes]
"""Gives the stored runs of a position that begin among the lines."""


class NotYet(Exception):
    """The file is left for the next pass."""


class Rewrites:
    def __init__(self, positions: Positions, shaper: ChunkShaper, read_digests: ReadDigests) -> None:
        self._positions, self._shaper, self._read_digests = positions, shaper, read_digests
        self._uncommitted: set[str] = set()
        """The positions that have got digests in this pass."""
        self._comparison: tuple[str, Comparison] | None = None
        """Only one is kept, with its position's name. Any other is made again from the store."""
        self._matched_at: dict[str, float] = {}
        """When each position that is being compared first reached its file's end after its last old record."""

    def begin_pass(self) -> None:
        self._uncommitted.clear()
        self._matched_at = {name: at for name, at in self._matched_at.items() if self._positions.named(name)}

    def choose_start(
        self, content: Content, decoder: TextDecoder | None, state: FileState, found: Match, fresh: Position
    ) -> Position:
        """For content that continues nothing: the position to which it has returned, or else `fresh`.

        That gets a base if the content is a new version of its path's last. Parquet has no decoder.
        """
        earlier = found.edited or self._positions.latest_at(content.file)
        fresh.base, fresh.is_comparing = "", False
        if not earlier:
            return fresh
        fresh.zone = earlier.zone
        is_table = not decoder or decoder.is_table
        has_lines = bool(decoder and not decoder.is_document)
        was_rotated = _was_rotated(earlier, content.file)
        is_export = is_table and not (has_lines and (was_rotated or self._is_growing_log(earlier)))
        # An export that had only some of the rows must not make the others look new.
        if is_export and not earlier.new_lines and (base := self._positions.named(earlier.base)):
            earlier = base if base.lines else earlier
        is_version = is_export or bool(found.edited)
        if found.returned or not is_version:
            chunk, overlap = self._overlap(content, decoder, earlier)
            has_begun_anew = not is_table and (was_rotated or state.was_emptied)
            is_version = (
                is_version
                or self._has_times(chunk.only(overlap.records))
                or (not has_begun_anew and overlap.looks_like_an_edit())
            )
            # Beside rows that stayed, or with ids, one that is back to an older version is a change.
            may_be_copy = not self._shaper.has_ids and not (is_version and overlap.records)
            if (
                found.returned
                and may_be_copy
                and (len(chunk.items) > 1 if is_export else self._has_times(chunk))
            ):
                return found.returned
            if decoder and has_lines and not (is_version or is_table or has_begun_anew):
                is_version = self._has_old_records_further_on(content, decoder, earlier)
            if overlap.records and not is_version:
                _wait_for_writer(state)
        if is_version and earlier.lines:
            fresh.base, fresh.is_comparing = earlier.name, True
        return fresh

    def new_records(
        self, position: Position, digests: "array[int]", spans: Spans, *, is_table: bool
    ) -> list[int] | None:
        """Takes the position's next lines. Returns the places of their new records, or None if all are new."""
        new = None
        if position.is_comparing:
            comparison = self._comparison_for(position, is_table)
            new = comparison.new_records(digests, spans)
            position.new_lines, position.base_lines_reached = comparison.new_lines, comparison.lines_reached
            if len(new) < len(spans):
                self._matched_at.pop(position.name, None)
        elif position.base:
            position.new_lines += len(digests)
        position.lines = self.add(position, position.lines, digests)
        return new

    def add(self, position: Position, first_line: int, digests: "array[int]") -> int:
        """Returns the number of the next line."""
        self._positions.add_digests(position, first_line, digests.tobytes())
        self._uncommitted.add(position.name)
        return first_line + len(digests)

    def end_after_pause(self, position: Position, pause: float, *, is_table: bool) -> None:
        """What is written after a pause is appended, and no longer a part of the new version."""
        if position.offset and pause >= _patience(is_table):
            self._end(position)

    def end_if_complete(self, position: Position, *, is_table: bool) -> bool:
        """Call it at the file's end. It ends when a log has reached its old end, or no old record has come lately."""
        if not (position.is_comparing and position.offset):
            return False
        name, comparison = self._comparison or ("", None)
        has_reached_end = name == position.name and comparison and not (comparison.lines_left or is_table)
        waited = clock() - self._matched_at.setdefault(position.name, clock())
        if has_reached_end or waited >= _patience(is_table):
            self._end(position)
        return not position.is_comparing

    def _end(self, position: Position) -> None:
        position.is_comparing = False
        self._matched_at.pop(position.name, None)
        if self._comparison and self._comparison[0] == position.name:
            self._comparison = None

    def _is_growing_log(self, table: Position) -> bool:
        return table.has_grown and repeats_itself(next(self._stored(table), ()))

    def _overlap(
        self, content: Content, decoder: TextDecoder | None, earlier: Position
    ) -> tuple[Chunk, Overlap]:
        """The content's first records, and what they have in common with the earlier version."""
        if decoder:
            piece = next(pieces(content, decoder, 0, FRAGMENT_WAIT))
            chunk = piece.chunk
        else:
            with closing(parquet_chunks_up_to(content.file, 1)) as chunks:
                chunk = next(chunks, Chunk())
        if decoder and not decoder.is_document:
            digests, spans = _digests_in(piece, decoder, 0), chunk.spans
        else:
            digests = digests_of(event.payload.encode() for event in self._shaper.events(chunk, now(), UTC))
            spans = one_line_each(0, len(digests))
        return chunk, Overlap(digests, spans, self._stored(earlier))

    def _has_old_records_further_on(self, content: Content, decoder: TextDecoder, earlier: Position) -> bool:
        """Whether a log is the earlier one with more than a chunk put in front."""
        first_lines = set(next(self._stored(earlier), ()))
        with suppress(InvalidInput):  # Reading reports it, after the records before it.
            for before, piece in pairwise(pieces(content, decoder, 0, FRAGMENT_WAIT)):
                if not first_lines.isdisjoint(digests := _digests_in(piece, decoder, before.end)):
                    overlap = Overlap(digests, piece.chunk.spans, self._stored(earlier))
                    if self._has_times(piece.chunk.only(overlap.records)) or overlap.looks_like_an_edit():
                        return True
        return False

    def _has_times(self, chunk: Chunk) -> bool:
        """Whether the records have two times of their own. A log that begins anew can repeat only its last."""
        untimed = set(chunk.untimed)
        timed = [place for place in range(len(chunk.items)) if place not in untimed]
        sample = chunk.only(sorted({*timed[:: len(timed) // TIMED_RECORDS + 1], *timed[-1:]}))
        arrival = now()
        events = self._shaper.events(replace(sample, untimed=[]), arrival, arrival.tzinfo)
        return len({event.time for event in events} - {arrival}) > 1

    def _comparison_for(self, position: Position, is_table: bool) -> Comparison:
        name, comparison = self._comparison or ("", None)
        if not comparison or (name, comparison.lines) != (position.name, position.lines):
            base, self._comparison = self._positions.named(position.base), None
            comparison = Comparison(self._known(base, is_table) if base else [], is_table=is_table)
            for digests in self._stored(position):
                comparison.new_records(digests, [])
            self._comparison = (position.name, comparison)
        return comparison

    def _known(self, position: Position, is_table: bool) -> Iterator[Digests]:
        """Its lines, and those that it did not get to if it is an export that broke off. Ids make those needless."""
        yield from self._stored(position)
        if is_table and not self._shaper.has_ids and (base := self._positions.unreached_base(position)):
            skipped = position.base_lines_reached
            for run in self._stored(base):
                yield run[skipped:]
                skipped = max(0, skipped - len(run))

    def _stored(self, position: Position) -> Iterator[Digests]:
        if position.name in self._uncommitted:
            raise NotYet
        for start in range(0, position.lines, PAGE_LINES):
            yield array("q", self._read_digests(position.name, range(start, start + PAGE_LINES)))


def _digests_in(piece: Piece, decoder: TextDecoder, offset: int) -> Digests:
    first = max(offset, decoder.start) - piece.start
    return digests_of(decoder.lines_of(piece.data[first : piece.end - piece.start]))


def _was_rotated(position: Position, file: ListedFile) -> bool:
    """Whether what the file's path held is now under a name such as `app.log.1`."""
    return any(
        version and path != file.path_text and name_before_rotation(path) == file.path_text
        for path, version in position.paths.items()
    )


def _patience(is_table: bool) -> float:
    """An export may wait for its query."""
    return FRAGMENT_WAIT if is_table else TRACE_WAIT


def _wait_for_writer(state: FileState) -> None:
    """An edit that is still being saved looks like a log that begins as the last one did."""
    if state.in_doubt_since is None:
        state.in_doubt_since = clock()
    if state.quiet < LINE_WAIT and clock() - state.in_doubt_since < TRACE_WAIT:
        raise NotYet
