"""Members of an npz archive: stored ones by extent, deflated ones by decoding."""

import zipfile
from typing import BinaryIO

import cachetools.func

from framefeed.base.dtypes import Shape
from framefeed.formats import zips
from framefeed.formats.arrays import StoredArray, choose_member
from framefeed.formats.deflated import MOST_EXPANSION, Deflated
from framefeed.formats.npy import described, read_header
from framefeed.read import paths
from framefeed.read.stores import File
from framefeed.read.streams import prefetch

_TAIL_BYTES = 4096


def recognises(path: str, lead: bytes) -> bool:
    return zips.is_zip(lead)


def arrays(path: str, member: str | None) -> list[StoredArray]:
    """One member, or the only one."""
    file = File.at(path)
    with zips.opened(file, "npz") as stream:
        entries = _entries(file, stream)
        member = choose_member(path, member and member.strip("/").removesuffix(".npy"), entries)
        return [_array(file, stream, entries[member], f"{path}#{member}")]


def members(path: str) -> dict[str, Shape]:
    file = File.at(path)
    with zips.opened(file, "npz") as stream:
        entries = _entries(file, stream).items()
        if not paths.is_local(path):
            prefetch(file, [entry.header_offset for _, entry in entries], _TAIL_BYTES)
        return {key: _array(file, stream, entry, f"{path}#{key}").shape for key, entry in entries}


def _array(file: File, stream: BinaryIO, entry: zipfile.ZipInfo, name: str) -> StoredArray:
    start = zips.seek_content(stream, entry, name)
    with zipfile.ZipExtFile(stream, "r", entry) as content:
        if entry.compress_type == zipfile.ZIP_STORED:
            size = min(entry.file_size, entry.compress_size, file.size - start)
            return described(read_header(content, name, size), name, file, start)
        header = read_header(content, name, min(entry.file_size, file.size * MOST_EXPANSION))
    return described(header, name, Deflated(file, name, start, entry.file_size, entry.CRC), 0)


def _entries(file: File, stream: BinaryIO) -> dict[str, zipfile.ZipInfo]:
    stream.seek(max(file.size - _TAIL_BYTES, 0))
    return _directory(file, stream.read(_TAIL_BYTES))


@cachetools.func.lru_cache(maxsize=16)
def _directory(file: File, tail: bytes) -> dict[str, zipfile.ZipInfo]:
    """An archive's arrays, listed once for all its members.

    The `tail` holds checksums, which tell a rewrite within one tick of the file system's clock.
    """
    with file.open() as stream:
        entries = zips.entries_in(stream)
    return {name[:-4]: entry for name, entry in entries.items() if name.endswith(".npy")}
