"""Frame numbers as users give them."""

from typing import Any

import numpy as np
import torch

from framefeed.base.buffers import require_memory
from framefeed.base.dtypes import Array, Ints


def frame_numbers(indices: Any, length: int) -> Ints:
    """A new 1-D array from a list, range, array or tensor of indices. Negative ones wrap."""
    if isinstance(indices, range) and indices:
        _require_within(min(indices[0], indices[-1]), max(indices[0], indices[-1]), length)
    array = as_array(indices)
    if array.ndim != 1:
        raise TypeError(
            f"Expected a flat list of frame indices, but found shape {array.shape}: "
            f"{indices!r:.80}."
        )
    if not len(array):
        return np.empty(0, np.int64)
    if array.dtype.kind not in "iu" and not all(type(i) is int for i in array.tolist()):
        raise TypeError(f"Frame indices must be whole numbers, not {array.dtype}: {indices!r:.80}.")
    if array.dtype == np.int64 and np.maximum.reduce(array.view(np.uint64)) < length:
        return array.copy()  # The usual case, in one pass: unsigned, a negative index is huge.
    low = int(array.min())
    _require_within(low, int(array.max()), length)
    numbers = array.astype(np.int64)
    if low < 0:
        numbers[numbers < 0] += length
    return numbers


def _require_within(low: int, high: int, length: int) -> None:
    if low < -length or high >= length:
        bad = high if high >= length else low
        raise IndexError(f"Index {bad} is out of range for a dataset of {length:,} frames.")


def batch_frames(indices: Any, length: int) -> Ints:
    """As `frame_numbers`, for a batch."""
    frames = frame_numbers(indices, length)
    if not len(frames):
        raise ValueError("A list of indices is empty, but a batch needs at least one frame.")
    return frames


def selection(indices: Any, length: int) -> Ints:
    """As `frame_numbers`, but a slice or a boolean mask will do too."""
    if isinstance(indices, slice):
        return np.arange(*indices.indices(length), dtype=np.int64)
    array = as_array(indices)
    if array.dtype != np.bool_:
        return frame_numbers(array, length)
    if array.size != length:
        raise IndexError(f"The mask has {array.size:,} entries, but there are {length:,} frames.")
    return np.flatnonzero(array)


def as_array(indices: Any) -> Array:
    if isinstance(indices, torch.Tensor):
        return indices.numpy(force=True)
    if isinstance(indices, range):
        # Its users copy it at least once.
        require_memory(16 * len(indices), f"Listing the indices of {indices}")
        return np.arange(indices.start, indices.stop, indices.step)
    if isinstance(indices, list | tuple) and indices and isinstance(indices[0], torch.Tensor):
        return torch.stack(list(indices)).numpy(force=True)
    return np.asarray(indices)
