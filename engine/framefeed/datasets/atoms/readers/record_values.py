"""Making a table from the decoded values of neighbouring records, a key at a time.

A format's reader decodes each record into a dict, turns those into a `ByKey` with `group_by_key`,
and passes that to `build_table`. A value is what JSON or msgpack gives, or an `ArrayBytes`.

Making a NumPy array of each value would cost more than reading it. So a record's array stays a
plain tuple, which no decoder gives for anything else, and the bytes of those alike are joined.
"""

import base64
import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from types import NoneType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from framefeed.base.dtypes import Array, Ints, Shape
from framefeed.datasets.atoms.elements import SYMBOLS
from framefeed.datasets.atoms.labels import SECTION_LABELS, USER_SECTIONS
from framefeed.datasets.atoms.table import FrameTable, KeyValues

ArrayBytes: TypeAlias = tuple[str, Shape, bytes]
"""An array as its type, shape and bytes. The first length may be -1."""
ByFrame: TypeAlias = dict[int, Any]
"""One key's value in each frame that has it, in the order of the frames."""
ByKey: TypeAlias = dict[str, ByFrame]
"""The values of a group of records."""

_VECTORS = ("positions", "forces")
_WIDEST = {"f": np.float64, "i": np.int64, "u": np.int64, "b": np.bool_}


def array_with_nan(value: Any) -> Array:
    """Return a value as an array, with NaN for each None in a list of numbers.

    JSON has no NaN, so strict writers, such as fairchem 1's, put null in its place.
    """
    array = np.asarray(value)
    if array.dtype.kind == "O" and array.ndim:
        types = set(map(type, array.reshape(-1)))
        if NoneType in types and types <= {NoneType, int, float}:
            return array.astype(np.float64)
    return array


def as_atomic_numbers(values: Array) -> Ints:
    """Return numbers of any type as int64, or raise a ValueError if one is no element's."""
    is_known = (values >= 0) & (values < len(SYMBOLS))
    if values.dtype.kind == "f":
        is_known &= values == np.floor(values)
    if not is_known.all():
        raise ValueError(f"no element has the atomic number {values[~is_known][0]}")
    return values.astype(np.int64, copy=False)


def to_array_bytes(value: ArrayLike, dtype: DTypeLike | None = None) -> ArrayBytes:
    """Return a number, a list or a NumPy array as an `ArrayBytes`."""
    array = array_with_nan(value) if dtype is None else np.asarray(value, dtype)
    return array.dtype.str, array.shape, array.tobytes()


def to_array(value: Any) -> Array:
    """Return an `ArrayBytes`, a number or a list as a NumPy array."""
    if type(value) is tuple:
        dtype, shape, data = value
        array: Array = np.frombuffer(data, dtype).reshape(shape)
        return array
    return np.asarray(value)


def group_by_key(records: Iterable[tuple[int, Mapping[str, Any]]]) -> ByKey:
    """Return the values of records, which come with their frames, by key. None counts as absent."""
    by_key: ByKey = defaultdict(dict)
    for frame, record in records:
        for key, value in record.items():
            if value is not None:
                by_key[key][frame] = value
    return dict(by_key)


