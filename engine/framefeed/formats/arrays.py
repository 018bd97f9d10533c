"""`StoredArray`, with which a format describes an array, and the checks that formats share.

A `StoredArray` has a shape, a type, and a *storage* that holds the values. A format picks the first
of these storages that fits, since each is slower than the one before:

1. The values lie in a file as NumPy would have them in memory, in either byte order. The storage is
   that `File`, with `offset`, `gap` and `fortran` to say where. Every route can read the frames.
2. They are cut into equal blocks, each of which may be compressed. The storage is a `BlockArray`
   (blocks/array.py), which names the codecs and can list the blocks. The loader's threads decode
   them in compiled code.
3. Only Python code can get at them. The storage is a subclass of `Sliceable`, as for Merlin's raw
   mode (merlin.py).

The other storages have one use each: `Memory` and `Strided` for a user's arrays, and `Deflated` for
a compressed member of a zip archive. `frame_runs`, in datasets/runs.py, picks the source that reads
each kind, and that is the only place to change for a wholly new kind.

A format does not cut its array into frames. It may say what a frame is, with `frame_ndim` and
`frames_last`, but the opener decides, since the user's options come first.

A description is pickled with its dataset, to be sent to other processes. So it holds `File`s and
plain values, and no open handle.
"""

import errno
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from framefeed.base.dtypes import Array, Element, Ints, Shape, stored_element
from framefeed.base.errors import DataError
from framefeed.formats.numeric_order import TextOrder
from framefeed.formats.packing import Packing
from framefeed.formats.wildcards import MemberMatch
from framefeed.routes.sources import BlockInfo, Memory, Source
from framefeed.storage.file import File

MAX_AXES = 32
# With these, no count of bytes in a file or a chunk overflows the int64 of plans and kernels.
MAX_ELEMENTS = 1 << 56
MAX_FRAME_ELEMENTS = 1 << 36

_USUAL_ERRORS = OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError, EOFError
_BAD_OFFSET_ERRNOS = errno.EINVAL, errno.EOVERFLOW, errno.EFBIG
_MOST_LISTED_MEMBERS = 30


class ArrayStorage(Protocol):
    """What holds an array's values: a `File` or `Memory` of plain bytes, or an `EncodedStorage`."""

    def backing_files(self) -> Iterable[File]:
        """Return the files that hold the values. This may list blocks."""

    def block_info(self) -> BlockInfo | None:
        """Return how the values are stored in blocks, or None if they are not."""


class EncodedStorage:
    """The base of every storage whose values are not plain bytes at an offset.

    Its answers are those of a storage with no files and no blocks. A subclass overrides what it
    knows better.
    """

    @property
    def has_block_extents(self) -> bool:
        """Whether its blocks are fetched by extent and decoded in compiled code."""
        return False

    @property
    def can_fail_in_part(self) -> bool:
        """Whether one frame may be damaged and the next sound, so that a check should go on."""
        return False

    def backing_files(self) -> Iterable[File]:
        """Return the files that hold the values, if they are known."""
        return ()

    def block_info(self) -> BlockInfo | None:
        """Return how the values are stored in blocks, if that is known."""
        return None

    def never_written(self, name: str) -> Iterable[str]:
        """Return a sentence for each part that was never written. `name` is the array's."""
        return ()

    def require_written(self, name: str, counts: Shape, frames_last: bool, frames: Ints) -> None:
        """Refuse those of these frames that were never written, if no fill value stands for them.

        Frames are counted along the axes `counts`, which are the array's first or last.
        """


Slicer: TypeAlias = Callable[[tuple[slice, ...]], Array]
"""Given a slice for each of an array's first axes, it returns values that nothing will change."""


class Sliceable(EncodedStorage, ABC):
    """An array that only Python code can read, such as a library or a user's object.

    A subclass needs only `opened`, which several threads may call at once. One that reads files
    also overrides `backing_files`, so that reports name them.
    """

    @property
    def block_shape(self) -> Shape | None:
        """The shape of its blocks, if it has any. Frames that share a block are read together."""
        return None

    @abstractmethod
    def opened(self) -> AbstractContextManager[Slicer]:
        """Provide a function that reads slices. One `with` block serves the frames of one chunk."""


class PlainBytes(NamedTuple):
    """Where an array's values are, if each is at an offset that follows from its indices."""

    source: Source
    offset: int
    """Of the first value."""
    strides: Shape
    """In bytes. They may be negative, or zero."""


@dataclass(frozen=True)
class Strided(EncodedStorage):
    """An array in memory whose frames are not contiguous, so that NumPy has to gather them."""

    memory: Memory

    def reading(self) -> AbstractContextManager[Array]:
        """Provide the array, which may be touched only within the block."""
        return nullcontext(self.memory.array)

    def plain_bytes(self) -> PlainBytes:
        """Return where the values are. Pickling lays an array in memory out anew."""
        return PlainBytes(self.memory, 0, self.memory.array.strides)


