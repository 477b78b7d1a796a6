"""A file's bytes, whether it is plain or compressed."""

import os
from contextlib import ExitStack
from io import BufferedIOBase, BufferedReader
from typing import Self

from xxhash import xxh3_64_intdigest

from spikeline.core.errors import InvalidInput
from spikeline.sources.decode.parquet import MAGIC as PARQUET_MAGIC
from spikeline.sources.decode.stream import DAMAGE, decompressing
from spikeline.sources.decode.text import HEAD_BYTES
from spikeline.sources.file.listing import ListedFile, file_id

WINDOW_BYTES = 4096
"""A checksum covers this many bytes before its offset."""
_BLOCK_BYTES = 1 << 20


def chained(digest: int, data: memoryview) -> int:
    """Extends a digest by the data's whole windows. Unlike a running hash's state, it can be stored and taken up."""
    for end in range(WINDOW_BYTES, len(data) + 1, WINDOW_BYTES):
        digest = xxh3_64_intdigest(data[end - WINDOW_BYTES : end], digest)
    return digest


class Content:
    """Of a file as it was listed: a plain one ends at that size, and one that was replaced is not found.

    A plain file is opened for each read, since on Windows an open file cannot be rotated. Offsets count from the first
    byte that is not NUL. NULs come first when a writer keeps its own offset across a truncation.
    """

    def __init__(self, file: ListedFile, likely_nuls: int = 0) -> None:
        self.file = file
        self.is_cut_short = False
        """Whether a read has met the end of a compressed file that is not complete."""
        self._stack = ExitStack()
        self._checksums: dict[int, int | None] = {}
        self._digests: dict[int, int] = {}
        self._recent = (0, b"")
        with ExitStack() as stack:
            self._raw = stack.enter_context(self._open())
            self._stream = decompressing(self._raw)
            self.nuls = self._count_nuls(likely_nuls)
            self.head = self._read(self.nuls, HEAD_BYTES)
            if self._stream:
                self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def is_compressed(self) -> bool:
        return self._stream is not None

    @property
    def is_parquet(self) -> bool:
        return self.head.startswith(PARQUET_MAGIC) and b"\0" in self.head and not self.is_compressed

    def read(self, offset: int, size: int) -> bytes:
        if offset + size <= len(self.head) or len(self.head) < HEAD_BYTES:
            return self.head[offset : offset + size]
        return self._read(self.nuls + offset, size)

    def checksum(self, offset: int) -> int | None:
        """None if the content ends before the offset."""
        if offset not in self._checksums:
            size = min(offset, WINDOW_BYTES)
            window = self.read(offset - size, size)
            self._checksums[offset] = xxh3_64_intdigest(window) if len(window) == size else None
        return self._checksums[offset]

    def digest(self, offset: int) -> int:
        """Of all whole windows before the offset."""
        if offset not in self._digests:
            digest = 0
            for start in range(0, offset, _BLOCK_BYTES):
                digest = chained(digest, memoryview(self.read(start, min(_BLOCK_BYTES, offset - start))))
            self._digests[offset] = digest
        return self._digests[offset]

    def length(self) -> int:
        """A compressed file is read to its end for this."""
        return self._stream.seek(0, 2) - self.nuls if self._stream else self.file.size - self.nuls

    def bytes_left(self, offset: int) -> int:
        """On disk, once the content has been read up to the offset."""
        return max(0, self.file.size - (self._raw.tell() if self._stream else self.nuls + offset))

    def _open(self) -> BufferedReader:
        opened = self.file.path.open("rb")
        if file_id(os.fstat(opened.fileno()), self.file.path) != self.file.id:
            opened.close()
            raise FileNotFoundError(self.file.path)
        return opened

    def _count_nuls(self, likely: int) -> int:
        if self._read(0, 1) != b"\0":
            return 0
        count = likely if likely and self._read(likely - 1, 1) == b"\0" else 0
        while (block := self._read(count, _BLOCK_BYTES)).startswith(b"\0"):
            count += len(block) - len(block.lstrip(b"\0"))
        return count

    def _read(self, start: int, size: int) -> bytes:
        if self._stream:
            return self._decompress(self._stream, start, size)
        with self._open() as file:
            file.seek(start)
            return file.read(max(0, min(size, self.file.size - start)))

    def _decompress(self, stream: BufferedIOBase, start: int, size: int) -> bytes:
        # Going back starts the decompression again, so what two reads have in common is kept.
        recent_start, recent = self._recent
        is_near = recent_start <= start <= recent_start + len(recent)
        data = bytearray(recent[start - recent_start :] if is_near else b"")
        try:
            stream.seek(start + len(data))
            while len(data) < size and (piece := stream.read1(size - len(data))):
                data += piece
        except EOFError:
            self.is_cut_short = True
        except DAMAGE as error:
            raise InvalidInput(f"Its compressed data is damaged ({error}).") from None
        self._recent = (start, bytes(data))
        return self._recent[1][:size]
