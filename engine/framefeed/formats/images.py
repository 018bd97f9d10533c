"""What the formats of detector images share."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from framefeed.base.dtypes import Shape
from framefeed.base.errors import DataError
from framefeed.formats.arrays import NoDefaultError, StoredArray, name_one, require_shape
from framefeed.read.stores import File


def plain_images(
    name: str, shape: Shape, dtype: np.dtype[Any], file: File, offset: int, gap: int = 0
) -> StoredArray:
    """Uncompressed frames of two axes, which have to lie within the file. One image is a frame."""
    require_shape(name, shape)
    shape = (1, *shape) if len(shape) == 2 else shape
    if 0 in shape[-2:]:
        raise DataError(f"{name} claims the shape {shape}, so its images have no pixels.")
    end = offset + math.prod(shape) * dtype.itemsize + (shape[0] - 1) * gap
    if end > file.size:
        raise DataError(
            f"{name} is truncated: shape {shape} of {dtype.name} needs {end:,} bytes, but the file "
            f"has {file.size:,}."
        )
    return StoredArray(name, shape, dtype, file, offset, gap=gap, frame_ndim=2)


def refuse_member(path: str, member: str | None) -> None:
    if member:
        raise DataError(f"{path} holds one stack of images, so it has no member {member!r}.")


def numbered(shapes: Iterable[Shape]) -> dict[str, Shape]:
    """Images by their selectors, which count from 0."""
    return {str(number): shape for number, shape in enumerate(shapes)}


def choose_image(path: str, member: str | None, shapes: Iterable[Shape]) -> tuple[int, str]:
    """The number after the `#`, or that of the only image; and that image's name."""
    if not (images := numbered(shapes)):
        raise DataError(f"{path} holds no images.")
    if len(images) == 1 and (not member or member in images):
        return 0, path
    if member in images:
        return int(member), f"{path}#{member}"
    advice = name_one(path, [f"#{number} {shape}" for number, shape in images.items()], "0")
    if member:
        raise DataError(f"{path} has no image {member!r}. {advice}")
    raise NoDefaultError(f"{path} holds {len(images):,} images or stacks. {advice}")


def hyperspy_frame(navigates: list[bool]) -> tuple[int | None, bool]:
    """A frame's number of axes, and whether frames are last. HyperSpy marks the axes that count
    frames as those that one navigates along. The number is None if they are mixed with others."""
    if navigates == sorted(navigates, reverse=True):
        return navigates.count(False), False
    return (navigates.count(False), True) if navigates == sorted(navigates) else (None, False)


def count_in(text: str | None) -> int:
    """The count that a text header spells, or 0 if it spells none."""
    digits = (text or "").strip().removesuffix(".0")
    return int(digits) if digits.isdecimal() and len(digits) < 19 else 0