class StoredArray(NamedTuple):
    """An array whose header has been read, and whose values have not."""

    name: str
    """What messages call it: its path, with the `#` selector if it has one."""
    shape: Shape
    """That of the whole array, with the axes that count frames."""
    dtype: np.dtype[Any]
    """The type as stored, with its byte order. Kernels swap the bytes."""
    storage: ArrayStorage
    offset: int = 0
    """The byte at which the values start in a file, or in a `Deflated` stream once inflated."""
    fortran: bool = False
    """Whether those bytes are in column-major order. Leave it false where both orders agree."""
    logical_dtype: str | None = None
    """The element type, where the file names one that NumPy lacks, such as bfloat16."""
    gap: int = 0
    """The bytes to skip in a file after each entry of the first axis, such as a frame's header."""
    frame_ndim: int | None = None
    """How many axes one frame has, where the format knows. The user's option overrules it."""
    frames_last: bool = False
    """Whether the format says that the last axes count the frames."""
    scan_shape: Shape | None = None
    """The scan's axes, where the frames lie in one row and metadata or a side file gives them."""
    text_order: TextOrder | None = None
    """That of the glob which found it. A format leaves this alone."""
    packing: Packing | None = None
    """How its stored numbers become values: what `read_packing` makes of its attributes."""
    axes_in_doubt: str = ""
    """Why it is refused unless the user gives `frames_last`: a message that follows its name."""
    match: MemberMatch | None = None
    """How a wildcard after the `#` led to it. A format leaves this alone."""
    whole_shape: Shape | None = None
    """For a row of images that stands for another array, or for a piece of it, that one's shape."""

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def byte_source(self) -> File | Memory | None:
        """The file or memory that has its plain bytes at `offset`; None if they need decoding."""
        return self.storage if isinstance(self.storage, File | Memory) else None

    @property
    def file(self) -> File | None:
        """The file that has its plain bytes at `offset`, if one has."""
        return self.storage if isinstance(self.storage, File) else None

    @property
    def encoded(self) -> EncodedStorage | None:
        """Its storage if the values need decoding; None if they are plain bytes."""
        return self.storage if isinstance(self.storage, EncodedStorage) else None

    @property
    def is_contiguous(self) -> bool:
        """Whether its plain bytes lie in C order with no gaps, so that it can take any shape."""
        return self.byte_source is not None and not self.fortran and not self.gap

    @property
    def is_read_by_extent(self) -> bool:
        """Whether its frames are fetched as byte ranges, plain or in blocks, with no Python."""
        return self.encoded is None or self.encoded.has_block_extents

    @property
    def can_fail_in_part(self) -> bool:
        """Whether one frame may fail to decode and the next be sound."""
        return self.encoded is not None and self.encoded.can_fail_in_part

    def element(self) -> Element:
        """Return the type that it is stored in, or raise a `DataError` if torch has none for it."""
        return stored_element(self.dtype, self.name, self.logical_dtype)

    def value_type(self) -> str:
        """Return the type of its values: the stored one, unless they are packed."""
        stored = self.element().name
        if self.packing is None:
            return stored
        if stored != self.dtype.name:
            raise DataError(
                f"{self.name} has attributes that describe packed or missing {self.dtype.name}, so "
                f"it cannot be read as {stored}. Leave out stored_dtype."
            )
        return self.packing.dtype

    def never_written(self) -> Iterable[str]:
        """Return a sentence for each part that was never written. This may list every block."""
        return () if self.encoded is None else self.encoded.never_written(self.name)


@contextmanager
def as_data_error(message: Callable[[Exception], str], *caught: type[Exception]) -> Iterator[None]:
    """Turn the `caught` errors, which a parser raises for bad content, into a `DataError`.

    `message` words the new error, given the old one. A `DataError` passes as it is. So does an
    error of the system, such as a denied permission, unless a damaged offset could have caused it.
    """
    try:
        yield
    except caught as error:
        code = getattr(error, "errno", None)
        if isinstance(error, DataError) or (code and code not in _BAD_OFFSET_ERRNOS):
            raise
        raise DataError(message(error)) from None


def damage_reported(verdict: str, *own_errors: type[Exception]) -> AbstractContextManager[None]:
    """Return the usual form of `as_data_error`, for the calls of a library that parses a file.

    It catches the library's `own_errors` and the built-in ones that libraries raise for damage.
    Its message is the verdict, and then the cause in brackets.
    """
    return as_data_error(lambda error: f"{verdict} ({error!s:.300}).", *own_errors, *_USUAL_ERRORS)


def require_shape(name: str, shape: Shape) -> None:
    """Refuse a shape that is past the limits. Call it before anything is worked out from one."""
    if len(shape) > MAX_AXES:
        raise DataError(f"{name} has {len(shape):,} axes, and the limit is {MAX_AXES}.")
    if min(shape, default=0) < 0 or math.prod(side or 1 for side in shape) > MAX_ELEMENTS:
        raise DataError(
            f"{name} claims the shape {shape!s:.200}, but an array has from 0 to 2**56 values."
        )


def require_frame(name: str, shape: Shape, advice: str = "") -> None:
    """Refuse the shape of a frame that is past the limits."""
    if math.prod(side or 1 for side in shape[:MAX_AXES]) > MAX_FRAME_ELEMENTS:
        raise DataError(
            f"Frames of {name} would have shape {shape!s:.200}, and the limit is 2**36 values."
            f" {advice}".rstrip()
        )
    require_shape(f"Each frame of {name}", shape)


def require_length(name: str, frames: int) -> None:
    """Refuse a number of frames that is past the limit."""
    if frames > MAX_ELEMENTS:
        raise DataError(f"{name} would have {frames:,} frames, and the limit is 2**56.")


class NoDefaultError(DataError):
    """A container has several arrays, and no `#` selector says which is wanted."""


def selector_advice(path: str, choices: Sequence[str], example: str | None = None) -> str:
    """Return the advice to pick one of a container's members, such as `example` or the first."""
    listed = ", ".join(choices[:_MOST_LISTED_MEMBERS])
    if len(choices) > _MOST_LISTED_MEMBERS:
        listed += ", ..."
    return f'Name one of {listed}, as in "{path}#{example or choices[0]}".'
