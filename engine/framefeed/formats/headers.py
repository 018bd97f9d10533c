"""The headers of many .npy files, most of which are alike."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from framefeed.base.machine import default_threads
from framefeed.base.threads import temporary_workers
from framefeed.formats.arrays import StoredArray
from framefeed.formats.npy import LEAD_BYTES, described, header_length, open_npy, parse_header
from framefeed.read.errands import overlapped
from framefeed.read.files import read_leads
from framefeed.read.paths import absolute, is_local
from framefeed.read.stores import File

_FEW = 256  # Loading the compiled loop would take longer than opening these.
_STEP = 1 << 14

Found: TypeAlias = tuple[File, StoredArray]
"""A file and its model: the first array that was stored in the same way."""


def scan_headers(paths: Sequence[str]) -> Iterator[Found | None]:
    """What is at each path; None if nothing is. Files that are alike share one model object."""
    models: dict[object, StoredArray] = {}
    for path, entry in zip(paths, _leads(paths), strict=True):
        if entry is not None:
            file, lead = entry
            if (model := models.get((lead, file.size))) is not None:
                yield file, model
                continue
            if (length := header_length(lead[: file.size], path)) <= len(lead):
                header = parse_header(lead[: min(length, file.size)], path, file.size)
                if length + header.payload == file.size:  # Else `open_npy` warns of the rest.
                    array = described(header, path, file, 0)
                    model = models.setdefault(_kind(array), array)
                    if length == len(lead):  # A shorter one is followed by values, which differ.
                        models[lead, file.size] = model
                    yield file, model
                    continue
        try:
            array = open_npy(path)  # One of a few, a long header, or a failure that this explains.
        except FileNotFoundError:
            yield None
        else:
            assert isinstance(array.holder, File)
            yield array.holder, models.setdefault(_kind(array), array)


def open_many(paths: Sequence[str]) -> Iterator[StoredArray]:
    """As `open_npy` on each path."""
    for path, found in zip(paths, scan_headers(paths), strict=True):
        if found is None:
            yield open_npy(path)
        else:
            file, model = found
            yield StoredArray(path, model.shape, model.dtype, file, *model[4:])


def _kind(array: StoredArray) -> object:
    return array.shape, array.dtype, *array[4:]


def _remote_lead(name: str) -> tuple[File, bytes] | None:
    try:
        file = File.at(name)
    except FileNotFoundError:
        return None
    return file, file.read(0, LEAD_BYTES).ljust(LEAD_BYTES, b"\0")


def _leads(paths: Sequence[str]) -> Iterator[tuple[File, bytes] | None]:
    """The paths are all local, or none is."""
    if paths and not is_local(paths[0]):
        for first in range(0, len(paths), _STEP):
            yield from overlapped(_remote_lead, paths[first : first + _STEP])
        return
    if len(paths) <= _FEW:
        yield from [None] * len(paths)
        return
    for first in range(0, len(paths), _STEP):
        with temporary_workers(default_threads()) as workers:
            leads = read_leads(
                list(map(absolute, paths[first : first + _STEP])), LEAD_BYTES, workers
            )
        yield from leads
