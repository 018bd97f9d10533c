"""What one op does to an image stage that can take it, and why an op may not fit."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from framefeed.base.dtypes import COMPLEX, INTEGERS, Array, Shape, to_numpy, torch_dtype
from framefeed.formats.arrays import MAX_FRAME_ELEMENTS
from framefeed.jit.records import AFFINE, CLAMP, MASK
from framefeed.ops import Clip, Crop, Mask, Orient, Pad, Resample, Scale
from framefeed.ops.images import Image, Step

_MAX_SIDE = 2**31 - 1  # Kernels hold row and column numbers in 32 bits.


class MisfitError(ValueError):
    """An op does not fit the frames. The caller adds which frames those are."""


def folded(
    image: Image, op: Orient | Crop | Scale | Clip | Mask | Pad | Resample, shape: Shape
) -> Image:
    """`image`, which gives frames of `shape`, followed by `op`."""
    match op:
        case Orient():
            image = _orient(image, op)
        case Crop():
            image = _crop(image, op)
        case Pad():
            image = _pad(image, op)
        case Resample():
            image = _resample(image, op)
        case _:
            image = replace(image, steps=(*image.steps, step_of(op, image.work, shape)))
    _require_size(image.planes, *image.canvas)
    return image


def step_of(op: Scale | Clip | Mask, work: str, shape: Shape) -> Step:
    """The step that applies `op` to frames of this type and shape."""
    if isinstance(op, Scale):
        return _scale(op, work, shape)
    return _clip(op, work) if isinstance(op, Clip) else _mask(op, work, shape)


def widened(image: Image, work: str) -> Image:
    """The image, computed in another type. Its steps may only pick values: clamps and masks."""

    def in_work(operand: Array) -> Array:
        return _converted(operand, work, image.work)

    steps = tuple(
        Step(kind, a if kind == MASK else in_work(a), in_work(b)) for kind, a, b in image.steps
    )
    fill = None if image.fill is None else in_work(image.fill)
    return replace(image, work=work, target=work, steps=steps, fill=fill)


def _require_size(planes: Shape, height: float, width: float) -> None:
    if max(height, width) > _MAX_SIDE or math.prod(planes) * height * width > MAX_FRAME_ELEMENTS:
        raise MisfitError(f"the limits are {_MAX_SIDE:,} pixels a side and 2**36 values a frame")


def _rewindow(
    image: Image, origin: int, strides: Any, window: Any, move: Callable[[Array], Array]
) -> Image:
    """Look at the source through another window; `move` does the same to per-pixel operands."""
    steps = tuple(
        Step(kind, *(move(x) if x.ndim else x for x in operands)) for kind, *operands in image.steps
    )
    return replace(image, origin=origin, strides=strides, window=window, canvas=window, steps=steps)


def _orient(image: Image, op: Orient) -> Image:
    origin, strides = image.origin, list(image.strides)
    flipped = tuple(axis for axis, flip in ((-2, op.flip_rows), (-1, op.flip_cols)) if flip)
    for axis in flipped:
        origin += (image.window[axis] - 1) * strides[axis]
        strides[axis] *= -1
    order = -1 if op.transpose else 1
    return _rewindow(
        image,
        origin,
        tuple(strides[::order]),
        image.window[::order],
        lambda x: np.flip(x, flipped).swapaxes(-1, -2) if op.transpose else np.flip(x, flipped),
    )


def _crop(image: Image, op: Crop) -> Image:
    top, bottom, left, right = op.window
    if bottom > image.window[0] or right > image.window[1]:
        raise MisfitError("the window (top, bottom, left, right) reaches outside the frame")
    origin = image.origin + top * image.strides[0] + left * image.strides[1]
    window = (bottom - top, right - left)
    return _rewindow(image, origin, image.strides, window, lambda x: x[..., top:bottom, left:right])


def _converted(value: Any, dtype: str, carried: str | None = None) -> Array:
    """`value` as torch converts it to `dtype`. `carried` names the type that it is a carrier of."""
    array = np.array(value)
    # NumPy has two uint64 types, and torch refuses the one that it gives numbers from 2**63.
    tensor = torch.from_numpy(array.view(array.dtype.name))
    return to_numpy(
        (tensor.view(torch_dtype(carried)) if carried else tensor).to(torch_dtype(dtype))
    )


def _per_pixel(operand: Array, shape: Shape) -> Array:
    try:
        return np.atleast_2d(np.broadcast_to(operand, shape))
    except ValueError:
        raise MisfitError("its arrays must have the frame's shape") from None


def _scale(op: Scale, work: str, shape: Shape) -> Step:
    gain, offset = _converted(op.gain, work), _converted(op.offset, work)
    if gain.ndim or offset.ndim:
        gain, offset = _per_pixel(gain, shape), _per_pixel(offset, shape)
    return Step(AFFINE, gain, offset)


def _clip(op: Clip, work: str) -> Step:
    dtype = torch_dtype(work)
    least, most = -math.inf, math.inf
    low, high = least if op.min is None else op.min, most if op.max is None else op.max
    if work in INTEGERS:
        least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        if low > most or high < least:
            raise MisfitError(f"{work} holds no value in that range; put a Cast first")
        low, high = int(max(low, least)), int(min(high, most))
    return Step(CLAMP, _converted(low, work), _converted(high, work))


def _mask(op: Mask, work: str, shape: Shape) -> Step:
    # Broadcasting a row would take a list of pixel numbers for a mask of whole columns.
    if op.bad.shape[-2:] != shape[-2:]:
        raise MisfitError("bad must have the frame's shape, or that of its last two axes")
    fill = _fill(np.asarray(op.fill), work)
    if work not in ("bool", *INTEGERS):  # A float may round the fill, but not overflow.
        held, kind = _converted(fill, "complex128", work), torch.finfo(torch_dtype(work))
        if not np.isclose(held, op.fill, kind.eps, kind.tiny, equal_nan=True):
            raise MisfitError(f"the fill is outside the range of {work}; put a Cast first")
    return Step(MASK, _per_pixel(op.bad, shape), fill)


def _fill(given: Array, work: str) -> Array:
    if np.iscomplexobj(given) and work not in COMPLEX:
        raise MisfitError(f"{work} cannot hold a complex fill; put a Cast first")
    fill = _converted(given, work)
    if work in ("bool", *INTEGERS) and not np.array_equal(fill, given):
        raise MisfitError(f"{work} cannot hold the fill; put ff.Cast(torch.float32) first")
    return fill


def _resample(image: Image, op: Resample) -> Image:
    height, width = (side * factor for side, factor in zip(image.canvas, op.scale, strict=True))
    _require_size(image.planes, height, width)
    if min(height, width) < 1:
        raise MisfitError(f"it would leave {int(height)} x {int(width)} pixels")
    gain = 1 / math.prod(op.scale) if op.conserve_intensity else 1.0
    return replace(image, scale=op.scale, gain=gain)


def _pad(image: Image, op: Pad) -> Image:
    top, bottom, left, right = op.margins
    canvas = (top + image.window[0] + bottom, left + image.window[1] + right)
    given = np.asarray(op.fill)
    if given.shape[-2:] == canvas and given.size == math.prod(canvas):
        given = given.reshape(canvas)
    elif given.ndim and given.shape != (*image.planes, *canvas):
        raise MisfitError(f"the template must have the padded shape, {(*image.planes, *canvas)}")
    return replace(image, corner=(top, left), canvas=canvas, fill=_fill(given, image.work))
