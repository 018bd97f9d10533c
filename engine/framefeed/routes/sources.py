"""Sources: the things that frames are read from, and the one interface that they share.

A column describes its frames as runs, and each run names a source and an offset in it. A source
says by its `access` how it is fetched, and `host.HostReader` acts on that:

    access      class            a run's offset is            its frames are
    "file"      `File`           a byte in the file           mapped, or read by extent
    "remote"    `File`           a byte in the object         requested by extent
    "memory"    `Memory`         a byte in the array          used in place, or uploaded
    "resident"  `Resident`       a byte after its `address`   on the target device already
    "decoded"   `Decoder`        a frame's number             put together on the host
    "blocks"    `BlockDecoder`   a frame's number             decoded from compressed blocks
    "gathered"  `BlockDecoder`   a frame's number             copied together, or computed
    "none"      `FrameNumbers`   a frame's number             computed from that number
    "none"      `MissingFile`    unused                       absent

To add a source, subclass `Decoder`. It needs only a `name` and `decode`.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeAlias, cast

import numpy as np
import torch

from framefeed.base.dtypes import Array, Ints, Shape, address_of
from framefeed.base.threads import ALONE
from framefeed.routes.block_protocols import BlockLayout
from framefeed.routes.remote import RemoteReader
from framefeed.storage.file import File

Access: TypeAlias = Literal[
    "file", "remote", "memory", "resident", "decoded", "blocks", "gathered", "none"
]
"""How a source's frames are fetched. It promises the class that the table above gives for it."""


class BlockInfo(NamedTuple):
    """How an array is cut into blocks and compressed, as reports and advice need to know."""

    shape: Shape
    """The shape of one block."""
    codecs: tuple[str, ...]
    """Their names, in the order of writing."""
    stored_bytes: int
    """The size of all the blocks together, as they are stored."""


class Source(Protocol):
    """Something that frames are read from. It can be hashed and pickled, and never changes."""

    @property
    def name(self) -> str:
        """What messages call it."""

    @property
    def access(self) -> Access:
        """How its frames are fetched."""

    @property
    def is_remote(self) -> bool:
        """Whether its bytes come from another store than the file system, and so may stall."""

    @property
    def is_versioned(self) -> bool:
        """Whether its frames can only change with the version of one of its `backing_files`.

        If so, frames that were loaded early are still right as long as those files are unchanged.
        It is false too where finding the files would take a look at each block.
        """

    def backing_files(self) -> Iterable[File]:
        """Return the files that hold its bytes. This may list its blocks."""

    def block_info(self) -> BlockInfo | None:
        """Return how it is stored in blocks, or None if it is not. This may list them."""


class BaseSource:
    """The defaults of `Source`, which suit one that has no files and no blocks."""

    @property
    def is_remote(self) -> bool:
        return False

    @property
    def is_versioned(self) -> bool:
        """False, since nothing would show a change."""
        return False

    def backing_files(self) -> Iterable[File]:
        return ()

    def block_info(self) -> BlockInfo | None:
        return None


class Memory(BaseSource):
    """An array in host memory, which is read in place.

    Kernels hold its address, so the array cannot be resized while this object lives. Pickling keeps
    its bytes as they are.

    Args:
        name: What messages call it.
        array: As the source of a run, it must be C-contiguous. Pass a user's array through
            `copy_if_movable` first.
    """

    access: Access = "memory"

    def __init__(self, name: str, array: Array) -> None:
        self.name = name
        self.array = array
        owner = _memory_owner(array)
        # NumPy refuses to resize an array that has a weak reference, even with refcheck=False.
        self._resize_guard = weakref.ref(owner) if isinstance(owner, np.ndarray) else None

    @property
    def address(self) -> int:
        """The pointer to the array's first byte."""
        return address_of(self.array)

    def __reduce__(self) -> tuple[Any, ...]:
        array, dtype = self.array, self.array.dtype
        if dtype.isnative:
            return Memory, (self.name, array)
        # NumPy would swap the bytes as it unpickles, and the recipe would swap them again. So they
        # travel under the native type.
        return _relabelled, (self.name, array.view(dtype.newbyteorder()), dtype)


