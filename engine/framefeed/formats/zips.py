"""Members of zip archives, for npz and Zarr: where they lie, and random access to deflated ones.

`zipfile` reads the directory. Its streams are not used for values, since they cannot be read by
extent, and a seek backwards in a deflated one starts again from the first byte.
"""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO, NamedTuple
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipInfo

import cachetools.func
import numpy as np

from framefeed.base.dtypes import Array
from framefeed.base.errors import DataError, printable
from framefeed.base.locks import lock_for
from framefeed.formats import block_cache
from framefeed.formats.arrays import EncodedStorage, damage_reported
from framefeed.storage.file import File

MOST_EXPANSION = 1040
"""No deflate stream grows by more than this factor when it is inflated."""
_MEMBER_SIGNATURE = b"PK\x03\x04"
_EMPTY_ARCHIVE_SIGNATURE = b"PK\x05\x06"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # The signature, and the lengths of name and extra field.
_ENCRYPTED_FLAG = 1
_TAIL_BYTES = 4096
_BLOCK_BYTES = 1 << 20
_INPUT_BYTES = 1 << 14
_CHECKED_BYTES = 1 << 23
_MOST_BOOKMARKS = 1024  # Each holds about 50 KB of zlib's state.


def is_zip(head: bytes) -> bool:
    """Return whether a file starts as a zip archive does."""
    return head[:4] in (_MEMBER_SIGNATURE, _EMPTY_ARCHIVE_SIGNATURE)


@contextmanager
def open_archive(file: File, kind: str) -> Iterator[BinaryIO]:
    """Open an archive as a stream. Within the block, errors of its content become `DataError`s.

    `kind` is what those call the archive, such as "npz".
    """
    verdict = f"{file.name} is a truncated or damaged {kind} archive"
    with damage_reported(verdict, BadZipFile, zlib.error, struct.error), file.open() as stream:
        yield stream


def read_entries(file: File, stream: BinaryIO) -> dict[str, ZipInfo]:
    """Return the directory of an open archive, by name, without the metadata that macOS adds.

    A member that was written again is in the archive twice, and the later one counts. Callers
    share the result.
    """
    stream.seek(max(file.size - _TAIL_BYTES, 0))
    return _read_directory(file, stream.read(_TAIL_BYTES))


@cachetools.func.lru_cache(maxsize=16)
def _read_directory(file: File, tail: bytes) -> dict[str, ZipInfo]:
    """Read an archive's directory, once for all its members.

    The file's `tail` is only part of the cache's key. It holds checksums, which tell a rewrite
    within one tick of the file system's clock.
    """
    try:
        with file.open() as stream, zipfile.ZipFile(stream) as archive:
            entries = archive.infolist()
    except BadZipFile as error:
        # zipfile takes a failure to read, such as a server's refusal, for a sign of damage.
        if isinstance(cause := error.__context__, OSError) and cause.filename:
            raise cause from None
        raise
    return {
        entry.filename: entry for entry in entries if not entry.filename.startswith("__MACOSX/")
    }


def seek_content(stream: BinaryIO, entry: ZipInfo, name: str) -> int:
    """Move past the header in front of a stored or deflated member, and return that offset."""
    if entry.flag_bits & _ENCRYPTED_FLAG or entry.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
        raise DataError(
            f"{name} is encrypted, or compressed by a method other than deflate. "
            "Unpack the archive."
        )
    stream.seek(entry.header_offset)
    signature, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
    if signature != _MEMBER_SIGNATURE:
        raise BadZipFile(f"{entry.filename} is not where the directory says")
    return stream.seek(entry.header_offset + _LOCAL_HEADER.size + name_bytes + extra_bytes)


def damaged_members(file: File, member: str | None) -> Iterator[str]:
    """Verify the checksums of an archive's stored members, and yield a message for each bad one.

    Reading by extent cannot do so, while a deflated member is verified when it is read. With a
    `member`, only that array counts, or whatever lies below that key. Other files give nothing.
    """
    if not is_zip(file.read(0, len(_MEMBER_SIGNATURE))):
        return
    key = (member or "").strip("/").removesuffix(".npy")
    with open_archive(file, "zip") as stream:
        for own_key, entry in read_entries(file, stream).items():
            is_wanted = not key or f"{own_key.removesuffix('.npy')}/".startswith(f"{key}/")
            if is_wanted and entry.compress_type == ZIP_STORED:
                name = f"{file.name}#{own_key.removesuffix('.npy')}"
                seek_content(stream, entry, name)
                if _checksum(stream, min(entry.file_size, file.size)) != entry.CRC:
                    yield printable(f"{name} is damaged: its checksum does not match.")
    file.check_stream_unchanged()


