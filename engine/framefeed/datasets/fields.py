"""Open sources as fields, whose frames lie along the axes of arrays or are cut by offsets.

`open_frames` and `Dataset.with_fields` both call this, so it gives `Contents` and no `Dataset`.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np

from framefeed.base.dtypes import INTEGERS, UNKNOWN_TO_NUMPY, Shape, dtype_name
from framefeed.base.errors import DataError, check_bool, check_int, did_you_mean
from framefeed.datasets.contents import Contents
from framefeed.datasets.counting_axes import CountingAxes
from framefeed.datasets.file_order import FileOrder
from framefeed.datasets.member_pairs import list_matches, require_same_matches
from framefeed.datasets.ragged import Ragged, flat_columns, open_ragged
from framefeed.datasets.runs import FrameAxes, frame_runs, value_recipe, warn_if_slow
from framefeed.formats.arrays import StoredArray, require_frame, require_length
from framefeed.formats.resolve import stored_arrays
from framefeed.order.run_labels import RunLabels
from framefeed.plan.column import column_from_runs, join_columns

_Option = TypeVar("_Option")


class _FieldOptions(NamedTuple):
    """The options of `open_frames` for one field. None leaves one open."""

    frame_ndim: int | None
    frames_last: bool | None
    stored_dtype: str | None


def open_fields(
    sources: Mapping[str, Any],
    *,
    frame_ndim: Any = None,
    frames_last: Any = None,
    stored_dtype: Any = None,
    frames: int | None = None,
) -> dict[str, Contents]:
    """Open each source as the contents of one field. An option is one value, or a dict by field.

    Given the number of `frames` that is wanted, a lone array may count them along several leading
    axes.
    """
    # A bare False does not overrule a file, but settles one that leaves its axes in doubt.
    settles_doubt = frames_last is not None and not isinstance(frames_last, Mapping)
    if settles_doubt:
        frames_last = check_bool("frames_last", frames_last) or None
    options = {"frame_ndim": frame_ndim, "frames_last": frames_last, "stored_dtype": stored_dtype}
    for option, value in options.items():
        if not isinstance(value, Mapping):
            continue
        for name in value:
            if name not in sources:
                raise ValueError(
                    f"{option} names the unknown field {name!r}. {did_you_mean(name, sources)}"
                )
    fields = {}
    for name, source in sources.items():
        if not isinstance(name, str):
            raise TypeError(f"Field names must be strings, not {name!r}.")
        own = _FieldOptions(
            frame_ndim=_for_field(frame_ndim, name, partial(check_int, "frame_ndim", minimum=0)),
            frames_last=_for_field(frames_last, name, partial(check_bool, "frames_last")),
            stored_dtype=_for_field(
                stored_dtype, name, partial(dtype_name, argument="stored_dtype")
            ),
        )
        if ragged := ragged_sources(name, source):
            fields[name] = _ragged_field(name, ragged, own)
        else:
            arrays = stored_arrays(source, repr(name))
            if settles_doubt:
                arrays = [array._replace(axes_in_doubt="") for array in arrays]
            fields[name] = _array_field(name, arrays, own, frames)
    require_same_matches({name: field.matches.get(name, ()) for name, field in fields.items()})
    warn_if_slow(field.columns[name] for name, field in fields.items())
    return fields


def ragged_sources(name: str, source: Any) -> Sequence[Ragged]:
    """Return each `Ragged` that a field's source is or lists; none if it is of another kind."""
    items = source if isinstance(source, list | tuple) else [source]
    ragged = [item for item in items if isinstance(item, Ragged)]
    if ragged and len(ragged) < len(items):
        raise TypeError(f"The list of sources for {name!r} mixes ff.Ragged with other kinds.")
    return ragged


def _for_field(option: Any, name: str, check: Callable[[Any], _Option]) -> _Option | None:
    """Return one field's checked value of an option that may be a dict by field."""
    value = option.get(name) if isinstance(option, Mapping) else option
    return None if value is None else check(value)


def _array_field(
    name: str, arrays: Sequence[StoredArray], options: _FieldOptions, frames: int | None
) -> Contents:
    """Return a field of the arrays' frames, end to end, with a part for each array."""
    frame_ndim, frames_last, stored_dtype = options
    if frames is not None and len(arrays) == 1:
        frame_ndim = _fitting_ndim(arrays[0], frames)
    if stored_dtype is not None:
        arrays = [array._replace(logical_dtype=stored_dtype) for array in arrays]
    dtype = common_value_type(arrays)
    axes = [_split_axes(array, frame_ndim, frames_last) for array in arrays]
    parts = _check_parts(name, arrays, axes)
    column = column_from_runs(
        run
        for array, own_axes in zip(arrays, axes, strict=True)
        for run in frame_runs(array, own_axes, value_recipe(array, dtype))
    )
    part_names = tuple(array.name for array in arrays)
    scan_shape = _scan_shape(arrays, axes)
    counts = [scan_shape] if scan_shape else map(_own_scan, arrays, axes)
    return Contents(
        {name: column},
        part_names,
        parts,
        scan_shape=scan_shape,
        counting_axes=CountingAxes.of(counts),
        matches={name: list_matches(arrays, [own.total for own in axes])},
        file_order=FileOrder.of(part_names, (array.text_order for array in arrays)),
    )


