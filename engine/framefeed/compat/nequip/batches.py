"""NequIP's batches: its keys and shapes for a dataset's fields, its frames, and padding.

This is the only module that uses NequIP's registries of fields, whose names are private by their
spelling, though it exports them.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import torch
from nequip.data import _CARTESIAN_TENSOR_FIELDS, _LONG_FIELDS, get_field_type

from framefeed.base.dtypes import Shape, torch_dtype
from framefeed.base.errors import DataError
from framefeed.compat.graphs import without_virtual_atoms
from framefeed.datasets.atoms.batch_axes import ATOM_MASK, FRAME_MASK
from framefeed.datasets.atoms.neighbors import restore_cutoff
from framefeed.datasets.atoms.pad_graphs import PadGraphs
from framefeed.datasets.atoms.schema import ATOMS, IS_VIRTUAL
from framefeed.datasets.contents import ATOM, Contents
from framefeed.devices.executor import Batch
from framefeed.plan.column import NO_AXIS, Column

NEQUIP_KEYS = {ATOMS.positions: "pos", ATOMS.energy: "total_energy"}
"""By our names, where the two differ."""
FIELD_NAMES = {key: field for field, key in NEQUIP_KEYS.items()}
BATCHING_KEYS = ("batch", "num_atoms")
SHIFTS = "edge_cell_shift"
_AXES = {"node": ATOM, "graph": NO_AXIS}
_FLAT_KEYS = (ATOMS.species, "atom_types")
"""Any other key with one number for each atom or frame has a last axis of 1."""
_FROM_VOIGT = [0, 5, 4, 5, 1, 3, 4, 3, 2]


def level_of(key: str) -> str | None:
    """Return "node", "graph" or "edge", as NequIP has registered a key, or None if it has not."""
    level: str | None = get_field_type(key, error_on_unregistered=False)
    return level


class _Conversion(NamedTuple):
    """How one field becomes one of NequIP's keys."""

    field: str
    is_per_atom: bool
    mask: str | None
    """The field that is false for frames which lack it."""
    dtype: torch.dtype | None
    shape: Shape | None
    """Of an atom's or a frame's value. This and the type are None where they are right already."""
    is_voigt: bool


class ToNequip:
    """Turns a packed batch into NequIP's, with its edges if it has any. Absent labels are NaN.

    Args:
        data: What the batches come from. The fields that NequIP has a key for are delivered.
        required: The fields that the user has asked for, which are refused rather than left out.

    Attributes:
        fields: Those that a batch must have.
    """

    def __init__(self, data: Contents, required: Collection[str]) -> None:
        self._conversions: dict[str, _Conversion] = {}
        for field, column in data.columns.items():
            key = NEQUIP_KEYS.get(field, field)
            if key in self._conversions:
                raise DataError(
                    f"{data.description} has both {self._conversions[key].field} and {field}, "
                    f"which would be NequIP's {key}. Leave one of them out."
                )
            fits = level_of(key) in _AXES and column.axis == _AXES[str(level_of(key))]
            if fits and key not in BATCHING_KEYS:
                self._conversions[key] = _conversion(data, field, key, column)
            elif field in required:
                level = "node" if column.axis == ATOM else "graph"
                raise DataError(
                    f"{field} of {data.description} has the shape {column.shape}, but {key} is not "
                    f"among NequIP's {level} fields of one shape. Register it with "
                    "nequip.data.register_fields, give it another key, or leave it out."
                )
        used = {name for each in self._conversions.values() for name in (each.field, each.mask)}
        self.fields = [field for field in data.columns if field in used or field == IS_VIRTUAL]

    def __call__(self, batch: Batch) -> Batch:
        if IS_VIRTUAL in batch:
            batch, _ = without_virtual_atoms(batch, batch["atom_ptr"])
        data = batching_keys(batch["atom_ptr"])
        for key, (field, is_per_atom, mask, dtype, shape, is_voigt) in self._conversions.items():
            value = batch[field]
            if dtype is not None:
                value = value.to(dtype)
            if is_voigt:
                value = value[:, _FROM_VOIGT]
            if shape is not None:
                value = value.reshape(len(value), *shape)
            if mask is not None:
                value = _nan_unless(
                    batch[mask][data["batch"]] if is_per_atom else batch[mask], value
                )
            data[key] = value
        return with_edges(data, batch) if "edge_index" in batch else data


def with_edges(data: Batch, searched: Batch) -> Batch:
    """Add the edges of a batch from `Neighbors` to one of NequIP's. Both order a pair alike."""
    data["edge_index"] = searched["edge_index"]
    if ATOMS.cell in data:
        # torch would start threads of its own for so many values.
        shifts = searched["unit_shifts"].numpy().astype(data["pos"].numpy().dtype)
        data[SHIFTS] = torch.from_numpy(shifts)
    return data


