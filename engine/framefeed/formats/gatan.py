"""Images in Gatan's dm3 and dm4 files. `#n` picks one, from 0 and without thumbnails."""

import math
from typing import Any

import numpy as np

from framefeed.base.dtypes import Shape
from framefeed.base.errors import DataError
from framefeed.base.warn import warn
from framefeed.formats.arrays import StoredArray, require_shape
from framefeed.formats.gatan_tags import Group, Tags, Value, group_at
from framefeed.formats.images import choose_image, numbered, plain_images
from framefeed.read import paths
from framefeed.read.stores import File

_TYPES = {1: "i2", 2: "f4", 3: "c8", 6: "u1", 7: "i4", 9: "i1", 10: "u2", 11: "u4", 12: "f8",
          13: "c16", 14: "?", 39: "i8", 40: "u8"}  # fmt: skip
_REFUSED_TYPES = dict.fromkeys([8, 23], "colour") | dict.fromkeys([5, 27, 28], "packed complex")
_LENGTHS = ("pm", "Å", "nm", "µm", "um", "mm")


def recognises(path: str, lead: bytes) -> bool:
    """The version, a length, the byte order, and two flags: too little without them all."""
    rest = {b"\0\0\0\3": lead[8:14], b"\0\0\0\4": lead[12:18]}.get(lead[:4])
    if rest is None:
        return False
    is_marked = rest[:4] == b"\0\0\0\1" and max(rest) == 1
    return is_marked or paths.unnumbered(path).lower().endswith((".dm3", ".dm4"))


def arrays(path: str, member: str | None) -> list[StoredArray]:
    file = File.at(path)
    tags = Tags(file)
    images = _images(tags)
    number, name = choose_image(path, member, (_shape(tags, image) for image in images))
    return [_described(name, file, tags, images[number])]


def members(path: str) -> dict[str, Shape]:
    tags = Tags(File.at(path))
    return numbered(_shape(tags, image) for image in _images(tags))


def _images(tags: Tags) -> list[Group]:
    thumbnails, listed = group_at(tags.root, "Thumbnails"), group_at(tags.root, "ImageList")
    skipped = {tags.number(thumbnails, key, "ImageIndex") for key in thumbnails}
    return [group_at(listed, key) for index, key in enumerate(listed) if index not in skipped]


def _shape(tags: Tags, image: Group) -> Shape:
    sides = group_at(image, "ImageData", "Dimensions")
    return tuple(tags.number(sides, key) or 0 for key in reversed(sides))


def _described(name: str, file: File, tags: Tags, image: Group) -> StoredArray:
    shape, dtype = _shape(tags, image), _dtype(name, tags, image)
    require_shape(name, shape)
    kind = tags.text(image, "ImageTags", "Meta Data", "Format").lower()
    if len(shape) < 2 or (kind.startswith("spectrum") and len(shape) < 4):
        raise DataError(f"{name} is a {kind or 'spectrum'} of shape {shape}, and holds no frames.")
    data, nbytes = group_at(image, "ImageData").get("Data"), math.prod(shape) * dtype.itemsize
    if not isinstance(data, Value) or data.nbytes != nbytes:
        found = data.nbytes if isinstance(data, Value) else 0
        raise DataError(
            f"{name} is damaged: shape {shape} of {dtype.name} needs {nbytes:,} bytes, but the "
            f"image has {found:,}."
        )
    array = plain_images(name, shape, dtype, file, data.offset)
    return array._replace(frames_last=len(shape) == 4 and _has_frames_last(name, tags, image))


def _dtype(name: str, tags: Tags, image: Group) -> np.dtype[Any]:
    code = tags.number(image, "ImageData", "DataType")
    if code not in _TYPES:
        raise DataError(
            f"{name} has {_REFUSED_TYPES.get(code or 0, 'unknown')} pixels (Gatan's DataType "
            f"{code}), which framefeed does not decode."
        )
    return np.dtype(_TYPES[code]).newbyteorder("<" if tags.little_endian else ">")


def _has_frames_last(name: str, tags: Tags, image: Group) -> bool:
    """Whether a 4-D image has the scan on its fastest axes, as older DigitalMicrograph wrote it."""
    swapped = tags.number(image, "ImageTags", "Meta Data", "Data Order Swapped")
    if swapped is not None:
        return not swapped
    axes = group_at(image, "ImageData", "Calibrations", "Dimension")
    fastest, slowest = (_scan_likeness(tags.text(axes, axis, "Units")) for axis in (0, 3))
    if fastest == slowest:
        warn(
            f"{name} does not say which of its axes {_shape(tags, image)} are the scan's. They are "
            "taken to be the first two; if they are the last two, pass frames_last=True."
        )
    return fastest > slowest


def _scan_likeness(unit: str) -> int:
    """A scan's axes measure lengths; a diffraction pattern's, their inverse or angles."""
    return (unit in _LENGTHS) - (unit.startswith("1/") or unit.endswith("rad"))
