"""`atom_statistics`: what a potential's set-up needs to know of its data, in one streaming pass."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from framefeed.analysis.statistics import read_in_order
from framefeed.base.dtypes import Array, Ints
from framefeed.base.errors import DataError
from framefeed.datasets.atoms.elements import SYMBOLS
from framefeed.datasets.atoms.neighbors import Neighbors
from framefeed.datasets.atoms.schema import IS_VIRTUAL, AtomSchema, find_schema
from framefeed.datasets.columns import with_only
from framefeed.datasets.dataset import Dataset, as_dataset, contents
from framefeed.devices.executor import Batch
from framefeed.order.budget import Budget
from framefeed.plan.column import frame_slices

_BATCH_ATOMS = 1 << 13


@dataclass(frozen=True)
class AtomStatistics:
    """The result of `ff.atom_statistics`, under which the members are described."""

    elements: torch.Tensor
    counts: torch.Tensor
    reference_energies: torch.Tensor | None
    energy_mean: float | None
    energy_std: float | None
    force_rms: float | None
    mean_neighbors: float | None
    edges: torch.Tensor | None


def atom_statistics(
    dataset: Dataset,
    *,
    cutoff: float | None = None,
    max_neighbors: int | None = None,
    progress: bool | None = None,
) -> AtomStatistics:
    r"""Return the elements, reference energies and scales that a potential's set-up needs.

    The definitions are MACE's. The dataset is read once, on the CPU. Frames that lack a label are
    left out of that label's statistics, and DeePMD's virtual atoms out of all. An *isolated atom*
    is a frame of one atom whose `config_type` is `IsolatedAtom`. Such frames give the reference
    energies, and are left out of the means and scales. docs/potentials.md shows the results.

    Args:
        dataset: Atomistic data, under the keys of `ff.open_atoms` or of `ff.open_deepmd`.
        cutoff: With this distance, the pairs that `ff.Neighbors` would list are counted too.
        max_neighbors: As for `ff.Neighbors`: count only so many pairs for each atom, in both
            `edges` and `mean_neighbors`. It needs a cutoff.
        progress: Whether to show a progress bar. By default, on terminals and in notebooks.

    Returns:
        An object with these members. One is None if no frame has its label, and the last two are
        None without a cutoff.

        - `elements`: a tensor of the atomic numbers that occur, ascending. Under DeePMD's keys,
          they are places in `type_map`.
        - `counts`: a tensor of the atoms of each element.
        - `reference_energies`: a tensor with an energy for each element: that of its last isolated
          atom. Without those, they are fitted to the frames' energies by least squares, and where
          several fit equally well, it has the least norm.
        - `energy_mean`, `energy_std`: over frames, of the energy per atom that is left after
          subtracting those. The deviation divides by one less than the count.
        - `force_rms`: the root mean square over all components.
        - `mean_neighbors`: over the atoms that have any.
        - `edges`: a tensor of the number of pairs that `ff.Neighbors` lists for each frame.

    Raises:
        DataError: The dataset has no frames or no species, an energy or force is not finite, or
            there are isolated atoms but not one with an energy for each element.

    Example:
        >>> with open("toy.xyz", "w") as file:
        ...     print(1, "energy=-2", "O 0 0 0", sep="\n", file=file)
        ...     print(2, "energy=-3", "O 0 0 0", "H 0 0 1", sep="\n", file=file)
        >>> stats = ff.atom_statistics(ff.open_atoms("toy.xyz", cache="parsed"), cutoff=2.0)
        >>> stats.elements.tolist(), stats.reference_energies.round().tolist()
        ([1, 8], [-1.0, -2.0])
        >>> stats.edges.tolist(), stats.force_rms
        ([0, 2], None)
    """
    if max_neighbors is not None and cutoff is None:
        raise ValueError("max_neighbors needs cutoff=, the distance within which pairs count.")
    data = contents(dataset)
    columns = data.columns
    schema = data.schema or find_schema(columns, by="species")
    if schema is None or schema.species not in columns or not len(dataset):
        raise DataError(
            f"atom_statistics needs frames with atomic_numbers or atype, but the dataset has "
            f"{len(dataset):,} frames with {list(columns)}."
        )
    labels = schema.energy, schema.forces
    needed = {schema.species, IS_VIRTUAL, *labels, *map(schema.flag_key, labels)}
    transforms: list[Callable[[Batch], Batch]] = []
    if cutoff is not None:
        needed |= {schema.positions, schema.cell, schema.pbc}
        neighbors = Neighbors(cutoff, max_neighbors=max_neighbors)
        transforms = [neighbors, partial(_keep_edge_starts, schema)]
    largest_frame = max(shape[0] for shape in columns[schema.species].shapes if shape)
    batches = read_in_order(
        with_only(dataset, needed),
        Budget(max(_BATCH_ATOMS, largest_frame), schema.species),
        "Statistics of atoms",
        progress,
        collate="pack",
        batch_transforms=transforms,
    )
    totals = _AtomTotals(schema, _isolated_frames(as_dataset(dataset), schema))
    for batch in batches:
        totals.add({key: tensor.numpy() for key, tensor in batch.items()})
    return totals.result()


def _isolated_frames(dataset: Dataset, schema: AtomSchema) -> Ints:
    """Return the frames that are isolated atoms, in order."""
    data = contents(dataset)
    if "config_type" not in data.text_keys:
        return np.zeros(0, np.int64)
    singles = np.concatenate(
        [frames[data.sizes(frames, schema.species) == 1] for frames in frame_slices(len(data))]
    )
    isolated: Ints = singles[dataset.subset(singles).metadata("config_type") == "IsolatedAtom"]
    return isolated


def _keep_edge_starts(schema: AtomSchema, batch: Batch) -> Batch:
    """Replace a batch's pairs, which are large, by `edge_starts`: the offsets of each atom's."""
    atoms = len(batch[schema.species])
    del batch["unit_shifts"]
    starts = batch.pop("edge_index")[0].numpy().searchsorted(np.arange(atoms + 1))
    return batch | {"edge_starts": torch.from_numpy(starts)}


class _AtomTotals:
    """Running totals over packed batches, from which the statistics follow.

    The energies need two tables with a row for each frame. Each is kept only as the small R of its
    QR decomposition, since `table @ x` and `R @ x` have the same length for any `x`:

    - `_energy_table`: the energy, then the atoms of each species. It gives the least-squares fit.
    - `_per_atom_table`: 1, then the same over the frame's atoms. It gives the mean and deviation of
      what the fit leaves, although the fit is not known until the end.

    Args:
        schema: Says what the batches' keys mean.
        isolated_frames: The numbers of the frames that are isolated atoms.
    """

    def __init__(self, schema: AtomSchema, isolated_frames: Ints) -> None:
        self._schema = schema
        self._isolated_frames = isolated_frames
        self._isolated_energies: dict[int, float] = {}  # By element.
        self._atoms_by_species = np.zeros(0, np.int64)
        self._energy_table = np.zeros((0, 1))
        self._per_atom_table = np.zeros((0, 2))
        self._frames_with_energy = 0
        self._force_components = 0
        self._force_squares = 0.0
        self._edges_by_frame: list[Ints] = []
        self._atoms_with_neighbors = 0
        self._neighbors = 0

    def add(self, batch: dict[str, Array]) -> None:
        """Add a batch to the totals."""
        schema = self._schema
        species = batch[schema.species].reshape(-1)
        sizes = np.diff(batch.get("atom_ptr", batch.get(f"{schema.species}_ptr", ())))
        is_real = species >= 0  # A virtual atom's is negative.
        if IS_VIRTUAL in batch:
            is_real &= batch[IS_VIRTUAL].reshape(-1) == 0
        compositions = self._count_species(species, sizes, is_real)
        is_isolated = np.isin(batch["frame_index"], self._isolated_frames)
        is_counted = is_real & ~is_isolated.repeat(sizes)
        if schema.energy in batch:
            self._add_energies(batch, compositions, is_isolated)
        if schema.forces in batch:
            self._add_forces(batch, sizes, is_counted)
        if "edge_starts" in batch:
            self._edges_by_frame.append(np.diff(batch["edge_ptr"]))
            neighbors = np.diff(batch["edge_starts"])[is_counted]
            self._neighbors += int(neighbors.sum())
            self._atoms_with_neighbors += int(np.count_nonzero(neighbors))

    def _count_species(self, species: Array, sizes: Ints, is_real: Array) -> Array:
        """Add a batch's real atoms to the totals, and return each frame's count of each species."""
        totals = self._atoms_by_species
        width = max(len(totals), int(species.max(initial=0)) + 1)
        bins = np.arange(len(sizes)).repeat(sizes) * width + species
        counts = np.bincount(bins[is_real], minlength=len(sizes) * width).reshape(-1, width)
        self._atoms_by_species = np.pad(totals, (0, width - len(totals))) + counts.sum(0)
        return counts

    def _add_energies(self, batch: dict[str, Array], compositions: Array, isolated: Array) -> None:
        """Note the energies of `isolated` atoms, and add a row to both tables for other frames.

        Only those count that have an energy and a real atom.
        """
        energies = batch[self._schema.energy]
        counted = self._frames_with(self._schema.energy, batch, energies, 1) & compositions.any(1)
        energies = energies.reshape(len(compositions))
        elements = compositions[counted & isolated].argmax(1).tolist()
        self._isolated_energies |= zip(elements, energies[counted & isolated].tolist(), strict=True)
        counted &= ~isolated
        rows = np.column_stack([energies, compositions])[counted]
        per_atom = rows / compositions[counted].sum(1, keepdims=True)
        self._energy_table = _append_rows(self._energy_table, rows)
        self._per_atom_table = _append_rows(self._per_atom_table, np.insert(per_atom, 0, 1, axis=1))
        self._frames_with_energy += len(rows)

    def _add_forces(self, batch: dict[str, Array], sizes: Ints, is_counted: Array) -> None:
        """Add the squares of the forces on the counted atoms, in the frames that have forces."""
        key = self._schema.forces
        # Forces that have offsets of their own have no rows in a frame that lacks them.
        rows = np.diff(batch[f"{key}_ptr"]) if f"{key}_ptr" in batch else sizes
        misfits = np.flatnonzero((rows > 0) & (rows != sizes))
        if len(misfits):
            frame = misfits[0]
            raise DataError(
                f"Frame {batch['frame_index'][frame]} of the dataset has {rows[frame]} rows of "
                f"{key}, but {sizes[frame]} atoms."
            )
        forces = batch[key].reshape(-1, 3)  # An attached field of one length is stacked.
        row_has_label = self._frames_with(key, batch, forces, rows).repeat(rows)
        row_is_counted = is_counted[(rows > 0).repeat(sizes)]
        forces = forces[row_has_label & row_is_counted].astype(np.float64)
        self._force_squares += np.square(forces).sum()
        self._force_components += forces.size

    def _frames_with(
        self, label: str, batch: dict[str, Array], values: Array, rows: Ints | int
    ) -> Array:
        """Return a mask of the frames that have a label, and refuse one where it is not finite.

        `values` are the label's, of which each frame has so many `rows`.
        """
        frames = batch["frame_index"]
        has_label: Array = batch.get(self._schema.flag_key(label), np.ones(len(frames))) != 0
        if not np.isfinite(values).all():
            is_bad = ~np.isfinite(values).reshape(len(values), -1).all(1) & has_label.repeat(rows)
            if is_bad.any():
                frame = frames.repeat(rows)[is_bad.argmax()]
                raise DataError(f"Frame {frame} of the dataset has NaN or infinity in its {label}.")
        return has_label

    def result(self) -> AtomStatistics:
        """Return the statistics of the batches that have been added."""
        elements = np.flatnonzero(self._atoms_by_species)
        reference_energies = energy_mean = energy_std = None
        if self._frames_with_energy or self._isolated_energies:
            has_isolated = len(self._isolated_frames) > 0
            references = self._look_up(elements) if has_isolated else self._fit(elements)
            reference_energies = torch.from_numpy(references)
            if self._frames_with_energy:
                energy_mean, energy_std = self._residuals(elements, references)
        force_rms = None
        if self._force_components:
            force_rms = math.sqrt(self._force_squares / self._force_components)
        edges = mean_neighbors = None
        if self._edges_by_frame:
            edges = torch.from_numpy(np.concatenate(self._edges_by_frame))
            mean_neighbors = self._neighbors / max(self._atoms_with_neighbors, 1)
        return AtomStatistics(
            elements=torch.from_numpy(elements),
            counts=torch.from_numpy(self._atoms_by_species[elements]),
            reference_energies=reference_energies,
            energy_mean=energy_mean,
            energy_std=energy_std,
            force_rms=force_rms,
            mean_neighbors=mean_neighbors,
            edges=edges,
        )

    def _look_up(self, elements: Ints) -> Array:
        """Return the energy of each element's isolated atom. Like MACE, it needs them all."""
        missing = [SYMBOLS[z] for z in elements.tolist() if z not in self._isolated_energies]
        if missing:
            raise DataError(
                f"Frame {self._isolated_frames[0]} of the dataset is an isolated atom, but there "
                f"is none with an energy for {', '.join(missing)}. Add those, or take the "
                "statistics before a split. To fit all the reference energies, pass "
                'dataset.subset(dataset.metadata("config_type") != "IsolatedAtom").'
            )
        return np.array([self._isolated_energies[z] for z in elements.tolist()])

    def _fit(self, elements: Ints) -> Array:
        """Return the reference energies that fit the frames' energies best."""
        frames, table = self._frames_with_energy, self._energy_table
        # NumPy's default for the whole table, whose number of rows R no longer shows.
        rcond = np.finfo(float).eps * max(frames, len(elements))
        references: Array = np.linalg.lstsq(table[:, 1 + elements], table[:, 0], rcond)[0]
        return references

    def _residuals(self, elements: Ints, references: Array) -> tuple[float, float]:
        """Return the mean and the deviation per atom of what the reference energies leave."""
        frames, per_atom = self._frames_with_energy, self._per_atom_table
        # These are the residuals in Q's basis. Its first vector is along the column of ones, so the
        # first entry gives the mean, and the others the deviations from it.
        residuals = per_atom[:, 1] - per_atom[:, 2 + elements] @ references
        mean = float(residuals[0] / per_atom[0, 0])
        std = math.sqrt(np.square(residuals[1:]).sum() / max(frames - 1, 1))
        return mean, std


def _append_rows(factor: Array, rows: Array) -> Array:
    """Return the R of a table's QR decomposition after it gains `rows`, which may be wider.

    `factor` is its R before that.
    """
    table = np.vstack([np.pad(factor, [(0, 0), (0, rows.shape[1] - factor.shape[1])]), rows])
    used = table.any(0)  # Most elements never occur.
    reduced = np.linalg.qr(table[:, used], "r")
    result = np.zeros((len(reduced), table.shape[1]))
    result[:, used] = reduced
    return result
