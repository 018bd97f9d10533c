"""Batches that are filled up to a total size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from framefeed.base.descriptions import opaque
from framefeed.base.dtypes import Array, Ints
from framefeed.base.errors import check_int
from framefeed.jit.compiling import compiled


@opaque
@dataclass(frozen=True)
class Budget:
    """A `batch_size` that fills each batch with frames that cost at most `n` together.

    What a frame costs depends on `field`:

    - For a field with an axis, the length of its first axis, padding included.
    - For a scalar, its value, such as a count of edges. The whole field is read when the loader is
      made. A missing value costs nothing. One that is negative or not whole is an error.
    - For None, its atoms; else the length of a field whose first axis varies; else that of any
      field with an axis. If that leaves several with different sizes, using the loader is a
      `ValueError`, unless it has loaded a state, which says what was measured.

    If one frame alone costs more than `n`, making the loader is a `ValueError` that names the
    frame, unless its part has weight 0.

    A list of limits, such as `[ff.Budget(512), ff.Budget(20_000, "edges"), 32]`, ends a batch where
    the next frame would pass any of them. A number limits the frames. All that is said here holds
    for a list too.

    Shuffled frames of different sizes would fill more batches in one epoch than in another, but
    trainers ask for `len(loader)` only once. So every epoch gets one length: the longest of the
    first eight, or from 10,000 batches on, the first plus at most 2%. A shorter epoch has a few
    batches halved, and a longer one is shuffled again. No frame is lost, and no budget is passed.

    With `weights` and no shuffle, each epoch draws another stretch of a part. The length is then
    that of the costliest stretches, so parts that are sorted by size leave many batches half full.

    Args:
        n: The most that the frames of one batch may cost, such as a number of atoms or rows.
        field: The name of the field that is measured, or None to have it chosen.

    Example:
        >>> texts = ff.open_frames({"tokens": ff.Ragged(np.arange(12), [0, 3, 5, 9, 12])})
        >>> loader = ff.Loader(texts, ff.Budget(7, "tokens"), collate="pack")
        >>> [batch["tokens_ptr"].tolist() for batch in loader]
        [[0, 3, 5], [0, 4, 7]]
        >>> loader = ff.Loader(texts, [ff.Budget(99, "tokens"), 3], collate="pack")
        >>> [batch["frame_index"].tolist() for batch in loader]
        [[0, 1, 2], [3]]
    """

    n: int
    field: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", check_int("Budget's n", self.n, 1))
        if not isinstance(self.field, str | None):
            raise TypeError(f"Budget's field must be a field's name or None, not {self.field!r}.")


class Limit(NamedTuple):
    """One limit on a batch, with what each frame costs under it."""

    n: int
    sizes: Callable[[Ints], Ints]
    """Gives the sizes of some frames."""
    largest: int
    """No frame that is drawn is larger than this."""
    padded: bool
    """Whether each frame costs as much as the longest in its batch."""


class BatchFiller:
    """Cuts a sequence of frames, which may come in pieces, into batches that keep to all limits."""

    def __init__(self, limits: Sequence[Limit]) -> None:
        self._limits = limits
        self._most = np.array([limit.n for limit in limits])
        self._padded = np.array([limit.padded for limit in limits])
        # The batch that is being filled. At first there is none, so the first frame opens one.
        self._stream, self._count = -1, 0
        self._held = np.zeros(len(limits), np.int64)

    def opens(self, frames: Ints, streams: Ints) -> Array:
        """Return which of the next frames begin a batch. Those of two `streams` never share one."""
        sizes = np.stack([limit.sizes(frames) for limit in self._limits], dtype=np.int64)
        opens = np.empty(len(frames), np.bool_)
        self._stream, self._count = _fill_greedily(
            sizes, streams, self._most, self._padded, self._stream, self._count, self._held, opens
        )
        return opens


@compiled
def _fill_greedily(
    sizes: Ints,
    streams: Ints,
    most: Ints,
    padded: Array,
    stream: int,
    count: int,
    held: Ints,
    opens: Array,
) -> tuple[int, int]:
    """Set `opens` for the frames that begin a batch, and return the last batch's stream and frames.

    `sizes`, `most`, `padded` and `held` have an entry for each limit. The batch that was open
    before is of `stream`, and has `count` frames. `held` is kept at the sum of the open batch's
    sizes, or where it is padded, at the greatest of them.
    """
    for i in range(len(streams)):
        count += 1
        is_over = streams[i] != stream
        for limit in range(len(most)):
            if padded[limit]:
                held[limit] = max(held[limit], sizes[limit, i])
                is_over |= count * held[limit] > most[limit]
            else:
                held[limit] += sizes[limit, i]
                is_over |= held[limit] > most[limit]
        opens[i] = is_over
        if is_over:
            stream, count = streams[i], 1
            for limit in range(len(most)):
                held[limit] = sizes[limit, i]
    return stream, count
