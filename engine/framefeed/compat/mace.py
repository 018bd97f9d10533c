"""Batches for MACE's models and losses. MACE itself is not imported."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from framefeed import DataError
from framefeed.base.dtypes import Shape, dtype_name, torch_dtype
from framefeed.base.errors import check_int
from framefeed.compat.graphs import atom_offsets, incoming_edges, row_frames, without_virtual_atoms
from framefeed.compat.mace_cells import fill_open_axes, reciprocal_cells
from framefeed.datasets.atoms.batch_axes import FRAME_MASK, known_axes
from framefeed.datasets.atoms.labels import MACE_NAMES
from framefeed.datasets.atoms.neighbors import implied_pbc, listed_cutoff
from framefeed.datasets.atoms.schema import IS_VIRTUAL
from framefeed.datasets.contents import ATOM
from framefeed.devices.executor import Batch

__all__ = ["ToMace"]


class _Property(NamedTuple):
    """A value in MACE's batches, which has a default where the data lacks it."""

    keys: tuple[str, ...]
    """Those that may hold it in our batch. The first that is there does."""
    shape: Shape = ()
    """Of a frame's value, or an atom's."""
    per_atom: bool = False
    weight_shape: Shape | None = None
    """Of a frame's weight in the loss. None if it has no weight."""
    default: float = 0


PROPERTIES = {
    "energy": _Property(("energy",), weight_shape=()),
    "forces": _Property(("forces",), (3,), per_atom=True, weight_shape=()),
    "stress": _Property(("stress",), (3, 3), weight_shape=()),
    "virials": _Property(("virial", "virials"), (3, 3), weight_shape=()),
    "dipole": _Property(("dipole",), (3,), weight_shape=(3,)),
    "polarizability": _Property(("polarizability",), (3, 3), weight_shape=(3, 3)),
    "charges": _Property(("REF_charges", "charges"), per_atom=True, weight_shape=()),
    "magmom": _Property(("REF_magmom", "magmom"), (3,), per_atom=True),
    "magforces": _Property(("REF_magforces", "magforces"), (3,), per_atom=True, weight_shape=()),
    "total_charge": _Property(("total_charge",)),
    "total_spin": _Property(("total_spin",), default=1),  # A multiplicity.
    "elec_temp": _Property(("elec_temp",)),
    "fermi_level": _Property(("fermi_level",)),
    "external_field": _Property(("external_field",), (3,)),
}
"""By MACE's names."""
_NUMPY_FLOATS = {torch.float32: np.float32, torch.float64: np.float64}
_HOMONYMS = ("virials", "dipole", "polarizability", "charges", "magmom")
"""Files also use these names for other things, as ASE does `magmom` for a frame's total moment."""


class _PaddedOffsets(torch.Tensor):
    """The `ptr` that losses see in a padded batch: to divide by its zero atoms is to divide by 1.

    MACE's losses divide by each frame's atoms before they apply its weight, which for an empty
    frame gives NaN. Other offsets are no way out, since the losses also repeat the weights by them.
    """

    def __rtruediv__(self, dividend: Any) -> Any:
        return dividend / self.as_subclass(torch.Tensor).clamp(min=1)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Keep the type for what is still a count, and for nothing else."""
        result = super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]
        is_no_count = isinstance(result, cls) and result.dtype != torch.int64
        return result.as_subclass(torch.Tensor) if is_no_count else result


class MaceBatch(dict[str, torch.Tensor]):
    """The dict that a model takes, with the members that MACE's losses and trainer use."""

    def __getattr__(self, key: str) -> torch.Tensor:
        try:
            return self[key]
        except KeyError:
            raise AttributeError(f"The batch has no {key}, only {list(self)}.") from None

    @property
    def ptr(self) -> torch.Tensor:
        """Each frame's first atom, and then the number of atoms."""
        return self["ptr"].as_subclass(_PaddedOffsets) if FRAME_MASK in self else self["ptr"]

    @property
    def num_graphs(self) -> int:
        """The number of frames."""
        return len(self["ptr"]) - 1

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        """Return a batch with every tensor on this device."""
        return type(self)({k: v.to(device, non_blocking=non_blocking) for k, v in self.items()})

    def to_dict(self) -> Batch:
        """Return the same tensors in a plain dict."""
        return dict(self)


