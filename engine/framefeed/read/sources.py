"""The places that frames are read from."""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch

from framefeed.base.dtypes import Array, Ints
from framefeed.base.threads import Workers
from framefeed.read.addresses import is_local
from framefeed.read.remote import Remote
from framefeed.read.stores import LOCAL, File


class Memory:
    """An array that cannot be resized while this lives, and whose bytes survive pickling.

    As the source of a run it is C-contiguous. Pass a user's array through `immovable` first.
    """

    __slots__ = ("_pin", "array", "name")

    def __init__(self, name: str, array: Array) -> None:
        self.name, self.array, owner = name, array, _owner(array)
        # NumPy refuses to resize an array that has a weak reference, even with refcheck=False.
        self._pin = weakref.ref(owner) if isinstance(owner, np.ndarray) else None

    def __reduce__(self) -> tuple[Any, ...]:
        array, dtype = self.array, self.array.dtype
        if dtype.isnative:
            return Memory, (self.name, array)
        # NumPy would swap the bytes as it unpickles, and the recipe would swap them again.
        return _relabelled, (self.name, array.view(dtype.newbyteorder()), dtype)


def _relabelled(name: str, array: Array, dtype: np.dtype[Any]) -> Memory:
    return Memory(name, array.view(dtype))


def immovable(array: Array) -> Array:
    """The array, or a copy if it shows a tensor's memory that is not yet shared.

    `share_memory_` would free that memory, and sending the tensor to a worker calls it.
    """
    owner = _owner(array)
    movable = isinstance(owner, torch.Tensor) and not owner.untyped_storage().is_shared()
    return array.copy("K") if movable else array


def _owner(memory: Any) -> Any:
    while isinstance(memory, np.ndarray) and memory.base is not None:
        memory = memory.base
    return memory


class Decoder(Protocol):
    """Frames that have no extents. Its runs give frame numbers in place of byte offsets."""

    @property
    def name(self) -> str: ...

    def decode(self, frames: Ints) -> tuple[Array, Ints]:
        """Contiguous memory that holds these sorted, distinct frames, and their byte offsets."""


class BlockReader(Protocol):
    """Reads and decodes the blocks of some sources. Thread-safe."""

    def read(self, members: Ints, frames: Ints, targets: Ints, workers: Workers) -> dict[str, int]:
        """Write frames of the sources at these positions to their addresses.

        Gives the stored bytes that were read, by route.
        """


class BlockLayout(Hashable, Protocol):
    """The `layout` of a decoder with blocks. Those with equal ones are read together."""

    def reader(self, sources: Sequence[Any], io: str, remote: Remote) -> BlockReader: ...


@dataclass(frozen=True, eq=False)
class Resident:
    """Bytes on the target device, kept alive by `owner`."""

    name: str
    owner: object
    address: int


Source: TypeAlias = File | Memory | Decoder | Resident


def is_remote(source: Source | None) -> bool:
    """Whether its bytes come from another store than the file system."""
    if isinstance(source, File):
        return source.store is not LOCAL
    if source is None or isinstance(source, Memory | Resident):
        return False
    return not is_local(source.name)
