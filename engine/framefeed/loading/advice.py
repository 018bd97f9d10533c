"""Warnings that an order suits the storage badly, each with a setting that does better.

A shuffle is cured by `ff.Blocks`, which reads *runs* of neighbouring frames, and mixes a *window*
of several runs at a time. For patches, a run comes from one *region*. A *block* is something else:
a piece of an array that is compressed alone. A *layer* is the blocks that a pass in stored order
has begun, and not finished, at one time.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Shape
from framefeed.base.warn import warn
from framefeed.formats.block_cache import CACHE_BYTES, MAX_CACHED_BLOCK_BYTES
from framefeed.formats.blocks.box_sharing import AxisScale, axis_scales, region_sides
from framefeed.formats.box_sources import decoded_block
from framefeed.formats.decoders import BlockSharing, BoxDecoder, array_decoders
from framefeed.loading.engine import Engine
from framefeed.loading.ordering import BatchSize, Ordering
from framefeed.order.ranks import find_rank
from framefeed.order.shuffle import Blocks
from framefeed.plan.column import Column
from framefeed.routes.sources import real_sources

_MOST_DECODINGS = 4  # Of each block in an epoch.
_MOST_ORDERED_DECODINGS = 2  # In stored order, a block may lie in two batches.
_SAMPLED_FRAMES = 1024
_LEAST_MISS_RATE = 1 / 8  # Patches are not warned of while the cache has nearly all their blocks.
_ADVISED_GAIN = 8  # The advised runs decode at most this fraction of what a full shuffle does.

_ENOUGH_REQUESTS = 256  # To judge their size by.
_SMALL_REQUEST_BYTES = 128 << 10
_GOOD_REQUEST_BYTES = 2 << 20
_LEAST_GAIN = 4  # The advised runs must be so many times longer than the present ones.
_MOST_WINDOW = 32


class _BlockedArray(NamedTuple):
    """An array whose blocks each hold several of the dataset's frames. Bytes are as decoded."""

    name: str
    block_frames: int
    """The frames in one block."""
    span: int
    """The neighbouring frames that it takes to fill blocks; more, if several axes count frames."""
    stretches: int
    """The stretches of neighbouring frames that a pass in stored order takes a block in."""
    frame_bytes: int
    nbytes: int

    @property
    def layer_bytes(self) -> int:
        """What the cache has to hold for a pass in stored order to decode each block once."""
        return self.span * self.frame_bytes


class _PatchedArray(NamedTuple):
    """The patches of an array whose blocks are decoded whole. Bytes are as decoded."""

    name: str
    block: Shape
    itemsize: int
    scales: list[AxisScale]
    patches: float
    """Those that the dataset has."""
    patch_bytes: int

    @property
    def block_bytes(self) -> int:
        """The size of one block."""
        return math.prod(self.block) * self.itemsize

    @property
    def nbytes(self) -> float:
        """The size of all the blocks that its patches touch."""
        return self._bytes_touched(scale.corners for scale in self.scales)

    def run_bytes(self, size: int) -> float:
        """Return the size of the blocks that a run of so many patches touches."""
        density = self.patches / math.prod(scale.corners for scale in self.scales)
        sides = region_sides(self.scales, size / density)
        region = self._bytes_touched(map(AxisScale.corners_in, self.scales, sides))
        return min(region, size * self._bytes_touched(1 for _ in self.scales))

    def _bytes_touched(self, corners: Iterable[int]) -> float:
        """Return the size of the blocks under so many neighbouring corners along each axis."""
        return math.prod(map(AxisScale.blocks_touched, self.scales, corners)) * self.block_bytes


def warn_of_repeated_decoding(columns: Mapping[str, Column], ordering: Ordering) -> None:
    """Give one warning if this order would decode some field's blocks many times in an epoch."""
    blocked = {column: arrays for column in columns.values() if (arrays := _blocked_arrays(column))}
    if shuffle := ordering.shuffle:
        _, ranks = find_rank(ordering.rank, ordering.world_size)
        complaints = chain(
            _complaints_of_frames(blocked, shuffle), _complaints_of_patches(columns, shuffle, ranks)
        )
        if complaint := next(complaints, None):
            warn(complaint)
    elif blocked:
        _warn_of_stored_order(blocked, ordering.batch_size)


