"""From the decoded values of neighbouring records to a table, a key at a time.

Making a NumPy array of each value would cost more than reading it. So a record's array stays a
plain tuple, which no decoder gives for anything else, and the bytes of those alike are joined.
"""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from framefeed.base.dtypes import Array, Ints, Shape
from framefeed.datasets.atoms.elements import SYMBOLS
from framefeed.datasets.atoms.table import Table, Values

Packed: TypeAlias = tuple[str, Shape, bytes]
"""An array's type, shape and bytes. The first length may be -1."""
ByFrame: TypeAlias = dict[int, Any]
ByKey: TypeAlias = dict[str, ByFrame]

_PARTS = ("key_value_pairs", "data", "info")
_VECTORS = ("positions", "forces")
_ABSENT = {"cell": np.zeros((3, 3)), "pbc": np.zeros(3, np.bool_)}
_WIDEST = {"f": np.float64, "i": np.int64, "u": np.int64, "b": np.bool_}


def packed(value: Any, dtype: Any = None) -> Packed:
    array = np.asarray(value, dtype)
    return array.dtype.str, array.shape, array.tobytes()


def unpacked(value: Any) -> Array:
    if type(value) is tuple:
        return np.frombuffer(value[2], value[0]).reshape(value[1])
    return np.asarray(value)


def by_key(records: Iterable[tuple[int, Mapping[str, Any]]]) -> ByKey:
    """The values of numbered records. None counts as absent."""
    found: ByKey = defaultdict(dict)
    for frame, record in records:
        for key, value in record.items():
            if value is not None:
                found[key][frame] = value
    return dict(found)


def table_of(frames: int, found: ByKey, per_atom: Collection[str]) -> Table:
    """`found` has `atomic_numbers` and `positions` for every frame. `per_atom` names further keys
    that have a row for each atom. Whatever does not fit raises a ValueError or the like.

    The values inside ASE's `key_value_pairs`, `data` and `info` go under their own keys, or under
    `data.key` where a frame has that key already. One inside any other is `outer.inner`.
    """
    for key in ("atomic_numbers", "positions"):
        if len(found[key]) < frames:
            raise KeyError(key)
    numbers = _atomic_numbers(found.pop("atomic_numbers"))
    counts = np.array([len(blob) for *_, blob in numbers.values()]) // _itemsizes(numbers)
    values = list(_of_atoms("atomic_numbers", numbers, counts))
    if wrong := [n for v in values for n in v.data[(v.data < 0) | (v.data >= len(SYMBOLS))][:1]]:
        raise ValueError(f"no element has the atomic number {wrong[0]}")
    values += [_structure(key, found.pop(key, {}), frames) for key in _ABSENT]
    parts = {part: found.pop(part) for part in _PARTS if part in found}
    taken = found | dict.fromkeys(["atomic_numbers", *_ABSENT], numbers)
    texts: ByKey = defaultdict(dict)
    for key, own in found.items():
        if key in per_atom or key in _VECTORS:
            values += _of_atoms(key, own, counts)
        else:
            values += _of_frames(key, own, texts)
    for part, records in parts.items():
        for key, own in by_key(records.items()).items():
            repeated = {frame: own.pop(frame) for frame in taken.get(key, ()) if frame in own}
            values += (*_of_frames(key, own, texts), *_of_frames(f"{part}.{key}", repeated, texts))
            taken[key] = taken.get(key, {}) | own
    return Table(counts, values, dict(texts), 0.0)


def _atomic_numbers(found: ByFrame) -> ByFrame:
    numbers = {
        f: v if type(v) is tuple else packed(v or np.zeros(0, int)) for f, v in found.items()
    }
    for dtype, rank in {(dtype, len(shape)) for dtype, shape, _ in numbers.values()}:
        if rank != 1 or np.dtype(dtype).kind not in "iu":
            raise ValueError(f"the atomic numbers are {np.dtype(dtype)}, with {rank} axes")
    return numbers


def _itemsizes(found: ByFrame) -> Ints:
    sizes = {dtype: np.dtype(dtype).itemsize for dtype in {value[0] for value in found.values()}}
    return np.array([sizes[value[0]] for value in found.values()])


def _frames(found: ByFrame) -> Ints:
    return np.fromiter(found, np.int64, len(found))


