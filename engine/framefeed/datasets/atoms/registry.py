"""The atomistic formats: which of them a path has, and how it is opened.

`open_atoms` takes each path through these steps:

1. `find_files` expands globs and folders, and asks `FORMATS` which one each file has.
2. `open_files` has `parse_cache.py` look for the file's cache entry. If there is none, that runs
   the format's reader, and `cache_writer.py` writes the reader's tables as flat .npy files.
3. `entry.py` opens those as an `AtomFile`: a column for each of the file's own keys.

`dataset.py` then makes fields of the keys. So a format needs only a reader and a way to recognise
its files. Buckets, the cache, labels, masks, `ff.open` and the command line come with that.

To add one:

1. Write `tables(path, name, threads)` in a new module of `readers/`. `table.py` says what it must
   yield. This one reads a file with a line of JSON for each frame:

       def tables(path, name, threads):
           with open(path, "rb") as file:
               for number, line in enumerate(file, 1):
                   with parse_errors(name, f"line {number}"):
                       record = json.loads(line.decode())
                       numbers = np.array(record["z"], np.int64)
                       positions = np.array(record["r"], np.float64).reshape(len(numbers), 3)
                       energy = np.array([record["e"]], np.float64)
                   frames = np.array([0])
                   values = [
                       KeyValues("atomic_numbers", frames, numbers, per_atom=True),
                       KeyValues("positions", frames, positions, per_atom=True),
                       KeyValues("e", frames, energy, per_atom=False),
                   ]
                   progress = file.tell() / os.path.getsize(path)
                   yield FrameTable(np.array([len(numbers)]), values, {}, progress)

   A table for each frame is slow. `read_tables` in `readers/records.py` reads records in groups,
   and `readers/ase_traj.py` is a short reader that uses it.

2. Add a line to `FORMATS`. `AtomFormat` explains the arguments.

       "JSON lines": AtomFormat(has_suffix("jsonl"), tables, units="Å, eV", aliases={"e": "energy"})

3. List it in docs/formats.md and docs/atoms.md, and test it against the format's own library.

The cache does not notice that a reader has changed. While you work on one, run `framefeed cache
clear` between tries. When you change one that was released, raise `VERSION` in `parse_cache.py`.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from operator import itemgetter
from typing import NamedTuple, TypeAlias

from framefeed.base.errors import DataError
from framefeed.datasets.atoms.atom_file import AtomFile
from framefeed.datasets.atoms.fixed_atoms import note_constraints
from framefeed.datasets.atoms.parse_cache import IN_MEMORY, CacheFolder, Origin, open_cached
from framefeed.datasets.atoms.readers import (
    ase_db,
    ase_lmdb,
    ase_traj,
    deepmd_lmdb,
    deepmd_systems,
    espresso,
    lammps_dump,
    md17,
    nvalchemi_zarr,
    vasp,
    xyz,
)
from framefeed.datasets.atoms.readers.ase_atoms import Atoms, atoms_tables, content_digest, is_atoms
from framefeed.datasets.atoms.readers.hdf5_groups import ANI, MACE, SPICE, open_mace_file
from framefeed.datasets.atoms.readers.program_output import COMPRESSION, text_head
from framefeed.datasets.atoms.table import FrameTable, TableReader
from framefeed.datasets.damage import ends_in, may_hold_atoms, require_target, require_unrelated
from framefeed.datasets.deepmd.systems import is_system_folder
from framefeed.formats.numeric_order import TextOrder, sort_numerically
from framefeed.formats.registry import recognised_format
from framefeed.formats.resolve import expand_location, list_locations
from framefeed.formats.unknown import ATOMISTIC_SUFFIXES
from framefeed.storage import paths
from framefeed.storage.file import File
from framefeed.storage.urls import without_secrets

Location: TypeAlias = str | os.PathLike[str]
"""What a user passes: the path or URL of a file or folder, or a glob."""

_COUNT_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*\d+[ \t\r]*\n")  # How an XYZ file starts.
_DUMP_SUFFIXES = r"(xyz|traj)(\.gz)?"  # Those of other formats that LAMMPS's dumps often have.


class AtomFormat(NamedTuple):
    """How the files of one atomistic format are recognised and read."""

    recognises: Callable[[str], bool]
    """Given a path, it returns whether that has this format.

    The path may be remote, or a folder, so look at it through `paths` and `File`, and not `os`.
    It is asked about everything in a folder that is searched, so it should be cheap.
    """
    tables: TableReader
    """The reader. See `table.py`."""
    units: str | None = None
    """Of length and energy, if the format fixes them.

    Files whose texts here differ cannot be opened together, so spell them as the others do.
    """
    container: str | None = None
    """The format of arrays that its files are written in, by its name in formats/registry.py.

    `recognises` is asked only about files of that format. With None, it is asked about folders,
    and about the files that are in no format of arrays.
    """
    aliases: Mapping[str, str] = {}
    """The label that a key supplies, where its name does not say so, as in `{"E": "energy"}`."""
    opener: Callable[[str, Callable[[], AtomFile]], AtomFile] | None = None
    """For a format that can do without the cache, or adds to what that holds. Most have none.

    It is given the path, and a function that opens the cache entry, for files that need one.
    """
    signature: re.Pattern[bytes] | None = None
    """For a program's output, which may have any name: what the start of its text has.

    It is searched for where no format `recognises` a file. That takes the usual names, so that a
    damaged file is not passed over.
    """
    has_constraints: bool = False
    """Whether its frames may have ASE's constraints or a `move_mask`; see `fixed_atoms.py`."""


