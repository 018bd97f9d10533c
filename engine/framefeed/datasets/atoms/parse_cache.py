"""The parse cache: finding, building and deleting the entries that atomistic files are parsed into.

docs/atoms.md#the-parse-cache has what users can rely on, and `entry.py` what an entry holds. Many
processes share a cache, and any of them may be killed, so it works by four rules:

- An entry's name has a digest of its `Origin`. A file that changes gets another entry, so none is
  ever updated.
- An entry appears whole: a builder writes a partial folder of its own, and renames that. If another
  has been quicker, it opens that one's entry. Opening takes no lock, so a read-only cache works.
- `<entry>.lock` only keeps several from doing the same work. It may not hold, or be refused.
- An entry may vanish at any time, as users delete them. One that does not open is built again.
"""

import errno
import hashlib
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

from framefeed.base.cache import cache_folder, lost_race
from framefeed.base.errors import printable
from framefeed.base.locks import file_lock, lock_for
from framefeed.base.machine import default_threads
from framefeed.base.progress import progress_bar
from framefeed.datasets.atoms import entry_folders
from framefeed.datasets.atoms.atom_file import AtomFile
from framefeed.datasets.atoms.cache_writer import EntryWriter
from framefeed.datasets.atoms.entry import open_entry, read_manifest, write_manifest
from framefeed.datasets.atoms.entry_access import grant_access, restrict_access
from framefeed.datasets.atoms.readers.vasp import OUTCAR, poscar_beside
from framefeed.datasets.atoms.table import TableReader
from framefeed.storage import paths
from framefeed.storage.file import File
from framefeed.storage.urls import restore_slash

VERSION = 10
"""Part of every entry's name. Raise it whenever a file would be parsed into a different entry."""
IN_MEMORY = "ase.Atoms"
"""The path and the format of an origin that is a list of those."""
_SAMPLE_BYTES = 4096
_ATTEMPTS = 3
_LOCK_SECONDS = 10  # How often a waiter looks whether the lock's holder is still at work.
_LEAST_BYTES_FOR_A_BAR = 4 << 20
_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG

CacheFolder: TypeAlias = str | os.PathLike[str] | None
"""The user's `cache=`. None stands for `FRAMEFEED_CACHE`, or else the user's cache directory."""


class Origin(NamedTuple):
    """The file or folder that an entry is parsed from, as it was when it was looked at."""

    path: str
    format: str
    """Its name in the registry."""
    files: Sequence[File]
    """Those whose content decides the frames."""
    variant: str = ""
    """What else does: the reader's options, or a digest of frames that are in no file."""

    @classmethod
    def stat(cls, path: str, format: str, variant: str = "") -> "Origin":
        """Look up the size and version of a file, or of every file below a folder."""
        if paths.is_folder(path):
            below = (f"{folder}/{name}" for folder, _, names in paths.walk(path) for name in names)
            # Reading an LMDB changes its lock file.
            names = sorted(name for name in below if not name.endswith("/lock.mdb"))
        elif format == OUTCAR and (poscar := poscar_beside(path)):
            names = [path, poscar]
        else:
            names = [path, *_sqlite_journals(path)]
        return cls(path, format, list(map(File.stat, names)), variant)

    def entry_name(self, user: int | None = None) -> str:
        """Return the name of its entry: the end of its own name, and a digest.

        The digest covers each file's place, size and version, and both ends of the first file.
        Those bytes tell a rewrite within one tick of the file system's clock. With a `user`, it
        names that one's own entry, for when the usual one is closed to them.
        """
        about = f"{VERSION} {self.format} {self.variant} {user}"
        digest = hashlib.blake2b(about.encode(), digest_size=16)
        if not self.files:
            return f"{self.path}-{digest.hexdigest()}"
        first = self.files[0]
        for file, version in zip(self.files, first.store.stable_versions(self.files), strict=True):
            digest.update(ascii((paths.real_path(file.name), file.size, version)).encode())
        digest.update(first.read(0, _SAMPLE_BYTES))
        if first.has_ranges:  # Or else its end would take fetching all of it.
            digest.update(first.read(max(first.size - _SAMPLE_BYTES, 0), _SAMPLE_BYTES))
        stem = os.path.basename(os.path.realpath(self.path))
        return f"{re.sub(r'[^A-Za-z0-9_.]+', '_', stem)[-60:]}-{digest.hexdigest()}"

    def check_unchanged(self) -> None:
        """Raise a DataError if any of its files has changed since it was looked at."""
        paths.map_paths(File.check_unchanged, self.files, lambda file: file.name)

    def fetch(self, scratch: Path) -> str:
        """Return a local path for a reader. A remote origin is first copied into `scratch`."""
        local_path = paths.local_path(self.path)
        if local_path is not None:
            return local_path
        parent, name = os.path.split(self.path)
        scratch.mkdir(0o700)
        for file in self.files:
            # A bucket's keys may have `..` in them, which must not lead out of the folder.
            inner = os.path.normpath(f"/{file.name.removeprefix(parent).lstrip('/')}")
            target = scratch / inner[1:]
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as out:
                file.download(out)
        return str(scratch / name)


