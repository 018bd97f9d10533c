"""Finding systems in directories and HDF5 files, and reading their side files and headers.

No frame is read here, except from the text layout, which has to be parsed to be counted.
"""

import errno
import os
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from framefeed.base.dtypes import Array
from framefeed.base.errors import DataError, printable
from framefeed.datasets.damage import require_target, require_unrelated
from framefeed.datasets.deepmd.text import (
    MAX_SIDE_FILE_BYTES,
    parse_side_file,
    parse_type_map,
    parse_types,
    read_side_file,
    read_text_array,
)
from framefeed.formats import hdf5
from framefeed.formats.arrays import StoredArray
from framefeed.formats.hdf5.files import node_at
from framefeed.formats.hdf5.unwritten import require_whole
from framefeed.formats.npy import open_many
from framefeed.formats.registry import expand_member, find_format, recognised_format
from framefeed.formats.resolve import expand_location
from framefeed.storage import paths
from framefeed.storage.file import File

Location: TypeAlias = str | os.PathLike[str]
"""A path, URL or glob, which may end in `#` and an HDF5 group."""
KeyFilter: TypeAlias = Callable[[str], bool]
"""Says whether the array with this key is to be opened."""
_SetArrays: TypeAlias = list[tuple[str, dict[str, StoredArray]]]
"""The name of each set, and its arrays by key."""

MIXED_TYPES = "real_atom_types"
"""The key of the array that has each frame's types, in a system of mixed type."""
_WITHOUT_FRAMES = {"type.raw", "type_map.raw", "bonds.raw", "formal_charges.raw"}


class FrameSet(NamedTuple):
    """One `set.*` of a system. In the text layout, the system's own directory is its one set."""

    name: str
    frames: int
    arrays: dict[str, StoredArray]
    """By key, with `atomic_` spelt `atom_`. There is always a `coord`."""

    @property
    def suffix(self) -> str:
        """The suffix of its files: `.npy`, or `.raw` for text."""
        return self.arrays["coord"].name[-4:]


class System(NamedTuple):
    """A system whose side files and headers have been read."""

    name: str
    types: Array
    """The type of each atom, as in `type.raw`."""
    type_map: tuple[str, ...] | None
    """The name of each type; None without a `type_map.raw`."""
    periodic: bool
    mixed: bool
    """Whether it is of mixed type, in which case `types` only counts the atoms."""
    sets: list[FrameSet]
    """Those that have frames; if none has, the first."""

    @property
    def frames(self) -> int:
        """The number of frames in all its sets."""
        return sum(frame_set.frames for frame_set in self.sets)


class _SystemDirectory(NamedTuple):
    """A system in a directory, which has been listed but not opened yet."""

    name: str
    entries: set[str]
    """The names of the files and directories in it."""
    sets: list[str]
    """The path of each set, sorted."""


def label_key(name: str) -> str:
    """Return the key of a label or file name: DeePMD takes `atomic_x` and `atom_x` as one."""
    return "atom_" + name.removeprefix("atomic_") if name.startswith("atomic_") else name


def find_systems(
    locations: Location | Sequence[Location], wanted: KeyFilter, nested: bool = True
) -> list[System]:
    """Open the systems at each location in turn, and those below it in sorted order.

    Args:
        locations: Each must hold at least one system.
        wanted: Picks the arrays to open. It has to take `coord` and `MIXED_TYPES`.
        nested: Whether to look below the locations too.
    """
    given = [locations] if isinstance(locations, str | os.PathLike) else list(locations)
    if not given:
        raise ValueError("The list of systems is empty.")
    with paths.storage_session():
        names = list(map(paths.normalize, given))
        by_location = paths.map_paths(lambda name: _search_location(name, wanted, nested), names)
        found = list(chain.from_iterable(by_location))
        # Headers are read far sooner in bulk: the local ones together, and then the remote.
        directories = [system for system in found if isinstance(system, _SystemDirectory)]
        opened: dict[str, System] = {}
        for is_remote in (False, True):
            alike = [each for each in directories if paths.is_remote(each.name) == is_remote]
            opened |= {system.name: system for system in _open_directories(alike, wanted)}
    return [system if isinstance(system, System) else opened[system.name] for system in found]


