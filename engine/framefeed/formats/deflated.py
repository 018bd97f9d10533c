"""Random access to a deflated member of a zip archive."""

import zlib
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from framefeed.base.dtypes import Array
from framefeed.base.errors import DataError
from framefeed.formats import cache
from framefeed.read.stores import File

MOST_EXPANSION = 1040
"""No deflate stream grows more than this."""
_BLOCK_BYTES = 1 << 20
_INPUT_BYTES = 1 << 14
_MOST_BOOKMARKS = 1024  # Each holds about 50 KB of zlib's state.


class _Bookmark(NamedTuple):
    """A point from which decoding can go on."""

    block: int
    position: int
    inflater: Any
    checksum: int


class Deflated:
    """A deflate stream with random access: decoding resumes from the nearest bookmark."""

    def __init__(self, file: File, name: str, start: int, size: int, checksum: int) -> None:
        self.file, self._name, self._size, self._checksum = file, name, size, checksum
        self._start = start
        # A member decoded in one piece has its checksum verified before any of it is used.
        self._block_bytes = size if size <= cache.BLOCK_BYTES else _BLOCK_BYTES
        self._spacing = size // (self._block_bytes * _MOST_BOOKMARKS) + 1
        self._latest = _Bookmark(0, start, zlib.decompressobj(-zlib.MAX_WBITS), 0)
        self._bookmarks = {0: self._latest}

    def __reduce__(self) -> tuple[Any, ...]:
        return Deflated, (self.file, self._name, self._start, self._size, self._checksum)

    def read_into(self, offset: int, memory: memoryview) -> None:
        out, done = np.frombuffer(memory, np.uint8), 0
        while done < len(out):
            number, skip = divmod(offset + done, self._block_bytes)
            # The checksum tells a rewrite within one tick of the file system's clock.
            key = self.file, self._start, self._checksum, number
            block = cache.kept(key, partial(self._decode, number))
            part = block[skip : skip + len(out) - done]
            out[done : done + len(part)] = part
            done += len(part)

    def _decode(self, number: int) -> Array:
        mark = self._bookmarks[min(number // self._spacing, len(self._bookmarks) - 1)]
        if mark.block < (latest := self._latest).block <= number:
            mark = latest
        with self.file.open() as stream:
            while mark.block <= number:
                data, mark = self._next(stream, mark)
                if mark.block % self._spacing == 0:
                    self._bookmarks.setdefault(mark.block // self._spacing, mark)
        self._latest = mark
        return np.frombuffer(data, np.uint8)

    def _next(self, stream: BinaryIO, mark: _Bookmark) -> tuple[bytearray, _Bookmark]:
        """The block at a bookmark, and the bookmark after it."""
        left = self._size - mark.block * self._block_bytes
        wanted, data, inflater = min(left, self._block_bytes), bytearray(), mark.inflater.copy()
        stream.seek(mark.position)
        problem = None
        try:
            while len(data) < wanted and not problem:
                compressed = inflater.unconsumed_tail or stream.read(_INPUT_BYTES)
                piece = inflater.decompress(compressed, wanted - len(data))
                data += piece
                if not piece and (inflater.eof or not compressed):
                    problem = "it ends early"
        except zlib.error as error:
            problem = str(error)
        checksum = zlib.crc32(data, mark.checksum)
        if not problem and wanted == left and checksum != self._checksum:
            problem = "its checksum does not match"
        self.file.confirm_stream()
        if problem:
            raise DataError(f"{self._name} is damaged: {problem}.")
        return data, _Bookmark(mark.block + 1, stream.tell(), inflater, checksum)
