"""`PadGraphs`, the batch transform that gives every batch of graphs the same shapes.

Only shapes are looked at, and nothing is uploaded, so on a GPU it never waits for the device.

Users' pickles name this module, so the class stays here with its fields as they are.
"""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from framefeed.base.descriptions import opaque
from framefeed.base.errors import DataError, check_int
from framefeed.base.redaction import quoted
from framefeed.datasets.atoms.batch_axes import (
    ATOM_MASK,
    EDGE,
    EDGE_MASK,
    FRAME,
    FRAME_MASK,
    OFFSETS,
    VARYING,
    atom_offsets_key,
    known_axes,
    note_axes,
)
from framefeed.datasets.atoms.neighbors import listed_cutoff, restore_cutoff
from framefeed.datasets.atoms.schema import ATOMS, DEEPMD, AtomSchema, find_schema
from framefeed.datasets.contents import ATOM
from framefeed.devices.executor import Batch
from framefeed.plan.spec import FRAME_INDEX

_UNPADDED = "unpadded"
_AXIS_BY_ARGUMENT = {"per_atom": ATOM, "per_edge": EDGE, "per_frame": FRAME, "unpadded": _UNPADDED}
_MASKS = {ATOM: ATOM_MASK, EDGE: EDGE_MASK, FRAME: FRAME_MASK}
_SPARE = {ATOM: 1, EDGE: 0, FRAME: 1}
"""The least that has to be left over on each axis."""
_LIMITS = {ATOM: "ff.Budget({})", EDGE: 'ff.Budget({}, "edges")', FRAME: "{}"}
_Values: TypeAlias = Any
"""A NumPy array where one can hold a tensor's values, and else a tensor. Each of torch's calls
would give up the GIL, and takes several times as long."""
_IN_NUMPY = {torch.float64, torch.float32, torch.int64, torch.int32, torch.bool}


@opaque
@dataclass(frozen=True)
class PadGraphs:
    """A batch transform that pads graphs, so that every tensor has one shape in all batches.

    A compiled model is then compiled once. It follows `ff.Neighbors`, and comes before an adapter
    such as `ToMace`. It appends frames: the first takes all spare atoms and edges, and the others
    are empty. Bool `atom_mask`, `edge_mask` and `frame_mask` are true for all that is real.

    Spare atoms are of an element that the batch has. Spare edges join one of them to its own image
    in a periodic cube of twice the cutoff, so a batch with no cells gets them, as zeros for the
    real frames. A spare `frame_index` is -1, and all else that is spare is zero or false. See
    docs/potentials.md#static-shapes.

    Args:
        atoms: The atoms in every batch, of which at least one has to be spare.
        edges: The edges in every batch.
        frames: The frames in every batch, of which at least one has to be spare.
        per_atom: The keys that your own transforms add with a row for each atom. The axes of a
            dataset's fields are known, but none is guessed from a length.
        per_edge: Likewise, those with a row for each edge.
        per_frame: Likewise, those with a row for each frame.
        unpadded: The keys to pass on as they are.

    Raises:
        DataError: On a batch that does not fit. It names the limit to set.
        ValueError: On a batch with a tensor whose axis is not known, or whose lengths are its own.

    Example:
        >>> positions = torch.tensor([[0.0, 0, 0], [1, 0, 0], [5, 0, 0]])
        >>> batch = ff.Neighbors(2.0)({"positions": positions, "atom_ptr": torch.tensor([0, 3])})
        >>> batch = ff.PadGraphs(atoms=5, edges=4, frames=3)(batch)
        >>> batch["atom_ptr"].tolist(), batch["edge_index"].tolist()
        ([0, 3, 5, 5], [[0, 1, 3, 3], [1, 0, 3, 3]])
        >>> batch["frame_mask"].tolist()
        [True, False, False]
    """

    atoms: int
    edges: int
    frames: int
    _: KW_ONLY
    per_atom: Iterable[str] = ()
    per_edge: Iterable[str] = ()
    per_frame: Iterable[str] = ()
    unpadded: Iterable[str] = ()

    def __post_init__(self) -> None:
        """Check the options, and store them as plain numbers and tuples."""
        for name, least in (("atoms", 1), ("edges", 0), ("frames", 2)):
            object.__setattr__(self, name, check_int(name, getattr(self, name), least))
        named: set[str] = set()
        for name in _AXIS_BY_ARGUMENT:
            given = getattr(self, name)
            is_list = isinstance(given, Iterable) and not isinstance(given, str)
            keys = tuple(given) if is_list else (given,)
            if not all(isinstance(key, str) for key in keys):
                raise TypeError(f"{name} must be a list of keys, not {quoted(given):.80}.")
            if twice := named.intersection(keys):
                raise ValueError(f"{name} names {min(twice)!r}, which is given another axis too.")
            named.update(keys)
            object.__setattr__(self, name, keys)

    def __call__(self, batch: Batch) -> Batch:
        """Return the batch with its spare frames, on the device that it is on."""
        schema, cutoff = _schema_and_cutoff(batch)
        positions = batch[schema.positions]
        real = {
            ATOM: positions.shape[0],
            EDGE: batch["edge_index"].shape[1],
            FRAME: batch[atom_offsets_key(batch, schema.positions)].shape[0] - 1,
        }
        total = {ATOM: self.atoms, EDGE: self.edges, FRAME: self.frames}
        _require_room(real, total)
        axes = known_axes(batch)
        for name, axis in _AXIS_BY_ARGUMENT.items():
            for key in getattr(self, name):
                axes[key] = axis
        if schema.cell not in batch:
            shape = (9,) if schema is DEEPMD else (3, 3)
            batch = {**batch, schema.cell: positions.new_zeros(real[FRAME], *shape)}
        if not batch[schema.cell].is_floating_point():
            batch = {**batch, schema.cell: batch[schema.cell].double()}  # For the spare cube.

        padded: dict[str, _Values] = {}
        for key, tensor in batch.items():
            known = axes.get(key)
            if known is None and key.endswith("_ptr") and key.removesuffix("_ptr") in batch:
                known = axes[key] = OFFSETS
            if known == _UNPADDED or not isinstance(tensor, torch.Tensor) or not tensor.ndim:
                continue
            if known == OFFSETS:
                padded[key] = _padded_offsets(key, batch, axes, real, total)
            elif key == "edge_index":
                padded[key] = _padded_index(tensor, self.edges, real[ATOM])
            else:
                padded[key] = _with_zeros(tensor, _padded_length(key, tensor, known, real, total))
        _describe_spare_frames(padded, schema, cutoff, real)
        for axis, key in _MASKS.items():
            padded[key], axes[key] = _mask(real[axis], total[axis], positions), axis

        result = dict(batch)
        for key, values in padded.items():
            result[key] = torch.from_numpy(values) if type(values) is np.ndarray else values
        restore_cutoff(result, cutoff)
        return note_axes(axes, result)


