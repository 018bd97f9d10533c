"""The formats that framefeed knows, and which of them a path has."""

from typing import Protocol, runtime_checkable

from framefeed.base.dtypes import Shape
from framefeed.formats import empad, gatan, hdf5, merlin, mrc, npy, npz, tiff, zarr
from framefeed.formats.arrays import StoredArray
from framefeed.read import paths
from framefeed.read.stores import File

_LEAD_BYTES = 512


class Format(Protocol):
    """Usually a module. It finds out where the bytes are, and reads no payload."""

    def recognises(self, path: str, lead: bytes) -> bool:
        """`lead` is the start of the file."""

    def arrays(self, path: str, member: str | None) -> list[StoredArray]:
        """The arrays whose frames, end to end, the address `path#member` stands for."""


@runtime_checkable
class FolderFormat(Protocol):
    """A format that may also be a directory."""

    def recognises_folder(self, path: str) -> bool: ...


@runtime_checkable
class Container(Protocol):
    """A format whose files may hold several arrays."""

    def members(self, path: str) -> dict[str, Shape]:
        """The shape of each array, by what follows the `#` in its address."""


FORMATS: dict[str, Format] = {
    "npy": npy,
    "zarr": zarr,
    "npz": npz,
    "hdf5": hdf5,
    "tiff": tiff,
    "merlin": merlin,
    "gatan": gatan,
    "mrc": mrc,
    "empad": empad,
}
"""In the order that they are asked. Any zip is an npz, and the last go by a suffix."""


def recognised(path: str) -> str | None:
    """The first format that recognises the file or directory, if any does."""
    if paths.is_folder(path):
        folders = ((name, f) for name, f in FORMATS.items() if isinstance(f, FolderFormat))
        return next((name for name, known in folders if known.recognises_folder(path)), None)
    with File.at(path).open() as stream:
        lead = stream.read(_LEAD_BYTES)
    return next((name for name, known in FORMATS.items() if known.recognises(path, lead)), None)


def format_of(path: str) -> str:
    """The format that opens a path. What none recognises counts as a bad .npy file."""
    return recognised(path) or "npy"


def members_of(path: str) -> dict[str, Shape]:
    """The shape of each array in a container, by its `#` selector. Other formats have none."""
    known = FORMATS[format_of(path)]
    return known.members(path) if isinstance(known, Container) else {}
