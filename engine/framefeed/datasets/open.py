"""`ff.open`: tell from a path which opener it needs."""

import inspect
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from framefeed.base.errors import DataError, printable
from framefeed.datasets.atoms import registry as atomistic
from framefeed.datasets.atoms.dataset import open_atoms
from framefeed.datasets.atoms.readers.ase_atoms import Atoms, is_atoms
from framefeed.datasets.atoms.registry import Location
from framefeed.datasets.dataset import Dataset
from framefeed.datasets.deepmd.dataset import open_deepmd
from framefeed.datasets.deepmd.systems import has_systems
from framefeed.datasets.folder import keys_in, open_folder, sample_names
from framefeed.datasets.frames import open_frames
from framefeed.formats.registry import recognised_format
from framefeed.formats.resolve import expand_location, list_locations
from framefeed.storage import paths

_SAMPLES_TO_TRY = 32


class _Opener(NamedTuple):
    """The function that opens one layout, and what messages say that such a path holds."""

    function: Callable[..., Dataset]
    holds: str


_OPENERS = {
    "frames": _Opener(open_frames, "frames"),
    "deepmd": _Opener(open_deepmd, "DeePMD systems"),
    "atoms": _Opener(open_atoms, "atoms"),
    "folder": _Opener(open_folder, "a feature folder"),
}


def detect_layout(location: str | os.PathLike[str]) -> str:
    """Return `frames`, `deepmd`, `atoms` or `folder`. A glob is judged by its first match."""
    matches = expand_location(location)
    layout = _layout_of_first(location, matches)
    if layout == "deepmd":
        _require_only_systems(matches)
    return layout


def _require_only_systems(matches: Sequence[tuple[str, str | None]]) -> None:
    """Refuse paths that hold atomistic files which `open_deepmd` would leave out.

    A program's output in a folder of systems is what they were made from, or a run with a model.
    """
    for path in [path for path, member in matches if member is None]:
        for found in atomistic.find_atom_files(path):
            if found.damage:
                raise found.damage
            if found.is_output and found.path != path:
                continue
            # In a folder, `open_deepmd` finds directories, but not the systems in HDF5 files.
            is_searched = found.path == path or paths.is_folder(found.path)
            if found.format != atomistic.SYSTEMS or not is_searched:
                raise DataError(
                    f"{found.path} is an atomistic file beside DeePMD systems. Use ff.open_atoms "
                    "for all of them, or ff.open_deepmd for the systems alone."
                )


def _layout_of_first(
    location: str | os.PathLike[str], matches: Sequence[tuple[str, str | None]]
) -> str:
    """Return the layout of the first of a location's matches."""
    path, member = matches[0]
    if member is None and _holds_atoms(path):
        return "atoms"
    if not paths.is_folder(path):
        return "deepmd" if has_systems(path, member) else "frames"
    if recognised_format(path):
        return "frames"
    if paths.exists(f"{path}/type.raw"):
        return "deepmd"
    if _holds_samples(path):
        if len(matches) > 1:
            raise DataError(
                f"{paths.normalize(location)} matches {len(matches):,} paths, and the first is a "
                "feature folder. Open each one, and join them with ff.concat."
            )
        return "folder"
    if has_systems(path, None):
        return "deepmd"
    if any(atomistic.find_atom_files(path)):
        return "atoms"
    if any(name.endswith(".npy") for name in paths.names_in(path)):
        raise DataError(
            f"{path} holds .npy files, which could be parts of one field or several fields. Pass a "
            f'glob such as "{path}/*.npy" to join them, or a dict of fields to ff.open_frames.'
        )
    raise DataError(
        f"{path} holds neither DeePMD systems (directories with type.raw and set.*) nor samples "
        "(directories of .npy files) nor atomistic files. For other files in it, pass a glob such "
        f'as "{path}/*.tif".'
    )


def _holds_samples(path: str) -> bool:
    """Return whether a folder's first directories hold .npy files, and are no DeePMD systems."""
    # A few samples settle it, without a walk through a folder of a million.
    samples = (name for name in sample_names(path) if not name.startswith("set."))
    tried = list(islice((n for n in samples if paths.names_in(f"{path}/{n}")), _SAMPLES_TO_TRY))
    return any(keys_in(path, tried)) and not any(has_systems(f"{path}/{n}", None) for n in tried)


def _holds_atoms(path: str) -> bool:
    """Return whether a file, or a store such as Zarr's, is in an atomistic format.

    A plain folder is left for later, as DeePMD's systems and samples come first.
    """
    if paths.is_folder(path) and not recognised_format(path):
        return False
    with suppress(DataError, FileNotFoundError):  # The opener of arrays reports damage.
        return atomistic.file_format(path) is not None
    return False


def open(path: Location | Atoms | Sequence[Location | Atoms], **options: Any) -> Dataset:
    """Open a file, a folder or a glob, with the opener that it needs.

    - `ff.open_deepmd`, for `type.raw` at or below the path, or a DeePMD HDF5 file. Other
      atomistic files beside the systems are an error, since only `ff.open_atoms` reads both.
    - `ff.open_atoms`, for any other atomistic format, a directory of such files, or `ase.Atoms`.
    - `ff.open_folder`, for directories that hold .npy files.
    - `ff.open_frames`, for any other file, member of a file, or glob.

    docs/formats.md lists the formats.

    Args:
        path: A path, or a URL in a bucket. `file#member` selects one array or group of a file.
            A list is joined in its own order, by the opener that its first entry needs.
        **options: The opener's options. Each opener takes `storage_options`, the settings and keys
            for a bucket; see docs/bucket-access.md#credentials.

    Returns:
        A `Dataset`.

    Raises:
        DataError: The data is damaged, or a folder has none of these layouts.
        FileNotFoundError: The path does not exist.
        TypeError: The opener has no such option.

    Example:
        >>> np.save("scan.npy", np.zeros((4, 5, 16, 16), np.uint16))
        >>> len(ff.open("scan.npy")), len(ff.open("scan.npy", frame_ndim=2))
        (4, 20)
    """
    with paths.storage_session(options.get("storage_options")):
        locations = list_locations(path)
        if any(map(is_atoms, locations)):
            return open_atoms(locations, **options)
        layout = detect_layout(locations[0])
        first = printable(paths.normalize(locations[0]))
        opener, holds = _OPENERS[layout]
        known = list(inspect.signature(opener).parameters)[1:]
        for option in options:
            if option not in known:
                raise TypeError(
                    f"{first} holds {holds}, and ff.{opener.__name__} has no option {option!r}. "
                    f"Its options are {', '.join(known)}."
                )
        if len(locations) == 1:
            # The opener of a folder takes no glob, and this one has a single match.
            lone = expand_location(locations[0])[0][0] if layout == "folder" else locations[0]
            return opener(lone, **options)
        if layout == "folder":
            raise DataError(
                f"{first} is a feature folder. Open each one, and join them with ff.concat."
            )
        if layout == "deepmd":
            for location in locations[1:]:
                _require_only_systems(expand_location(location))
        return opener(locations, **options)
