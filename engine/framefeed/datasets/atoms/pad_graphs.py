"""`PadGraphs`, the batch transform that gives every batch of graphs the same shapes.

This module checks a batch and chooses each tensor's form, and padded_tensors.py makes the values.
Only shapes are looked at, and nothing is uploaded, so on a GPU it never waits for the device.

Users' pickles name this module, so the class stays here with its fields as they are.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import TypeAlias

import torch

from framefeed.base.descriptions import opaque
from framefeed.base.dtypes import Shape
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
from framefeed.datasets.atoms.neighbors import (
    Neighbors,
    NeighborsToPad,
    listed_cutoff,
    restore_cutoff,
)
from framefeed.datasets.atoms.padded_tensors import Form, Padder, Spare
from framefeed.datasets.atoms.schema import ATOMS, DEEPMD, AtomSchema, find_schema
from framefeed.datasets.contents import ATOM
from framefeed.devices.cpu.neighbors import REAL_EDGES, SpareEdges
from framefeed.devices.executor import Batch
from framefeed.plan.spec import FRAME_INDEX

_UNPADDED = "unpadded"
_AXIS_BY_ARGUMENT = {"per_atom": ATOM, "per_edge": EDGE, "per_frame": FRAME, "unpadded": _UNPADDED}
_MASK_AXES = {ATOM_MASK: ATOM, EDGE_MASK: EDGE, FRAME_MASK: FRAME}
_SPARE = {ATOM: 1, EDGE: 0, FRAME: 1}
"""The least that has to be left over on each axis."""
_LIMITS = {ATOM: "ff.Budget({})", EDGE: 'ff.Budget({}, "edges")', FRAME: "{}"}

_Description: TypeAlias = tuple[str, str, torch.dtype, Shape, int]
"""What all batches have in common under one key: that key, its axis, its type, the shape of a row,
and the rows for each atom, edge or frame."""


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
        ([0, 3, 5, 5], [[0, 1, 4, 4], [1, 0, 4, 4]])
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
        positions, index = batch[schema.positions], batch["edge_index"]
        real_edges = vars(index).pop(REAL_EDGES, None)  # The search may have padded the list.
        real = {
            ATOM: positions.shape[0],
            EDGE: index.shape[1] if real_edges is None else real_edges,
            FRAME: batch[atom_offsets_key(batch, schema.positions)].shape[0] - 1,
        }
        _require_room(real, self._totals)
        axes = known_axes(batch)
        for name, axis in _AXIS_BY_ARGUMENT.items():
            for key in getattr(self, name):
                axes[key] = axis
        padded = dict(batch)
        if schema.cell not in batch:
            shape = (9,) if schema is DEEPMD else (3, 3)
            padded[schema.cell] = positions.new_zeros(real[FRAME], *shape)
        if not padded[schema.cell].is_floating_point():
            padded[schema.cell] = padded[schema.cell].double()  # For the spare cubes.
        done = () if real_edges is None else ("edge_index", "unit_shifts")
        descriptions, tensors = _describe(padded, axes, real, done)
        keys, padder = _keys_and_padder(self, schema, cutoff, descriptions)
        padded.update(zip(keys, padder(tensors, list(real.values())), strict=True))
        restore_cutoff(padded, cutoff)
        return note_axes(axes | _MASK_AXES, padded)

    @property
    def _totals(self) -> dict[str, int]:
        """The padded length of each axis."""
        return {ATOM: self.atoms, EDGE: self.edges, FRAME: self.frames}

    @property
    def _spare_edges(self) -> SpareEdges:
        """They belong to the last atom, which is always spare."""
        return SpareEdges(total=self.edges, atom=self.atoms - 1)


def search_before(neighbors: Neighbors, later: Sequence[object]) -> Neighbors:
    """Return the search for a loader to run, which makes room if the next transform pads."""
    if not later or type(pad := later[0]) is not PadGraphs:
        return neighbors
    most = neighbors.max_neighbors
    return NeighborsToPad(cutoff=neighbors.cutoff, max_neighbors=most, spare=pad._spare_edges)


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
    for key in _MASK_AXES:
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


def _describe(
    batch: Batch, axes: dict[str, str], real: Mapping[str, int], done: tuple[str, ...]
) -> tuple[tuple[_Description, ...], list[torch.Tensor]]:
    """Return a description of each tensor to pad, but for the `done` ones, and those tensors.

    One whose length does not fit its axis is refused. `axes` gains the offsets that it lacks.
    """
    descriptions, tensors = [], []
    frames = real[FRAME]
    lengths = {**real, OFFSETS: frames + 1}
    shape: Shape
    for key, tensor in batch.items():
        axis = _UNPADDED if key in done else axes.get(key)
        if axis == _UNPADDED or not isinstance(tensor, torch.Tensor) or not (shape := tensor.shape):
            continue
        if axis is None and key.endswith("_ptr") and key.removesuffix("_ptr") in batch:
            axis = axes[key] = OFFSETS
        if key == "edge_index":
            axis, shape = EDGE, (shape[1], shape[0], *shape[2:])
        rows_each = shape[0] // frames if axis == FRAME else 1
        if axis not in lengths or shape[0] != rows_each * lengths[axis]:
            raise ValueError(_why_not_padded(key, tensor, axis, real))
        descriptions.append((key, axis, tensor.dtype, shape[1:], rows_each))
        tensors.append(tensor)
    return tuple(descriptions), tensors


def _why_not_padded(
    key: str, tensor: torch.Tensor, axis: str | None, real: Mapping[str, int]
) -> str:
    """Return the message for a tensor that has no axis to pad, or not the one that it should."""
    if axis is None:
        return (
            f"PadGraphs does not know what the rows of {key!r} stand for. Name it in per_atom, "
            f'per_edge, per_frame or unpadded, as in per_atom=["{key}"]. An adapter such as '
            "ToMace goes after PadGraphs."
        )
    if axis == VARYING:
        return (
            f"The shape of {key!r} varies from frame to frame, so PadGraphs cannot give it one "
            "shape. Leave it out of the fields, or name it in unpadded, or in per_atom if it is "
            "packed with a row for each atom."
        )
    axis = FRAME if axis == OFFSETS else axis
    return (
        f"{key!r} has the shape {tuple(tensor.shape)}, which does not fit the batch's "
        f"{real[axis]:,} {axis}s. If it is not per {axis}, name it in another of PadGraphs' "
        "per_atom, per_edge, per_frame and unpadded."
    )


@lru_cache(maxsize=8)
def _keys_and_padder(
    pad: PadGraphs, schema: AtomSchema, cutoff: float, descriptions: tuple[_Description, ...]
) -> tuple[list[str], Padder]:
    """Return the keys of the described tensors and of the masks, and what makes their values."""
    totals = pad._totals
    spares: dict[str, tuple[Spare, float]] = {
        # The model knows every element of the batch, and virtual atoms have the lowest species.
        ATOMS.species: (Spare.LARGEST, 1),
        DEEPMD.species: (Spare.LARGEST, 0),
        # Models that work out a stress make the edges' vectors again from these two.
        "unit_shifts": (Spare.FIRST, 1),
        schema.cell: (Spare.DIAGONAL, 2 * cutoff),
        schema.pbc: (Spare.ALL, 1),
        FRAME_INDEX: (Spare.ALL, -1),
    }
    ends = {axis: (Spare.ALL, totals[axis]) for axis in (ATOM, EDGE)}
    for key, axis, _, _, rows_each in descriptions:
        if axis != OFFSETS:
            ends.setdefault(key, (Spare.STEP, rows_each) if axis == FRAME else ends[axis])
    forms = []
    for key, axis, dtype, row, rows_each in descriptions:
        if key == "edge_index":
            forms.append(
                Form((row[0], pad.edges, *row[1:]), dtype, number=pad._spare_edges.atom, axis=1)
            )
        elif axis == OFFSETS:  # Spare frames have no rows in a field that is not padded.
            spare = ends.get(key.removesuffix("_ptr"), (Spare.LARGEST, 0))
            forms.append(Form((pad.frames + 1, *row), dtype, *spare))
        else:
            forms.append(
                Form((rows_each * totals[axis], *row), dtype, *spares.get(key, (Spare.ALL, 0)))
            )
    keys = [key for key, *_ in descriptions]
    return [*keys, *_MASK_AXES], Padder(forms, list(totals.values()))
