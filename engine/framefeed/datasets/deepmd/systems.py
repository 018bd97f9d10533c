"""Find systems in directories and HDF5 files, and read their side files and headers."""

import errno
import os
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from framefeed.base.dtypes import Array
from framefeed.base.errors import DataError
from framefeed.datasets.deepmd.text import (
    MAX_TEXT_BYTES,
    parsed,
    read_text,
    text_array,
    type_names,
    type_numbers,
)
from framefeed.formats import hdf5
from framefeed.formats.address import expand, warn_of_order
from framefeed.formats.arrays import StoredArray
from framefeed.formats.hdf5.files import node_at
from framefeed.formats.headers import open_many
from framefeed.formats.registry import format_of
from framefeed.read import paths
from framefeed.read.stores import File

Address: TypeAlias = str | os.PathLike[str]
Wanted: TypeAlias = Callable[[str], bool]

MIXED_TYPES = "real_atom_types"
_WITHOUT_FRAMES = {"type.raw", "type_map.raw", "bonds.raw", "formal_charges.raw"}


class FrameSet(NamedTuple):
    name: str
    frames: int
    arrays: dict[str, StoredArray]
    """By key, with `atomic_` spelt `atom_`."""

    @property
    def suffix(self) -> str:
        """Of its files: `.npy`, or `.raw` for text."""
        return self.arrays["coord"].name[-4:]


class System(NamedTuple):
    name: str
    types: Array
    type_map: tuple[str, ...] | None
    periodic: bool
    mixed: bool
    sets: list[FrameSet]
    """Those that have frames; if none has, the first."""

    @property
    def frames(self) -> int:
        return sum(frame_set.frames for frame_set in self.sets)


class _Directory(NamedTuple):
    """A system that has not been opened yet."""

    name: str
    entries: set[str]
    sets: list[str]


def key_of(name: str) -> str:
    return "atom_" + name[7:] if name.startswith("atomic_") else name


def find_systems(
    addresses: Address | Sequence[Address], wanted: Wanted, nested: bool = True
) -> list[System]:
    """The systems at and below each address, in sorted order. Only `wanted` arrays are opened."""
    listed = [addresses] if isinstance(addresses, str | os.PathLike) else list(addresses)
    if not listed:
        raise ValueError("The list of systems is empty.")
    with paths.opening():
        names = list(map(paths.name_of, listed))
        places = [*chain(*paths.each(lambda name: _places_at(name, wanted, nested), names))]
        # Headers are read far sooner in bulk: the local ones together, and then the remote.
        directories = [place for place in places if isinstance(place, _Directory)]
        opened: dict[str, System] = {}
        for is_local in (True, False):
            own = [place for place in directories if paths.is_local(place.name) == is_local]
            opened |= {system.name: system for system in _directory_systems(own, wanted)}
    return [place if isinstance(place, System) else opened[place.name] for place in places]


def _places_at(address: str, wanted: Wanted, nested: bool) -> list[System | _Directory]:
    matches = expand(address)
    warn_of_order(address, matches)
    places = paths.each(lambda match: _places(*match, wanted, nested), matches, itemgetter(0))
    found = {place.name: place for place in chain(*places)}  # A glob may match one and its parent.
    if not found:
        hint = " It is an LMDB database: open it with ff.open_atoms."
        raise DataError(
            f"{address} holds no DeePMD system: a directory or HDF5 group with type.raw and set.* "
            f"in it.{hint * paths.is_readable(os.path.join(address, 'data.mdb'))}"
        )
    return list(found.values())


def _places(
    path: str, member: str | None, wanted: Wanted, nested: bool
) -> Sequence[System | _Directory]:
    if paths.is_folder(path):
        return sorted(_directories(path.rstrip("/") or "/", nested))
    return _hdf5_systems(path, member, wanted, nested) if format_of(path) == "hdf5" else []


def has_systems(path: str, member: str | None) -> bool:
    if paths.is_folder(path):
        return any(True for _ in _directories(path, nested=True))
    if format_of(path) != "hdf5":
        return False
    # Whichever opener is chosen reports a link that leads nowhere.
    with suppress(FileNotFoundError), hdf5.reading(path) as handle:
        return any(True for _ in _groups(handle.get("/" + (member or "").strip("/")), nested=True))
    return False


def _directories(root: str, nested: bool) -> Iterator[_Directory]:
    """The systems at and below `root`. A link counts if it leads to a system."""
    pending = [(root, nested)]
    while pending:
        path, enter = pending.pop()
        entries = list(paths.scan(path))
        names = {entry.name for entry in entries}
        sets, is_system = [], "type.raw" in names
        for entry in entries:
            if entry.is_dir():
                if is_system and entry.name.startswith("set."):
                    sets.append(entry.path)
                elif enter:
                    pending.append((entry.path, not entry.is_symlink()))
            elif is_system and entry.name.startswith("set.") and not paths.exists(entry.path):
                sets.append(entry.path)  # A broken link, whose error should be seen.
        if is_system:
            yield _Directory(path, names, sorted(sets))


