"""What the formats of detector images share."""

import math
from typing import Any

import numpy as np

from framefeed.base.dtypes import Shape
from framefeed.base.errors import DataError
from framefeed.formats.arrays import NoDefaultError, StoredArray, require_shape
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


def choose_image(path: str, member: str | None, shapes: dict[str, Shape]) -> int:
    """The number after the `#`, or that of the only image."""
    if not shapes:
        raise DataError(f"{path} holds no images.")
    if member in shapes or (not member and len(shapes) == 1):
        return int(member or next(iter(shapes)))
    listed = [f"#{number} {shape}" for number, shape in shapes.items()]
    problem = f"has no image {member!r}" if member else f"holds {len(shapes):,} images or stacks"
    raise (DataError if member else NoDefaultError)(
        f"{path} {problem}. Name one of {', '.join(listed[:30])}{', ...' * (len(listed) > 30)}, "
        f'as in "{path}#{next(iter(shapes))}".'
    )


def count_in(text: str | None) -> int:
    """The count that a text header spells, or 0 if it spells none."""
    digits = (text or "").strip().removesuffix(".0")
    return int(digits) if digits.isdecimal() and len(digits) < 19 else 0
