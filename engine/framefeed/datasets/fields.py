"""Fields whose frames lie along axes of arrays."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from framefeed.base.dtypes import UNKNOWN_TO_NUMPY, Shape, stored_element
from framefeed.base.errors import DataError, did_you_mean, whole_number
from framefeed.base.warn import warn
from framefeed.datasets.contents import Contents
from framefeed.datasets.ragged import Ragged, flat_columns, values_and_starts
from framefeed.datasets.runs import conversion, frame_runs, warn_if_slow
from framefeed.formats.address import stored_arrays
from framefeed.formats.arrays import StoredArray, require_frame, require_length
from framefeed.order.membership import Membership
from framefeed.plan.column import column_of, join


class _Axes(NamedTuple):
    counts: Shape
    frame: Shape
    frames_last: bool


def open_fields(
    sources: Mapping[str, Any],
    *,
    frame_ndim: Any = None,
    frames_last: Any = False,
    stored_dtype: Any = None,
    frames: int | None = None,
) -> dict[str, Contents]:
    """Open each source as a dataset of one field. An option is one value, or a dict by field.

    Given the number of `frames`, a lone array may count them along several leading axes.
    """
    # A bare False is the default, so only one in a dict overrules a file.
    frames_last = frames_last or None
    options = {"frame_ndim": frame_ndim, "frames_last": frames_last, "stored_dtype": stored_dtype}
    for option, value in options.items():
        for name in value if isinstance(value, Mapping) else ():
            if name not in sources:
                raise ValueError(
                    f"{option} names the unknown field {name!r}. {did_you_mean(name, sources)}"
                )
    fields = {}
    for name, source in sources.items():
        if not isinstance(name, str):
            raise TypeError(f"Field names must be strings, not {name!r}.")
        own = [v.get(name) if isinstance(v, Mapping) else v for v in options.values()]
        items = source if isinstance(source, list | tuple) else [source]
        if any(isinstance(item, Ragged) for item in items):
            fields[name] = _open_ragged(name, items, *own)
        else:
            fields[name] = _open_arrays(name, stored_arrays(source, repr(name)), frames, *own)
    warn_if_slow(field.columns[name] for name, field in fields.items())
    return fields


def _open_arrays(
    name: str,
    arrays: Sequence[StoredArray],
    frames: int | None,
    frame_ndim: Any,
    frames_last: Any,
    stored_dtype: Any,
) -> Contents:
    if frames is not None and len(arrays) == 1:
        frame_ndim = _fitting_ndim(arrays[0], frames)
    elements = [stored_element(a.dtype, a.name, stored_dtype or a.known_as) for a in arrays]
    dtype = common_type(element.name for element in elements)
    axes = [_split_axes(array, frame_ndim, frames_last) for array in arrays]
    parts = _parts(name, arrays, axes)
    column = column_of(
        run
        for array, element, split in zip(arrays, elements, axes, strict=True)
        for run in frame_runs(array, *split, conversion(element, dtype))
    )
    return Contents({name: column}, *parts, scan_shape=_scan_shape(arrays, axes))


def _open_ragged(
    name: str, sources: Sequence[Any], frame_ndim: Any, frames_last: Any, stored_dtype: Any
) -> Contents:
    if not all(isinstance(source, Ragged) for source in sources):
        raise TypeError(f"The list of sources for {name!r} mixes ff.Ragged with other kinds.")
    opened = [values_and_starts(source, repr(name)) for source in sources]
    arrays = [array._replace(known_as=stored_dtype or array.known_as) for array, _ in opened]
    if frames_last or frame_ndim not in (None, len(arrays[0].shape)):
        raise ValueError(
            f"The offsets of {name!r} say what a frame is, so frame_ndim and frames_last do not "
            "apply to it. Give them as dicts of the other fields."
        )
    axes = [_Axes((len(starts) - 1,), array.shape, False) for array, starts in opened]
    parts = _parts(name, arrays, axes)
    dtype = common_type(stored_element(a.dtype, a.name, a.known_as).name for a in arrays)
    columns = [
        flat_columns({name: array}, starts, {name: dtype})[name]
        for array, (_, starts) in zip(arrays, opened, strict=True)
    ]
    return Contents({name: join(columns)}, *parts)


def common_type(dtypes: Iterable[str]) -> str:
    """The type that NumPy would join these in."""
    distinct = sorted(set(dtypes))
    if len(distinct) == 1:
        return distinct[0]
    widened = ("float32" if dtype in UNKNOWN_TO_NUMPY else dtype for dtype in distinct)
    return reduce(np.promote_types, map(np.dtype, widened)).name


def _fitting_ndim(array: StoredArray, frames: int) -> int | None:
    """The axes of a frame that leave this many frames: the format's, or else the most that do."""
    if array.frame_ndim is not None and math.prod(_split_axes(array, None, None).counts) == frames:
        return array.frame_ndim
    rank = len(array.shape)
    fitting = (n for n in reversed(range(rank)) if math.prod(array.shape[: rank - n]) == frames)
    return next(fitting, None)