def has_suffix(pattern: str) -> Callable[[str], bool]:
    """Return a `recognises` for files whose suffix matches a regular expression, in any case."""
    return lambda path: ends_in(path, pattern) and not paths.is_folder(path)


def _output_format(
    usual_name: str, signature: re.Pattern[bytes], tables: TableReader, units: str | None = None
) -> AtomFormat:
    """Return the format of a program's output, given a pattern for the end of its usual path."""

    def recognises(path: str) -> bool:
        is_usual = re.search(f"{usual_name}{COMPRESSION}$", paths.without_query(path))
        return bool(is_usual) and not paths.is_folder(path)

    return AtomFormat(recognises, tables, units, signature=signature, has_constraints=True)


SYSTEMS = "DeePMD system"
"""The one format that is not in `FORMATS`: it has no reader, and its paths are opened together."""
FORMATS = {
    "XYZ": AtomFormat(has_suffix(ATOMISTIC_SUFFIXES["XYZ"]), xyz.tables, has_constraints=True),
    # ASE computes in eV, but others, such as SchNetPack, store any unit in its databases.
    "ASE database": AtomFormat(has_suffix("db"), ase_db.tables, has_constraints=True),
    "aselmdb": AtomFormat(
        has_suffix(ATOMISTIC_SUFFIXES["aselmdb"]), ase_lmdb.tables, has_constraints=True
    ),
    "ASE trajectory": AtomFormat(
        has_suffix(ATOMISTIC_SUFFIXES["ASE trajectory"]),
        ase_traj.tables,
        units="Å, eV",
        has_constraints=True,
    ),
    "DeePMD LMDB": AtomFormat(deepmd_lmdb.recognises, deepmd_lmdb.tables, units="Å, eV"),
    "nvalchemi Zarr": AtomFormat(nvalchemi_zarr.recognises, nvalchemi_zarr.tables),
    "MD17 npz": AtomFormat(
        md17.recognises, md17.tables, container="npz", aliases=md17.ALIASES, opener=md17.open_file
    ),
    "SPICE HDF5": AtomFormat(
        SPICE.recognises,
        SPICE.tables,
        units="bohr, hartree",
        container="hdf5",
        aliases={"dft_total_energy": "energy"},
    ),
    "ANI HDF5": AtomFormat(
        ANI.recognises,
        ANI.tables,
        units="Å, hartree",
        container="hdf5",
        aliases={"wb97x_dz.energy": "energy", "wb97x_dz.forces": "forces"},
    ),
    "MACE HDF5": AtomFormat(MACE.recognises, MACE.tables, container="hdf5", opener=open_mace_file),
    vasp.OUTCAR: _output_format("(^|/)OUTCAR", vasp.OUTCAR_START, vasp.outcar_tables, "Å, eV"),
    vasp.VASPRUN: _output_format(
        r"(^|/)vasprun\.xml", vasp.VASPRUN_START, vasp.vasprun_tables, "Å, eV"
    ),
    lammps_dump.FORMAT: _output_format(r"\.lammpstrj", lammps_dump.START, lammps_dump.tables),
    "Quantum ESPRESSO output": _output_format(r"\.pwo", espresso.START, espresso.tables, "Å, eV"),
}
"""In the order that they are asked. Users see the names, and cache entries are tied to them."""


class FoundFile(NamedTuple):
    """An atomistic file, or a folder that is one store or system, before it is opened."""

    path: str
    format: str
    """A key of `FORMATS`, or `SYSTEMS` or `IN_MEMORY`. Empty where `damage` hides it."""
    damage: DataError | None = None
    """Why it cannot be read, or its format not be told. It is raised when the path is opened."""
    text_order: TextOrder | None = None
    """That of the glob or folder in which it was found."""
    frames: Sequence[Atoms] = ()
    """The user's `Atoms`, if it stands for those and not for a file."""

    @property
    def is_output(self) -> bool:
        """Whether it is a program's output."""
        return self.format in FORMATS and FORMATS[self.format].signature is not None


