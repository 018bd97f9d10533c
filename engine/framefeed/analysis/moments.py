"""Running means and deviations in float64, which stay accurate where the mean dwarfs the spread."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from framefeed.base.dtypes import Array, Shape
from framefeed.jit.compiling import compiled

_ELEMENTS_IN_CACHE = 1024


@dataclass(frozen=True)
class Statistics:
    """The result of `ff.statistics`, under which the members are described."""

    mean: torch.Tensor
    std: torch.Tensor
    min: float
    max: float


class _Summary(NamedTuple):
    """What is known of the values of each element. Where there are none, its mean is NaN."""

    counts: Array
    means: Array
    variances: Array
    min: float
    """Over all elements; infinite if there are no values."""
    max: float

    def pooled(self, axes: tuple[int, ...]) -> "_Summary":
        """Return the summary of all the values along these axes."""
        if not axes:
            return self
        counts = self.counts.sum(axes)

        def average(terms: Array) -> Array:
            total = np.sum(self.counts * terms, axes, where=self.counts > 0)
            return np.asarray(total / counts)

        with np.errstate(invalid="ignore", over="ignore"):
            means = average(self.means)
            variances = average(self.variances + abs(self.means - np.expand_dims(means, axes)) ** 2)
        return _Summary(counts, means, variances, self.min, self.max)

    def joined(self, other: "_Summary") -> "_Summary":
        """Return the summary of the values of both, which have one shape."""
        return _Summary(
            counts=np.stack([self.counts, other.counts]),
            means=np.stack([self.means, other.means]),
            variances=np.stack([self.variances, other.variances]),
            min=np.minimum(self.min, other.min),
            max=np.maximum(self.max, other.max),
        ).pooled((0,))

    def statistics(self) -> Statistics:
        """Return it as users get it."""
        has_values = self.counts.any()
        return Statistics(
            mean=torch.from_numpy(self.means),
            std=torch.from_numpy(np.asarray(np.sqrt(self.variances))),
            min=float(self.min) if has_values else math.nan,
            max=float(self.max) if has_values else math.nan,
        )


class Moments:
    """Running sums, from which the mean and deviation of each element follow.

    The sums are of deviations from each element's first value, its *centre*. A complex element
    counts as two real ones.

    Args:
        shape: Of each frame that is added.

    Attributes:
        count: The frames added so far.
    """

    def __init__(self, shape: Shape) -> None:
        self.count = 0
        self.shape = shape
        self._min, self._max = np.inf, -np.inf
        self._is_complex = False
        # One entry for each real element, once the first frames have shown how many there are.
        self._centres = self._sums = self._squares = self._counts = np.zeros(0)

    def add(self, frames: Array, present: Array | None = None) -> None:
        """Add frames to the sums. With `present`, a mask of their shape, only those count."""
        if not frames.size:
            return
        values = np.ascontiguousarray(frames).reshape(-1, math.prod(self.shape))
        self._is_complex = values.dtype.kind == "c"
        reals = values.view(values.real.dtype)
        if not self.count:
            self._centres, self._sums, self._squares, self._counts = np.zeros((4, reals.shape[1]))
        self.count += len(values)
        if present is None:
            self._update_extremes(values)
            new = np.flatnonzero(self._counts == 0)
            self._centres[new] = np.nan_to_num(reals[0, new].astype(float), posinf=0, neginf=0)
            _add_deviations(reals, self._centres, self._sums, self._squares)
            self._counts += len(values)
        else:
            mask = np.ascontiguousarray(present).reshape(values.shape)
            self._update_extremes(values[mask])
            mask = mask.repeat(2, axis=1) if self._is_complex else mask
            _add_present(reals, mask, self._centres, self._sums, self._squares, self._counts)

    def _update_extremes(self, values: Array) -> None:
        """Widen the minimum and maximum. NumPy's functions keep a NaN, which Python's may drop."""
        if values.size:
            magnitudes = abs(values) if self._is_complex else values
            self._min = np.minimum(self._min, float(magnitudes.min()))
            self._max = np.maximum(self._max, float(magnitudes.max()))

    def summary(self) -> _Summary:
        """Return the summary of what has been added, which must be at least one frame."""
        counts = self._counts
        with np.errstate(invalid="ignore", over="ignore"):
            mean_deviations = self._sums / counts
            means = self._centres + mean_deviations
            variances = np.maximum(self._squares / counts - mean_deviations**2, 0)
        if self._is_complex:
            counts, means = counts[::2], means.view(np.complex128)
            variances = variances[::2] + variances[1::2]
        shape = self.shape
        return _Summary(
            counts.reshape(shape),
            means.reshape(shape),
            variances.reshape(shape),
            self._min,
            self._max,
        )

    def result(self) -> Statistics:
        """Return the statistics of each element."""
        return self.summary().statistics()


class PooledMoments:
    """Running sums over frames and over some of their axes, along which the frames may differ.

    Each element has sums of its own while the frames keep their shape, and these are pooled
    afterwards. So no sum is longer than the number of frames, and rounding stays small.

    Args:
        axes: The axes of a frame to average over.
        skip_nan: Whether to leave out NaN.
    """

    def __init__(self, axes: tuple[int, ...], skip_nan: bool) -> None:
        self._axes = axes
        self._skip_nan = skip_nan
        self._current: Moments | None = None
        self._earlier: _Summary | None = None
        """Of the frames before the last change of shape."""

    def add(self, frames: Array, present: Array | None = None) -> None:
        """Add frames to the sums. With `present`, a mask over frames and rows, only those count."""
        if not frames.size or (present is not None and not present.any()):
            return
        if present is not None:  # Its axes are the first ones, and NumPy lines up the last.
            present = np.broadcast_to(present.T, frames.T.shape).T
        if self._skip_nan and frames.dtype.kind in "fc":
            is_number = frames == frames  # Only NaN differs from itself.
            if not is_number.all():
                present = is_number if present is None else present & is_number
        if self._current is None or self._current.shape != frames.shape[1:]:
            self._earlier = self._summary()
            self._current = Moments(frames.shape[1:])
        self._current.add(frames, present)

    def _summary(self) -> _Summary | None:
        """Return the summary of all the frames so far, if there are any."""
        if self._current is None:
            return None
        latest = self._current.summary().pooled(self._axes)
        return latest if self._earlier is None else self._earlier.joined(latest)

    def result(self) -> Statistics | None:
        """Return the statistics, or None if no values were added."""
        summary = self._summary()
        return None if summary is None else summary.statistics()


@compiled
def _add_deviations(values: Array, centres: Array, sums: Array, squares: Array) -> None:
    """Add each row's deviations from `centres` to `sums`, and their squares to `squares`."""
    # A piece of every frame at a time, so that the sums stay in the nearest cache.
    for start in range(0, len(centres), _ELEMENTS_IN_CACHE):
        piece = slice(start, start + _ELEMENTS_IN_CACHE)
        piece_centres, piece_sums, piece_squares = centres[piece], sums[piece], squares[piece]
        for frame in range(len(values)):
            row = values[frame][piece]
            for i in range(len(row)):
                deviation = row[i] - piece_centres[i]
                piece_sums[i] += deviation
                piece_squares[i] += deviation * deviation


@compiled
def _add_present(
    values: Array, present: Array, centres: Array, sums: Array, squares: Array, counts: Array
) -> None:
    """Do as `_add_deviations` for the values that are present. Count them, and set new centres."""
    for frame in range(len(values)):
        for i in range(len(centres)):
            if present[frame, i]:
                value = np.float64(values[frame, i])
                if counts[i] == 0 and np.isfinite(value):
                    centres[i] = value
                deviation = value - centres[i]
                sums[i] += deviation
                squares[i] += deviation * deviation
                counts[i] += 1
