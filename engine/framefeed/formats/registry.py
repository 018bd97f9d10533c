"""The formats that framefeed knows, and which of them a path has."""

from typing import Protocol

from framefeed.formats import hdf5, npy, npz
from framefeed.formats.arrays import StoredArray
from framefeed.read.stores import File

_LEAD_BYTES = 512


class Format(Protocol):
    """Usually a module. It finds out where the bytes are, and reads no payload."""

    def recognises(self, path: str, lead: bytes) -> bool:
        """`lead` is the start of the file."""

    def arrays(self, path: str, member: str | None) -> list[StoredArray]:
        """The arrays whose frames, end to end, the address `path#member` stands for."""


FORMATS: dict[str, Format] = {"npy": npy, "npz": npz, "hdf5": hdf5}


def format_of(path: str) -> str:
    """The first format that recognises the file. What none does counts as a bad .npy file."""
    with File.at(path).open() as stream:
        lead = stream.read(_LEAD_BYTES)
    return next((name for name, known in FORMATS.items() if known.recognises(path, lead)), "npy")
