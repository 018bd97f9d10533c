"""A Loader's options that decide the order, and their checks."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from framefeed.base.dtypes import Array
from framefeed.base.errors import check_bool, check_int, printable
from framefeed.base.indices import as_array
from framefeed.base.redaction import quoted
from framefeed.datasets.contents import Contents
from framefeed.order import ENDLESS_ALGORITHM
from framefeed.order.budget import Budget
from framefeed.order.shuffle import Blocks

BatchSize: TypeAlias = int | Budget | Sequence[int | Budget]


class Measure(NamedTuple):
    """One limit on a batch, once it is settled what it counts."""

    n: int
    field: str | None = None
    """The field that is measured, or None where each frame counts as one."""
    by_value: bool = False
    """Whether a frame costs its value in that field, and not its rows."""


class Ordering(NamedTuple):
    """A Loader's options that decide the order, and then what it has settled about them."""

    batch_size: BatchSize = 1
    """Once checked, a list has several limits, of which at most the last is a number."""
    shuffle: bool | Blocks = False
    seed: int = 0
    drop_last: bool = False
    weights: Sequence[float] | None = None
    epoch_size: int | None = None
    rank: int | None = None
    world_size: int | None = None
    even: bool = True
    measures: tuple[Measure, ...] = ()
    """What each limit of `batch_size` counts. A plain batch size has none."""
    ambiguity: str | None = None
    """Why the field that a budget measures cannot be told, until a saved state settles it."""
    algorithm: str = ENDLESS_ALGORITHM
    """The latest that may be used. It is an older one in a run whose saved state names that."""
    resumed_epoch: tuple[int, int] | None = None
    """Under `per_rank`, an epoch that was resumed, and the number of ranks that it began on."""

    @property
    def epochs_differ(self) -> bool:
        """Whether one epoch may have other frames than the next, or have them in another order."""
        return bool(self.shuffle) or self.weights is not None or self.epoch_size is not None


def validate_ordering(ordering: Ordering, data: Contents) -> Ordering:
    """Check a user's ordering options, and return them as plain Python values."""
    shuffle, weights, epoch_size = ordering.shuffle, ordering.weights, ordering.epoch_size
    batch_size = _validate_batch_size(ordering.batch_size)
    if not isinstance(shuffle, Blocks):
        try:
            shuffle = shuffle is not None and check_bool("shuffle", shuffle)
        except TypeError:
            raise TypeError(
                f"shuffle must be True, False or ff.Blocks(size, window), not {quoted(shuffle)}."
            ) from None
    return ordering._replace(
        batch_size=batch_size,
        shuffle=shuffle,
        weights=None if weights is None else _validate_weights(weights, data),
        epoch_size=None if epoch_size is None else _validate_epoch_size(epoch_size, data),
        seed=check_int("seed", ordering.seed),
        drop_last=ordering.drop_last is not None and check_bool("drop_last", ordering.drop_last),
        even=check_bool("even", ordering.even),
    )


def _validate_batch_size(given: object) -> BatchSize:
    """Check a batch size, a budget or a list of them. A list of one limit becomes that limit."""
    if not isinstance(given, Sequence) or isinstance(given, str | bytes):
        return _validate_limit(given)
    if not len(given):
        raise ValueError("batch_size is an empty list. Give it a number or an ff.Budget.")
    checked = [_validate_limit(limit) for limit in given]
    limits: list[int | Budget] = [*dict.fromkeys(b for b in checked if isinstance(b, Budget))]
    if numbers := [limit for limit in checked if isinstance(limit, int)]:
        limits.append(min(numbers))
    return limits if len(limits) > 1 else limits[0]


def _validate_limit(given: object) -> int | Budget:
    """Check one number of frames or budget."""
    if isinstance(given, Budget):
        return given
    if isinstance(given, bool) or not hasattr(given, "__index__"):
        raise TypeError(
            "batch_size must be a whole number, an ff.Budget or a list of those, not "
            f"{quoted(given):.80}."
        )
    return check_int("batch_size", given, 1)


def _validate_epoch_size(given: object, data: Contents) -> int:
    """Check that an epoch can have so many frames."""
    if isinstance(given, bool):
        raise TypeError(f"epoch_size must be a whole number of frames, not {given}.")
    size = check_int("epoch_size", given, 1, 1 << 61)
    if not len(data):
        raise ValueError(f"epoch_size is {size:,}, but the dataset has no frames to draw.")
    return size


def _validate_weights(given: Sequence[float], data: Contents) -> list[float]:
    """Check that there is a usable weight for each part, and return them as floats."""
    weights: Array = as_array(given)
    if weights.dtype.kind not in "biuf":
        raise TypeError(
            f"weights must be a list with a number for each part, not {quoted(given):.80}."
        )
    weights = weights.astype(np.float64)
    parts = data.part_names
    listed = np.array2string(weights, separator=", ", threshold=20)
    if weights.shape != (len(parts),):
        raise ValueError(
            f"weights has {weights.size} entries ({listed}), but the dataset has {len(parts)} "
            "parts; see dataset.parts."
        )
    if not ((weights >= 0) & (weights < 1e200)).all() or not weights.any():
        raise ValueError(
            f"weights must be finite, not negative and not all zero, but they are {listed}."
        )
    part_frames = np.bincount(data.frame_parts.ids, np.diff(data.frame_parts.starts), len(parts))
    undrawable = np.flatnonzero((part_frames == 0) & (weights > 0))
    if len(undrawable):
        part = undrawable[0]
        raise ValueError(
            f"Part {part} ({printable(parts[part])}) has no frames, so its weight must be 0, "
            f"not {weights[part]}."
        )
    return [*weights.tolist()]