def build_table(frames: int, by_key: ByKey, per_atom: Collection[str]) -> FrameTable:
    """Return the table of a group of records. Its progress is left at 0.

    The values inside ASE's `key_value_pairs`, `data` and `info` go under their own keys, or under
    `data.key` where a frame has that key already. Numbers that a calculator could give always go
    there, as only all the files tell whether they have a rival. A value in any other dict is
    `outer.inner`. Whatever does not fit raises one of the errors that `parse_errors` translates.

    Args:
        frames: The number of records.
        by_key: Their values, with `atomic_numbers` and `positions` for each. It is used up.
        per_atom: The keys that have a row for each atom, besides those two and `forces`.
    """
    for key in ("atomic_numbers", "positions"):
        if len(by_key[key]) < frames:
            raise KeyError(key)
    numbers = _atomic_number_arrays(by_key.pop("atomic_numbers"))
    counts = _count_elements(numbers)
    values = [
        group._replace(data=as_atomic_numbers(group.data))
        for group in per_atom_values("atomic_numbers", numbers, counts)
    ]
    cell = _cell_or_pbc("cell", by_key.pop("cell", {}), np.zeros((frames, 3, 3)))
    values += [cell, _cell_or_pbc("pbc", by_key.pop("pbc", {}), np.any(cell.data, axis=2))]

    sections = {name: by_key.pop(name) for name in USER_SECTIONS if name in by_key}
    texts: ByKey = defaultdict(dict)
    for key, by_frame in by_key.items():
        if key in per_atom or key in _VECTORS:
            values += per_atom_values(key, by_frame, counts)
        else:
            values += _frame_values(key, by_frame, texts)

    # The frames that have each key so far. Those of `numbers` are all of them.
    taken = by_key | dict.fromkeys(["atomic_numbers", "cell", "pbc"], numbers)
    for section, records in sections.items():
        for key, by_frame in _decode_base64(group_by_key(records.items())).items():
            earlier = taken.get(key, {})
            taken[key] = earlier | by_frame
            full_key = f"{section}.{key}"
            moved = earlier.keys() & by_frame.keys()
            if full_key in SECTION_LABELS:
                moved |= {n for n, value in by_frame.items() if type(value) not in (str, dict)}
            prefixed = {frame: by_frame.pop(frame) for frame in sorted(moved)}
            values += _frame_values(key, by_frame, texts)
            values += _frame_values(full_key, prefixed, texts)
    return FrameTable(counts, values, dict(texts), progress=0.0)


def _decode_base64(by_key: ByKey) -> ByKey:
    """Return the values with arrays in place of the base64 that SchNetPack wrote until 2019.

    Beside each such text, a record has `_shape_<key>` and `_dtype_<key>`.
    """
    for key in [key for key in by_key if f"_shape_{key}" in by_key and f"_dtype_{key}" in by_key]:
        shapes, dtypes = by_key.pop(f"_shape_{key}"), by_key.pop(f"_dtype_{key}")
        for frame, value in by_key[key].items():
            if type(value) is str and frame in shapes and frame in dtypes:
                shape = tuple(_to_lists(shapes[frame]))
                by_key[key][frame] = dtypes[frame], shape, base64.b64decode(value, validate=True)
    return by_key


def _atomic_number_arrays(by_frame: ByFrame) -> ByFrame:
    """Return each frame's atomic numbers as an `ArrayBytes` of numbers with one axis, or raise."""
    no_atoms = np.zeros(0, int)  # NumPy would take an empty list for floats.
    arrays = {
        frame: value if type(value) is tuple else to_array_bytes(value or no_atoms)
        for frame, value in by_frame.items()
    }
    for dtype, axes in {(dtype, len(shape)) for dtype, shape, _ in arrays.values()}:
        if axes != 1 or np.dtype(dtype).kind not in "iuf":
            raise ValueError(f"the atomic numbers are {np.dtype(dtype)}, with {axes} axes")
    return arrays