def has_systems(path: str, member: str | None) -> bool:
    """Return whether there is a system at or below a directory, or a group of an HDF5 file."""
    if paths.is_folder(path):
        return any(True for _ in _system_directories(path, nested=True))
    if find_format(path) != "hdf5":
        return False
    # Whichever opener is chosen reports a link that leads nowhere.
    with suppress(FileNotFoundError), hdf5.open_hdf5(path) as handle:
        groups = (handle.get(_group_path(key)) for key in expand_member(path, member))
        return any(True for group in groups for _ in _system_groups(group, nested=True))
    return False


def _search_location(
    location: str, wanted: KeyFilter, nested: bool
) -> list[System | _SystemDirectory]:
    """Return each system that a location stands for, once. Those in HDF5 are already opened."""

    def search(match: tuple[str, str | None]) -> Sequence[System | _SystemDirectory]:
        path, member = match
        if paths.is_folder(path):
            directories = _system_directories(path.rstrip("/") or "/", nested)
            return sorted(directories, key=attrgetter("name"))
        require_target(path)
        if not paths.is_file(path):
            return []
        container = recognised_format(path)
        if container is None and path.lower().endswith((".h5", ".hdf5", ".hdf")):
            require_unrelated(path)
        return _open_hdf5_systems(path, member, wanted, nested) if container == "hdf5" else []

    matches = sorted(expand_location(location), key=itemgetter(0))  # As text, as DeePMD does.
    by_match = paths.map_paths(search, matches, itemgetter(0))
    # A glob may match both a system and its parent.
    found = {system.name: system for system in chain.from_iterable(by_match)}
    if not found:
        is_lmdb = paths.is_readable(os.path.join(location, "data.mdb"))
        hint = " It is an LMDB database: open it with ff.open_atoms." if is_lmdb else ""
        raise DataError(
            f"{location} holds no DeePMD system: a directory or HDF5 group with type.raw and set.* "
            f"in it.{hint}"
        )
    return list(found.values())


def is_system_folder(path: str, names: Collection[str]) -> bool:
    """Return whether a folder with these names in it is a system, or was before it lost a file."""
    return _is_system(names, lambda inner: paths.is_file(f"{path}/{inner}"))


def _is_system(names: Collection[str], has_file: Callable[[str], bool]) -> bool:
    """Return whether a folder or group has a system's types or its coordinates."""
    if "type.raw" in names or "coord.raw" in names:
        return True
    return any(name.startswith("set.") and has_file(f"{name}/coord.npy") for name in names)


def _system_directories(root: str, nested: bool) -> Iterator[_SystemDirectory]:
    """Yield the systems at `root`, and if `nested` those below it, in no order.

    A link counts if it leads to a system, but is not searched for further ones.
    """
    pending = [(root, nested)]
    while pending:
        path, search_below = pending.pop()
        entries = list(paths.scan(path))
        names = {entry.name for entry in entries}
        is_system = is_system_folder(path, names)
        sets = []
        for entry in entries:
            if is_system and entry.name.startswith("set."):
                # A broken link counts as a set, so that its error is seen.
                if entry.is_dir() or not paths.exists(entry.path):
                    sets.append(entry.path)
            elif search_below and entry.is_dir():
                pending.append((entry.path, not entry.is_symlink()))
            elif search_below and not is_system and entry.is_symlink():
                require_target(entry.path)
        if is_system:
            yield _SystemDirectory(path, names, sorted(sets))


def _open_directories(directories: list[_SystemDirectory], wanted: KeyFilter) -> list[System]:
    """Open systems that are directories, reading the headers of all their sets together."""
    files = {
        name: _files_by_key(paths.names_in(name), wanted)
        for directory in directories
        for name in directory.sets
    }
    arrays = open_many([f"{name}/{file}" for name, keys in files.items() for file in keys.values()])
    arrays_by_set = {name: {key: next(arrays) for key in keys} for name, keys in files.items()}

    def open_system(directory: _SystemDirectory) -> System:
        path, entries, set_names = directory
        sets = [(name, arrays_by_set[name]) for name in set_names]
        if not sets and "coord.raw" in entries:
            texts = _files_by_key(entries - _WITHOUT_FRAMES, wanted, ".raw")
            sets = [(path, {key: read_text_array(f"{path}/{file}") for key, file in texts.items()})]
        return _make_system(path, entries, lambda file: read_side_file(f"{path}/{file}"), sets)

    return paths.map_paths(open_system, directories, itemgetter(0))


def _files_by_key(files: Iterable[str], wanted: KeyFilter, suffix: str = ".npy") -> dict[str, str]:
    """Return the file name for each wanted key. `atom_x.npy` is preferred to `atomic_x.npy`."""
    by_key: dict[str, str] = {}
    for file in sorted(files):
        if file.endswith(suffix) and not file.startswith("."):
            key = label_key(file.removesuffix(suffix))
            if wanted(key):
                by_key.setdefault(key, file)
    return by_key


