"""What a potential's set-up needs to know of its data, in one streaming pass."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from framefeed.base.dtypes import Array, Ints
from framefeed.base.errors import DataError
from framefeed.datasets.atoms.neighbors import Neighbors
from framefeed.datasets.columns import from_columns
from framefeed.datasets.dataset import Dataset, contents
from framefeed.devices.executor import Batch
from framefeed.loading.statistics import one_pass
from framefeed.order.budget import Budget

_BATCH_ATOMS = 1 << 13


@dataclass(frozen=True)
class AtomStatistics:
    """A value is None if the dataset lacks its label, or if it needs a cutoff and has none."""

    elements: torch.Tensor
    """The atomic numbers that occur, ascending. For DeePMD data, the places in `type_map`."""
    counts: torch.Tensor
    """The atoms of each element."""
    reference_energies: torch.Tensor | None
    """One for each element: the least-squares fit to the frames' energies that has least norm."""
    energy_mean: float | None
    """Over frames, of the energy per atom that is left after subtracting the reference energies."""
    energy_std: float | None
    """Of the same, dividing by one less than the count."""
    force_rms: float | None
    """Over all components."""
    mean_neighbors: float | None
    """Over the atoms that have any, as MACE counts."""
    edges: torch.Tensor | None
    """The pairs in each frame, in both directions."""


class _Keys(NamedTuple):
    positions: str
    cell: str
    kinds: str
    forces: str
    mask: str
    """The key that says which frames have a label."""


_ATOMS = _Keys("positions", "cell", "atomic_numbers", "forces", "{}_mask")
_DEEPMD = _Keys("coord", "box", "atype", "force", "find_{}")


def atom_statistics(
    dataset: Dataset, *, cutoff: float | None = None, progress: bool | None = None
) -> AtomStatistics:
    """The elements, reference energies and scales of atomistic data, and with a cutoff its pairs.

    Frames that lack a label are left out of that label's statistics. By default a progress bar is
    shown on terminals and notebooks.
    """
    columns = contents(dataset).columns
    keys = _DEEPMD if _DEEPMD.kinds in columns else _ATOMS
    if keys.kinds not in columns or not len(dataset):
        raise DataError(
            f"atom_statistics needs frames with atomic_numbers or atype, but the dataset has "
            f"{len(dataset):,} frames with {list(columns)}."
        )
    labels = "energy", keys.forces
    wanted = {keys.kinds, *labels, *map(keys.mask.format, labels)}
    wanted |= set() if cutoff is None else {keys.positions, keys.cell, "pbc"}
    largest = max(shape[0] for shape in columns[keys.kinds].shapes if shape)
    read = from_columns({key: column for key, column in columns.items() if key in wanted}, dataset)
    budget, totals = Budget(max(_BATCH_ATOMS, largest), keys.kinds), _Totals(keys)
    transforms = [] if cutoff is None else [Neighbors(cutoff), _count_edges]
    for batch in one_pass(
        read, budget, "Statistics of atoms", progress, collate="pack", batch_transforms=transforms
    ):
        totals.add({key: tensor.numpy() for key, tensor in batch.items()})
    return totals.result()


def _count_edges(batch: Batch) -> Batch:
    """Replaces the list, which is large, by each atom's first edge."""
    atoms = len(batch.get(_ATOMS.kinds, batch.get(_DEEPMD.kinds, ())))
    del batch["unit_shifts"]
    starts = batch.pop("edge_index")[0].numpy().searchsorted(np.arange(atoms + 1))
    return batch | {"edge_starts": torch.from_numpy(starts)}


