"""Where the members of a zip archive lie."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO
from zipfile import BadZipFile, ZipInfo

from framefeed.base.errors import DataError
from framefeed.formats.arrays import damage_reported
from framefeed.read.stores import File

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_MEMBER_SIGNATURE = b"PK\x03\x04"


def is_zip(lead: bytes) -> bool:
    return lead[:4] in (_MEMBER_SIGNATURE, b"PK\x05\x06")


@contextmanager
def opened(file: File, kind: str) -> Iterator[BinaryIO]:
    """A stream of the archive. What zipfile raises for bad content becomes a DataError."""
    verdict = f"{file.name} is a truncated or damaged {kind} archive"
    with damage_reported(verdict, BadZipFile, zlib.error, struct.error), file.open() as stream:
        yield stream


def entries_in(stream: BinaryIO) -> dict[str, ZipInfo]:
    """By name. One that was written again is in the archive twice, and the later one counts."""
    with zipfile.ZipFile(stream) as archive:
        return {e.filename: e for e in archive.infolist() if not e.filename.startswith("__MACOSX/")}


def seek_content(stream: BinaryIO, entry: ZipInfo, name: str) -> int:
    """Move past the header in front of a stored or deflated member, and return that offset."""
    if entry.flag_bits & 1 or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise DataError(
            f"{name} is encrypted, or compressed by a method other than deflate. "
            "Unpack the archive."
        )
    stream.seek(entry.header_offset)
    signature, *extras = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
    if signature != _MEMBER_SIGNATURE:
        raise BadZipFile(f"{entry.filename} is not where the directory says")
    return stream.seek(entry.header_offset + _LOCAL_HEADER.size + sum(extras))
