"""NumPy's npz archives: zip files of .npy members, which `#name` selects.

An uncompressed member is read by extent, like an .npy file. A compressed one is `Deflated`.
"""

import zipfile
from typing import BinaryIO

from framefeed.base.dtypes import Shape
from framefeed.formats import zips
from framefeed.formats.arrays import StoredArray
from framefeed.formats.members import choose_member
from framefeed.formats.npy import could_hold_more, read_header, trailing_bytes_error
from framefeed.formats.wildcards import MemberMatch, match_keys
from framefeed.storage.file import File

_MEMBER_HEAD_BYTES = 4096  # Enough for a member's zip header and its .npy header.


def recognises(path: str, head: bytes) -> bool:
    """Return whether this is a zip archive. The registry has asked Zarr about it already."""
    return zips.is_zip(head)


def arrays(path: str, member: str | None) -> list[StoredArray]:
    """Describe the member that is named, with or without `.npy`, or else the only one."""
    file = File.stat(path)
    key = _key(member or "")
    with zips.open_archive(file, "npz") as stream:
        entries = zips.read_entries(file, stream)
        if f"{key}.npy" not in entries:
            # Their bytes rank the arrays well enough, without a look at each header.
            sizes = {name: (entry.file_size,) for name, entry in _npy_entries(entries).items()}
            key = choose_member(path, key, sizes)
        array, rest = _describe(file, stream, entries[f"{key}.npy"], f"{path}#{key}")
    if could_hold_more(array, rest):
        raise trailing_bytes_error(array, rest, "To leave them out, pass the array from np.load.")
    return [array]


def members(path: str) -> dict[str, Shape]:
    """Return the shape of each array, by its name."""
    file = File.stat(path)
    with zips.open_archive(file, "npz") as stream:
        entries = _npy_entries(zips.read_entries(file, stream))
        file.prefetch([entry.header_offset for entry in entries.values()], _MEMBER_HEAD_BYTES)
        return {
            member: _describe(file, stream, entry, f"{path}#{member}")[0].shape
            for member, entry in entries.items()
        }


def matching_members(path: str, pattern: str) -> list[MemberMatch]:
    """Return the arrays that a pattern matches, with or without `.npy`."""
    file = File.stat(path)
    with zips.open_archive(file, "npz") as stream:
        return match_keys(path, _key(pattern), _npy_entries(zips.read_entries(file, stream)))


def _key(selector: str) -> str:
    """Return a selector as the name of an array."""
    return selector.strip("/").removesuffix(".npy")


def _describe(
    file: File, stream: BinaryIO, entry: zipfile.ZipInfo, name: str
) -> tuple[StoredArray, int]:
    """Describe one member, and count the bytes that it has after its values.

    The size that its entry claims is capped by what the file could hold.
    """
    start = zips.seek_content(stream, entry, name)
    with zipfile.ZipExtFile(stream, "r", entry) as content:
        if entry.compress_type == zipfile.ZIP_STORED:
            size = min(entry.file_size, entry.compress_size, file.size - start)
            header = read_header(content, name, size)
            array = header.describe(name, file, start)
        else:
            size = min(entry.file_size, file.size * zips.MOST_EXPANSION)
            header = read_header(content, name, size)
            array = header.describe(
                name, zips.Deflated(file, name, start, entry.file_size, entry.CRC)
            )
    return array, size - header.header_bytes - header.payload_bytes


def _npy_entries(entries: dict[str, zipfile.ZipInfo]) -> dict[str, zipfile.ZipInfo]:
    """Return the entries that are arrays, by their names without `.npy`."""
    return {
        name.removesuffix(".npy"): entry for name, entry in entries.items() if name.endswith(".npy")
    }
