"""Where the members of a zip archive lie."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from framefeed.base.errors import DataError
from framefeed.formats.arrays import blames_content

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_MEMBER_SIGNATURE = b"PK\x03\x04"
_FAULTS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, ValueError,
           NotImplementedError, OverflowError)  # fmt: skip


def is_zip(lead: bytes) -> bool:
    return lead[:4] in (_MEMBER_SIGNATURE, b"PK\x05\x06")


@contextmanager
def damage_reported(path: str, kind: str) -> Iterator[None]:
    """Turn what zipfile raises for bad content into a DataError."""
    try:
        yield
    except _FAULTS as error:
        if not blames_content(error):
            raise
        raise DataError(f"{path} is a truncated or damaged {kind} archive ({error}).") from None


def require_readable(entry: zipfile.ZipInfo, name: str) -> None:
    if entry.flag_bits & 1 or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise DataError(
            f"{name} is encrypted, or compressed by a method other than deflate. "
            "Unpack the archive."
        )


def seek_content(stream: BinaryIO, header_offset: int, name: str) -> int:
    """Move past the header that a member has in front of it, and return that offset."""
    stream.seek(header_offset)
    signature, *extras = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
    if signature != _MEMBER_SIGNATURE:
        raise zipfile.BadZipFile(f"{name} is not where the directory says")
    return stream.seek(header_offset + _LOCAL_HEADER.size + sum(extras))
