"""The places that frames are read from."""

from dataclasses import dataclass
from typing import Protocol, TypeAlias

from framefeed.base.dtypes import Array, Ints
from framefeed.read.stores import File


@dataclass(frozen=True, eq=False)
class Memory:
    """A C-contiguous array, read where it is."""

    name: str
    array: Array


class Decoder(Protocol):
    """Frames that have no extents. Its runs give frame numbers in place of byte offsets."""

    @property
    def name(self) -> str: ...

    def decode(self, frames: Ints) -> tuple[Array, Ints]:
        """Contiguous memory that holds these sorted, distinct frames, and their byte offsets."""


@dataclass(frozen=True, eq=False)
class Resident:
    """Bytes on the target device, kept alive by `owner`."""

    name: str
    owner: object
    address: int


Source: TypeAlias = File | Memory | Decoder | Resident