def _count_elements(arrays: ByFrame) -> Ints:
    """Return the number of elements in each frame's `ArrayBytes`, going by its bytes."""
    dtypes = {dtype for dtype, _, _ in arrays.values()}
    itemsizes = {dtype: np.dtype(dtype).itemsize for dtype in dtypes}
    return np.array([len(data) // itemsizes[dtype] for dtype, _, data in arrays.values()])


def _frame_numbers(by_frame: ByFrame) -> Ints:
    """Return the frames that have a value."""
    return np.fromiter(by_frame, np.int64, len(by_frame))


def per_atom_values(key: str, by_frame: ByFrame, counts: Ints) -> Iterator[KeyValues]:
    """Yield the values of a key that must have a row for each of a frame's `counts` atoms."""
    groups: dict[tuple[str, Shape], ByFrame] = defaultdict(dict)
    for frame, value in by_frame.items():
        dtype, shape, blob = value if type(value) is tuple else to_array_bytes(value)
        groups[dtype, (3,) if key in _VECTORS else shape[1:]][frame] = blob
    for (dtype, row_shape), blobs in groups.items():
        frames, element = _frame_numbers(blobs), np.dtype(dtype)
        sizes = np.fromiter(map(len, blobs.values()), np.int64) / element.itemsize
        wrong = np.flatnonzero(sizes != counts[frames] * math.prod(row_shape))
        if len(wrong):
            atoms = counts[frames[wrong[0]]]
            raise ValueError(f"{key} has {sizes[wrong[0]]:g} values, for {atoms} atoms")
        data = np.frombuffer(b"".join(blobs.values()), element)
        widest = np.float64 if key in _VECTORS else _WIDEST.get(element.kind, np.float64)
        data = data.astype(widest, casting="same_kind", copy=False)
        yield KeyValues(key, frames, data.reshape(counts[frames].sum(), *row_shape), per_atom=True)


def _cell_or_pbc(key: str, by_frame: ByFrame, data: Array) -> KeyValues:
    """Return `cell` or `pbc` for all the frames. `data` is filled in, and has their defaults."""
    shape = data.shape[1:]
    filled = 0
    for values in _frame_values(key, by_frame, texts=defaultdict(dict)):
        if values.key == key and values.data.shape[1:] == shape:
            if key == "pbc" and not ((values.data == 0) | (values.data == 1)).all():
                raise ValueError("the pbc is not three booleans")
            data[values.frames] = values.data
            filled += len(values.frames)
    if filled < len(by_frame):
        raise ValueError(f"the {key} is not an array of shape {shape}")
    return KeyValues(key, np.arange(len(data)), data, per_atom=False)


def _frame_values(key: str, by_frame: ByFrame, texts: ByKey) -> Iterator[KeyValues]:
    """Yield the numbers among a key's values, which may be anything. Add the rest to `texts`."""
    for kind in dict.fromkeys(map(type, by_frame.values())):
        alike: ByFrame = {frame: value for frame, value in by_frame.items() if type(value) is kind}
        if kind is str:
            texts[key] |= alike
        elif kind is bytes:
            texts[key] |= {n: text.decode(errors="surrogateescape") for n, text in alike.items()}
        elif kind is dict:
            for inner, items in group_by_key(alike.items()).items():
                if inner != "__ase_objtype__":
                    yield from _frame_values(f"{key}.{inner}", items, texts)
        elif kind is tuple:
            yield from _array_values(key, alike, texts)
        else:
            yield from _python_values(key, alike, texts)


def _array_values(key: str, arrays: ByFrame, texts: ByKey) -> Iterator[KeyValues]:
    """Do as `_frame_values`, for values that are all `ArrayBytes`."""
    groups: dict[tuple[str, Shape, int], ByFrame] = defaultdict(dict)
    for frame, (dtype, shape, blob) in arrays.items():
        groups[dtype, shape, len(blob)][frame] = blob
    for (dtype, shape, _), blobs in groups.items():
        data = np.frombuffer(b"".join(blobs.values()), dtype).reshape(len(blobs), *shape)
        numbers = _to_numbers(data)
        if numbers is not None:
            yield KeyValues(key, _frame_numbers(blobs), numbers, per_atom=False)
        else:
            texts[key] |= {frame: _to_json(arrays[frame]) for frame in blobs}


def _python_values(key: str, by_frame: ByFrame, texts: ByKey) -> Iterator[KeyValues]:
    """Do as `_frame_values`, for values of one other type, such as floats or lists."""
    numbers = _to_numbers(list(by_frame.values()))
    if numbers is not None:
        yield KeyValues(key, _frame_numbers(by_frame), numbers, per_atom=False)
        return
    # They differ in shape, or some are not numbers, so each is converted on its own.
    arrays = {}
    for frame, value in by_frame.items():
        numbers = _to_numbers(_to_lists(value))
        if numbers is not None:
            arrays[frame] = to_array_bytes(numbers)
        else:
            texts[key][frame] = _to_json(value)
    yield from _array_values(key, arrays, texts)


def _to_numbers(value: Any) -> Array | None:
    """Return a value as an array of float64, int64 or bool, or None if it cannot be one.

    Complex numbers gain a last axis, with their two parts.
    """
    with suppress(ValueError):  # Lists of unequal lengths.
        array = array_with_nan(value)
        if array.dtype.kind == "c":
            array = np.stack([array.real, array.imag], axis=-1)
        if array.dtype.kind in "fib" or (array.dtype.kind == "u" and np.all(array < 2**63)):
            return array.astype(_WIDEST[array.dtype.kind], copy=False)
    return None


def _to_lists(value: Any) -> Any:
    """Return a value with lists in place of each `ArrayBytes`, at any depth."""
    if isinstance(value, dict):
        return {key: _to_lists(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_to_lists, value))
    return to_array(value).tolist() if isinstance(value, tuple) else value


def _to_json(value: Any) -> str:
    """Return the text that stands for a value which is not numbers."""
    return json.dumps(_to_lists(value), default=str, ensure_ascii=False)