def _schema_and_cutoff(batch: Batch) -> tuple[AtomSchema, float]:
    """Return a batch's vocabulary and cutoff, or refuse one that is not as `Neighbors` gave it."""
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"PadGraphs takes a dict of tensors, not a {type(batch).__name__}. Put it before the "
            "transform that makes one."
        )
    schema = find_schema(batch)
    if schema is None or not all(
        key in batch
        for key in (atom_offsets_key(batch, schema.positions), "edge_index", "unit_shifts")
    ):
        raise ValueError(
            f"PadGraphs needs packed atoms and their edges, but the batch has {list(batch)}. Use "
            'collate="pack", and put ff.Neighbors before PadGraphs.'
        )
    for key in _MASKS.values():
        if key in batch:
            raise ValueError(
                f"PadGraphs adds {key}, but the batch has that already. Pad only once, and give "
                "a field of that name another."
            )
    cutoff = listed_cutoff(batch)
    if cutoff is None:
        raise ValueError(
            "PadGraphs makes spare edges longer than the cutoff, but these pairs are not the "
            "tensors that ff.Neighbors gave. Put both in batch_transforms, or state the cutoff, "
            'as in batch["edge_ptr"].neighbor_cutoff = 5.0.'
        )
    return schema, cutoff


def _require_room(real: Mapping[str, int], total: Mapping[str, int]) -> None:
    """Refuse a batch that does not fit, and say which limit would keep it from coming."""
    for axis, spare in _SPARE.items():
        room = total[axis] - spare
        if real[axis] > room:
            reason = ", since one has to be spare" if spare else ""
            raise DataError(
                f"A batch has {real[axis]:,} {axis}s, but PadGraphs({axis}s={total[axis]}) has "
                f"room for {room:,}{reason}. Raise {axis}s, or put {_LIMITS[axis].format(room)} "
                "among the limits in batch_size."
            )