def _directory_systems(found: list[_Directory], wanted: Wanted) -> list[System]:
    files = {name: _keys(paths.names_in(name), wanted) for *_, sets in found for name in sets}
    arrays = open_many([f"{name}/{file}" for name, keys in files.items() for file in keys.values()])
    opened = {name: {key: next(arrays) for key in keys} for name, keys in files.items()}

    def system_of(directory: _Directory) -> System:
        path, names, sets = directory
        listed = [(name, opened[name]) for name in sets]
        if not sets and "coord.raw" in names:
            texts = _keys(names - _WITHOUT_FRAMES, wanted, ".raw")
            listed = [(path, {key: text_array(f"{path}/{file}") for key, file in texts.items()})]
        return _system(path, names, lambda side: read_text(f"{path}/{side}"), listed)

    return paths.each(system_of, found, itemgetter(0))


def _keys(files: Iterable[str], wanted: Wanted, suffix: str = ".npy") -> dict[str, str]:
    """The file for each wanted key. Of `atom_x.npy` and `atomic_x.npy`, the first is taken."""
    keys: dict[str, str] = {}
    for file in sorted(files):
        if file.endswith(suffix) and file[0] != "." and wanted(key := key_of(file[:-4])):
            keys.setdefault(key, file)
    return keys


def _groups(group: Any, nested: bool, ancestors: tuple[Any, ...] = ()) -> Iterator[Any]:
    if not hasattr(group, "keys") or group in ancestors:
        return
    is_system = "type.raw" in group
    if is_system:
        yield group
    for name in sorted(group) if nested else ():
        if not (is_system and name.startswith("set.")):
            yield from _groups(node_at(group, name), nested, (*ancestors, group))


def _hdf5_systems(path: str, member: str | None, wanted: Wanted, nested: bool) -> list[System]:
    file = File.at(path)
    with hdf5.reading(path) as handle:
        address = "/" + (member or "").strip("/")
        if address not in handle:
            members = ", ".join(list(handle)[:30])
            raise FileNotFoundError(
                errno.ENOENT, f"{path} has no group {address}. It has: {members}."
            )
        return [_hdf5_system(g, path, file, wanted) for g in _groups(handle[address], nested)]


def _hdf5_system(group: Any, path: str, file: File, wanted: Wanted) -> System:
    name, listed = f"{path}#{group.name.rstrip('/')}", []
    for label in sorted(group):
        if label.startswith("set.") and hasattr(node := node_at(group, label), "keys"):
            arrays = {
                key: hdf5.describe(node[item], f"{name}/{label}/{item}", file)
                for key, item in _keys(list(node), wanted).items()
                if hasattr(node_at(node, item), "dtype")
            }
            listed.append((f"{name}/{label}", arrays))
    system = _system(name, group, lambda side: _as_text(group[side], f"{name}/{side}"), listed)
    return system._replace(name=name.removesuffix("#"))


def _as_text(dataset: Any, name: str) -> bytes:
    if getattr(dataset, "shape", None) is None or dataset.nbytes > MAX_TEXT_BYTES:
        raise DataError(f"{name} should be an array of at most {MAX_TEXT_BYTES:,} bytes.")
    values = np.asarray(dataset[()]).reshape(-1).tolist()
    return b" ".join(value if isinstance(value, bytes) else str(value).encode() for value in values)


def _system(
    name: str,
    entries: Container[str],
    read: Callable[[str], bytes],
    listed: list[tuple[str, dict[str, StoredArray]]],
) -> System:
    """`entries` has the names in it, and `read` gives the content of a side file."""
    types, type_map = parsed(type_numbers, read("type.raw"), f"{name}/type.raw"), None
    if "type_map.raw" in entries:
        type_map = parsed(type_names, read("type_map.raw"), f"{name}/type_map.raw")
    if not listed:
        raise DataError(f"{name} has type.raw but no set.* directory, and no coord.raw.")
    sets = [
        FrameSet(label, _count_frames(label, arrays, len(types)), arrays)
        for label, arrays in listed
    ]
    mixed = MIXED_TYPES in sets[0].arrays
    for other in sets[1:]:
        if (MIXED_TYPES in other.arrays) != mixed:
            has, lacks = (sets[0], other) if mixed else (other, sets[0])
            raise DataError(
                f"{has.name} has {MIXED_TYPES}.npy, but {lacks.name} does not. The sets of a "
                "system are all of mixed type, or none is."
            )
    sets = [frame_set for frame_set in sets if frame_set.frames] or sets[:1]
    return System(name, types, type_map, "nopbc" not in entries, mixed, sets)


def _count_frames(name: str, arrays: dict[str, StoredArray], atoms: int) -> int:
    if "coord" not in arrays:
        raise DataError(f"{name} has no coord.npy, which every set needs.")
    coord = arrays["coord"]
    shape, size = coord.shape, coord.size
    if shape[:1] == (0,):
        return 0
    frames = 1 if len(shape) < 2 or shape == (atoms, 3) else shape[0]
    # The frame axis may be joined with the next ones, or follow an axis of one.
    if size and size % (3 * atoms) == 0:
        inner = [side for side in shape if side != 1][1:]
        if inner in ([], [3], [3 * atoms], [atoms, 3]):
            frames = size // (3 * atoms)
    if size != frames * atoms * 3:
        raise DataError(
            f"{coord.name} has {size // frames:,} values per frame, but type.raw lists {atoms:,} "
            f"atoms ({3 * atoms:,} expected). Its shape is {shape}; does type.raw belong to this "
            "system?"
        )
    return frames
