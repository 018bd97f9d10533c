"""From a Loader's ordering options and its dataset to an Order, and to chunks of its batches."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from framefeed.column import Column
from framefeed.datasets.dataset import Contents, is_atomistic
from framefeed.elements import Array
from framefeed.engine import CHUNKS_AHEAD, Engine
from framefeed.errors import whole_number
from framefeed.indices import as_array
from framefeed.layout import Layout
from framefeed.order.budget import Budget
from framefeed.order.epoch import Order, Pools
from framefeed.order.membership import Membership, crossed
from framefeed.order.shuffle import Blocks
from framefeed.tables import PACK, SHAPE, STACK

# A chunk is large enough to hide its Python, and on the CPU small enough to stay in cache.
_CHUNK_BYTES = {"cpu": 8 << 20, "cuda": 48 << 20}
_MOST_BATCHES = 512


class Ordering(NamedTuple):
    """A Loader's options that decide the order."""

    batch_size: int | Budget = 1
    shuffle: bool | Blocks = False
    seed: int = 0
    drop_last: bool = False
    weights: Sequence[float] | None = None
    rank: int | None = None
    world_size: int | None = None
    even: bool = True


def checked(ordering: Ordering, data: Contents) -> Ordering:
    """The options as plain Python values."""
    batch_size, shuffle, seed, drop_last, weights = ordering[:5]
    if not isinstance(batch_size, Budget):
        batch_size = whole_number("batch_size", batch_size, 1)
    if not isinstance(shuffle, Blocks):
        if shuffle not in (True, False, None):
            raise TypeError(
                f"shuffle must be True, False or ff.Blocks(size, window), not {shuffle!r}."
            )
        shuffle = bool(shuffle)
    if weights is not None:
        weights = _checked_weights(as_array(weights).astype(np.float64), data).tolist()
    seed = whole_number("seed", seed)
    return Ordering(batch_size, shuffle, seed, bool(drop_last), weights, *ordering[5:])


def _checked_weights(weights: Array, data: Contents) -> Array:
    parts, listed = data.part_names, np.array2string(weights, separator=", ", threshold=20)
    if weights.shape != (len(parts),):
        raise ValueError(
            f"weights has {weights.size} entries ({listed}), but the dataset has {len(parts)} "
            "parts; "
            "see dataset.parts."
        )
    if not np.isfinite(weights.sum()) or (weights < 0).any() or not weights.any():
        raise ValueError(
            f"weights must be finite, not negative and not all zero, but they are {listed}."
        )
    sizes = np.bincount(data.membership.ids, np.diff(data.membership.starts), len(parts))
    for part in np.flatnonzero((sizes == 0) & (weights > 0)):
        raise ValueError(
            f"Part {part} ({parts[part]}) has no frames, so its weight must be 0, not "
            f"{weights[part]}."
        )
    return weights


def order_of(ordering: Ordering, data: Contents, layout: Layout) -> Order:
    budget, field = ordering.batch_size, None
    if isinstance(budget, Budget):
        field = budget.field or data.sized_field()
        _require_fit(budget, data, field)
    weights = None if ordering.weights is None else np.array(ordering.weights)
    return Order(
        Pools.of(_stackable(data, layout), data.membership, weights),
        ordering.batch_size,
        ordering.shuffle,
        ordering.seed,
        ordering.drop_last,
        partial(data.sizes, field=field),
        padded=field is not None and layout.modes[field] != PACK,
    )


def _by_shape(column: Column) -> Membership:
    if column.index is None:
        return Membership(column.starts, column.cells[:, SHAPE])
    return Membership.from_frames(column.cells[column.cell_of(np.arange(len(column))), SHAPE])


def _stackable(data: Contents, layout: Layout) -> Membership:
    """Atomistic frames are grouped by their shapes. Other frames that differ are an error."""
    groups = [Membership.from_lengths([len(data)])]
    if is_atomistic(data.columns):
        stacked = (c for name, c in data.columns.items() if layout.modes[name] == STACK)
        groups += [_by_shape(column) for column in stacked if len(column.shapes) > 1]
    return crossed(groups)


def _require_fit(budget: Budget, data: Contents, field: str | None) -> None:
    if field is None or not len(data):
        return
    firsts = _by_shape(data.column(field)).starts[:-1]
    sizes = data.sizes(firsts, field)
    if sizes.max() > budget.n:
        frame = firsts[[sizes.argmax()]]
        raise ValueError(
            f"Frame {frame[0]} ({data.part_names[data.membership.of(frame)[0]]}) has size "
            f"{sizes.max()} in {field!r}, which is over the budget of {budget.n}."
        )


class Pace(NamedTuple):
    """How many batches make a chunk, and how many chunks are loaded ahead."""

    batches: float
    ahead: int
    ramps: bool = True

    def chunks(self, done: int, steps: Any) -> Iterator[tuple[int, int]]:
        """Ranges of `steps` steps, when `done` steps of the epoch came before them.

        The first chunks are small, so that the first batch comes soon.
        """
        first, limit = 0, 1 if self.ramps else math.inf
        while first < steps:
            edge = math.floor((done + first) / self.batches + 1e-9) + 1
            stop = min(
                max(math.ceil(edge * self.batches - 1e-9) - done, first + 1), first + limit, steps
            )
            yield first, int(stop)
            first, limit = int(stop), 2 * limit


def pace_of(engine: Engine, batch_frames: float, window_steps: float = 0) -> Pace:
    """Fit chunks to the buffer. Chunks hold whole shuffle windows of `window_steps`, if those
    fit."""
    settings = engine.settings
    batch_bytes = max(1.0, batch_frames * engine.layout.frame_bytes)
    room = settings.buffer_bytes / (CHUNKS_AHEAD + 1)
    batches: float = min(
        max(1, min(room, _CHUNK_BYTES[settings.device.type]) // batch_bytes), _MOST_BATCHES
    )
    whole_windows = 1 < window_steps <= settings.buffer_bytes / 2 / batch_bytes
    if whole_windows:
        batches = window_steps * max(1, batches // window_steps)
    ahead = int(settings.buffer_bytes / (batches * batch_bytes)) - 1
    return Pace(batches, min(max(ahead, 1), CHUNKS_AHEAD), ramps=not whole_windows)