class ToMace:
    """A batch transform that gives the input of MACE's models and losses.

    It follows `ff.Neighbors`, in a loader with `collate="pack"`. Its result is a dict whose keys
    are also attributes, and which has `num_graphs`, `to` and `to_dict`. The keys and defaults are
    those of MACE's own loader. A label that a frame lacks has weight zero, and so have the spare
    frames of `ff.PadGraphs`. Other keys are passed on. It is tested with MACE 0.3.17, which it does
    not import. See docs/potentials.md#feed-mace.

    Args:
        elements: The model's `atomic_numbers`, in its order.
        dtype: The model's type. None is torch's default type.

    Raises:
        ff.DataError: A batch has an element that is not among `elements`, a value of the wrong
            shape, or a frame whose only label is under a `REF_` name that supplies none.

    Example:
        >>> from framefeed.compat.mace import ToMace
        >>> with open("hydroxyl.xyz", "w") as file:
        ...     print(2, "energy=-1.5", "O 0 0 0", "H 0 0 1", sep="\\n", file=file)
        >>> atoms = ff.open_atoms("hydroxyl.xyz", cache="cache")
        >>> steps = [ff.Neighbors(4.0), ToMace([1, 8])]
        >>> (batch,) = ff.Loader(atoms, 1, collate="pack", device="cpu", batch_transforms=steps)
        >>> batch.node_attrs.tolist()
        [[0.0, 1.0], [1.0, 0.0]]
        >>> batch.energy_weight.tolist(), batch.forces_weight.tolist()
        ([1.0], [0.0])
    """

    def __init__(self, elements: Iterable[int], *, dtype: torch.dtype | None = None) -> None:
        numbers = [check_int("An element", number, 0) for number in elements]
        if len(set(numbers)) != len(numbers):
            raise ValueError(f"elements must all differ, but they are {numbers}.")
        self._elements = torch.tensor(numbers, device="cpu")
        self._dtype = torch_dtype(dtype_name(dtype or torch.get_default_dtype()))

    def __call__(self, batch: Batch) -> MaceBatch:
        ptr = atom_offsets(batch, "ToMace", "positions", "atomic_numbers", "edge_index")
        cutoff = listed_cutoff(batch)
        _require_labels_in_use(batch)
        if IS_VIRTUAL in batch:
            batch, ptr = without_virtual_atoms(batch, ptr)
        positions = batch["positions"].to(self._dtype)
        atoms, frames = len(positions), len(ptr) - 1
        # The model turns on the gradient of positions, which may be a view of a whole chunk.
        graph = MaceBatch(
            batch, ptr=ptr, batch=row_frames(ptr, atoms), positions=positions.detach()
        )
        graph["atomic_numbers"] = batch["atomic_numbers"].long()
        graph["node_attrs"] = self._one_hot(batch, graph["batch"])
        head = batch.get("head")
        graph["head"] = ptr.new_zeros(frames) if head is None else head.long().reshape(frames)

        cell = batch["cell"] if "cell" in batch else positions.new_zeros(frames, 3, 3)
        cell = cell.reshape(frames, 3, 3)
        pbc = batch["pbc"].bool() if "pbc" in batch else implied_pbc(cell)
        if pbc.shape != (frames, 3):
            pbc = pbc.reshape(frames, -1).expand(frames, 3).contiguous()
        graph["pbc"] = pbc
        # The cells are worked out on the host, which is quicker, but for a padded batch on a GPU.
        on_host = cell.is_cpu or FRAME_MASK not in batch
        cell = fill_open_axes(
            cell, pbc, batch["positions"], graph["batch"], cutoff, on_host=on_host
        )
        graph["rcell"], graph["volume"] = reciprocal_cells(cell, self._dtype, on_host=on_host)
        cell = cell.to(self._dtype)
        graph.update(incoming_edges(batch, cell), cell=cell.reshape(-1, 3))

        is_real = batch.get(FRAME_MASK)
        weight = _full(positions, (frames,), 1) if is_real is None else is_real.to(self._dtype)
        graph["weight"] = self._weight(batch, "config_weight", weight)
        for name, spec in PROPERTIES.items():
            graph.update(self._property(batch, graph, name, spec))
        densities = batch.get("density_coefficients")
        graph["density_coefficients"] = (
            _full(positions, (atoms, 1), 0) if densities is None else densities.to(self._dtype)
        )
        return graph

    def _property(self, batch: Batch, graph: Batch, name: str, spec: _Property) -> Batch:
        """Return a property, and its weight if it has one. `graph` has the structure so far."""
        positions, ptr = graph["positions"], graph["ptr"]
        frames = ptr.shape[0] - 1
        shape = (positions.shape[0] if spec.per_atom else frames, *spec.shape)
        key = None if batch.keys().isdisjoint(spec.keys) else _find_key(batch, spec, shape, ptr)
        mask = None if key is None else batch.get(f"{key}_mask", batch.get(FRAME_MASK))
        if key is None:
            value = _full(positions, shape, spec.default)
        else:
            value = batch[key].to(self._dtype).reshape(shape)
            if mask is not None and spec.default:  # Other defaults are the zeros that it has.
                value = value.where(mask.reshape(frames).bool(), spec.default)
        if spec.weight_shape is None:
            return {name: value}
        weight = _full(positions, (frames, *spec.weight_shape), key is not None)
        if mask is not None:
            weight = weight * mask.reshape(frames, *[1] * len(spec.weight_shape))
        if key is not None:
            weight = self._weight(batch, f"config_{name}_weight", weight)
        return {name: value, f"{name}_weight": weight}

    def _weight(self, batch: Batch, key: str, weight: torch.Tensor) -> torch.Tensor:
        """Return `weight` times the batch's `key`, if it has that. A frame without it has 1."""
        if key not in batch:
            return weight
        factor = batch[key].to(self._dtype).reshape(len(weight), -1)
        if f"{key}_mask" in batch:
            factor = factor.where(batch[f"{key}_mask"].reshape(-1, 1), 1)
        return (weight.reshape(len(weight), -1) * factor).reshape(weight.shape)

    def _one_hot(self, batch: Batch, atom_frames: torch.Tensor) -> torch.Tensor:
        """Return a row for each atom, with 1 at its element. Raise if it has none of them."""
        numbers = batch["atomic_numbers"]
        self._elements = self._elements.to(numbers.device)
        matches = numbers[:, None] == self._elements
        if int(matches.count_nonzero()) != len(numbers):
            atom = matches.sum(1).argmin()
            frame = atom_frames[atom]
            if "frame_index" in batch:
                frame = batch["frame_index"][frame]
            raise DataError(
                f"Frame {int(frame)} has an atom of number {int(numbers[atom])}, but the model's "
                f"elements are {self._elements.tolist()}."
            )
        return matches.to(self._dtype)