def _warn_of_stored_order(
    blocked: Mapping[Column, list[_BlockedArray]], batch_size: BatchSize
) -> None:
    """Warn if the fields' layers do not fit the cache together, and each spans many batches."""
    layers = [max(arrays, key=lambda array: array.layer_bytes) for arrays in blocked.values()]
    layer_bytes = sum(array.layer_bytes for array in layers)
    if layer_bytes <= MAX_CACHED_BLOCK_BYTES:
        return
    largest = max(layers, key=lambda array: array.layer_bytes)
    frames = min(largest.span, len(next(iter(blocked))))
    batch_frames = batch_size if isinstance(batch_size, int) else 1
    decodings = min(math.ceil(frames / batch_frames), largest.stretches)
    if decodings > _MOST_ORDERED_DECODINGS:
        warn(
            f"{largest.name} is stored in blocks of {largest.block_frames:,} frames. A pass in "
            f"stored order needs {layer_bytes >> 20:,} MiB of blocks at a time, and only "
            f"{CACHE_BYTES >> 20} MiB are kept, so it decodes each up to {decodings:,} times. Pass "
            f"batch_size={largest.span} and split the batches, or resident=True if it fits, or "
            "store fewer frames in each block."
        )


def _complaints_of_frames(
    blocked: Mapping[Column, list[_BlockedArray]], shuffle: bool | Blocks
) -> Iterator[str]:
    """Yield a warning for each field of whole frames whose blocks would be decoded many times."""
    for column, arrays in blocked.items():
        largest = max(arrays, key=lambda array: array.nbytes)
        field_bytes = sum(array.nbytes for array in arrays)
        if column.index is None:  # It may be a slice, which leaves the other blocks alone.
            field_bytes = min(field_bytes, len(column) * largest.frame_bytes)
        decodings = _decodings_per_block(largest, field_bytes, shuffle)
        if decodings > _MOST_DECODINGS:
            yield (
                f"{largest.name} is stored in blocks of {largest.block_frames:,} frames, so this "
                f"shuffle decodes each about {decodings:,.0f} times in an epoch. "
                f"{_remedy_for_decoding(largest)}"
            )


