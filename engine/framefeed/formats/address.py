"""From what users pass, a path, a glob or an array, to descriptions of arrays."""

import errno
import glob
import os
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from framefeed.base.dtypes import UNKNOWN_TO_NUMPY, address_of, name_of, to_numpy
from framefeed.base.errors import DataError
from framefeed.formats.arrays import StoredArray, require_shape
from framefeed.formats.raw import Raw, open_raw
from framefeed.formats.registry import FORMATS, format_of
from framefeed.read.sources import Memory
from framefeed.read.stores import File, store_of


def expand(address: str | os.PathLike[str]) -> list[tuple[str, str | None]]:
    """The existing paths that an address means, sorted, each with the member after its `#`.

    A name that exists is taken as it is, whatever characters it has.
    """
    text = os.path.expanduser(os.fsdecode(address))
    splits: list[tuple[str, str | None]] = [(text, None)]
    splits += [(text[:at], text[at + 1 :]) for at, letter in enumerate(text) if letter == "#"]
    for path, member in splits:
        if _exists(path, as_file=member is not None):
            return [(path, member)]
    for pattern, member in splits:
        if found := glob.has_magic(pattern) and store_of(pattern).listing(pattern):
            return [(path, member) for path in sorted(found)]
    reason = "No file matches" if glob.has_magic(text) else os.strerror(errno.ENOENT)
    raise FileNotFoundError(errno.ENOENT, reason, text)


def _exists(path: str, as_file: bool) -> bool:
    try:
        return bool(File.at(path))
    except DataError:  # A directory, or a device.
        return not as_file
    except (OSError, ValueError):
        return False


def stored_arrays(source: Any, label: str) -> list[StoredArray]:
    """The arrays that `source` stands for, in order. `label` names one that has no path."""
    if isinstance(source, StoredArray):
        return [source]
    if isinstance(source, list | tuple):
        if not source:
            raise ValueError(f"The list of sources for {label} is empty.")
        return [a for i, item in enumerate(source) for a in stored_arrays(item, f"{label}[{i}]")]
    if isinstance(source, str | os.PathLike):
        return [
            a
            for path, member in expand(source)
            for a in FORMATS[format_of(path)].arrays(path, member)
        ]
    if isinstance(source, Raw):
        return [open_raw(source)]
    return [_mapped_file(source) or in_memory(source, f"array {label}")]


def _mapped_file(array: Any) -> StoredArray | None:
    """A read-only memmap as the part of the file that it shows, which every route can read."""
    if not (isinstance(array, np.memmap) and array.mode == "r" and array.filename and array.size):
        return None
    if not array.flags.forc:
        return None
    path, address = os.fspath(array.filename), address_of(array)
    # Only the system knows where a view begins, and whether the name is still that file's.
    with suppress(OSError, DataError), open("/proc/self/maps", "rb") as mappings:
        file = File.at(path)
        for line in mappings:
            span, _, offset, _, inode = line.split()[:5]
            start, stop = (int(edge, 16) for edge in span.split(b"-"))
            if start <= address < stop and int(inode) == os.stat(path).st_ino:
                first = int(offset, 16) + address - start
                if first + array.nbytes > file.size:
                    break
                fortran = not array.flags.c_contiguous
                return StoredArray(path, array.shape, array.dtype, file, first, fortran)
    return None


def in_memory(array: Any, name: str) -> StoredArray:
    """Describe a tensor, an array, or anything with `shape`, `dtype` and array indexing."""
    known_as = None
    if isinstance(array, torch.Tensor):
        known_as = name_of(array.dtype) if name_of(array.dtype) in UNKNOWN_TO_NUMPY else None
        array = to_numpy(array)
    if not all(hasattr(array, member) for member in ("shape", "dtype", "__getitem__")):
        raise TypeError(
            f"The source of {name} must be a path, an ff.Raw or an array, not "
            f"{type(array).__name__}. For a list of numbers, pass np.asarray(numbers)."
        )
    shape, dtype = tuple(int(side) for side in array.shape), np.dtype(array.dtype)
    require_shape(name, shape)
    in_place = isinstance(array, np.ndarray) and array.flags.c_contiguous
    return StoredArray(
        name, shape, dtype, Memory(name, array) if in_place else array, known_as=known_as
    )
