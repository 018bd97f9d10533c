"""How a format says that an array is stored in blocks: each is an extent, plus codecs.

The format makes a `BlockArray` when it opens the file. That says how the array is cut and encoded,
and has a function that returns a `BlockListing`, which says where the blocks are. Listing may take
long, so it waits until a frame is needed. `_describe_blocks` in formats/tiff/pixels.py is a model.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from framefeed.base.dtypes import Array, Ints, Shape
from framefeed.base.errors import DataError
from framefeed.base.locks import lock_for
from framefeed.formats.arrays import EncodedStorage
from framefeed.formats.blocks.codecs import Codec
from framefeed.routes.sources import BlockInfo
from framefeed.storage import paths
from framefeed.storage.file import File

MAX_BLOCK_BYTES = 1 << 30
"""The codecs count in C ints, and a stored block may be larger than its values."""
WHOLE_FILE = 2**32 - 2
"""The size of a block in `OwnFiles`, which is known only once its file is looked at."""
_FILES_AT_ONCE = 1024


def block_grid(shape: Shape, block: Shape) -> Shape:
    """Return the number of blocks along each axis."""
    return tuple(-(-side // n) for side, n in zip(shape, block, strict=True))


@dataclass(frozen=True)
class OwnFiles:
    """A file for every block of the grid, looked for only when that block is read.

    It stands in for a list of files where there are too many to list.
    """

    count: int
    find: Callable[[int], File | None]
    """Returns the file of the block with this number, or None if that was never written."""
    check: Callable[[], None] = lambda: None
    """Called after some have been found. It raises if they are no longer the array's."""

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, number: int) -> File | None:
        return self.find(number)


class BlockListing(NamedTuple):
    """The blocks that were written, in any order.

    Each array has an integer for each of them, or after `numbers` one integer for all.
    Offsets and sizes may come from a file unchecked: a bad one is reported when it is needed.
    """

    files: Sequence[File] | OwnFiles
    numbers: ArrayLike
    """Places in the array's `grid`, counted in C order."""
    offsets: ArrayLike
    """Where each starts in its file, in bytes."""
    sizes: ArrayLike
    """The bytes of each as stored."""
    file_ids: ArrayLike = 0
    """Indices into `files`."""
    skipped: ArrayLike = 0
    """Bit `i` is set where codec `i` was not applied."""


class BlockTable(NamedTuple):
    """A `BlockListing` for compiled code: sorted by number, and in 28 bytes a block."""

    files: Sequence[File] | OwnFiles
    numbers: Array
    offsets: Array
    sizes: Array
    file_ids: Array
    skipped: Array

    @property
    def has_listed_files(self) -> bool:
        """Whether its files are all known, and not looked for block by block."""
        return not isinstance(self.files, OwnFiles)


@dataclass(frozen=True, eq=False)
class BlockArray(EncodedStorage):
    """An array that is cut into equal blocks. It is the `storage` of a `StoredArray`."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    """With the byte order of the decoded blocks."""
    block: Shape
    """A side for each axis. Blocks at the edges are stored whole, unless `short_edges`."""
    codecs: tuple[Codec, ...]
    """In the order of writing."""
    list_blocks: Callable[[], BlockListing]
    """Called once in each process, on first use. It has to pickle."""
    order: tuple[int, ...] | None = None
    """The axes inside a block, slowest first. None is C order."""
    fill: Any = 0
    """The value in blocks that are not listed."""
    short_edges: bool = False
    """Whether a block may end after its last value inside the array, as a TIFF's last strip."""
    unwritten_advice: str = ""
    """If the file declares no fill value, the remedy. Blocks that are not listed are refused."""

    def __post_init__(self) -> None:
        """Refuse blocks that do not fit the array, or that are too large to decode."""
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
        """The number of blocks along each axis."""
        return block_grid(self.shape, self.block)

    @property
    def block_bytes(self) -> int:
        """The size of a decoded block."""
        return math.prod(self.block) * self.dtype.itemsize

    @property
    def fill_bytes(self) -> bytes:
        """One element with the value of blocks that were never written."""
        return np.array(self.fill, self.dtype).tobytes()

    @property
    def has_block_extents(self) -> bool:
        return True

    @property
    def can_fail_in_part(self) -> bool:
        return True

    def backing_files(self) -> Iterable[File]:
        """Return the files that hold the blocks. A deflated member of a zip counts as the zip."""
        return dict.fromkeys(file.backing_files()[0] for file in self._files())

    def block_info(self) -> BlockInfo:
        """Return the blocks' shape, their codecs and their total size as stored."""
        table = self.table()
        stored = table.sizes.sum() if table.has_listed_files else sum(f.size for f in self._files())
        return BlockInfo(self.block, tuple(codec.name for codec in self.codecs), int(stored))

    def require_written(self, name: str, counts: Shape, frames_last: bool, frames: Ints) -> None:
        """Refuse frames if there is no fill value. The reader passes those that lack a block."""
        if self.unwritten_advice:
            raise DataError(
                f"Frame {frames[0]} of {name} was never written, and the file declares no fill "
                f"value. {self.unwritten_advice}"
            )

    def _files(self) -> Iterator[File]:
        """Yield the files that hold the blocks. Those that are not listed are all looked for."""
        files = self.table().files
        if not isinstance(files, OwnFiles):
            yield from files
            return
        for first in range(0, len(files), _FILES_AT_ONCE):
            numbers = range(first, min(first + _FILES_AT_ONCE, len(files)))
            yield from filter(None, paths.map_paths(files.find, numbers, lambda _: self.name))

    def table(self) -> BlockTable:
        """Return where the blocks are. The first call lists them, and other threads wait for it."""
        if (table := _tables.get(self)) is None:
            with lock_for(self):
                if (table := _tables.get(self)) is None:
                    table = _tables[self] = _make_table(self.list_blocks())
        return table


# Kept apart from the arrays, so that a pickled dataset stays small.
_tables: WeakKeyDictionary[BlockArray, BlockTable] = WeakKeyDictionary()


def _make_table(listing: BlockListing) -> BlockTable:
    """Sort a listing, and give its arrays the types that compiled code reads."""
    numbers = np.asarray(listing.numbers, np.int64)
    order = np.argsort(numbers, kind="stable")

    def column(values: ArrayLike, dtype: type[np.integer[Any]]) -> Array:
        # A value that is negative or too large stays out of range, and does not wrap into it.
        unsigned = np.broadcast_to(np.asarray(values).astype(np.uint64), numbers.shape)
        return np.minimum(unsigned, np.iinfo(dtype).max).astype(dtype)[order]

    return BlockTable(
        files=listing.files,
        numbers=numbers[order],
        offsets=column(listing.offsets, np.int64),
        sizes=column(listing.sizes, np.uint32),
        file_ids=column(listing.file_ids, np.uint32),
        skipped=column(listing.skipped, np.uint32),
    )
