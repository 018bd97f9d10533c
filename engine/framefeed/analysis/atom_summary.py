"""What `framefeed inspect` shows of atomistic files."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from framefeed.datasets.atoms.atom_file import AtomFile
from framefeed.datasets.atoms.elements import SYMBOLS
from framefeed.datasets.atoms.fixed_atoms import with_fixed_atoms
from framefeed.datasets.atoms.labels import keys_by_field
from framefeed.datasets.atoms.registry import find_files, open_files
from framefeed.datasets.atoms.schema import ATOMS, IS_VIRTUAL
from framefeed.datasets.contents import ATOM
from framefeed.datasets.dataset import Dataset, contents
from framefeed.datasets.host_read import ValueReader
from framefeed.plan.column import Column, frame_slices

_ATOMS_AT_ONCE = 1 << 22


def summarise_atoms(location: str, dataset: Dataset) -> dict[str, Any]:
    """Return the formats, units, elements, sizes, labels and text keys of atomistic files.

    The result can be written as JSON. `dataset` is what `open_atoms` gives for the location.
    """
    data = contents(dataset)
    found_files = find_files(location)
    formats = [found.format for found in found_files]
    numbers = data.columns[ATOMS.species]
    sizes = [shape[0] for shape in numbers.shapes if shape]
    elements = _count_elements(numbers, data.columns.get(IS_VIRTUAL))
    labels = _summarise_labels(with_fixed_atoms(open_files(found_files, None)))
    for name, label in labels.items():
        label["per_atom"] = name in data.columns and data.columns[name].axis == ATOM
    return {
        "formats": list(dict.fromkeys(formats)),
        "units": data.units,
        "elements": elements,
        "atoms": {"least": min(sizes), "most": max(sizes), "total": sum(elements.values())},
        "labels": labels,
        "texts": data.text_keys,
    }


def element_symbol(number: int) -> str:
    """Return an element's symbol, or the number as text if no element has it."""
    return SYMBOLS[number] if 0 <= number < len(SYMBOLS) else str(number)


def _count_elements(numbers: Column, is_virtual: Column | None) -> dict[str, int]:
    """Return the real atoms of each element, by symbol and in order of atomic number."""
    reader = ValueReader(numbers)
    virtual_reader = None if is_virtual is None else ValueReader(is_virtual)
    counts = Counter[int]()
    for frames in frame_slices(len(numbers)):
        reads = min(int(numbers.rows(frames).sum()) // _ATOMS_AT_ONCE + 1, len(frames))
        for some_frames in np.array_split(frames, reads):
            found = reader.read(some_frames)
            if virtual_reader is not None:
                found = found[~virtual_reader.read(some_frames)]
            elements, atoms = np.unique(found, return_counts=True)
            counts.update(dict(zip(elements.tolist(), atoms.tolist(), strict=True)))
    return {element_symbol(number): counts[number] for number in sorted(counts)}


def _summarise_labels(files: Sequence[AtomFile]) -> dict[str, dict[str, Any]]:
    """Return the keys that supply each label, and the number of frames that have it."""
    labels: dict[str, dict[str, Any]] = defaultdict(lambda: {"keys": [], "frames": 0})
    for file_keys in keys_by_field(files, {}):
        for label, keys in file_keys.items():
            if label in (*ATOMS.structure, IS_VIRTUAL):
                continue
            for stored in keys:
                labels[label]["frames"] += stored.n_present
                labels[label]["keys"] = sorted({*labels[label]["keys"], stored.key})
    return dict(sorted(labels.items()))
