"""The array formats that framefeed knows, and which of them a path has.

A format says where an array's bytes are. It reads headers and no values: the routes fetch those
later, from the `StoredArray`s that it returns. To add one:

1. Write a module in this folder with the two functions of `ArrayFormat`. `mrc.py` is a short
   model, and `arrays.py` explains how to describe an array.
2. If a file may hold several arrays, add `members` (`ContainerFormat`), in which wildcards are
   then looked up. If a directory may be passed, add `recognises_folder` (`FolderFormat`).
3. Add the module to `FORMATS`, and a row to the table in docs/formats.md.

Every opener, op, route and command then works on such files. This whole format has `TOY`, a byte
that gives the width, and then rows of float32:

    def recognises(path, head):
        return head.startswith(b"TOY")

    def arrays(path, member):
        file = File.stat(path)
        width = file.read(3, 1)[0]
        shape = ((file.size - 4) // (4 * width), width)
        return [StoredArray(path, shape, np.dtype("<f4"), file, offset=4)]

A format keeps to these rules:

- It reaches files only through `File` and `storage.paths`, never through `open` or `os`, so that it
  works in a bucket too. There each look at another part of a file may cost a request.
- It trusts no number in a header. Bad content is a `DataError` that names the file, what was found
  and what was expected; `damage_reported` makes one from a library's own errors.
- It leaves nothing open, and may be called for many files at once, on several threads.
- It imports an optional package only on use, with `base.optional.require`.

Atomistic text and databases have a registry of their own, in datasets/atoms/.
"""

from typing import Protocol, runtime_checkable

from framefeed.base.dtypes import Shape
from framefeed.formats import empad, gatan, hdf5, merlin, mrc, netcdf, npy, npz, tiff, zarr
from framefeed.formats.arrays import StoredArray
from framefeed.formats.wildcards import MemberMatch, match_keys
from framefeed.storage import paths
from framefeed.storage.file import File
from framefeed.storage.urls import has_wildcard

_HEAD_BYTES = 512


class ArrayFormat(Protocol):
    """The functions that every format has. A format is usually a module."""

    def recognises(self, path: str, head: bytes) -> bool:
        """Return whether the file has this format.

        `head` is its first 512 bytes, or all of a shorter file. Files of other formats are asked
        about too, so decide from `head` where possible. Claim a damaged file of this format as
        well, so that `arrays` can say what is wrong with it.
        """

    def arrays(self, path: str, member: str | None) -> list[StoredArray]:
        """Describe the arrays whose frames, end to end, `path#member` stands for. Usually one.

        `path` exists, and is neither a glob nor has a `#` selector: `member` is the text after the
        `#`, or None. `choose_member` and `refuse_member` give the usual errors for a wrong one.
        """


@runtime_checkable
class FolderFormat(Protocol):
    """The further function of a format that may be a directory."""

    def recognises_folder(self, path: str) -> bool:
        """Return whether the directory has this format. If so, `arrays` is called with its path."""


@runtime_checkable
class ContainerFormat(Protocol):
    """The further function of a format whose files may hold several arrays."""

    def members(self, path: str) -> dict[str, Shape]:
        """Return the shape of each array by its `#` selector, for `framefeed inspect` to list."""


@runtime_checkable
class SearchableFormat(Protocol):
    """The further function of a container in which a wildcard may match more than its `members`."""

    def matching_members(self, path: str, pattern: str) -> list[MemberMatch]:
        """Return the matches of a pattern, with the help of `wildcards.py`.

        They include groups, and arrays that cannot be read, so that none is passed over in silence.
        """


FORMATS: dict[str, ArrayFormat] = {
    "npy": npy,
    "zarr": zarr,
    "npz": npz,
    "netcdf": netcdf,
    "hdf5": hdf5,
    "tiff": tiff,
    "merlin": merlin,
    "gatan": gatan,
    "mrc": mrc,
    "empad": empad,
}
"""The formats by name. They are asked in this order, and the first that says yes gets the file.

So a format comes before any that would claim its files: Zarr before npz, which takes every zip
archive. Those that may go by a suffix come last.
"""


def recognised_format(path: str) -> str | None:
    """Return the name of the first format that recognises the file or directory, or None."""
    if paths.is_folder(path):
        for name, candidate in FORMATS.items():
            if isinstance(candidate, FolderFormat) and candidate.recognises_folder(path):
                return name
        return None
    with File.stat(path).open() as stream:
        head = stream.read(_HEAD_BYTES)
    for name, candidate in FORMATS.items():
        if candidate.recognises(path, head):
            return name
    return None


def find_format(path: str) -> str:
    """Return the name of the format that is to open a path.

    What none recognises goes to npy, whose error says what the file seems to be (see `unknown.py`).
    """
    return recognised_format(path) or "npy"


def member_shapes(path: str) -> dict[str, Shape]:
    """Return the shape of each array in a container by its `#` selector; none for other formats."""
    found = FORMATS[find_format(path)]
    return found.members(path) if isinstance(found, ContainerFormat) else {}


def member_matches(path: str, member: str | None) -> list[MemberMatch]:
    """Return what a selector with wildcards matches in a container. Any other gives nothing."""
    if member is None or not has_wildcard(member):
        return []
    found = FORMATS[find_format(path)]
    if isinstance(found, SearchableFormat):
        return found.matching_members(path, member)
    return match_keys(path, member, member_shapes(path))


def expand_member(path: str, member: str | None) -> list[str | None]:
    """Return the selector of each match; or else `member`, which its format opens or refuses."""
    return [match.key for match in member_matches(path, member)] or [member]