def _sqlite_journals(path: str) -> list[str]:
    """Return the files with what SQLite has yet to move into a database, or take back from it."""
    if not path.lower().endswith(".db"):
        return []
    stem = paths.real_path(path)
    names = f"{stem}-wal", f"{stem}-journal"
    return [name for name in names if paths.is_readable(name) and File.stat(name).size]


def entries_folder(cache: CacheFolder) -> Path:
    """Return the folder that holds the entries of a cache."""
    if cache and paths.is_remote(restore_slash(os.fspath(cache))):
        raise TypeError("cache must be the path of a folder on this machine.")
    return cache_folder("atoms", cache).absolute()


def open_cached(origin: Origin, reader: TableReader, cache: CacheFolder) -> AtomFile:
    """Open the origin's entry. If there is no sound one, one process builds it and others wait."""
    entry = usual_entry = entries_folder(cache) / origin.entry_name()
    attempts_left = _ATTEMPTS
    while True:
        try:
            opened = _open_if_sound(entry, origin) or _build_and_open(entry, origin, reader)
        except OSError as error:
            origin.check_unchanged()
            attempts_left -= 1
            if isinstance(error, PermissionError) and entry == usual_entry and os.path.isdir(entry):
                entry = entry.with_name(origin.entry_name(os.geteuid()))
            elif not lost_race(error) or attempts_left <= 0:
                raise _explain_error(error, entry, origin) from None
        else:
            restrict_access(entry, origin.files)
            return opened


def _open_if_sound(entry: Path, origin: Origin) -> AtomFile | None:
    """Open an entry, or return None if any of it is missing or cut short."""
    try:
        return open_entry(entry, origin.path)
    except (FileNotFoundError, ValueError):
        return None


def _build_and_open(entry: Path, origin: Origin, reader: TableReader) -> AtomFile:
    """Wait for other builders, build the entry unless one of them just has, and open it."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    # Remote files are opened many at once, but each parse takes all the cores.
    one_at_a_time = lock_for(_build_and_open) if paths.is_remote(origin.path) else nullcontext()
    with one_at_a_time, _turn_to_build(entry):
        with entry_folders.holding(entry) as delete_unsound:
            if opened := _open_if_sound(entry, origin):
                return opened
            delete_unsound()
        _delete_abandoned(entry)  # They may take the room that this build needs.
        partial = entry_folders.make_partial(entry)
        try:
            _parse_into(partial, origin, reader)
            grant_access(partial, origin.files)
            entry_folders.publish(partial, entry)
        except ValueError:
            partial.stat()  # A reader takes a download that was deleted for a damaged file.
            raise
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        _delete_abandoned(entry)  # A builder that is being killed frees its lock before it is dead.
        return open_entry(entry, origin.path)


@contextmanager
def _turn_to_build(entry: Path) -> Iterator[None]:
    """Hold an entry's lock, or go without it once its holder is no longer seen at work."""
    lock = Path(f"{entry}.lock")
    while True:
        with file_lock(lock, _LOCK_SECONDS) as is_free:
            if is_free or all(map(entry_folders.is_abandoned, entry_folders.partials_of(entry))):
                try:
                    yield
                finally:
                    with suppress(OSError):
                        lock.unlink()
                return


def _delete_abandoned(entry: Path) -> None:
    """Delete what killed builders have left of an entry, as far as this user may."""
    for partial in filter(entry_folders.is_abandoned, entry_folders.partials_of(entry)):
        with suppress(OSError):
            entry_folders.delete_folder(partial)


