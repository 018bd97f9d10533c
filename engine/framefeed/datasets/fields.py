"""Fields whose frames lie along axes of arrays."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from framefeed.base.dtypes import UNKNOWN_TO_NUMPY, Shape, stored_element
from framefeed.base.errors import DataError, did_you_mean, whole_number
from framefeed.datasets.runs import conversion, frame_runs, warn_if_slow
from framefeed.formats.address import stored_arrays
from framefeed.formats.arrays import StoredArray, require_frame, require_length
from framefeed.plan.column import Column, column_of


class OpenField(NamedTuple):
    column: Column
    names: list[str]
    """Of its arrays."""
    lengths: list[int]

    @property
    def label(self) -> str:
        more = f" and {len(self.names) - 1:,} more" if len(self.names) > 1 else ""
        return self.names[0] + more


def open_fields(
    sources: Mapping[str, Any],
    *,
    frame_ndim: Any = None,
    frames_last: Any = False,
    stored_dtype: Any = None,
    frames: int | None = None,
) -> dict[str, OpenField]:
    """Open each source. An option is one value, or a dict by field.

    Given the number of `frames`, a lone array may count them along several leading axes.
    """
    options = {"frame_ndim": frame_ndim, "frames_last": frames_last, "stored_dtype": stored_dtype}
    for option, value in options.items():
        for name in value if isinstance(value, Mapping) else ():
            if name not in sources:
                raise ValueError(
                    f"{option} names the unknown field {name!r}. {did_you_mean(name, sources)}"
                )
    fields, every_run = {}, []
    for name, source in sources.items():
        if not isinstance(name, str):
            raise TypeError(f"Field names must be strings, not {name!r}.")
        ndim, last, stored = (
            v.get(name) if isinstance(v, Mapping) else v for v in options.values()
        )
        arrays = stored_arrays(source, repr(name))
        if frames is not None and len(arrays) == 1:
            shape = arrays[0].shape
            fitting = (
                n
                for n in reversed(range(len(shape)))
                if math.prod(shape[: len(shape) - n]) == frames
            )
            ndim = next(fitting, None)
        elements = [stored_element(a.dtype, a.name, stored or a.known_as) for a in arrays]
        dtype = common_type(element.name for element in elements)
        axes = [_split_axes(array, ndim, bool(last)) for array in arrays]
        _require_joinable(arrays, axes)
        lengths = [math.prod(counts) for counts, _ in axes]
        require_length(f"Field {name!r}, from {arrays[0].name} on,", sum(lengths))
        runs = [
            run
            for array, element, (counts, frame) in zip(arrays, elements, axes, strict=True)
            for run in frame_runs(array, counts, frame, bool(last), conversion(element, dtype))
        ]
        every_run += runs
        fields[name] = OpenField(column_of(runs), [array.name for array in arrays], lengths)
    warn_if_slow(every_run)
    return fields


def common_type(dtypes: Iterable[str]) -> str:
    """The type that NumPy would join these in."""
    distinct = sorted(set(dtypes))
    if len(distinct) == 1:
        return distinct[0]
    widened = ("float32" if dtype in UNKNOWN_TO_NUMPY else dtype for dtype in distinct)
    return reduce(np.promote_types, map(np.dtype, widened)).name


def _split_axes(array: StoredArray, frame_ndim: Any, frames_last: bool) -> tuple[Shape, Shape]:
    """The axes that count frames, and the shape of a frame."""
    shape = array.shape
    if frame_ndim is None and not shape:
        raise DataError(
            f"{array.name} holds a single number, so no axis counts frames. With frame_ndim=0 it "
            "is one frame."
        )
    ndim = len(shape) - 1 if frame_ndim is None else whole_number("frame_ndim", frame_ndim, 0)
    if ndim > len(shape):
        raise DataError(f"frame_ndim is {ndim}, but {array.name} has only the axes {shape}.")
    if array.gap and (frames_last or ndim != len(shape) - 1):
        raise ValueError(f"{array.name}: with a gap, Raw's frame_shape alone says what a frame is.")
    split = ndim if frames_last else len(shape) - ndim
    counts, frame = (
        (shape[split:], shape[:split]) if frames_last else (shape[:split], shape[split:])
    )
    require_frame(array.name, frame, "If several axes count frames, set frame_ndim.")
    return counts, frame


def _require_joinable(arrays: Sequence[StoredArray], axes: Sequence[tuple[Shape, Shape]]) -> None:
    filled = [(a, frame) for a, (counts, frame) in zip(arrays, axes, strict=True) if all(counts)]
    for array, frame in filled[1:]:
        first, model = filled[0]
        if frame[1:] != model[1:] or len(frame) != len(model):
            raise DataError(
                f"Frames of {first.name} have shape {model}, but those of {array.name} have "
                f"{frame}. Within a field only the first axis of a frame may vary."
            )
