"""The headers of many .npy files, most of which are alike."""

from collections.abc import Iterator

from framefeed.formats.npy import LEAD_BYTES, open_npy
from framefeed.formats.sources import StoredArray, absolute
from framefeed.read.files import read_leads
from framefeed.workers import default_threads, temporary_crew

_FEW = 256  # Loading the compiled loop would take longer than opening these.
_STEP = 1 << 14


def open_many(paths: list[str]) -> Iterator[StoredArray]:
    """As `open_npy` on each path. Files with the same header and size are parsed once."""
    if len(paths) <= _FEW:
        yield from map(open_npy, paths)
        return
    kinds: dict[tuple[bytes, int], StoredArray] = {}
    for first in range(0, len(paths), _STEP):
        part = paths[first : first + _STEP]
        with temporary_crew(default_threads()) as crew:
            leads = read_leads(list(map(absolute, part)), LEAD_BYTES, crew)
        for path, entry in zip(part, leads, strict=True):
            if entry is None:
                yield open_npy(path)  # This raises the cause.
                continue
            file, lead = entry
            if (model := kinds.get((lead, file.size))) is not None:
                yield StoredArray(path, model.shape, model.dtype, file, *model[4:])
                continue
            array = open_npy(path)
            if array.offset <= LEAD_BYTES and array.holder == file:
                kinds[lead, file.size] = array
            yield array
