"""Who may read an entry of the parse cache: nobody who may not read its source."""

import os
import stat
import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from framefeed.datasets.atoms.entry import MANIFEST
from framefeed.storage.file import File

_ACL = "system.posix_acl_access"
_ACL_ROW = struct.Struct("<HHI")  # A tag, permissions and an id. Rows follow a version of 4 bytes.
_ACL_OTHERS = 0x20
_READ, _SEARCH = 4, 1


class _Readers(NamedTuple):
    """Those who may read an entry."""

    mode: int
    """The most permissions that it may have."""
    group: int | None = None
    """The group that it must then belong to, if that matters."""


_OWNER, _EVERYONE = _Readers(0o700), _Readers(0o777)


def grant_access(partial: Path, sources: Sequence[File]) -> None:
    """Open a finished partial folder to those who may read its sources, as far as umask allows."""
    usual = stat.S_IMODE((partial / MANIFEST).stat().st_mode)
    searchable = (usual & 0o444) >> 2
    inherits_group = partial.stat().st_mode & stat.S_ISGID
    _limit(partial, usual | searchable | inherits_group, _readers(sources, partial))


def restrict_access(entry: Path, sources: Sequence[File]) -> None:
    """Close an entry to those who may no longer read its sources, if it is this user's.

    One with a remote source or none is left alone: only its owner can have opened it to others.
    """
    with suppress(OSError):
        status = entry.stat()
        is_local = bool(sources) and not sources[0].is_remote
        if status.st_mode & 0o077 and status.st_uid == os.geteuid() and is_local:
            readers = _readers(sources, entry)
            if status.st_mode & 0o777 & ~readers.mode or readers.group not in (None, status.st_gid):
                _limit(entry, stat.S_IMODE(status.st_mode), readers)


def _limit(folder: Path, mode: int, readers: _Readers) -> None:
    """Give a folder as much of `mode` as suits these readers, and do the same for its files."""
    paths = [*folder.iterdir(), folder]  # The folder is last, since it may still shield the others.
    if readers.group is not None:
        try:
            for path in paths:
                os.chown(path, -1, readers.group, follow_symlinks=False)
                if _acl(path):  # From the cache's folder. The group's bits would let its names in.
                    os.removexattr(path, _ACL)
        except OSError:  # This user is not in that group.
            readers = _OWNER
    for path in paths:
        wanted = mode if path == folder else mode & 0o666
        # A file system without permissions may refuse, and then shows the same for all files.
        with suppress(OSError):
            if not path.is_symlink():
                path.chmod(wanted & (readers.mode | stat.S_ISGID))


def _readers(sources: Sequence[File], entry: Path) -> _Readers:
    """Return the widest of owner, one group and everyone that can read all these files."""
    if not sources or any(file.local_path is None for file in sources):
        return _OWNER  # Who else has the keys, or the frames that were in memory, cannot be told.
    files = {Path(os.path.realpath(file.name)) for file in sources}
    # Folders that hold the cache too keep the same people out of both.
    folders = {folder for file in files for folder in file.parents} - set(entry.resolve().parents)
    groups = set()
    for paths, permission in (files, _READ), (folders, _SEARCH):
        for path in paths:
            status = path.stat()
            is_denied_to_some = any(
                not allowed & permission and tag != _ACL_OTHERS for tag, allowed, _ in _acl(path)
            )
            if is_denied_to_some or not status.st_mode & permission << 3:
                return _OWNER
            if not status.st_mode & permission:
                groups.add(status.st_gid)
    if len(groups) > 1:
        return _OWNER
    return _Readers(0o770, groups.pop()) if groups else _EVERYONE


def _acl(path: Path) -> list[tuple[int, int, int]]:
    """Return the rows of a file's access control list, if it has one."""
    try:
        return list(_ACL_ROW.iter_unpack(os.getxattr(path, _ACL)[4:]))
    except OSError:
        return []