def _of_atoms(key: str, found: ByFrame, counts: Ints) -> Iterator[Values]:
    forms: dict[tuple[str, Shape], ByFrame] = defaultdict(dict)
    for frame, value in found.items():
        dtype, shape, blob = value if type(value) is tuple else packed(value)
        forms[dtype, (3,) if key in _VECTORS else shape[1:]][frame] = blob
    for (dtype, row), blobs in forms.items():
        frames, element = _frames(blobs), np.dtype(dtype)
        lengths = np.fromiter(map(len, blobs.values()), np.int64) / element.itemsize
        for wrong in np.flatnonzero(lengths != counts[frames] * math.prod(row))[:1]:
            atoms = counts[frames[wrong]]
            raise ValueError(f"{key} has {lengths[wrong]:g} values, for {atoms} atoms")
        data = np.frombuffer(b"".join(blobs.values()), element)
        widest = np.float64 if key in _VECTORS else _WIDEST.get(element.kind, np.float64)
        data = data.astype(widest, casting="same_kind", copy=False)
        yield Values(key, frames, data.reshape(counts[frames].sum(), *row), True)


def _structure(key: str, found: ByFrame, frames: int) -> Values:
    absent, texts = _ABSENT[key], defaultdict[str, ByFrame](dict)
    data, filled = np.repeat(absent[None], frames, axis=0), 0
    for values in _of_frames(key, found, texts):
        if values.key == key and values.data.shape[1:] == absent.shape:
            data[values.frames] = values.data
            filled += len(values.frames)
    if filled < len(found):
        raise ValueError(f"the {key} is not an array of shape {absent.shape}")
    return Values(key, np.arange(frames), data, False)


def _of_frames(key: str, found: ByFrame, texts: ByKey) -> Iterator[Values]:
    """The numbers among any values. The others go to `texts`."""
    for kind in dict.fromkeys(map(type, found.values())):
        own: ByFrame = {f: v for f, v in found.items() if type(v) is kind}
        if kind is str:
            texts[key] |= own
        elif kind is dict:
            for inner, items in by_key(own.items()).items():
                if inner != "__ase_objtype__":
                    yield from _of_frames(f"{key}.{inner}", items, texts)
        elif kind is tuple:
            yield from _of_arrays(key, own, texts)
        else:
            yield from _of_plain(key, own, texts)


def _of_arrays(key: str, found: ByFrame, texts: ByKey) -> Iterator[Values]:
    forms: dict[tuple[str, Shape, int], ByFrame] = defaultdict(dict)
    for frame, (dtype, shape, blob) in found.items():
        forms[dtype, shape, len(blob)][frame] = blob
    for (dtype, shape, _), blobs in forms.items():
        data = np.frombuffer(b"".join(blobs.values()), dtype).reshape(len(blobs), *shape)
        if (numbers := _numeric(data)) is not None:
            yield Values(key, _frames(blobs), numbers, False)
        else:
            texts[key] |= {frame: _text(found[frame]) for frame in blobs}


def _of_plain(key: str, found: ByFrame, texts: ByKey) -> Iterator[Values]:
    """Numbers, or lists."""
    if (numbers := _numeric(list(found.values()))) is not None:
        yield Values(key, _frames(found), numbers, False)
        return
    arrays = {}
    for frame, value in found.items():
        if (numbers := _numeric(_plain(value))) is not None:
            arrays[frame] = packed(numbers)
        else:
            texts[key][frame] = _text(value)
    yield from _of_arrays(key, arrays, texts)


def _numeric(value: Any) -> Array | None:
    """A value as a real array, if it is one. A complex number becomes its two parts."""
    with suppress(ValueError):  # Lists of unequal lengths.
        array = np.asarray(value)
        if array.dtype.kind == "c":
            array = np.stack([array.real, array.imag], axis=-1)
        if array.dtype.kind in "fib" or (array.dtype.kind == "u" and np.all(array < 2**63)):
            return array.astype(_WIDEST[array.dtype.kind], copy=False)
    return None


def _plain(value: Any) -> Any:
    """With lists in place of arrays."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return unpacked(value).tolist() if isinstance(value, tuple) else value


def _text(value: Any) -> str:
    return json.dumps(_plain(value), default=str)