def _group_path(member: str | None) -> str:
    """Return the path within an HDF5 file for what follows `#`, whose slashes are optional."""
    return "/" + (member or "").strip("/")


def _system_groups(group: Any, nested: bool, ancestors: tuple[Any, ...] = ()) -> Iterator[Any]:
    """Yield an h5py group if it is a system, and if `nested` the systems below it, sorted.

    `group` may also be an array or None, which hold none. `ancestors` ends a circle of links.
    """
    if not hasattr(group, "keys") or group in ancestors:
        return
    is_system = _is_system([name for name in group if isinstance(name, str)], group.__contains__)
    if is_system:
        yield group
    if nested:
        for name in sorted(group):
            if not (is_system and name.startswith("set.")):
                yield from _system_groups(node_at(group, name), nested, (*ancestors, group))


def _open_hdf5_systems(
    path: str, member: str | None, wanted: KeyFilter, nested: bool
) -> list[System]:
    """Open the systems at the groups `member` of an HDF5 file, and if `nested` those below them."""
    file = File.stat(path)
    roots = sorted(map(_group_path, expand_member(path, member)))  # As text, as DeePMD does.
    with hdf5.open_hdf5(path) as handle:
        if roots[0] not in handle:
            members = ", ".join(list(handle)[:30])
            reason = printable(f"{path} has no group {roots[0]}. It has: {members}.")
            raise FileNotFoundError(errno.ENOENT, reason)
        groups = (group for root in roots for group in _system_groups(handle.get(root), nested))
        return [_open_group(group, path, file, wanted) for group in groups]


def _open_group(group: Any, path: str, file: File, wanted: KeyFilter) -> System:
    """Open the system that is this h5py group of the file at `path`."""
    name = f"{path}#{group.name.rstrip('/')}"
    sets = []
    for set_name in sorted(group):
        node = node_at(group, set_name) if set_name.startswith("set.") else None
        if node is not None and hasattr(node, "keys"):
            arrays = {
                key: hdf5.describe(node[item], f"{name}/{set_name}/{item}", file)
                for key, item in _files_by_key(list(node), wanted).items()
                if hasattr(node_at(node, item), "dtype")
            }
            sets.append((f"{name}/{set_name}", arrays))
    system = _make_system(name, group, lambda side: _as_text(group[side], f"{name}/{side}"), sets)
    return system._replace(name=name.removesuffix("#"))


def _as_text(array: Any, name: str) -> bytes:
    """Return the h5py array that stands for a side file as the text of such a file."""
    if getattr(array, "shape", None) is None or array.nbytes > MAX_SIDE_FILE_BYTES:
        raise DataError(f"{name} should be an array of at most {MAX_SIDE_FILE_BYTES:,} bytes.")
    require_whole(array)
    values = np.asarray(array[()]).reshape(-1).tolist()
    return b" ".join(value if isinstance(value, bytes) else str(value).encode() for value in values)


def _make_system(
    name: str, entries: Container[str], read: Callable[[str], bytes], set_arrays: _SetArrays
) -> System:
    """Parse a system's side files, and count and check its sets.

    Args:
        name: What messages call it.
        entries: The names in its directory or group.
        read: Gives the content of a side file, from its name.
        set_arrays: Its sets, in order.
    """
    if "type.raw" not in entries:
        raise DataError(f"{name} has coordinates but no type.raw, which a DeePMD system needs.")
    types = parse_side_file(parse_types, read("type.raw"), f"{name}/type.raw")
    type_map = None
    if "type_map.raw" in entries:
        type_map = parse_side_file(parse_type_map, read("type_map.raw"), f"{name}/type_map.raw")
    if not set_arrays:
        raise DataError(f"{name} has type.raw but no set.* directory, and no coord.raw.")
    sets = [
        FrameSet(set_name, _count_frames(set_name, arrays, len(types)), arrays)
        for set_name, arrays in set_arrays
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
    periodic = "nopbc" not in entries
    return System(name, types, type_map, periodic, mixed, sets)


def _count_frames(set_name: str, arrays: dict[str, StoredArray], atoms: int) -> int:
    """Return the number of frames in a set, from the shape of its coordinates."""
    if "coord" not in arrays:
        raise DataError(f"{set_name} has no coord.npy, which every set needs.")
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
