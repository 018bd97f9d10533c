"""Open what can be opened of damaged data, so that `framefeed check` finds every fault in it.

An opener stops at its first fault. So where the whole fails to open, it is cut into ever smaller
pieces, and each is given to an opener on its own. Nothing here parses a file.
"""

import glob
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from framefeed import DataError, Dataset, open_atoms, open_frames
from framefeed.cli.arguments import open_path
from framefeed.datasets.atoms.registry import atom_paths
from framefeed.datasets.atoms.schema import DEEPMD
from framefeed.datasets.deepmd.dataset import dataset_from_systems
from framefeed.datasets.deepmd.systems import MIXED_TYPES, System, find_systems
from framefeed.datasets.open import detect_layout
from framefeed.formats.npy import open_npy
from framefeed.formats.registry import expand_member
from framefeed.formats.resolve import expand_location
from framefeed.storage import paths


def salvage(path: str, options: dict[str, Any]) -> tuple[list[Dataset], list[str]]:
    """Open the whole of a command's PATH, or else each piece of it that opens.

    `options` are those from `axis_options`. Returns the datasets, and the message of each error on
    the way. Messages may repeat.
    """
    layout = detect_layout(path)  # What is no data at all is bad input, and not a finding.
    attempts = _Attempts()
    if not attempts.open(partial(open_path, path, options)):
        if layout == "atoms":
            for file in atom_paths(path):
                attempts.open(partial(open_atoms, file))
        else:
            for name, member in _files_and_members(path):
                location = name if member is None else f"{name}#{member}"
                if layout == "frames":
                    attempts.open(partial(open_frames, location, **options))
                elif layout == "folder":
                    _open_npy_files(attempts, name, "*", has_frame_axis=False)
                else:
                    _open_deepmd_tree(attempts, location)
    return attempts.datasets, attempts.errors


def _files_and_members(path: str) -> Iterator[tuple[str, str | None]]:
    """Yield each file of a PATH with its selector, or with each match of that."""
    for name, member in expand_location(path):
        try:
            keys = expand_member(name, member)
        except (DataError, OSError):  # Its opener reports that.
            keys = [member]
        yield from ((name, key) for key in keys)


class _Attempts:
    """Collects the datasets that open, and the errors of those that do not."""

    def __init__(self) -> None:
        self.datasets: list[Dataset] = []
        self.errors: list[str] = []

    def open(self, opener: Callable[[], Dataset]) -> bool:
        """Call an opener, and return whether it gave a dataset with fields."""
        try:
            dataset = opener()
            if not dataset.fields:  # Only asking for them reads the headers of a feature folder.
                return False
        except (DataError, OSError) as error:
            self.errors.append(str(error))
            return False
        self.datasets.append(dataset)
        return True


def _open_npy_files(attempts: _Attempts, root: str, pattern: str, *, has_frame_axis: bool) -> None:
    """Open each .npy file alone, in those directories of `root` that match the pattern.

    A sample's file is one frame, while the first axis of a DeePMD set's file counts frames.
    """

    def open_file(path: str) -> Dataset:
        axes = len(open_npy(path).shape)
        frame_ndim = max(axes - 1, 0) if has_frame_axis else axes
        field = os.path.basename(path).removesuffix(".npy")
        return open_frames({field: path}, frame_ndim=frame_ndim)

    for path in sorted(paths.glob_matches(f"{glob.escape(root)}/{pattern}/*.npy")):
        attempts.open(partial(open_file, path))


def _open_deepmd_tree(attempts: _Attempts, location: str) -> None:
    """Open each system at or below a location, or the files of one whose headers are at fault."""
    # The opener's own search would stop at the first bad system.
    folders = sorted(folder for folder, _, files in paths.walk(location) if "type.raw" in files)
    for root in folders or [location]:
        try:
            systems = find_systems(root, lambda key: True, nested=not paths.is_folder(root))
        except (DataError, OSError) as error:
            attempts.errors.append(str(error))
            _open_npy_files(attempts, root, "set.*", has_frame_axis=True)
        else:
            for system in systems:
                _open_deepmd_system(attempts, system)


def _open_deepmd_system(attempts: _Attempts, system: System) -> None:
    """Open a system, or else each label of each of its sets.

    `open_deepmd` cannot name a set, so this calls its second half, `dataset_from_systems`.
    """
    opener = partial(dataset_from_systems, type_map=None, sort_atoms=True, dtype="float64")
    if attempts.open(partial(opener, [system], requests=None)):
        return
    for frame_set in system.sets:
        one_set = system._replace(sets=[frame_set], name=frame_set.name)
        labels = sorted(frame_set.arrays.keys() - {DEEPMD.positions, DEEPMD.cell, MIXED_TYPES})
        for key in labels or [DEEPMD.positions]:
            attempts.open(partial(opener, [one_set], requests=[key]))