def _full(like: torch.Tensor, shape: Shape, value: float) -> torch.Tensor:
    """Do as `like.new_full`. A batch needs twenty, and torch would give up the GIL for each."""
    if like.is_cpu and like.dtype in _NUMPY_FLOATS:
        array = np.zeros(shape, _NUMPY_FLOATS[like.dtype])  # Several times quicker than `full`.
        if value:
            array.fill(value)
        return torch.from_numpy(array)
    return like.new_full(shape, value)


def _find_key(batch: Batch, spec: _Property, shape: Shape, ptr: torch.Tensor) -> str | None:
    """Return the key that holds a property, which is to have this shape, or None if none does."""
    # A flag is a key that stands with no value, which is how ASE writes None.
    key = next((key for key in spec.keys if key in batch and batch[key].dtype != torch.bool), None)
    if key is None:
        return None
    value, offsets = batch[key], batch.get(f"{key}_ptr")
    is_cut_like_atoms = offsets is None or known_axes(batch).get(key) == ATOM
    rows_match = not spec.per_atom or is_cut_like_atoms or torch.equal(batch[f"{key}_ptr"], ptr)
    if value.numel() == math.prod(shape) and rows_match:
        return key
    at_other_level = len(ptr) - 1 if spec.per_atom else len(batch["positions"])
    if key in _HOMONYMS and len(value) == at_other_level:
        return None
    raise DataError(
        f"MACE needs {key} of shape {spec.shape} for each {'atom' if spec.per_atom else 'frame'}, "
        f"but for {len(ptr) - 1} frames with {len(batch['positions'])} atoms it has the shape "
        f"{tuple(value.shape)}. If it is something else, give it another name with rename."
    )


def _require_labels_in_use(batch: Batch) -> None:
    """Refuse a frame that MACE would train on a `REF_` key, and that would have no weight here.

    That is so in data with two sets of labels, of which `ff.open_atoms` does not choose MACE's.
    """
    for key, label in MACE_NAMES.items():
        if key not in batch or (label in batch and f"{label}_mask" not in batch):
            continue
        is_real = batch.get(FRAME_MASK, torch.tensor(True, device="cpu"))
        unused = batch.get(f"{key}_mask", is_real)
        if label in batch:
            unused = unused & ~batch[f"{label}_mask"]
        if unused.any():
            raise DataError(
                f"A frame has {key} but no {label}, as the data has other labels beside MACE's. "
                f'Choose in ff.open_atoms, with rename={{"{key}": "{label}", ...}}, or leave '
                f"{key} out of fields. Attach a field of your own as {label}."
            )
