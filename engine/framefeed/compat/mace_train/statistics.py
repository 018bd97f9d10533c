"""The numbers that MACE sets a model up with, by its definitions but in bounded memory.

Those count a label that a frame lacks as zero, and an isolated atom that is kept like any frame.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from framefeed.analysis.atom_statistics import AtomStatistics, atom_statistics
from framefeed.analysis.statistics import read_in_order
from framefeed.base.dtypes import Array
from framefeed.compat.mace_train.internals import NotCovered
from framefeed.datasets.atoms.atom_file import STRUCTURE
from framefeed.datasets.atoms.elements import SYMBOLS
from framefeed.datasets.columns import with_only
from framefeed.datasets.dataset import Dataset, contents
from framefeed.order.budget import Budget

_BATCH_ATOMS = 1 << 15


class Scales(NamedTuple):
    """A value for each head, up to the last that has frames."""

    energy_mean: Array
    """Of the energy per atom that the reference energies leave."""
    energy_std: Array
    force_rms: Array


def find_elements(dataset: Dataset) -> list[int]:
    """Return the atomic numbers that occur, ascending."""
    counts = np.zeros(len(SYMBOLS), np.int64)
    for batch in _batches(dataset):
        counts += np.bincount(batch["atomic_numbers"], minlength=len(counts))
    return list(map(int, np.flatnonzero(counts)))


def fit_reference_energies(dataset: Dataset, elements: list[int]) -> dict[int, float]:
    """Return the energy of each element that fits the frames best. One that none has gets zero."""
    where = contents(dataset).description
    for batch in _batches(dataset, "energy", "energy_mask"):
        if not np.all(batch.get("energy_mask", "energy" in batch)):
            raise NotCovered(f"{where} has frames with no energy, so --E0s=average gives NaN")
    found = atom_statistics(with_only(dataset, ["atomic_numbers", "energy"]), progress=False)
    assert found.reference_energies is not None
    energies = dict(zip(found.elements.tolist(), found.reference_energies.tolist(), strict=True))
    if not energies.keys() <= set(elements):
        raise NotCovered(f"{where} has elements that are not among its head's atomic_numbers")
    return {element: energies.get(element, 0.0) for element in elements}


def count_pairs(dataset: Dataset, cutoff: float) -> AtomStatistics:
    """Return statistics that have the `edges` of each frame, and the `mean_neighbors`."""
    return atom_statistics(with_only(dataset, STRUCTURE), cutoff=cutoff, progress=False)


def measure_scales(dataset: Dataset, elements: list[int], references: Array) -> Scales:
    """Return the scales of frames. `references` has a row for each head, by `elements`."""
    heads = len(references)
    by_number = np.zeros((heads, len(SYMBOLS)))
    by_number[:, elements] = references
    frames, atoms, means, deviations, force_squares = np.zeros((5, heads))
    for batch in _batches(dataset, "head", "energy", "forces"):
        head, starts = batch["head"], batch["atom_ptr"]
        sizes = np.diff(starts)
        atom_head = head.repeat(sizes)
        expected = np.add.reduceat(by_number[atom_head, batch["atomic_numbers"]], starts[:-1])
        residuals = (batch.get("energy", 0) - expected) / sizes
        # Welford's update, since a sum of squares would lose a deviation that is small.
        before = residuals - means[head]
        frames += np.bincount(head, minlength=heads)
        means += np.bincount(head, before, heads) / frames.clip(1)
        deviations += np.bincount(head, before * (residuals - means[head]), heads)
        atoms += np.bincount(head, sizes, heads)
        if "forces" in batch:
            squares = np.einsum("ax,ax->a", batch["forces"], batch["forces"])
            force_squares += np.bincount(atom_head, squares, heads)
    std = np.sqrt(deviations / ((frames - 1).clip(1) + 1e-6))  # The last term is MACE's.
    rms = np.sqrt(force_squares / (3 * atoms.clip(1)))
    used = np.flatnonzero(frames)[-1] + 1
    return Scales(means[:used], std[:used], rms[:used])


def in_model_type(values: Array | float) -> Array:
    """Return values in torch's default type, which is the one that MACE computes in."""
    return torch.tensor(values, dtype=torch.get_default_dtype()).numpy()


def _batches(dataset: Dataset, *fields: str) -> Iterator[dict[str, Array]]:
    """Yield packed batches of the atomic numbers, and those of these fields that there are."""
    dataset = with_only(dataset, ["atomic_numbers", *fields])
    largest = max(shape[0] for shape in contents(dataset).columns["atomic_numbers"].shapes if shape)
    budget = Budget(max(_BATCH_ATOMS, largest), "atomic_numbers")
    for batch in read_in_order(dataset, budget, "", progress=False, collate="pack"):
        yield {key: tensor.numpy() for key, tensor in batch.items()}
