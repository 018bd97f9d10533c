"""How a format says that an array is stored in blocks: each is an extent, plus codecs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from framefeed.base.dtypes import Array, Shape
from framefeed.base.errors import DataError
from framefeed.base.locks import lock_for
from framefeed.formats.codecs import Codec
from framefeed.read.stores import File

MAX_BLOCK_BYTES = 1 << 30
"""The codecs count in C ints, and a stored block may be larger than its values."""
WHOLE_FILE = 2**32 - 2
"""The size of a block in `OwnFiles`, which is known only once its file is looked at."""


def grid_of(shape: Shape, block: Shape) -> Shape:
    """The number of blocks along each axis."""
    return tuple(-(-side // n) for side, n in zip(shape, block, strict=True))


@dataclass(frozen=True)
class OwnFiles:
    """A file for every block of the grid, looked for only when that block is read."""

    count: int
    find: Callable[[int], File | None]
    """None if the block with this number was never written."""

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, number: int) -> File | None:
        return self.find(number)

    def __iter__(self) -> Iterator[File]:
        """Those that are there."""
        return filter(None, map(self.find, range(self.count)))


class Listing(NamedTuple):
    """The blocks that were written, in any order. Each array has an integer for each of them.

    Offsets and sizes may come from a file unchecked: a bad one is reported when it is needed.
    """

    files: Sequence[File] | OwnFiles
    numbers: ArrayLike
    """Places in the array's `grid`, counted in C order."""
    offsets: ArrayLike
    sizes: ArrayLike
    file_ids: ArrayLike = 0
    """Indices into `files`."""
    skipped: ArrayLike = 0
    """Bit `i` is set where codec `i` was not applied."""


class Table(NamedTuple):
    """A listing in 28 bytes a block, sorted by number."""

    files: Sequence[File] | OwnFiles
    numbers: Array
    offsets: Array
    sizes: Array
    file_ids: Array
    skipped: Array


@dataclass(frozen=True, eq=False)
class BlockArray:
    """An array that is cut into equal blocks. It is the `holder` of a `StoredArray`."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    """With the byte order of the decoded blocks."""
    block: Shape
    """A side for each axis. Blocks at the edges are stored whole, unless `short_edges`."""
    codecs: tuple[Codec, ...]
    """In the order of writing."""
    list_blocks: Callable[[], Listing]
    """Called once in each process, on first use. It has to pickle."""
    order: tuple[int, ...] | None = None
    """The axes inside a block, slowest first. None is C order."""
    fill: Any = 0
    """The value in blocks that are not listed."""
    short_edges: bool = False
    """Whether a block may end after its last value inside the array, as a TIFF's last strip."""

    def __post_init__(self) -> None:
        if len(self.block) != len(self.shape) or min(self.block, default=1) < 1:
            raise DataError(
                f"{self.name} has the shape {self.shape}, which its blocks of "
                f"{self.block!s:.200} do not fit."
            )
        if self.order is not None and sorted(self.order) != list(range(len(self.shape))):
            raise DataError(
                f"{self.name} orders its {len(self.shape)} axes as {self.order!s:.200}."
            )
        if self.block_bytes > MAX_BLOCK_BYTES:
            raise DataError(
                f"{self.name} has blocks of shape {self.block!s:.200}, and the limit is 1 GiB each."
            )

    @property
    def grid(self) -> Shape:
        return grid_of(self.shape, self.block)

    @property
    def block_bytes(self) -> int:
        return math.prod(self.block) * self.dtype.itemsize

    def table(self) -> Table:
        """Where the blocks are. The first call lists them."""
        if (table := _tables.get(self)) is None:
            with lock_for(self):
                if (table := _tables.get(self)) is None:
                    table = _tables[self] = _table_of(self.list_blocks())
        return table


# Kept apart from the arrays, so that a pickled dataset stays small.
_tables: WeakKeyDictionary[BlockArray, Table] = WeakKeyDictionary()


def _table_of(listing: Listing) -> Table:
    numbers = np.asarray(listing.numbers, np.int64)
    order = np.argsort(numbers, kind="stable")

    def column(values: ArrayLike, dtype: type[np.integer[Any]]) -> Array:
        """A value that is negative or too large stays out of range, and does not wrap into it."""
        unsigned = np.broadcast_to(np.asarray(values).astype(np.uint64), numbers.shape)
        return np.minimum(unsigned, np.iinfo(dtype).max).astype(dtype)[order]

    return Table(
        listing.files,
        numbers[order],
        column(listing.offsets, np.int64),
        column(listing.sizes, np.uint32),
        column(listing.file_ids, np.uint32),
        column(listing.skipped, np.uint32),
    )