def _parse_into(folder: Path, origin: Origin, reader: TableReader) -> None:
    """Run a reader on the origin, and write a whole entry into an empty folder."""
    writer = EntryWriter(folder, origin.path)
    path = origin.fetch(folder / entry_folders.DOWNLOAD)
    is_large = sum(file.size for file in origin.files) >= _LEAST_BYTES_FOR_A_BAR
    shown = None if is_large else False  # None shows the bar on a terminal or in a notebook.
    try:
        with (
            progress_bar(f"Parsing {origin.path}", 1, shown, counted=False) as advance,
            closing(reader(path, origin.path, default_threads())) as tables,  # type: ignore[type-var]
        ):
            progress = 0.0
            for table in tables:
                writer.add(table)
                advance(table.progress - progress)
                progress = table.progress
    finally:
        origin.check_unchanged()  # Also after a failure, which a change explains best.
    shutil.rmtree(folder / entry_folders.DOWNLOAD, ignore_errors=True)
    source = paths.absolute(origin.path) if origin.files else origin.path
    about = {"source": source, "format": origin.format, "variant": origin.variant}
    write_manifest(folder, about | writer.finish())


def _explain_error(error: OSError, entry: Path, origin: Origin) -> OSError:
    """Return the error to raise. If it is about the cache, it says how to choose another."""
    place = Path(str(error.filename)).absolute()
    is_cache_path = entry.is_relative_to(place) or place.is_relative_to(entry.parent)
    if not (error.filename and is_cache_path) and error.errno not in _NO_ROOM:
        return error
    return OSError(
        error.errno,
        f"{printable(origin.path)} is parsed into the cache {printable(entry.parent)}, which "
        f"failed: {error.strerror}. Name a directory that is writable and has room, with cache= or "
        "FRAMEFEED_CACHE.",
    )


class CacheEntry(NamedTuple):
    """An entry as `framefeed cache` lists it."""

    folder: Path
    source: str | None
    """The path that it was parsed from. This, `format` and `frames` are None until it is whole."""
    format: str | None
    frames: int | None
    nbytes: int
    """The size of its files, with those of unfinished builds."""
    parts: Sequence[Path]
    """Those that exist of its folder and its partial folders."""
    variant: str = ""
    """That of its `Origin`."""

    def is_stale(self) -> bool:
        """Return whether it will not be used again: it is incomplete, or its source has changed.

        A source that is remote or was in memory is not looked at, and counts as unchanged.
        """
        if self.source is None or self.format is None:
            return True
        if self.format == IN_MEMORY or paths.local_path(self.source) is None:
            return False
        try:
            origin = Origin.stat(self.source, self.format, self.variant)
            users = None, self.folder.stat().st_uid
            return self.folder.name not in map(origin.entry_name, users)
        except (OSError, ValueError, IndexError):
            return True


def list_entries(cache: CacheFolder = None) -> Iterator[CacheEntry]:
    """Yield a cache's entries: those that are whole, being built, or left by a killed builder."""
    for entry, folders in entry_folders.folders_by_entry(entries_folder(cache)).items():
        manifest = {}
        with suppress(OSError, ValueError):
            manifest = read_manifest(entry)
        nbytes = 0
        for path in (path for folder in folders for path in folder.rglob("*")):
            with suppress(FileNotFoundError):
                nbytes += path.stat().st_size
        yield CacheEntry(
            folder=entry,
            source=manifest.get("source"),
            format=manifest.get("format"),
            frames=manifest.get("frames"),
            nbytes=nbytes,
            parts=folders,
            variant=manifest.get("variant", ""),
        )


def delete_entry(entry: CacheEntry) -> bool:
    """Delete an entry and return True, or return False if it is being built."""
    lock = Path(f"{entry.folder}.lock")
    with file_lock(lock, seconds=0) as is_free:
        if not is_free:
            return False
        with suppress(OSError):
            lock.unlink()
        partials = filter(entry_folders.names_its_builder, entry.parts)
        if not all(map(entry_folders.is_abandoned, partials)):
            return False
        for folder in entry.parts:
            entry_folders.delete_folder(folder)
    return True