def _split_axes(array: StoredArray, frame_ndim: Any, frames_last: Any) -> _Axes:
    """The axes that count frames, and those of a frame. An option of None is left to the format."""
    shape = array.shape
    frame_ndim = array.frame_ndim if frame_ndim is None else frame_ndim
    frames_last = _format_puts_frames_last(array) if frames_last is None else bool(frames_last)
    if frame_ndim is None and not shape:
        raise DataError(
            f"{array.name} holds a single number, so no axis counts frames. With frame_ndim=0 it "
            "is one frame."
        )
    ndim = len(shape) - 1 if frame_ndim is None else whole_number("frame_ndim", frame_ndim, 0)
    if ndim > len(shape):
        raise DataError(f"frame_ndim is {ndim}, but {array.name} has only the axes {shape}.")
    if array.gap and (frames_last or ndim != len(shape) - 1):
        what = "Raw's frame_shape" if array.frame_ndim is None else "the file"
        raise ValueError(f"{array.name}: with a gap, {what} alone says what a frame is.")
    split = ndim if frames_last else len(shape) - ndim
    counts, frame = (
        (shape[split:], shape[:split]) if frames_last else (shape[:split], shape[split:])
    )
    require_frame(array.name, frame, "If several axes count frames, set frame_ndim.")
    return _Axes(counts, frame, frames_last)


def _format_puts_frames_last(array: StoredArray) -> bool:
    """An array with no `frame_ndim` was asked for as it is stored, so its format only advises."""
    if array.frames_last and array.frame_ndim is None:
        warn(
            f"{array.name} has shape {array.shape} with its frames last, but is read frames first. "
            "Pass frames_last=True, or name its group after the #."
        )
        return False
    return array.frames_last


def _scan_shape(arrays: Sequence[StoredArray], axes: Sequence[_Axes]) -> Shape | None:
    """A lone array's counting axes, or else a shape that all the arrays give and together fill."""
    if len(axes) == 1 and len(axes[0].counts) > 1:
        return axes[0].counts
    said, *others = {array.scan_shape for array in arrays}
    if others or said is None or len(said) < 2 or min(said) < 1:
        return None
    fits = math.prod(said) == sum(math.prod(split.counts) for split in axes)
    return tuple(map(int, said)) if fits else None


def _parts(
    name: str, arrays: Sequence[StoredArray], axes: Sequence[_Axes]
) -> tuple[tuple[str, ...], Membership]:
    """A part for each array, if their frames can be joined."""
    filled = [(a, split.frame) for a, split in zip(arrays, axes, strict=True) if all(split.counts)]
    for array, frame in filled[1:]:
        first, model = filled[0]
        if frame[1:] != model[1:] or len(frame) != len(model):
            raise DataError(
                f"Frames of {first.name} have shape {model}, but those of {array.name} have "
                f"{frame}. Within a field only the first axis of a frame may vary."
            )
    lengths = [math.prod(split.counts) for split in axes]
    require_length(f"Field {name!r}, from {arrays[0].name} on,", sum(lengths))
    return tuple(array.name for array in arrays), Membership.from_lengths(lengths)
