"""The files that a cache entry is derived from."""

import hashlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from framefeed.read import paths
from framefeed.read.mounts import makes_up_inodes
from framefeed.read.stores import File

_SAMPLE_BYTES = 4096
_FETCH_BYTES = 32 << 20


class Origin(NamedTuple):
    path: str
    format: str
    files: Sequence[File]
    """Those whose content decides the frames."""

    @classmethod
    def at(cls, path: str, format: str) -> "Origin":
        if paths.is_folder(path):
            below = (f"{folder}/{name}" for folder, _, names in paths.walk(path) for name in names)
            # Reading an LMDB changes its lock file.
            names = sorted(name for name in below if not name.endswith("/lock.mdb"))
        else:
            names = [path, *_journals(path)]
        return cls(path, format, list(map(File.at, names)))

    def identity(self, version: int) -> str:
        """It changes with each file's place, size and version, and the ends of the first.

        Those bytes tell a rewrite within one tick of the file system's clock.
        """
        digest = hashlib.blake2b(f"{version} {self.format}".encode(), digest_size=16)
        first, is_local = self.files[0], paths.is_local(self.path)
        without_inodes = is_local and makes_up_inodes(first.name)
        for name, size, stamp, _ in self.files:
            place = os.path.realpath(name) if is_local else name
            digest.update(ascii((place, size, stamp[0] if without_inodes else stamp)).encode())
        for offset in (0, max(first.size - _SAMPLE_BYTES, 0)):
            digest.update(first.read(offset, _SAMPLE_BYTES))
        return digest.hexdigest()

    def confirm(self) -> None:
        paths.each(File.confirm, self.files, lambda file: file.name)

    def local_path(self, scratch: Path) -> str:
        """Readers take local paths, so a remote origin is copied to `scratch`."""
        if paths.is_local(self.path):
            return self.path
        above, own = os.path.split(self.path)
        for file in self.files:
            # A bucket's keys may have `..` in them, which must not lead out of the folder.
            inner = os.path.normpath(f"/{file.name.removeprefix(above).lstrip('/')}")
            (target := scratch / inner[1:]).parent.mkdir(parents=True, exist_ok=True)
            with file.open() as stream, target.open("wb") as out:
                shutil.copyfileobj(stream, out, _FETCH_BYTES)
        return str(scratch / own)


def _journals(path: str) -> list[str]:
    """What SQLite has yet to move into a database, or to take back from it."""
    if not path.lower().endswith(".db"):
        return []
    stem = os.path.realpath(path) if paths.is_local(path) else path
    names = f"{stem}-wal", f"{stem}-journal"
    return [name for name in names if paths.is_readable(name) and File.at(name).size]
