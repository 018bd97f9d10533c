"""What the first axis of each tensor counts, in a batch of packed atoms.

A length cannot tell: a batch of dimers has as many pairs as atoms, and one of single atoms as many
atoms as frames. The loader knows its fields' axes, and since a batch holds only tensors, it notes
them on the atoms' offsets. The standard keys of both vocabularies need no note.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

from framefeed.datasets.atoms.schema import SCHEMAS, AtomSchema, find_schema
from framefeed.datasets.contents import ATOM
from framefeed.jit.records import PACK
from framefeed.plan.column import Column, row_count
from framefeed.plan.spec import FRAME_INDEX, BatchSpec

EDGE = "edge"
FRAME = "frame"
"""Each frame has equally many rows. That is one, unless the field was packed."""
OFFSETS = "offsets"
"""Each frame's first row on another axis, and then the total."""
VARYING = "varying"
"""The shape follows neither the atoms nor the frames, as that of a Hessian does not."""
ATOM_MASK, EDGE_MASK, FRAME_MASK = "atom_mask", "edge_mask", "frame_mask"
"""What `PadGraphs` adds. They are true for all that is real."""

Axes: TypeAlias = Mapping[str, str]
"""`ATOM`, `EDGE`, `FRAME`, `OFFSETS` or `VARYING`, by key."""

_AXES_ATTRIBUTE = "batch_axes"
_Batch = TypeVar("_Batch")


def _standard_axes(schema: AtomSchema) -> dict[str, str]:
    """Return the axes of the keys that a vocabulary names, and of a neighbour list."""
    own = schema.cell, schema.pbc, schema.energy, schema.virial, schema.stress, schema.type_counts
    axes = dict.fromkeys(filter(None, own), FRAME) | dict.fromkeys(schema.per_atom, ATOM)
    axes |= dict.fromkeys([FRAME_INDEX, *map(schema.flag_key, axes)], FRAME)
    axes |= dict.fromkeys(["atom_ptr", "edge_ptr", *(f"{key}_ptr" for key in axes)], OFFSETS)
    # Either vocabulary's species may stand beside the other's positions.
    axes |= dict.fromkeys((other.species for other in SCHEMAS), ATOM)
    return axes | {"edge_index": EDGE, "unit_shifts": EDGE}


_STANDARD_AXES = {schema: _standard_axes(schema) for schema in SCHEMAS}


def atom_offsets_key(batch: Mapping[str, Any], positions_key: str) -> str:
    """Return the key of the atoms' offsets. Arrays that `open_frames` joins have their own."""
    own = f"{positions_key}_ptr"
    return own if own in batch and "atom_ptr" not in batch else "atom_ptr"


def axes_of_spec(spec: BatchSpec) -> Axes | None:
    """Return the axes of all a loader's keys, or None unless its batches have packed atoms."""
    schema = find_schema(spec.columns)
    if schema is None or spec.modes[schema.positions] != PACK:
        return None
    positions, standard = spec.columns[schema.positions], _STANDARD_AXES[schema]
    axes = {}
    for name, column in spec.columns.items():
        is_packed = spec.modes[name] == PACK
        has_atom_rows = ATOM in (column.axis, standard.get(name)) or _cut_alike(column, positions)
        if is_packed and has_atom_rows and None not in column.shape[1:]:
            axes[name] = ATOM
        else:
            axes[name] = VARYING if None in column.shape else FRAME
    for key, (field, *_) in spec.companions.items():
        axes[key] = OFFSETS if spec.modes[field] == PACK else axes[field]
    return axes


def _cut_alike(column: Column, other: Column) -> bool:
    """Return whether two columns are cut by offsets, and by the same ones."""

    def run_rows(column: Column) -> list[int]:
        return [row_count(column.shapes[shape]) for shape in column.runs["shape"].tolist()]

    return (
        column.ragged
        and other.ragged
        and np.array_equal(column.starts, other.starts)
        and run_rows(column) == run_rows(other)
        and np.array_equal(np.asarray(column.index), np.asarray(other.index))
    )


def note_axes(axes: Axes, batch: _Batch) -> _Batch:
    """Return the batch, with `axes` noted on its atoms' offsets if those have no note yet."""
    if isinstance(batch, dict) and (schema := find_schema(batch)):
        offsets = batch.get(atom_offsets_key(batch, schema.positions))
        if isinstance(offsets, torch.Tensor):
            vars(offsets).setdefault(_AXES_ATTRIBUTE, axes)
    return batch


def known_axes(batch: Mapping[str, Any]) -> dict[str, str]:
    """Return the axes of the keys that are standard or noted. The batch must have positions."""
    schema = find_schema(batch)
    assert schema is not None
    offsets = batch.get(atom_offsets_key(batch, schema.positions))
    return _STANDARD_AXES[schema] | getattr(offsets, _AXES_ATTRIBUTE, {})