class _Totals:
    def __init__(self, keys: _Keys) -> None:
        self._keys = keys
        self._counts = np.zeros(0, np.int64)
        # Tables with a row for each frame, each kept as the small R of its QR decomposition.
        self._whole = np.zeros((0, 1))  # The energy, then the atoms of each kind.
        self._per_atom = np.zeros((0, 2))  # 1, then the same over the frame's atoms.
        self._energies = self._components = self._connected = 0
        self._force_squares = 0.0
        self._edges: list[Ints] = []

    def add(self, batch: dict[str, Array]) -> None:
        kinds = batch[self._keys.kinds].reshape(-1)
        sizes = np.diff(batch.get("atom_ptr", batch.get(f"{self._keys.kinds}_ptr", ())))
        is_real, width = kinds >= 0, max(len(self._counts), int(kinds.max(initial=0)) + 1)
        places = np.arange(len(sizes)).repeat(sizes) * width + kinds
        atoms = np.bincount(places[is_real], minlength=len(sizes) * width).reshape(-1, width)
        self._counts = np.pad(self._counts, (0, width - len(self._counts))) + atoms.sum(0)
        if "energy" in batch:
            has = self._frames_with("energy", batch, batch["energy"], 1) & atoms.any(1)
            rows = np.column_stack([batch["energy"].reshape(len(sizes)), atoms])[has]
            shares = rows / atoms[has].sum(1, keepdims=True)
            self._whole = _with_rows(self._whole, rows)
            self._per_atom = _with_rows(self._per_atom, np.insert(shares, 0, 1, axis=1))
            self._energies += len(rows)
        if self._keys.forces in batch:
            self._add_forces(batch, sizes, is_real)
        if "edge_starts" in batch:
            self._edges.append(np.diff(batch["edge_ptr"]))
            self._connected += int(np.count_nonzero(np.diff(batch["edge_starts"])))

    def _add_forces(self, batch: dict[str, Array], sizes: Ints, is_real: Array) -> None:
        """Forces that have bounds of their own have no rows in a frame that lacks them."""
        name = self._keys.forces
        rows = np.diff(batch[f"{name}_ptr"]) if f"{name}_ptr" in batch else sizes
        for at in np.flatnonzero((rows > 0) & (rows != sizes))[:1]:
            raise DataError(
                f"Frame {batch['frame_index'][at]} of the dataset has {rows[at]} rows of {name}, "
                f"but {sizes[at]} atoms."
            )
        forces = batch[name].reshape(-1, 3)  # An attached field of one length is stacked.
        has = self._frames_with(name, batch, forces, rows)
        forces = forces[has.repeat(rows) & is_real[(rows > 0).repeat(sizes)]].astype(np.float64)
        self._force_squares += np.square(forces).sum()
        self._components += forces.size

    def _frames_with(
        self, label: str, batch: dict[str, Array], values: Array, rows: Ints | int
    ) -> Array:
        """A mask of the frames that have this label, each with so many rows of finite values."""
        frames = batch["frame_index"]
        has: Array = batch.get(self._keys.mask.format(label), np.ones(len(frames))) != 0
        if not np.isfinite(values).all():
            is_bad = ~np.isfinite(values).reshape(len(values), -1).all(1) & has.repeat(rows)
            if is_bad.any():
                frame = frames.repeat(rows)[is_bad.argmax()]
                raise DataError(f"Frame {frame} of the dataset has NaN or infinity in its {label}.")
        return has

    def result(self) -> AtomStatistics:
        (elements,) = self._counts.nonzero()
        references = mean = std = None
        if count := self._energies:
            smallest = np.finfo(float).eps * max(count, len(elements))
            fit = np.linalg.lstsq(self._whole[:, 1 + elements], self._whole[:, 0], smallest)[0]
            left = self._per_atom[:, 1] - self._per_atom[:, 2 + elements] @ fit
            references, mean = torch.from_numpy(fit), float(left[0] / self._per_atom[0, 0])
            std = math.sqrt(np.square(left[1:]).sum() / max(count - 1, 1))
        edges = torch.from_numpy(np.concatenate(self._edges)) if self._edges else None
        return AtomStatistics(
            elements=torch.from_numpy(elements),
            counts=torch.from_numpy(self._counts[elements]),
            reference_energies=references,
            energy_mean=mean,
            energy_std=std,
            force_rms=math.sqrt(self._force_squares / self._components)
            if self._components
            else None,
            mean_neighbors=None if edges is None else int(edges.sum()) / max(self._connected, 1),
            edges=edges,
        )


def _with_rows(factor: Array, rows: Array) -> Array:
    """The R of a table's QR decomposition after it gains rows, which may be wider."""
    table = np.vstack([np.pad(factor, [(0, 0), (0, rows.shape[1] - factor.shape[1])]), rows])
    used = table.any(0)  # Most elements never occur.
    reduced = np.linalg.qr(table[:, used], "r")
    result = np.zeros((len(reduced), table.shape[1]))
    result[:, used] = reduced
    return result