def _conversion(data: Contents, field: str, key: str, column: Column) -> _Conversion:
    """Return how a field gets the type and shape that NequIP's `from_ase` gives its key."""
    is_per_atom, stored_type = column.axis == ATOM, torch_dtype(column.dtype)
    dtype = torch.get_default_dtype() if stored_type.is_floating_point else stored_type
    dtype = torch.int64 if key in _LONG_FIELDS else dtype
    mask = ATOMS.flag_key(field) if ATOMS.flag_key(field) in data.columns else None
    if mask is not None and not dtype.is_floating_point:
        raise DataError(
            f"Some frames of {data.description} lack {field}, and whole numbers have no NaN to "
            "stand for that. Give every frame one, or leave it out."
        )
    stored_shape = column.shape[1:] if is_per_atom else column.shape
    shape: Shape | None = None
    if key in _CARTESIAN_TENSOR_FIELDS and stored_shape != (3, 3):
        if stored_shape not in ((6,), (9,)):
            raise DataError(
                f"{field} of {data.description} has the shape {column.shape}, but NequIP's {key} "
                "needs 6 or 9 numbers. Give it another key, or leave it out."
            )
        shape = 3, 3
    elif not stored_shape and key not in _FLAT_KEYS:
        shape = (1,)
    return _Conversion(
        field=field,
        is_per_atom=is_per_atom,
        mask=mask,
        dtype=None if dtype == stored_type else dtype,
        shape=shape,
        is_voigt=shape == (3, 3) and stored_shape == (6,),
    )


def _nan_unless(is_kept: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return the values, with NaN in the rows that are not kept."""
    return values.where(is_kept.view(-1, *[1] * (values.ndim - 1)), torch.nan)


def batching_keys(atom_ptr: torch.Tensor) -> Batch:
    """Return each atom's frame and each frame's number of atoms, under NequIP's keys."""
    offsets = atom_ptr.numpy()  # Each of torch's calls would give up the GIL.
    counts = offsets[1:] - offsets[:-1]
    frames = np.arange(len(counts)).repeat(counts)
    return {"batch": torch.from_numpy(frames), "num_atoms": torch.from_numpy(counts)}


def atom_ptr_of(data: Batch) -> torch.Tensor:
    """Return each frame's first atom in one of NequIP's batches, and then the total."""
    offsets = np.zeros(len(data["num_atoms"]) + 1, np.int64)
    data["num_atoms"].numpy().cumsum(out=offsets[1:])
    return torch.from_numpy(offsets)


def _edge_ptr_of(data: Batch, atom_ptr: torch.Tensor) -> torch.Tensor:
    """Return each frame's first edge, and then the total."""
    return torch.searchsorted(data["edge_index"][0].contiguous(), atom_ptr)


def split_frames(data: Batch) -> list[Batch]:
    """Return the frames of one of NequIP's batches, as its datasets give them."""
    atom_ptr = atom_ptr_of(data)
    counts = {"node": data["num_atoms"].tolist(), "graph": [1] * len(data["num_atoms"])}
    parts: dict[str, Collection[torch.Tensor]] = {}
    if "edge_index" in data:
        counts["edge"] = _edge_ptr_of(data, atom_ptr).diff().tolist()
        pairs = zip(
            torch.split(data["edge_index"], counts["edge"], 1), atom_ptr.tolist(), strict=False
        )
        parts["edge_index"] = [index - first_atom for index, first_atom in pairs]
    for key, tensor in data.items():
        if key not in (*BATCHING_KEYS, "edge_index"):
            parts[key] = torch.split(tensor, counts[get_field_type(key)])
    return [dict(zip(parts, values, strict=True)) for values in zip(*parts.values(), strict=True)]


def padded(pad: PadGraphs, cutoff: float, data: Batch) -> Batch:
    """Return one of NequIP's batches with spare frames, whose labels are NaN."""
    batch = {key: tensor for key, tensor in data.items() if key not in BATCHING_KEYS}
    batch[ATOMS.positions] = positions = batch.pop("pos")
    no_shifts = positions.new_zeros(()).expand(data["edge_index"].shape[1], 3)
    batch["unit_shifts"] = batch.pop(SHIFTS, no_shifts)
    batch["atom_ptr"] = atom_ptr_of(data)
    batch["edge_ptr"] = _edge_ptr_of(data, batch["atom_ptr"])
    restore_cutoff(batch, cutoff)
    keys: Mapping[str, list[str]] = {
        level: [key for key in batch if level_of(key) == level]
        for level in ("node", "edge", "graph")
    }
    batch = PadGraphs(
        pad.atoms,
        pad.edges,
        pad.frames,
        per_atom=keys["node"],
        per_edge=keys["edge"],
        per_frame=keys["graph"],
        unpadded=pad.unpadded,
    )(batch)
    for level, mask in (("node", ATOM_MASK), ("graph", FRAME_MASK)):
        for key in keys[level]:
            if key != ATOMS.cell and batch[key].is_floating_point():
                batch[key] = _nan_unless(batch[mask], batch[key])
    del batch["edge_ptr"]
    batch["pos"], batch[SHIFTS] = batch.pop(ATOMS.positions), batch.pop("unit_shifts")
    return batching_keys(batch.pop("atom_ptr")) | batch