def _padded_length(
    key: str,
    tensor: torch.Tensor,
    axis: str | None,
    real: Mapping[str, int],
    total: Mapping[str, int],
) -> int:
    """Return the length that a tensor is padded to, or refuse one that has not this axis."""
    if axis is None:
        raise ValueError(
            f"PadGraphs does not know what the rows of {key!r} stand for. Name it in per_atom, "
            f'per_edge, per_frame or unpadded, as in per_atom=["{key}"]. An adapter such as '
            "ToMace goes after PadGraphs."
        )
    if axis == VARYING:
        raise ValueError(
            f"The shape of {key!r} varies from frame to frame, so PadGraphs cannot give it one "
            "shape. Leave it out of the fields, or name it in unpadded, or in per_atom if it is "
            "packed with a row for each atom."
        )
    length = tensor.shape[0]
    rows_each = length // real[FRAME] if axis == FRAME else 1
    if length != rows_each * real[axis]:
        raise ValueError(
            f"{key!r} has the shape {tuple(tensor.shape)}, which does not fit the batch's "
            f"{real[axis]:,} {axis}s. If it is not per {axis}, name it in another of PadGraphs' "
            "per_atom, per_edge, per_frame and unpadded."
        )
    return rows_each * total[axis]


def _padded_offsets(
    key: str,
    batch: Batch,
    axes: Mapping[str, str],
    real: Mapping[str, int],
    total: Mapping[str, int],
) -> _Values:
    """Return the offsets under `key`, with an end for each spare frame."""
    field, frames = key.removesuffix("_ptr"), real[FRAME]
    axis = field if field in (ATOM, EDGE) else axes.get(field)
    offsets = _with_zeros(batch[key], total[FRAME] + 1)
    if axis in (ATOM, EDGE):
        offsets[frames + 1 :] = total[axis]
    elif axis == FRAME and field in batch:
        offsets[1:] = len(batch[field]) // frames
        offsets = offsets.cumsum(0)
    else:  # Spare frames have no rows in a field that is not padded.
        offsets[frames + 1 :] = offsets[frames]
    return offsets


def _describe_spare_frames(
    padded: Mapping[str, _Values], schema: AtomSchema, cutoff: float, real: Mapping[str, int]
) -> None:
    """Fill in the spare values that are not zero."""
    atoms, frames = real[ATOM], real[FRAME]
    for key, lightest in ((ATOMS.species, 1), (DEEPMD.species, 0)):
        if key in padded:
            # The model knows every element of the batch, and virtual atoms have the lowest species.
            padded[key][atoms:] = padded[key][:atoms].max() if atoms else lightest
    # Models that work out a stress make the edges' vectors again from the shifts and the cells.
    padded["unit_shifts"][real[EDGE] :, 0] = 1
    cells = padded[schema.cell].reshape(-1, 9)
    cells[frames:, ::4] = 2 * cutoff
    if schema.pbc in padded:
        padded[schema.pbc].reshape(len(cells), -1)[frames:] = True
    if FRAME_INDEX in padded:
        padded[FRAME_INDEX][frames:] = -1


def _fits_numpy(tensor: torch.Tensor) -> bool:
    """Return whether NumPy can stand in for torch on a tensor."""
    return tensor.is_cpu and tensor.dtype in _IN_NUMPY and not tensor.requires_grad


def _with_zeros(tensor: torch.Tensor, length: int) -> _Values:
    """Return a copy of a tensor, with rows of zeros up to `length`."""
    values: _Values = tensor.numpy() if _fits_numpy(tensor) else tensor
    shape = length, *values.shape[1:]
    result = tensor.new_zeros(shape) if values is tensor else np.zeros(shape, values.dtype)
    result[: len(values)] = values
    return result


def _padded_index(index: torch.Tensor, edges: int, spare_atom: int) -> _Values:
    """Return a copy of `edge_index`, with pairs of one atom with itself up to `edges`."""
    values: _Values = index.numpy() if _fits_numpy(index) else index
    result = index.new_empty(2, edges) if values is index else np.empty((2, edges), values.dtype)
    real = values.shape[1]
    result[:, :real], result[:, real:] = values, spare_atom
    return result


def _mask(real: int, total: int, like: torch.Tensor) -> _Values:
    """Return `total` flags on the device of `like`, of which the first `real` are true."""
    mask = np.zeros(total, bool) if like.is_cpu else like.new_zeros(total, dtype=torch.bool)
    mask[:real] = True
    return mask