def _checksum(stream: BinaryIO, nbytes: int) -> int:
    """Return the CRC-32 of a stream's next bytes."""
    checksum = 0
    for done in range(0, nbytes, _CHECKED_BYTES):
        checksum = zlib.crc32(stream.read(min(_CHECKED_BYTES, nbytes - done)), checksum)
    return checksum


class _Bookmark(NamedTuple):
    """The start of a block, with the state from which inflating can go on there."""

    block: int
    offset: int
    """That of the next byte to read from the archive."""
    inflater: Any
    """A `zlib.decompressobj`. Threads share it, so it is copied before use."""
    checksum: int
    """The CRC-32 of all earlier blocks."""


class Deflated(EncodedStorage):
    """A deflated member of an archive, with random access to its inflated bytes.

    Those are cut into blocks, which go through the block cache. A block that is not there is
    inflated from the nearest bookmark before it, and bookmarks are left along the way.

    Args:
        file: The archive.
        name: What messages call the member.
        start: The offset of the member's compressed bytes in the archive.
        size: Its bytes once inflated.
        checksum: The CRC-32 of those. It is verified before any of them is used.
        is_verified: Whether that was done already, by the process that pickled it.
    """

    def __init__(
        self, file: File, name: str, start: int, size: int, checksum: int, is_verified: bool = False
    ) -> None:
        self.file = file
        self._name = name
        self._start = start
        self._size = size
        self._checksum = checksum
        self._is_verified = is_verified
        self._block_bytes = size if size <= block_cache.MAX_WHOLE_BYTES else _BLOCK_BYTES
        self._blocks_per_bookmark = size // (self._block_bytes * _MOST_BOOKMARKS) + 1
        # Where the last read ended, so that reading in order inflates nothing twice.
        self._latest = _Bookmark(0, start, zlib.decompressobj(-zlib.MAX_WBITS), 0)
        self._bookmarks = {0: self._latest}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it without its bookmarks, since zlib's state cannot be pickled."""
        member = self.file, self._name, self._start, self._size, self._checksum
        return Deflated, (*member, self._is_verified)

    def backing_files(self) -> tuple[File]:
        """Return the archive."""
        return (self.file,)

    def read_into(self, offset: int, memory: memoryview) -> None:
        """Fill the memory with the inflated bytes from `offset` on, which have to exist."""
        if not self._is_verified:
            # Damage may inflate without an error, and only the checksum at the end shows it. The
            # way there leaves all the bookmarks, which one thread need do.
            with lock_for(self):
                self._block((self._size - 1) // self._block_bytes)
            self._is_verified = True
        out = np.frombuffer(memory, np.uint8)
        done = 0
        while done < len(out):
            number, skip = divmod(offset + done, self._block_bytes)
            part = self._block(number)[skip : skip + len(out) - done]
            out[done : done + len(part)] = part
            done += len(part)

    def _block(self, number: int) -> Array:
        """Return the block with this number, from the cache if it is there."""
        # The checksum tells a rewrite within one tick of the file system's clock.
        key = self.file, self._start, self._checksum, number
        return block_cache.get_or_decode(key, partial(self._decode_block, number))

    def _decode_block(self, number: int) -> Array:
        """Inflate up to the end of the block with this number, and return that block."""
        mark = self._bookmarks[min(number // self._blocks_per_bookmark, len(self._bookmarks) - 1)]
        latest = self._latest  # Read once, since another thread may replace it.
        if mark.block < latest.block <= number:
            mark = latest
        with self.file.open() as stream:
            while mark.block <= number:
                data, mark = self._inflate_block(stream, mark)
                if mark.block % self._blocks_per_bookmark == 0:
                    self._bookmarks.setdefault(mark.block // self._blocks_per_bookmark, mark)
        self._latest = mark
        return np.frombuffer(data, np.uint8)

    def _inflate_block(self, stream: BinaryIO, mark: _Bookmark) -> tuple[bytearray, _Bookmark]:
        """Return the block at a bookmark, and the bookmark after it."""
        left = self._size - mark.block * self._block_bytes
        wanted = min(left, self._block_bytes)
        data = bytearray()
        inflater = mark.inflater.copy()
        stream.seek(mark.offset)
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
        self.file.check_stream_unchanged()  # A change explains a problem best.
        if problem:
            raise DataError(f"{self._name} is damaged: {problem}.")
        return data, _Bookmark(mark.block + 1, stream.tell(), inflater, checksum)
