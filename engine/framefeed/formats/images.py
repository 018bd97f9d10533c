"""What the formats of detector images share: stacks of 2-D frames, and `#n` selectors."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from framefeed.base.dtypes import Shape
from framefeed.base.errors import DataError
from framefeed.formats.arrays import NoDefaultError, StoredArray, require_shape, selector_advice
from framefeed.storage.file import File

MIXED_AXES = (
    "has axes for navigation between or around those of its signal, so neither its first nor its "
    "last axes are a frame. To read it as it is stored, give ff.open frames_last=False."
)
"""The `axes_in_doubt` of a signal for which `hyperspy_frame_axes` finds no `frame_ndim`."""


def describe_images(
    name: str, shape: Shape, dtype: np.dtype[Any], file: File, offset: int, gap: int = 0
) -> StoredArray:
    """Describe uncompressed frames of two axes, after checking that they lie within the file.

    A single image becomes a stack of one. The last frame needs no `gap` after it.
    """
    require_shape(name, shape)
    whole = None
    if len(shape) == 2:
        whole, shape = shape, (1, *shape)
    if 0 in shape[-2:]:
        raise DataError(f"{name} claims the shape {shape}, so its images have no pixels.")
    end = offset + math.prod(shape) * dtype.itemsize + (shape[0] - 1) * gap
    if end > file.size:
        raise DataError(
            f"{name} is truncated: shape {shape} of {dtype.name} needs {end:,} bytes, but the file "
            f"has {file.size:,}."
        )
    return StoredArray(name, shape, dtype, file, offset, gap=gap, frame_ndim=2, whole_shape=whole)


def refuse_member(path: str, member: str | None) -> None:
    """Refuse a `#` selector, for a format whose files hold one stack."""
    if member:
        raise DataError(f"{path} holds one stack of images, so it has no member {member!r}.")


def number_images(shapes: Iterable[Shape]) -> dict[str, Shape]:
    """Return the shapes of a file's images or stacks by their selectors, which count from 0."""
    return {str(number): shape for number, shape in enumerate(shapes)}


def choose_image(path: str, member: str | None, shapes: Iterable[Shape]) -> tuple[int, str]:
    """Return the number after the `#`, or that of the only image; and a name for that image."""
    images = number_images(shapes)
    if not images:
        raise DataError(f"{path} holds no images.")
    if len(images) == 1 and (not member or member in images):
        return 0, path
    if member in images:
        return int(member), f"{path}#{member}"
    advice = selector_advice(path, [f"#{number} {shape}" for number, shape in images.items()], "0")
    if member:
        raise DataError(f"{path} has no image {member!r}. {advice}")
    raise NoDefaultError(f"{path} holds {len(images):,} images or stacks. {advice}")


def hyperspy_frame_axes(navigates: list[bool]) -> tuple[int | None, bool]:
    """Return `frame_ndim` and `frames_last`, given HyperSpy's `navigate` flag for each axis.

    The axes that one navigates along count the frames. If they are neither all first nor all last,
    `frame_ndim` is None.
    """
    frame_ndim = navigates.count(False)
    if navigates == sorted(navigates, reverse=True):
        return frame_ndim, False
    if navigates == sorted(navigates):
        return frame_ndim, True
    return None, False


def parse_count(text: str | None) -> int:
    """Return the count that a text header spells, as `256` or `256.0`; 0 if it spells none."""
    digits = (text or "").strip().removesuffix(".0")
    return int(digits) if digits.isdecimal() and len(digits) < 19 else 0