def _relabelled(name: str, array: Array, dtype: np.dtype[Any]) -> Memory:
    """Unpickle a `Memory` whose bytes are in the other order."""
    return Memory(name, array.view(dtype))


def copy_if_movable(array: Array) -> Array:
    """Return the array, or a copy if it is a view of a tensor whose memory may still move.

    `share_memory_` moves a tensor and frees its old memory, and sending one to a worker calls it.
    """
    owner = _memory_owner(array)
    if isinstance(owner, torch.Tensor) and not owner.untyped_storage().is_shared():
        return array.copy("K")
    return array


def _memory_owner(array: Array) -> object:
    """Return the object at the end of an array's chain of views, which owns its memory."""
    owner: object = array
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    return owner


@dataclass(frozen=True, eq=False)
class Resident(BaseSource):
    """Frames that `resident=True` has loaded into the target device's memory, once and for all.

    It takes the place of the source that they came from. Nothing is fetched for it again.
    """

    name: str
    """That of the source which it replaces, for messages."""
    owner: object
    """The allocation that holds the frames, and keeps `address` valid."""
    address: int
    """The pointer, on the target device, from which the runs' offsets count."""
    access: ClassVar[Access] = "resident"
    is_versioned = True  # Nothing else can write to this copy.


@dataclass(frozen=True, eq=False)
class FrameNumbers(BaseSource):
    """The source of values that are computed from a frame's number, such as synthetic frames.

    It has no bytes. Its base address is 0 and its runs have a stride of 1, so where a kernel would
    get the address of a frame, it gets that frame's number.
    """

    name: str
    access: ClassVar[Access] = "none"
    is_versioned = True  # A number's values never change.


@dataclass(frozen=True, eq=False)
class MissingFile(BaseSource):
    """The source of a value that a frame lacks, because its file does not exist."""

    name: str
    """The absent file, for messages."""
    access: ClassVar[Access] = "none"


class Decoder(BaseSource, ABC):
    """A source whose frames are not plain byte ranges, and are put together on the host.

    Its runs give frame numbers in place of byte offsets. A subclass needs `name` and `decode`, and
    if it reads files, `backing_files`. Several threads may call it at once.
    """

    access: Access = "decoded"

    @property
    @abstractmethod
    def name(self) -> str:
        """What messages call it."""

    @abstractmethod
    def decode(self, frames: Ints) -> tuple[Array, Ints]:
        """Return an array in C order that holds these frames, and the byte offset of each in it.

        The numbers in `frames` are sorted and distinct. The bytes are taken for values of the
        column's stored type, whatever the array's own.
        """


class BlockDecoder(Decoder):
    """A decoder whose blocks can be fetched by extent, and decoded in place on all threads.

    One that has nothing to decompress has the access "gathered". It is read in the same way, but
    only the bytes that its reader fetches are counted, and none as decoded.
    """

    access: Access = "blocks"

    @property
    @abstractmethod
    def layout(self) -> BlockLayout:
        """How its frames lie in blocks. This makes the reader that a loader uses for it."""

    def _read_alone(self, frames: Ints, frame_bytes: int) -> tuple[Array, Ints]:
        """Do as `decode` for frames of one size, on this thread and with a reader of their own."""
        memory = np.empty(len(frames) * frame_bytes, np.uint8)
        offsets = np.arange(len(frames)) * frame_bytes
        reader = self.layout.reader([self], "pread", RemoteReader())
        reader.read(np.zeros_like(frames), frames, address_of(memory) + offsets, ALONE)
        return memory, offsets


def real_sources(sources: Iterable[Source | None]) -> Iterator[Source]:
    """Yield a column's or a spec's sources, without the None that stands for its constants."""
    return (source for source in sources if source is not None)


def read_frame(source: Source, offset: int, nbytes: int) -> bytes | None:
    """Return one frame's stored bytes, to quote in an error; None unless it is read or decoded."""
    if source.access in ("file", "remote"):
        return cast(File, source).read(offset, nbytes)
    if source.access in ("decoded", "blocks", "gathered"):
        memory, (start,) = cast(Decoder, source).decode(np.array([offset]))
        return memory.reshape(-1).view(np.uint8)[start : start + nbytes].tobytes()
    return None
