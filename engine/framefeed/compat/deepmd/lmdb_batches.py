"""The frames of a batch from DeePMD's LMDB, decoded a field at a time.

DeePMD decodes the first frame, which settles every name, type, default and flag. The others follow
it if they are stored alike.
"""

from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np
from deepmd.dpmodel.utils.lmdb_data import _canonical_lmdb_key, decode_lmdb_frame

from framefeed.loading.internal import Array, Ints

_BOOKKEEPING = ("atom_numbs", "atom_names", "orig")
_COUNTS = ("natoms", "real_natoms_vec")


class IrregularError(Exception):
    """The frames differ in more than their values and their numbers of atoms."""


def decoded(stored: Sequence[bytes], keys: list[int], config: Any, layout: Any) -> dict[str, Any]:
    """What DeePMD's `decode_lmdb_batch` gives for these frames."""
    first = decode_lmdb_frame(stored[0], keys[0], config, copy_arrays=False)
    fields = _fields([msgpack.unpackb(frame) for frame in stored])
    sizes: Ints = layout.n_node
    if "atype" not in fields or "min_pair_dist" in first or first["coord"].shape[0] != sizes[0]:
        raise IrregularError
    batch: dict[str, Any] = {"fid": keys, "sid": np.zeros(1, np.int64)}
    for name, model in first.items():
        if name.startswith("find_"):
            batch[name] = np.float32(model != 0)
        elif name not in ("fid", "type", *_COUNTS):
            stride = layout.strides.get(name)
            # The values of one frame, or of one atom.
            unit = model if stride is None else model[:stride]
            units = np.ones_like(sizes) if stride is None else sizes
            if name in fields:
                values = _values(fields[name], name, unit, units, config)
            else:
                values = np.tile(unit.reshape(-1), units.sum())
            if name == "atype":
                batch |= {key: _counts(values, sizes, config.ntypes) for key in _COUNTS}
            values = values.reshape(-1, *unit.shape)
            batch[name] = values if stride is None else _laid_out(values, name, layout)
    return batch | {"n_node": sizes} if layout.ragged else batch


def _fields(frames: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    """Every frame's encoded array, by the name that DeePMD gives it."""
    names = frames[0].keys()
    if any(frame.keys() != names for frame in frames):
        raise IrregularError
    fields = {
        _canonical_lmdb_key(name): [frame[name] for frame in frames]
        for name in names
        if name not in _BOOKKEEPING
    }
    for name, arrays in fields.items():
        types = {array.get("type") if type(array) is dict else None for array in arrays}
        if name.startswith("find_") or len(types) > 1 or None in types:
            raise IrregularError
    return fields


def _values(
    arrays: list[dict[str, Any]], name: str, unit: Array, units: Ints, config: Any
) -> Array:
    """The arrays end to end. Each holds its frame's `units` times as much as `unit`."""
    dtype, pieces = np.dtype(arrays[0]["type"]), [array["data"] for array in arrays]
    repeat = getattr(config.data_requirements.get(name), "repeat", 1)
    if list(map(len, pieces)) != (units * (unit.size * dtype.itemsize // repeat)).tolist():
        raise IrregularError
    values = np.frombuffer(b"".join(pieces), dtype).astype(unit.dtype.newbyteorder("="))
    if name == "atype" and config.type_remap is not None:
        real = values >= 0
        values[real] = config.type_remap[values[real]]
    return values if repeat == 1 else values.repeat(repeat)


def _counts(types: Array, sizes: Ints, known: int) -> Ints:
    """For each frame, its atoms twice, and then those of each type."""
    slots = np.repeat(np.arange(len(sizes)) * (known + 2) + 2, sizes) + types
    real = (types >= 0) & (types < known)
    counts = np.bincount(slots[real], minlength=len(sizes) * (known + 2)).reshape(len(sizes), -1)
    counts[:, :2] = sizes[:, None]
    return counts


def _laid_out(atoms: Array, name: str, layout: Any) -> Array:
    """The values of each atom, end to end or padded to the longest frame."""
    sizes, tail = layout.n_node, atoms.shape[2:]
    if layout.ragged:
        return atoms.reshape(-1, *tail)
    if len(atoms) < len(sizes) * layout.width:
        fill = -1 if name == "atype" else 0
        padded = np.full((len(sizes), layout.width, *atoms.shape[1:]), fill, atoms.dtype)
        padded[np.arange(layout.width) < sizes[:, None]] = atoms
        atoms = padded
    return atoms.reshape(len(sizes), -1, *tail)
