"""The master files of Dectris detectors, such as Eiger and Arina."""

import re
from contextlib import suppress
from itertools import count
from typing import Any

from framefeed.base.dtypes import Shape
from framefeed.base.errors import DataError
from framefeed.base.warn import warn
from framefeed.formats.hdf5.files import h5py, reading
from framefeed.read import paths

_DATA = "/entry/data"
_LINK = re.compile(r"data_\d{6}")
_SETTINGS = "/entry/instrument/detector/detectorSpecific"


def data_files(handle: Any, path: str, address: str) -> list[str]:
    """The addresses of a master's links to its data, in order, if `address` leads to them."""
    group = handle.get(_DATA) if address in ("/", "/entry", _DATA) else None
    # Diamond's masters add a virtual dataset, as their writers take turns at the frames.
    if not isinstance(group, h5py.Group) or getattr(group.get("data"), "is_virtual", False):
        return []
    links = {name: group.get(name) for name in map(str, group) if _LINK.fullmatch(name)}
    names = sorted(n for n, node in links.items() if node is None or getattr(node, "shape", None))
    for name, number in zip(names, count(int(names[0][5:]) if names else 0)):
        if name != f"data_{number:06}":
            raise DataError(f"{path} links to {name}, but not to data_{number:06} before it.")
    return [f"{_DATA}/{name}" for name in names]


def warn_if_short(handle: Any, path: str, frames: int) -> None:
    with suppress(KeyError, TypeError, ValueError):  # The counts are optional.
        images, triggers = (int(handle[f"{_SETTINGS}/{n}"][()]) for n in ("nimages", "ntrigger"))
        if frames < images * triggers:
            warn(
                f"{path} was set to record {images * triggers:,} frames, but its data files hold "
                f"{frames:,}."
            )


def scan_shape(path: str) -> Shape | None:
    """From `name.h5` beside `name_master.h5`, which some microscopes write."""
    name = path.removesuffix("_master.h5") + ".h5"
    if path.endswith("_master.h5") and paths.is_readable(name):
        with suppress(OSError, DataError), reading(name) as side:
            scan = side["STEM Metadata"].attrs
            return int(scan["NumPixelsY"]), int(scan["NumPixelsX"])
    return None
