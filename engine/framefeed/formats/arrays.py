"""The description of a stored array, and the checks that all formats share."""

import difflib
import errno
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from framefeed.base.dtypes import Array, Shape
from framefeed.base.errors import DataError
from framefeed.formats.blocks import BlockArray
from framefeed.formats.deflated import Deflated
from framefeed.read.sources import Memory
from framefeed.read.stores import File

MAX_AXES = 32
# With these, no count of bytes in a file or a chunk overflows the int64 of plans and kernels.
MAX_ELEMENTS = 1 << 56
MAX_FRAME_ELEMENTS = 1 << 36
_MOST_LISTED = 30
_USUAL_FAULTS = OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError, EOFError
_ABOUT_OFFSETS = errno.EINVAL, errno.EOVERFLOW, errno.EFBIG


class NoDefaultError(DataError):
    """A container has several arrays, and the address names none."""


Slicer: TypeAlias = Callable[[tuple[slice, ...]], Array]
"""Given a slice for each of an array's first axes, it gives values that nothing will change."""


class Sliceable(Protocol):
    """An array that only a library, or a user's object, can read. Any thread may use it."""

    @property
    def chunks(self) -> Shape | None:
        """The shape of its blocks, if it is known to have any."""

    def opened(self) -> AbstractContextManager[Slicer]: ...


class Strided(NamedTuple):
    """An array in memory whose frames have to be gathered."""

    memory: Memory


class StoredArray(NamedTuple):
    """An array whose header has been read: plain bytes at an offset, or something to index."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    holder: File | Memory | Strided | Deflated | BlockArray | Sliceable
    offset: int = 0
    fortran: bool = False
    """Whether the plain bytes are in column-major order, and that makes a difference."""
    known_as: str | None = None
    """The element type, where the container names one that NumPy lacks."""
    gap: int = 0
    """Bytes that follow each entry of the first axis."""
    frame_ndim: int | None = None
    """The axes of one frame, where the format knows them. The user's option overrules it."""
    frames_last: bool = False
    """Whether the format says that the last axes count the frames."""
    scan_shape: Shape | None = None
    """The scan's axes, where metadata or a side file gives them."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@contextmanager
def damage_reported(verdict: str, *faults: type[Exception]) -> Iterator[None]:
    """Turn what a library raises about a file's content into a DataError.

    `faults` are this library's own errors. Those of the system pass, and so do ours.
    """
    faults += _USUAL_FAULTS
    try:
        yield
    except faults as error:
        code = getattr(error, "errno", None)
        if isinstance(error, DataError) or (code and code not in _ABOUT_OFFSETS):
            raise
        raise DataError(f"{verdict} ({error!s:.300}).") from None


def require_shape(name: str, shape: Shape) -> None:
    """Refuse a shape that is past the limits, before anything is worked out from it."""
    if len(shape) > MAX_AXES:
        raise DataError(f"{name} has {len(shape):,} axes, and the limit is {MAX_AXES}.")
    if min(shape, default=0) < 0 or math.prod(n or 1 for n in shape) > MAX_ELEMENTS:
        raise DataError(
            f"{name} claims the shape {shape!s:.200}, but an array has from 0 to 2**56 values."
        )


def require_frame(name: str, shape: Shape, advice: str = "") -> None:
    """Refuse the shape of a frame that is past the limits."""
    if math.prod(n or 1 for n in shape[:MAX_AXES]) > MAX_FRAME_ELEMENTS:
        raise DataError(
            f"Frames of {name} would have shape {shape!s:.200}, and the limit is 2**36 values."
            f" {advice}".rstrip()
        )
    require_shape(f"Each frame of {name}", shape)


def require_length(name: str, frames: int) -> None:
    if frames > MAX_ELEMENTS:
        raise DataError(f"{name} would have {frames:,} frames, and the limit is 2**56.")


def choose_member(path: str, member: str | None, names: Collection[str]) -> str:
    """The array of a container that an address names, or the only one there is."""
    if member is not None and member in names:
        return member
    if not member and len(names) == 1:
        return next(iter(names))
    if not names:
        raise DataError(f"{path} holds no arrays of numbers.")
    if not member:
        raise NoDefaultError(f"{path} holds {len(names)} arrays. {name_one(path, sorted(names))}")
    (nearest,) = difflib.get_close_matches(member, names, n=1, cutoff=0)
    raise DataError(f"{path} has no array {member!r}. {name_one(path, sorted(names), nearest)}")


def name_one(path: str, choices: Sequence[str], example: str | None = None) -> str:
    """The advice to pick one of a container's members, such as `example`, or else the first."""
    listed = ", ".join(choices[:_MOST_LISTED]) + ", ..." * (len(choices) > _MOST_LISTED)
    return f'Name one of {listed}, as in "{path}#{example or choices[0]}".'
