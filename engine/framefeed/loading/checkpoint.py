"""A Loader's saved state. Every later release has to accept what this one writes."""

import copy
import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np

from framefeed.base.dtypes import Array
from framefeed.base.errors import whole_number
from framefeed.datasets.contents import Contents
from framefeed.datasets.values import ValueReader
from framefeed.loading.resident import stored_bytes
from framefeed.loading.schedule import Schedule
from framefeed.order import ALGORITHM, STEADY_ALGORITHM
from framefeed.order.budget import Budget
from framefeed.order.shuffle import Blocks
from framefeed.plan.column import Column
from framefeed.read.node_cache import NodeCache
from framefeed.read.remote import Remote

VERSION = 1
_MOST_EARLY_BYTES = 1 << 28  # Of a frame, stored and delivered.
_DIGEST_STEP = 1 << 18


def _digest(*arrays: Array | Iterator[Array]) -> str:
    """An array may be given in pieces."""
    digest = hashlib.blake2b(digest_size=8)
    for array in arrays:
        for piece in array if isinstance(array, Iterator) else [array]:
            digest.update(piece.astype(piece.dtype.newbyteorder("<")).tobytes())
        digest.update(b"|")
    return digest.hexdigest()


def _numbers(column: Column) -> Iterator[Array]:
    """What a subset picks, in pieces, because a slice has no table."""
    for first in range(0, len(column), _DIGEST_STEP):
        yield column.offsets(np.arange(first, min(first + _DIGEST_STEP, len(column))))


class Fingerprint:
    """Of the parts' lengths, the frames that a subset picks, and the stored bytes of two frames of
    the first field. Paths, file times and ops are left out."""

    def __init__(self, data: Contents, frame_bytes: float, cache: NodeCache | None) -> None:
        self._data, self._cache = data, cache
        self._sample: list[Array] | None = None
        # The frames are read now, because a job that saves its state may have lost its files. An
        # error is left for the first batch or state to raise.
        if frame_bytes <= _MOST_EARLY_BYTES:
            with suppress(Exception):
                self._sample = _two_frames(data, cache)

    @cached_property
    def digest(self) -> str:
        data, sample, self._sample = self._data, self._sample, None
        picked = [_numbers(data.numbering.column)] if data.numbering else []
        return _digest(*data.membership, *picked, *(sample or _two_frames(data, self._cache)))


def _two_frames(data: Contents, cache: NodeCache | None) -> list[Array]:
    if not len(data):
        return []
    column = stored_bytes(next(iter(data.columns.values())))
    # A column of just these two, so that the cost does not grow with the number of files.
    frames = np.array([len(data) // 2, len(data) - 1])
    runs = column.runs[column.run_of(frames)]
    sources = None, *(column.sources[source] for source in runs["source"])
    runs["source"], runs["offset"] = (1, 2), column.offsets(frames)
    pair = replace(column, starts=np.arange(3), runs=runs, sources=sources, index=None)
    return [ValueReader(pair, Remote(cache)).read(np.arange(2))]


def _budget(budget: Budget, schedule: Schedule) -> dict[str, Any]:
    """Batches are cut by the frames' sizes, which ops can change."""
    return {**asdict(budget), "padded": schedule.order.padded, "sizes": _digest(*schedule.sizes)}


def _blocks(blocks: Blocks) -> dict[str, Any]:
    """`per_rank` is named only where it is set, as states from before it existed do not have it."""
    return {key: value for key, value in asdict(blocks).items() if value is not False}


def identity(schedule: Schedule, fingerprint: str) -> dict[str, Any]:
    """What has to be the same for a position to mean the same batch."""
    ordering, order = schedule.ordering, schedule.order
    batch_size, shuffle, weights = ordering.batch_size, ordering.shuffle, ordering.weights
    if weights is not None and len(weights) > 16:
        weights = _digest(np.array(weights))  # type: ignore[assignment]
    return {
        "algorithm": STEADY_ALGORITHM if order.steady else ALGORITHM,
        "frames": len(schedule.data),
        "dataset": fingerprint,
        "batch_size": batch_size if isinstance(batch_size, int) else _budget(batch_size, schedule),
        "shuffle": shuffle if isinstance(shuffle, bool) else _blocks(shuffle),
        "seed": ordering.seed,
        "drop_last": ordering.drop_last,
        "weights": weights,
        "stackable_groups": len(order.pools.first_of_group) - 1,
    }


def save(known: Mapping[str, Any], schedule: Schedule, epoch: int, position: int) -> dict[str, Any]:
    """Under `per_rank`, a position also needs the number of ranks that its epoch began on."""
    state = {"version": VERSION, "epoch": epoch, "position": position, **copy.deepcopy(dict(known))}
    if schedule.per_rank:
        state["ranks"] = schedule.ranks_in(epoch) if position else None
    return state


def agrees(state: Any, known: Mapping[str, Any]) -> bool:
    return isinstance(state, Mapping) and all(state.get(key) == known[key] for key in known)


def restore(state: Any, known: Mapping[str, Any], schedule: Schedule) -> tuple[int, int]:
    """The epoch and position of a saved state, which has to agree with `known`."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError(f"This is not the state of a framefeed Loader: {state!r:.120}")
    if state["version"] != VERSION:
        raise ValueError(
            f"The state has format version {state['version']!r}, but this release reads version "
            f"{VERSION}. Upgrade framefeed."
        )
    differences = [
        f"{key} is {state.get(key)!r} in the state, but {value!r} here"
        for key, value in known.items()
        if state.get(key) != value
    ]
    if state.get("dataset") != known["dataset"]:
        differences.append("that covers two frames of the first field, which may not be random")
    if differences:
        raise ValueError(
            f"The state was saved with other data or settings: {'; '.join(differences)}."
        )
    epoch, position = (
        whole_number(f"The state's {key}", state.get(key), 0) for key in ("epoch", "position")
    )
    if schedule.per_rank:
        ranks = whole_number("The state's ranks", state.get("ranks"), 1) if position else None
        schedule.resume(epoch, ranks)
    return epoch, position