def _ragged_field(name: str, sources: Sequence[Ragged], options: _FieldOptions) -> Contents:
    """Return a field of the frames of several `Ragged`, end to end, with a part for each."""
    arrays, offsets = [], []
    for source in sources:
        array, starts = open_ragged(source, repr(name))
        arrays.append(array._replace(logical_dtype=options.stored_dtype or array.logical_dtype))
        offsets.append(starts)
    if options.frames_last or options.frame_ndim not in (None, len(arrays[0].shape)):
        raise ValueError(
            f"The offsets of {name!r} say what a frame is, so frame_ndim and frames_last do not "
            "apply to it. Give them as dicts of the other fields."
        )
    pairs = list(zip(arrays, offsets, strict=True))
    axes = [FrameAxes((len(starts) - 1,), array.shape) for array, starts in pairs]
    parts = _check_parts(name, arrays, axes)
    dtype = common_value_type(arrays)
    columns = [flat_columns({name: array}, starts, {name: dtype})[name] for array, starts in pairs]
    part_names = tuple(array.name for array in arrays)
    return Contents(
        {name: join_columns(columns)}, part_names, parts, file_order=FileOrder.of(part_names)
    )


def common_value_type(arrays: Sequence[StoredArray]) -> str:
    """Return the type in which the values of these arrays are joined."""
    names = {array.value_type(): array.name for array in arrays}
    return common_type(names, " and ".join(names.values()))


def common_type(dtypes: Iterable[str], what: str) -> str:
    """Return the type that NumPy would join these in. Those that it lacks count as float32.

    Integers that no integer type holds together are refused. `what` names them for that message.
    """
    distinct = sorted(set(dtypes))
    if len(distinct) == 1:
        return distinct[0]
    widened = ("float32" if dtype in UNKNOWN_TO_NUMPY else dtype for dtype in distinct)
    common = reduce(np.promote_types, map(np.dtype, widened)).name
    if common not in INTEGERS and set(distinct) <= {"bool", *INTEGERS}:
        raise DataError(
            f"{what} hold {' and '.join(distinct)}, which could only be joined as {common}, and "
            "that rounds large integers. Open them apart, give them one type with ff.Cast, and "
            "join them with ff.concat."
        )
    return common


def _fitting_ndim(array: StoredArray, frames: int) -> int | None:
    """Return a `frame_ndim` that gives this many frames, or None if none does.

    The format's own comes first, and otherwise the largest that fits.
    """
    if array.frame_ndim is not None and _split_axes(array, None, None).total == frames:
        return array.frame_ndim
    counting_first = array.shape[::-1] if array.frames_last else array.shape
    rank = len(array.shape)
    for ndim in reversed(range(rank)):
        if math.prod(counting_first[: rank - ndim]) == frames:
            return ndim
    return None


def _split_axes(array: StoredArray, frame_ndim: int | None, frames_last: bool | None) -> FrameAxes:
    """Decide which of the array's axes count frames. An option of None is left to the format."""
    if array.axes_in_doubt and frames_last is None:
        raise DataError(f"{array.name} {array.axes_in_doubt}")
    shape = array.shape
    frame_ndim = array.frame_ndim if frame_ndim is None else frame_ndim
    frames_last = array.frames_last if frames_last is None else frames_last
    if frame_ndim is None and not shape:
        raise DataError(
            f"{array.name} holds a single number, so no axis counts frames. With frame_ndim=0 it "
            "is one frame."
        )
    ndim = len(shape) - 1 if frame_ndim is None else frame_ndim
    if ndim > len(shape):
        raise DataError(f"frame_ndim is {ndim}, but {array.name} has only the axes {shape}.")
    if frames_last:
        frame, counts = shape[:ndim], shape[ndim:]
    else:
        counts, frame = shape[: len(shape) - ndim], shape[len(shape) - ndim :]
    require_frame(array.name, frame, "If several axes count frames, set frame_ndim.")
    return FrameAxes(counts, frame, frames_last)


def _scan_shape(arrays: Sequence[StoredArray], axes: Sequence[FrameAxes]) -> Shape | None:
    """Return a lone array's counting axes, or a shape that all arrays state and together fill."""
    if len(axes) == 1 and len(axes[0].counts) > 1:
        return axes[0].counts
    stated, *others = {array.scan_shape for array in arrays}
    if others or stated is None or len(stated) < 2 or min(stated) < 1:
        return None
    fits = math.prod(stated) == sum(own.total for own in axes)
    return tuple(map(int, stated)) if fits else None


def _own_scan(array: StoredArray, axes: FrameAxes) -> Shape:
    """Return the axes that count one array's frames, with a row of them cut up as its file says."""
    return _scan_shape([array], [axes]) or axes.counts


def _check_parts(name: str, arrays: Sequence[StoredArray], axes: Sequence[FrameAxes]) -> RunLabels:
    """Check that the arrays' frames can be joined, and return which array each frame is from."""
    filled = [(array, own.frame) for array, own in zip(arrays, axes, strict=True) if own.total]
    for array, frame in filled[1:]:
        first, expected = filled[0]
        if frame[1:] != expected[1:] or len(frame) != len(expected):
            raise DataError(
                f"Frames of {first.name} have shape {expected}, but those of {array.name} have "
                f"{frame}. Within a field only the first axis of a frame may vary."
            )
    lengths = [own.total for own in axes]
    require_length(f"Field {name!r}, from {arrays[0].name} on,", sum(lengths))
    return RunLabels.from_lengths(lengths)
