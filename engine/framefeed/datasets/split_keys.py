"""The keys by which `split` keeps frames together, and their hashes.

A hash depends on a key's value alone, and may never change: a key that moved to another side would
be validated on after it had been trained on. A number has one hash in every type, and so has text
that spells it, since the type that a file's key gets depends on the other frames.
"""

import hashlib
import math
import os
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from framefeed.base.dtypes import Array
from framefeed.base.errors import DataError, did_you_mean, require_unmasked
from framefeed.base.indices import as_array
from framefeed.base.redaction import quoted
from framefeed.datasets.atoms.absent import absence_markers
from framefeed.datasets.contents import Contents
from framefeed.datasets.whole_pass import read_column

_LEAST_INTEGER = -(2**63)


def frame_keys(data: Contents, by: Any, metadata: Callable[[str], Array]) -> Array:
    """Return the key of each frame, given `split`'s argument. `metadata` is the dataset's."""
    if not isinstance(by, str):
        keys = _given_keys(by)
        if not keys.ndim or keys.size != len(data):
            raise ValueError(
                f'by must be "part", a name, or an array with a key for each of the '
                f"{len(data):,} frames, but it has the shape {keys.shape}: {quoted(by):.80}."
            )
        data.counting_axes.require_same("by", keys.shape, data.description)
        return keys.ravel()
    if by in data.columns and by not in data.text_keys:
        return _field_keys(data, by)
    if not any(text.key == by for text in data.texts):
        advice = did_you_mean(by, ["part", *data.text_keys, *data.columns])
        raise ValueError(f"The dataset has no field or text value {quoted(by)}. {advice}")
    keys = metadata(by)
    _require_keys(data, by, keys == "", "metadata")
    return keys


def _field_keys(data: Contents, field: str) -> Array:
    """Read the one value that each frame has in a field. Refuse frames that lack it."""
    column = data.columns[field]
    if any(axis != 1 for axis in column.shape):
        raise ValueError(
            f"by needs one value for each frame, but field {field!r} has frames of shape "
            f"{column.shape}. Work the keys out from dataset.read({field!r}), and pass that array."
        )
    is_absent = ~column.present()
    for marker in absence_markers(data.columns, field):
        is_absent |= _given_keys(read_column(marker.column, field)).ravel() == marker.absent
    _require_keys(data, field, is_absent, "read")
    return _given_keys(read_column(column, field)).ravel()


def _require_keys(data: Contents, name: str, is_absent: Array, method: str) -> None:
    """Refuse frames that lack a key, which could be one group or as many as there are frames."""
    if is_absent.any():
        frame = np.flatnonzero(is_absent)[0]
        raise DataError(
            f"Frame {frame:,} ({data.part_names[data.frame_parts.at(frame)]}) has no {name!r} to "
            f"split by; {is_absent.sum():,} of the {len(data):,} frames lack it. To keep those "
            f"together, pass by=dataset.{method}({name!r}). Otherwise take them out first, or pass "
            "an array that has a key for each."
        )


def _given_keys(keys: Any) -> Array:
    """Return a user's list, array or tensor of keys as an array with the same values."""
    if isinstance(keys, list | tuple) and keys and isinstance(keys[0], torch.Tensor):
        keys = torch.stack(list(keys))
    if isinstance(keys, torch.Tensor):
        return as_array(keys.double() if keys.is_floating_point() else keys)
    require_unmasked("by", keys)
    array = as_array(keys)
    # NumPy would round a list's large integers, or spell a NaN that stands among text.
    is_mixed = isinstance(keys, list | tuple) and array.dtype.kind in "fSU"
    return np.array(keys, object) if is_mixed else array


def key_hashes(keys: Array) -> Array:
    """Return a uint64 for each of a flat array of keys. They are distinct, but not yet mixed."""
    if keys.dtype.kind in "biu":
        return keys.astype(np.uint64)
    is_missing = keys != keys
    if keys.dtype.kind == "O":
        is_missing |= np.equal(keys, np.array(None))
    if is_missing.any():
        frame = is_missing.argmax()
        raise DataError(
            f"Frame {frame:,} has the key {keys[frame]}, which says nothing of the frames that it "
            "belongs with. Pass an array that has a key for each frame, or take those frames out."
        )
    if keys.dtype.kind == "f":
        return _float_hashes(keys.astype(np.float64))
    if keys.dtype.kind == "M":
        keys = np.datetime_as_string(keys, unit="auto")  # The same text for every unit.
    items = keys.tolist()
    hashes = {key: _hash(key) for key in set(items)}
    return np.fromiter(map(hashes.__getitem__, items), np.uint64, len(items))


def _float_hashes(keys: Array) -> Array:
    """Return what `_hash` does for each float64: an integer's own bits, or else the float's."""
    hashes = keys.view(np.uint64).copy()
    is_whole = (keys == np.trunc(keys)) & (keys >= _LEAST_INTEGER) & (keys < 2.0**64)
    sizes = np.abs(keys[is_whole]).astype(np.uint64)
    hashes[is_whole] = np.where(keys[is_whole] < 0, -sizes, sizes)
    return hashes


def _hash(key: object) -> int:
    """Return the hash of one number, text or string of bytes."""
    if isinstance(key, np.generic):
        key = key.item()
    if isinstance(key, os.PathLike):
        key = os.fspath(key)
    if isinstance(key, bytes):
        key = key.decode(errors="surrogateescape")
    if isinstance(key, str):
        key = _spelt_number(key)
    if isinstance(key, int | float) and _LEAST_INTEGER <= key < 2**64 and key == int(key):
        return int(key) % 2**64
    if isinstance(key, float):
        return int.from_bytes(struct.pack("<d", key), "little")
    if not isinstance(key, int | str):
        raise TypeError(f"The keys in by must be numbers or text, not {quoted(key):.80}.")
    text = str(key).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def _spelt_number(text: str) -> int | float | str:
    """Return the finite number that a text spells, or else the text."""
    if "_" not in text:  # Python would read the names 1_23 and 12_3 as one number.
        with suppress(ValueError):
            return int(text)
        with suppress(ValueError):
            if math.isfinite(float(text)):
                return float(text)
    return text