def file_format(path: str) -> str | None:
    """Return which of `FORMATS` a path has, if any.

    Raises a DataError for a container that is too damaged to tell.
    """
    is_file = paths.is_file(path)
    container = recognised_format(path) if is_file else None
    if container == "empad":  # It takes every .xml file.
        container = None
    if is_file and ends_in(path, _DUMP_SUFFIXES) and lammps_dump.START.match(text_head(path)):
        return lammps_dump.FORMAT
    for name, candidate in FORMATS.items():
        if candidate.container == container and candidate.recognises(path):
            return name
    if is_file and container is None:
        head = text_head(path)
        for name, candidate in FORMATS.items():
            if candidate.signature and candidate.signature.search(head):
                return name
    return None


def detect_format(path: str) -> str | None:
    """Return which of `FORMATS` a path has, or `SYSTEMS`, or None."""
    return file_format(path) or (SYSTEMS if deepmd_systems.recognises(path) else None)


def find_atom_files(path: str, entered: dict[str, None] | None = None) -> Iterator[FoundFile]:
    """Yield the path itself if it has a format, or else the atomistic files below it, as text.

    Hidden names and unrelated files are passed over, but not those that may be damaged data.
    `entered` is for the recursion: the real paths of the folders so far, in order. A link to a
    folder is followed, unless that is one of them or holds the first.
    """
    try:
        format_name = _format_if_sound(path)
    except DataError as error:
        yield FoundFile(path, "", error)
        return
    except PermissionError:
        if may_hold_atoms(path) or not entered:
            raise
        return
    if format_name is not None:
        yield FoundFile(path, format_name)
    elif paths.is_folder(path):
        real = os.path.realpath(path).rstrip("/") + "/"
        if entered and (real in entered or next(iter(entered)).startswith(real)):
            return
        entered = entered or {}
        entered[real] = None
        names = sorted(paths.names_in(path))
        if is_system_folder(path, names):  # One that has lost its types, as opening it will say.
            yield FoundFile(path, SYSTEMS)
            return
        inner = [f"{path}/{name}" for name in names if name[0] != "."]
        by_name = paths.map_paths(lambda name: list(find_atom_files(name, entered)), inner)
        if (path.endswith(".lmdb") or "lock.mdb" in names) and not any(by_name):
            yield FoundFile(path, "", DataError(f"{path} has no data.mdb, which an LMDB needs."))
        yield from chain.from_iterable(by_name)


def _format_if_sound(path: str) -> str | None:
    """Do as `detect_format`, but raise a DataError where damage may hide a format."""
    require_target(path)
    format_name = detect_format(path)
    if format_name is None and paths.is_file(path):
        container = recognised_format(path)
        # Any zip archive passes for an npz, even one such as train.xyz.zip.
        if container is None or (container == "npz" and has_suffix("zip")(path)):
            require_unrelated(path)
    return format_name


def find_files(locations: Location | Atoms | Iterable[Location | Atoms]) -> list[FoundFile]:
    """Return the files that the user's locations stand for, in order. Each must stand for some.

    `Atoms` that follow each other count as one file.
    """
    if isinstance(locations, str | os.PathLike) or is_atoms(locations):
        locations = [locations]
    listed = list_locations([*locations])
    paths.prefetch_headers([paths.normalize(text) for text in listed if isinstance(text, str)])
    found = []
    for are_atoms, group in groupby(listed, is_atoms):
        if are_atoms:
            found.append(FoundFile(IN_MEMORY, IN_MEMORY, frames=list(group)))
        else:
            found += chain.from_iterable(map(_find_at_location, group))
    return found


def atom_paths(location: Location) -> list[str]:
    """Return the path of each file or system that a location stands for."""
    return [found.path for found in find_files(location)]


