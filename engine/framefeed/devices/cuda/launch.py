"""The grid and the arguments of a kernel launch. `KERNEL` in common.cuh is the other side."""

import math
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import size_of
from framefeed.ops.stages import Bins, Image, Rows, Stage

THREADS = 256
_MOST_BLOCKS = 1 << 20  # Kernels loop over the grid, so a larger launch is still covered.
_WARP = 32
_TILE = (8, 4)
_PACKS_PER_LANE = 4


class Launch(NamedTuple):
    blocks: int
    arguments: tuple[np.generic, ...]


def launch_of(stage: Stage, params: int, jobs: int, count: int, largest: int, error: int) -> Launch:
    """For `count` jobs that write at most `largest` elements each. The others are addresses."""
    if isinstance(stage, Image):
        tiles = (math.ceil(side / tile) for side, tile in zip(stage.out, _TILE, strict=True))
        shift = _shift_for(math.prod((*stage.planes, *tiles)))
    elif isinstance(stage, Bins):
        shift = _shift_for(stage.count)
    else:
        packed = 4
        if isinstance(stage, Rows):
            packed = 16 // max(stage.source.size, size_of(stage.target))
        # A warp for each job where there is that much work, so that accesses are contiguous.
        plenty = (largest // (packed * _PACKS_PER_LANE)).bit_length() - 1
        shift = max(plenty, _ceil_log2(min(largest, _WARP)))
    blocks = min(math.ceil((count << shift) / THREADS), _MOST_BLOCKS)
    # CuPy passes arguments unchecked, by their NumPy type.
    arguments = (
        np.uint64(params),
        np.uint64(jobs),
        np.int64(count),
        np.int64(shift),
        np.uint64(error),
    )
    return Launch(blocks, arguments)


def _shift_for(pieces: int) -> int:
    """About a lane for each piece. Rounded up, a large frame would have whole blocks left idle."""
    return max(pieces.bit_length() - 1, _ceil_log2(min(pieces, THREADS)))


def _ceil_log2(number: int) -> int:
    return (max(number, 1) - 1).bit_length()