def _complaints_of_patches(
    columns: Mapping[str, Column], shuffle: bool | Blocks, ranks: int
) -> Iterator[str]:
    """Yield a warning for each field of patches whose blocks would be decoded many times.

    Patches that overlap need a block again and again under any shuffle, so a shuffle is judged
    against the advised one. That is the same for all fields, and so suits each.
    """
    fields = [field for column in columns.values() if (field := _patched_field(column))]
    if not fields:
        return
    size = max(_advised_run_size(array) for array, _ in fields)
    runs_in_cache = int(CACHE_BYTES // sum(array.run_bytes(size) for array, _ in fields))
    if not runs_in_cache:
        remedy = "With blocks so large, use resident=True if it fits, or store smaller blocks."
    else:
        window = min(max(runs_in_cache // 2, 1), _MOST_WINDOW)
        remedy = f"Pass shuffle={_spell_blocks(size, window, ranks)}, or resident=True if it fits."
    for array, field_bytes in fields:
        miss_rate = _miss_rate(field_bytes)
        decoded = _decoded_per_patch(array, field_bytes, shuffle, ranks)
        advised = max(array.run_bytes(size) / size * miss_rate, array.nbytes / array.patches)
        if miss_rate > _LEAST_MISS_RATE and decoded > _MOST_DECODINGS * advised:
            yield (
                f"{array.name} is stored in blocks of shape {array.block}, so this shuffle decodes "
                f"each many times: about {decoded / 1000:,.0f} kB for a patch of "
                f"{array.patch_bytes / 1000:,.1f} kB. {remedy}"
            )


def _decoded_per_patch(
    array: _PatchedArray, field_bytes: float, shuffle: bool | Blocks, ranks: int
) -> float:
    """Estimate the bytes that are decoded for a patch, from nothing of the cache but its size."""
    alone = array.run_bytes(1)
    if not isinstance(shuffle, Blocks):
        return alone * _miss_rate(field_bytes)
    run_bytes = array.run_bytes(shuffle.size)
    own_patches = shuffle.size / (1 if shuffle.per_rank else ranks)  # Ranks may share each run.
    return max(
        min(run_bytes / own_patches, alone) * _miss_rate(field_bytes),
        alone * _miss_rate(min(shuffle.window * run_bytes, field_bytes)),
    )


def _spell_blocks(size: int, window: int, ranks: int) -> str:
    """Return an advised shuffle as the user would write it."""
    return f"ff.Blocks({size}, {window}{', per_rank=True' if ranks > 1 else ''})"


def _patched_field(column: Column) -> tuple[_PatchedArray, float] | None:
    """Return a column's largest array of patches in blocks, if any, and the bytes of all those."""
    blocks = {
        source: block
        for source in column.sources
        if isinstance(source, BoxDecoder) and (block := decoded_block(source.array))
    }
    if not blocks or not len(column):
        return None
    source = max(blocks, key=lambda source: source.array.size)
    boxes, itemsize = source.boxes, source.array.dtype.itemsize
    taken = min(len(column) / sum(len(each.boxes.corners) for each in blocks), 1)
    is_slice = column.index is None  # A slice leaves the other blocks alone, and an index does not.
    array = _PatchedArray(
        name=source.name,
        block=blocks[source],
        itemsize=itemsize,
        scales=axis_scales(boxes, blocks[source]),
        patches=len(boxes.corners) * (1 if is_slice else taken),
        patch_bytes=math.prod(boxes.shape) * itemsize,
    )
    files = sum(each.array.size for each in blocks) / source.array.size
    return array, array.nbytes * files * (taken if is_slice else 1)


def _advised_run_size(array: _PatchedArray) -> int:
    """Return the shortest run that decodes no more than it delivers, and far less than it would.

    Where that is out of reach, it is the shortest with which each block is decoded about twice.
    """
    aim = min(array.patch_bytes, array.run_bytes(1) / _ADVISED_GAIN)
    aim = max(aim, 2 * array.nbytes / array.patches)
    size = 1
    while array.run_bytes(size) / size > aim:
        size *= 2
    return size


def _miss_rate(mixed_bytes: float) -> float:
    """Return how often a block is not in the cache, if so many bytes are drawn from at random."""
    return 1 - CACHE_BYTES / max(mixed_bytes, CACHE_BYTES)


def _blocked_arrays(column: Column) -> list[_BlockedArray]:
    """Return those of a column's arrays in which frames share blocks."""
    sharings = {}
    for decoder in array_decoders(column.sources):
        sharing = decoder.block_sharing()
        if sharing and math.prod(sharing.together) > 1:
            sharings[decoder] = sharing
    mean_rows = 1.0
    if len(column) and any(sharing.of_rows for sharing in sharings.values()):
        sample = np.linspace(0, len(column) - 1, _SAMPLED_FRAMES).astype(np.int64)
        mean_rows = max(float(column.rows(sample).mean()), 1)
    return [
        _blocked_array(decoder.name, sharing, rows=mean_rows if sharing.of_rows else 1)
        for decoder, sharing in sharings.items()
    ]


def _blocked_array(name: str, sharing: BlockSharing, rows: float) -> _BlockedArray:
    """Describe an array in the dataset's frames, each of which takes `rows` of the array's own."""
    counts, sides = sharing.counts, sharing.together
    outermost = next(axis for axis, side in enumerate(sides) if side > 1)
    span = sides[outermost] * math.prod(counts[outermost + 1 :])
    return _BlockedArray(
        name=name,
        block_frames=math.ceil(math.prod(sides) / rows),
        span=math.ceil(span / rows),
        stretches=math.ceil(sides[outermost] / rows),
        frame_bytes=round(sharing.frame_bytes * rows),
        nbytes=math.prod(counts) * sharing.frame_bytes,
    )


def _decodings_per_block(array: _BlockedArray, field_bytes: int, shuffle: bool | Blocks) -> float:
    """Estimate how often an epoch decodes each block, from nothing of the cache but its size."""
    if not isinstance(shuffle, Blocks):
        return array.block_frames * _miss_rate(field_bytes)
    # A block is needed by each run that has frames in it, and within a window by each such frame.
    runs_per_block = min(1 + array.span / shuffle.size, array.block_frames)
    window_bytes = shuffle.window * (shuffle.size + array.span) * array.frame_bytes
    return max(
        runs_per_block * _miss_rate(field_bytes),
        array.block_frames * _miss_rate(min(window_bytes, field_bytes)),
    )


def _remedy_for_decoding(array: _BlockedArray) -> str:
    """Return the advice: runs of two spans, and as many of them as fill half of the cache."""
    others = "resident=True if it fits, or store one frame in each block."
    # A run starts anywhere, so it touches the blocks of three spans.
    runs_in_cache = CACHE_BYTES // (3 * array.span * array.frame_bytes)
    if not runs_in_cache:
        return f"With blocks so large, use {others}"
    return f"Pass shuffle=ff.Blocks({2 * array.span}, {max(runs_in_cache // 2, 1)}), or {others}"


class SmallRequestWarner:
    """Warns, at most once, that a shuffle makes the requests to a bucket too small.

    It goes by the requests that `engine` has made, so that cache hits raise no alarm.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._has_decided = False

    def check(self, shuffle: bool | Blocks, world_size: int) -> None:
        """Warn if the requests so far were small, and longer runs would enlarge them."""
        if self._has_decided or not shuffle:
            return
        requests, nbytes = self._engine.remote_totals
        if requests < _ENOUGH_REQUESTS or nbytes / requests >= _SMALL_REQUEST_BYTES:
            return
        self._has_decided = True
        size, window = self._advised_runs()
        if size < _LEAST_GAIN * self._frames_read_together(shuffle, world_size):
            return
        warn(
            f"This shuffle's requests average {nbytes / requests / 1000:,.1f} kB, so their number "
            f"limits the speed. Pass shuffle={_spell_blocks(size, window, world_size)} to fetch "
            f"{size:,} neighbouring frames with each. To keep a full shuffle, use cache= or "
            "resident=True if the data fits."
        )

    def _advised_runs(self) -> tuple[int, int]:
        """Return a run's frames, enough for a good request in one file, and a window's runs."""
        frames_per_file = []  # Of each field that is in a bucket.
        patch_bytes = []
        for column in self._engine.spec.columns.values():
            remote = [source for source in real_sources(column.sources) if source.is_remote]
            if remote:
                frames_per_file.append(len(column) / len(remote))
            if any(isinstance(source, BoxDecoder) for source in remote):
                patch_bytes.append(int(column.runs["nbytes"].max()))
        stats = self._engine.stats
        stored_bytes = sum(stats.bytes_by_route.get(route, 0) for route in ("remote", "cache"))
        frame_bytes = max(stored_bytes, 1) / max(stats.frames, 1) / len(frames_per_file)
        if patch_bytes:  # What is fetched for a patch falls as runs grow, and the advice must not.
            frame_bytes = max(patch_bytes)
        window_frames = self._engine.most_window_frames / 2  # So that two load at a time.
        longest = min(_GOOD_REQUEST_BYTES / frame_bytes, *frames_per_file, window_frames / 2)
        size = 1 << int(math.log2(max(longest, 1)))
        return size, min(max(int(window_frames / size), 1), _MOST_WINDOW)

    def _frames_read_together(self, shuffle: bool | Blocks, world_size: int) -> int:
        """Return how many neighbouring frames the present shuffle lets one request fetch."""
        if not isinstance(shuffle, Blocks) or (world_size > 1 and not shuffle.per_rank):
            return 1
        window_fits = shuffle.size * shuffle.window <= self._engine.most_window_frames
        return shuffle.size if window_fits else 1
