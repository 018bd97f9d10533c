"""The atomistic formats, which of them a path has, and how it is opened."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple, TypeAlias

from framefeed.base.errors import DataError
from framefeed.datasets.atoms.cache import Folder, cached
from framefeed.datasets.atoms.origin import Origin
from framefeed.datasets.atoms.readers import (
    ase_db,
    ase_lmdb,
    ase_traj,
    deepmd_lmdb,
    deepmd_systems,
    md17,
    nvalchemi_zarr,
    xyz,
)
from framefeed.datasets.atoms.readers.hdf5_groups import ANI, MACE, SPICE
from framefeed.datasets.atoms.stored import Opened
from framefeed.datasets.atoms.table import Reader
from framefeed.formats.address import expand, warn_of_order
from framefeed.formats.registry import recognised
from framefeed.read import paths
from framefeed.read.addresses import without_secrets
from framefeed.read.stores import File

Address: TypeAlias = str | os.PathLike[str]

_COUNT_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*\d+[ \t\r]*\n")


class Format(NamedTuple):
    recognises: Callable[[str], bool]
    """It is asked only about paths that have its `container`."""
    tables: Reader
    units: str | None = None
    container: str | None = None
    """The format of arrays that its files are written in."""
    aliases: Mapping[str, str] = {}
    opened: Callable[[str, Callable[[], Opened]], Opened] = lambda path, parsed: parsed()
    """Opens a path in place, or else calls for its cache entry."""


def _named(suffix: str) -> Callable[[str], bool]:
    """Recognises the files whose names end in this pattern, in any letter case."""
    ending = re.compile(rf"\.({suffix})$", re.IGNORECASE)
    return lambda path: bool(ending.search(paths.unnumbered(path))) and not paths.is_folder(path)


SYSTEMS = "DeePMD system"
"""The one format that has no tables."""
FORMATS = {
    "XYZ": Format(_named(r"(ext|e)?xyz(\.(gz|bz2|xz))?"), xyz.tables),
    # ASE computes in eV, but others, such as SchNetPack, store any unit in its databases.
    "ASE database": Format(_named("db"), ase_db.tables),
    "aselmdb": Format(_named("aselmdb|lmdb"), ase_lmdb.tables),
    "ASE trajectory": Format(_named("traj"), ase_traj.tables, "Å, eV"),
    "DeePMD LMDB": Format(deepmd_lmdb.recognises, deepmd_lmdb.tables, "Å, eV"),
    "nvalchemi Zarr": Format(nvalchemi_zarr.recognises, nvalchemi_zarr.tables),
    "MD17 npz": Format(md17.recognises, md17.tables, None, "npz", md17.ALIASES, md17.opened),
    "SPICE HDF5": Format(
        SPICE.recognises, SPICE.tables, "bohr, hartree", "hdf5", {"dft_total_energy": "energy"}
    ),
    "ANI HDF5": Format(
        ANI.recognises,
        ANI.tables,
        "Å, hartree",
        "hdf5",
        {"wb97x_dz.energy": "energy", "wb97x_dz.forces": "forces"},
    ),
    "MACE HDF5": Format(MACE.recognises, MACE.tables, None, "hdf5"),
}
"""In the order that they are asked."""


class Found(NamedTuple):
    path: str
    format: str
    damage: DataError | None = None
    """Why a container's format cannot be told. It is raised when the path is opened."""


def file_format(path: str) -> str | None:
    """Which of `FORMATS` a path has. DataError for a container that is too damaged to tell."""
    container = recognised(path) if paths.is_file(path) else None
    asked = ((name, known) for name, known in FORMATS.items() if known.container == container)
    return next((name for name, known in asked if known.recognises(path)), None)


def format_of(path: str) -> str | None:
    return file_format(path) or (SYSTEMS if deepmd_systems.recognises(path) else None)


def found_in(path: str, entered: dict[str, None] | None = None) -> Iterator[Found]:
    """The path itself, or the atomistic files below it in sorted order.

    A link to a directory is followed, unless that has been `entered` or holds the first that was.
    """
    try:
        known = format_of(path)
    except DataError as error:
        yield Found(path, "", error)
        return
    if known is not None:
        yield Found(path, known)
    elif paths.is_folder(path):
        real = os.path.realpath(path).rstrip("/") + "/"
        if entered and (real in entered or next(iter(entered)).startswith(real)):
            return
        entered = entered or {}
        entered[real] = None
        inner = [f"{path}/{name}" for name in sorted(paths.names_in(path)) if name[0] != "."]
        for found in paths.each(lambda name: list(found_in(name, entered)), inner):
            yield from found


def find(addresses: Address | Sequence[Address]) -> list[Found]:
    listed = [addresses] if isinstance(addresses, str | os.PathLike) else list(addresses)
    if not listed:
        raise ValueError("The list of paths is empty.")
    found: list[Found] = []
    paths.look_ahead([paths.name_of(address) for address in listed if isinstance(address, str)])
    for address in listed:
        if not isinstance(address, str | os.PathLike):
            raise TypeError(f"open_atoms takes paths, not {without_secrets(repr(address)):.80}.")
        matches = expand(address)
        locks = {f"{path}-lock" for path, _ in matches}  # LMDB leaves one beside each file.
        matches = [match for match in matches if match[0] not in locks]
        each = paths.each(lambda match: _found_at(*match), matches, lambda match: match[0])
        own = [file for files in each for file in files]
        warn_of_order(paths.name_of(address), [(file.path, None) for file in own])
        found += dict.fromkeys(own)  # A pattern may match both a file and its directory.
    return found


def atom_paths(address: Address) -> list[str]:
    """Each file or system that an address stands for."""
    return [found.path for found in find(address)]


def _found_at(path: str, member: str | None) -> list[Found]:
    if member is not None:
        if format_of(path) != SYSTEMS:
            raise DataError(f"{path} is opened whole, so leave out #{member}.")
        return [Found(f"{path}#{member}", SYSTEMS)]
    if found := list(found_in(path.rstrip("/") or "/")):
        return found
    if paths.is_file(path) and _COUNT_LINE.match(File.at(path).read(0, 64)):
        return [Found(path, "XYZ")]
    problem = "holds no file in" if paths.is_folder(path) else "is in none of"
    raise DataError(
        f"{path} {problem} the formats that ff.open_atoms reads: {', '.join(FORMATS)} and "
        f"{SYSTEMS}s. ASE converts most others: ase convert {os.path.basename(path)} out.extxyz"
    )


def open_all(addresses: Address | Sequence[Address], cache: Folder) -> list[Opened]:
    files = []
    for is_system, group in groupby(find(addresses), lambda found: found.format == SYSTEMS):
        if is_system:
            files.append(deepmd_systems.opened([found.path for found in group]))
        else:
            files += paths.each(partial(_open, cache=cache), list(group), lambda found: found.path)
    return files


def _open(found: Found, cache: Folder) -> Opened:
    if found.damage:
        raise found.damage
    known, origin = FORMATS[found.format], Origin.at(found.path, found.format)
    opened = known.opened(found.path, partial(cached, origin, known.tables, cache))
    return replace(opened, units=opened.units or known.units, aliases=known.aliases)
