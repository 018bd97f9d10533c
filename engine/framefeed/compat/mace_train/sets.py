"""A head's training, validation and test sets, in place of MACE's lists of configurations."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from glob import glob
from pathlib import Path
from typing import Any, Self

import numpy as np
from mace import data
from mace.tools.scripts_utils import SubsetCollection

from framefeed.base.dtypes import Array
from framefeed.base.locks import cached_property
from framefeed.compat.mace_train.files import XyzFile, open_hdf5, open_xyz
from framefeed.compat.mace_train.internals import NotCovered
from framefeed.compat.mace_train.statistics import find_elements
from framefeed.datasets.atoms.atom_file import STRUCTURE
from framefeed.datasets.atoms.schema import ATOMS
from framefeed.datasets.concat import concat
from framefeed.datasets.dataset import Dataset, contents
from framefeed.plan.column import frame_slices

_HDF5_SUFFIXES = (".h5", ".hdf5")


@dataclass(frozen=True, eq=False)
class FrameSet:
    """One set of one head, which MACE takes for a list of its `Configuration` objects.

    MACE loops over such a list to find the elements, and to make each frame's graph. Here a loop
    has one turn, in which the whole set stands for a configuration.
    """

    dataset: Dataset
    head: str

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[Self]:
        yield self

    # With these two, MACE repeats a head that is small beside the one that it replays.
    def __add__(self, other: "FrameSet") -> "FrameSet":
        return FrameSet(concat([self.dataset, other.dataset]), self.head)

    def __mul__(self, times: int) -> "FrameSet":
        return FrameSet(self.dataset.subset(np.tile(np.arange(len(self)), times)), self.head)

    @cached_property
    def atomic_numbers(self) -> list[int]:
        """The elements that occur."""
        return find_elements(self.dataset)

    def configurations(self) -> Iterator[Any]:
        """Yield each frame as MACE's own object, without weights."""
        for index in range(len(self)):
            frame = {key: tensor.numpy() for key, tensor in self.dataset[index].items()}
            positions, numbers, cell, pbc = map(frame.pop, STRUCTURE)
            properties = {
                key: values
                for key, values in frame.items()
                if frame.get(ATOMS.flag_key(key), True) and not key.endswith(("_mask", "_weight"))
            }
            yield data.Configuration(numbers, positions, properties, {}, cell, tuple(pbc))


def read_sets(
    *,
    work_dir: str,
    train_path: str | list[str],
    valid_path: list[str] | None,
    valid_fraction: float,
    key_specification: Any,
    config_type_weights: Mapping[Any, float] | None,
    test_path: list[str] | None,
    seed: int,
    keep_isolated_atoms: bool,
    head_name: str,
    no_data_ok: bool,
    prefix: str,
) -> tuple[Any, dict[int, float] | None]:
    """Do as MACE's `get_dataset_from_xyz`: return a head's sets, and its isolated atoms' E0s."""
    if no_data_ok:
        raise NotCovered("--pseudolabel_replay replaces the labels of the files")

    def read(paths: str | list[str] | None) -> list[XyzFile]:
        listed = [paths] if isinstance(paths, str) else paths or []
        return [_read_file(path, key_specification, config_type_weights) for path in listed]

    members, energies = [], defaultdict(list)
    for file in read(train_path):
        is_isolated = _isolated_atoms(file)
        isolated = file.dataset.subset(is_isolated)
        for element, energy in _energies(isolated, key_specification.info_keys["energy"]).items():
            energies[element].append(energy)
        is_whole = keep_isolated_atoms or not is_isolated.any()
        members.append(file.dataset if is_whole else file.dataset.subset(~is_isolated))
    train = concat(members)
    if valid_path:
        valid = concat(file.dataset for file in read(valid_path))
    else:
        # This also writes the file of indices.
        sides = data.random_train_valid_split(
            range(len(train)), valid_fraction, seed, work_dir, prefix
        )
        train, valid = (train.subset(np.array(side, np.int64)) for side in sides)
    tests = _test_sets(read(test_path), head_name)
    sets = SubsetCollection(FrameSet(train, head_name), FrameSet(valid, head_name), tests)
    return sets, {element: sum(each) / len(each) for element, each in energies.items()} or None


def read_hdf5(path: str, head: str, heads: list[str]) -> FrameSet:
    """Return the frames of a file or folder that `mace_prepare_data` has written."""
    location = Path(path)
    paths = glob(f"{path}/*") if location.is_dir() else [path]  # In the order that MACE finds them.
    if location.name.endswith("_lmdb") or not all(each.endswith(_HDF5_SUFFIXES) for each in paths):
        raise NotCovered(f"{path} is neither XYZ nor MACE's HDF5")
    taker = "Default" if "Default" in heads else heads[-1]
    if taker != head:
        raise NotCovered(f"MACE gives the HDF5 frames of the head {head} to the head {taker}")
    members = [dataset for dataset in map(open_hdf5, paths) if dataset is not None]
    if not members:
        raise NotCovered(f"{path} has no frames")
    frames = FrameSet(concat(members), head)
    logging.info(f"framefeed reads {path}: {len(frames):,} frames")
    return frames


def _read_file(path: str, keys: Any, type_weights: Mapping[Any, float] | None) -> XyzFile:
    """Open an XYZ file, and log what it holds."""
    file = open_xyz(path, keys, type_weights)
    fields = file.dataset.fields
    keys_by_name = keys.info_keys | keys.arrays_keys
    found = ", ".join(f"{name} from {key}" for name, key in keys_by_name.items() if name in fields)
    if not fields.keys() & {"energy", "forces", "dipole"}:
        raise NotCovered(f"{path} has no energy, forces or dipole under the keys that were given")
    logging.info(f"framefeed reads {path}: {len(file.dataset):,} frames, with {found}")
    for name in "energy", "forces":
        if name not in fields:
            logging.warning(f"{path} has no {keys_by_name[name]}. Check --{name}_key.")
    return file


def _isolated_atoms(file: XyzFile) -> Array:
    """Return a mask of the frames that are isolated atoms."""
    dataset = file.dataset
    is_single = np.concatenate([dataset.sizes(each) == 1 for each in frame_slices(len(dataset))])
    is_isolated: Array = is_single & (file.config_types == "IsolatedAtom")
    return is_isolated


def _energies(isolated: Dataset, energy_key: str) -> dict[int, float]:
    """Return the energy of the last isolated atom of each element."""
    energies = {}
    for index in range(len(isolated)):
        atom = isolated[index]
        element = int(atom["atomic_numbers"])
        # For these, MACE does not fetch the key `energy` from ASE's calculator.
        if energy_key == "energy" or not atom.get("energy_mask", "energy" in atom):
            raise NotCovered(
                f"MACE finds no energy under {energy_key!r} for the isolated atom of number "
                f"{element} in {contents(isolated).description}, and takes zero as its E0"
            )
        energies[element] = float(atom["energy"])
    return energies


def _test_sets(files: list[XyzFile], head: str) -> list[tuple[str, FrameSet]]:
    """Return the name and frames of a set for each `config_type`, in order of first appearance."""
    if not files:
        return []
    dataset = concat(file.dataset for file in files)
    types = np.concatenate([file.config_types for file in files])
    return [
        (f"{name}_{head}", FrameSet(dataset.subset(types == name), head))
        for name in dict.fromkeys(types)
    ]