def _find_at_location(location: Location) -> list[FoundFile]:
    """Return the files that one path or glob stands for, each of them once."""
    if not isinstance(location, str | os.PathLike):
        given = without_secrets(repr(location))
        raise TypeError(f"open_atoms takes paths and ase.Atoms, not {given:.80}.")
    matches = expand_location(location)
    locks = {f"{path}-lock" for path, _ in matches}  # LMDB leaves one beside each file.
    matches = [(path, member) for path, member in matches if path not in locks]
    by_match = _each_run_once(paths.map_paths(_find_at_match, matches, lambda match: match[0]))
    groups_as_text = sorted(zip(matches, by_match, strict=True), key=itemgetter(0))
    # A pattern may match both a file and its directory.
    as_text = {found.path: found for _, group in groups_as_text for found in group}
    for path in as_text.keys() - {paths.normalize(location)}:
        # A file of no frames may be named, but one that a search meets is more likely a lost write.
        if paths.is_file(path) and not File.stat(path).size:
            empty = DataError(f"{path} is empty. Replace it, or list the other files.")
            as_text[path] = as_text[path]._replace(damage=empty)
    numeric = dict.fromkeys(
        chain.from_iterable(
            sort_numerically((found.path for found in group), by_folder=True) for group in by_match
        )
    )
    # DeePMD's systems keep DeePMD's order among themselves.
    systems = (path for path, found in as_text.items() if found.format == SYSTEMS)
    order = [next(systems) if as_text[path].format == SYSTEMS else path for path in numeric]
    if order == list(as_text):
        return list(as_text.values())
    text_order = TextOrder(paths.normalize(location), tuple(as_text))
    return [as_text[path]._replace(text_order=text_order) for path in order]


def _each_run_once(groups: list[list[FoundFile]]) -> list[list[FoundFile]]:
    """Return the files without each OUTCAR whose steps are in a vasprun.xml among them."""
    files = list(chain.from_iterable(groups))
    runs = {vasp.run_name(found.path) for found in files if found.format == vasp.VASPRUN}
    outcars = (found.path for found in files if found.format == vasp.OUTCAR)
    repeated = {path for path in outcars if vasp.run_name(path) in runs}
    return [[found for found in group if found.path not in repeated] for group in groups]


def _find_at_match(match: tuple[str, str | None]) -> list[FoundFile]:
    """Return the files at a path, which comes with what followed its `#`. Raise if it has none."""
    path, member = match
    if member is not None:
        if detect_format(path) != SYSTEMS:
            raise DataError(f"{path} is opened whole, so leave out #{member}.")
        return [FoundFile(f"{path}#{member}", SYSTEMS)]
    found = list(find_atom_files(path.rstrip("/") or "/"))
    # Unlike a file that is met in a folder, one that the user named may be XYZ under any suffix.
    is_unknown = not any(each.format for each in found) and paths.is_file(path)
    if is_unknown and _COUNT_LINE.match(File.stat(path).read(0, 64)):
        return [FoundFile(path, "XYZ")]
    if found:
        return found
    problem = "holds no file in" if paths.is_folder(path) else "is in none of"
    raise DataError(
        f"{path} {problem} the formats that ff.open_atoms reads: {', '.join(FORMATS)} and "
        f"{SYSTEMS}s. ASE converts most others: ase convert {os.path.basename(path)} out.extxyz"
    )


def open_files(
    found_files: Sequence[FoundFile], cache: CacheFolder, lammps_elements: Sequence[str] = ()
) -> list[AtomFile]:
    """Open the files that `find_files` gave, and parse those that `cache` lacks.

    DeePMD systems that come one after another are opened as one.
    """
    open_file = partial(_open_file, cache=cache, lammps_elements=lammps_elements)
    files = []
    for is_system, group in groupby(found_files, lambda found: found.format == SYSTEMS):
        if is_system:
            files.append(deepmd_systems.open_as_one_file([found.path for found in group]))
        else:
            files += paths.map_paths(open_file, list(group), lambda found: found.path)
    return files


def _open_file(found: FoundFile, cache: CacheFolder, lammps_elements: Sequence[str]) -> AtomFile:
    """Open a file of one of `FORMATS`, and give it that format's units and aliases."""
    if found.damage:
        raise found.damage
    if found.format == IN_MEMORY:
        return _open_frames(found.frames, cache)
    atom_format = FORMATS[found.format]
    reader, variant = atom_format.tables, ""
    if found.format == lammps_dump.FORMAT:
        reader = partial(lammps_dump.tables, elements=lammps_elements)
        variant = " ".join(lammps_elements)
    if atom_format.has_constraints:
        reader = partial(note_constraints, reader)
    from_cache = partial(open_cached, Origin.stat(found.path, found.format, variant), reader, cache)
    opened = atom_format.opener(found.path, from_cache) if atom_format.opener else from_cache()
    return replace(opened, units=opened.units or atom_format.units, aliases=atom_format.aliases)


def _open_frames(frames: Sequence[Atoms], cache: CacheFolder) -> AtomFile:
    """Open a user's `Atoms`. Only their values tell their entry, so those are always gathered."""
    tables = list(atoms_tables(frames, f"The list of {IN_MEMORY}"))
    origin = Origin(IN_MEMORY, IN_MEMORY, (), content_digest(tables))

    def reader(path: str, name: str, threads: int) -> Iterator[FrameTable]:
        yield from tables

    return open_cached(origin, partial(note_constraints, reader), cache)
