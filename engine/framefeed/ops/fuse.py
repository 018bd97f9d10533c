"""Fold ops into a recipe, using as few passes over a frame as exact results allow."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from framefeed.base.dtypes import (
    COMPLEX,
    FLOAT8,
    INTEGERS,
    Array,
    Element,
    Shape,
    name_of,
    to_numpy,
    torch_dtype,
)
from framefeed.formats.arrays import MAX_FRAME_ELEMENTS
from framefeed.jit.records import AFFINE, CLAMP
from framefeed.ops import Cast, Clip, Crop, Op, Orient, Pad, Resample, Scale
from framefeed.ops.stages import Image, Recipe, Rows, Step

_FULL_FLOATS = ("float32", "float64", *COMPLEX)
_MAX_SIDE = 2**31 - 1  # Kernels hold row and column numbers in 32 bits.


class MisfitError(ValueError):
    """An op does not fit the frames. The caller adds which frames those are."""


def fuse(recipe: Recipe, shape: Shape, op: Op) -> tuple[Recipe, Shape]:
    """The recipe and frame shape after `op`."""
    if isinstance(op, Cast):
        return cast(recipe, name_of(op.dtype)), shape
    if len(shape) < 2 and not isinstance(op, Scale | Clip):
        raise MisfitError("it needs two axes; if the file holds images, check frame_ndim")
    dtype = _result_type(recipe[-1].target, op)
    if isinstance(op, Resample) and op.scale == (1, 1):
        return cast(recipe, dtype), shape
    # Arithmetic on 16-bit floats is done in float32 and rounded after each op, as in torch.
    rounds = isinstance(op, Scale | Clip | Resample) and dtype in ("float16", "bfloat16")
    earlier, image = _open_image(
        cast(cast(recipe, dtype), "float32" if rounds else dtype), shape, op
    )
    match op:
        case Orient():
            image = _orient(image, op)
        case Crop():
            image = _crop(image, op)
        case Scale():
            image = _scale(image, op, shape)
        case Clip():
            image = _clip(image, op)
        case Pad():
            image = _pad(image, op)
        case Resample():
            image = _resample(image, op)
    _require_size(image.planes, *image.canvas)
    shape = (*image.planes, *image.out) if len(shape) >= 2 else shape
    return (*earlier, replace(image, target=dtype)), shape


def cast(recipe: Recipe, dtype: str) -> Recipe:
    """The recipe followed by a conversion to `dtype`."""
    *earlier, last = recipe
    if last.target == dtype:
        return recipe
    if last.target in COMPLEX and dtype not in COMPLEX:
        raise MisfitError(f"a cast from {last.target} to {dtype} would drop the imaginary part")
    if isinstance(last, Rows) and last.source.name == last.target:
        return (*earlier, replace(last, target=dtype))
    if isinstance(last, Image) and last.work == last.target:
        only_moves = last.source.name == last.work and not last.steps and last.scale is None
        if only_moves and dtype in _FULL_FLOATS:
            fill = None if last.fill is None else _operand(last.fill, dtype, last.work)
            return (*earlier, replace(last, work=dtype, target=dtype, fill=fill))
        return (*earlier, replace(last, target=dtype))
    return (*recipe, Rows(Element(last.target), dtype))


def _result_type(dtype: str, op: Op) -> str:
    if isinstance(op, Clip):
        if dtype in COMPLEX:
            raise MisfitError("complex values have no order")
        bounds = [bound for bound in (op.min, op.max) if bound is not None]
        if dtype in INTEGERS and all(math.isinf(bound) or bound % 1 == 0 for bound in bounds):
            return dtype
    elif isinstance(op, Scale):
        if np.iscomplexobj(op.gain) or np.iscomplexobj(op.offset):
            return "complex128" if dtype in ("float64", "complex128") else "complex64"
    elif not isinstance(op, Resample):
        return dtype
    return "float32" if dtype in ("bool", *INTEGERS, *FLOAT8) else dtype


def _open_image(recipe: Recipe, shape: Shape, op: Op) -> tuple[Recipe, Image]:
    """An image stage that can take `op`, and the stages before it."""
    last = recipe[-1]
    if isinstance(last, Image) and last.work == last.target and last.scale is None:
        if last.fill is None or isinstance(op, Resample):
            return recipe[:-1], last
    source = Element(last.target)
    if isinstance(last, Rows) and last == Rows(last.source, last.target):
        recipe, source = recipe[:-1], last.source
    size = math.prod(shape)
    earlier = tuple(
        stage if isinstance(stage, Image) or stage.count is not None else replace(stage, count=size)
        for stage in recipe
    )
    height, width = (1, 1, *shape)[-2:]
    return earlier, Image(
        source,
        work=last.target,
        target=last.target,
        planes=shape[:-2],
        plane_size=height * width,
        origin=0,
        strides=(width, 1),
        window=(height, width),
        corner=(0, 0),
        canvas=(height, width),
    )


def _require_size(planes: Shape, height: float, width: float) -> None:
    if max(height, width) > _MAX_SIDE or math.prod(planes) * height * width > MAX_FRAME_ELEMENTS:
        raise MisfitError(f"the limits are {_MAX_SIDE:,} pixels a side and 2**36 values a frame")


def _rewindow(image: Image, origin: int, strides: Any, window: Any, move: Any) -> Image:
    """Look at the source through another window; `move` does the same to per-pixel operands."""
    steps = tuple(
        Step(step.kind, move(step.a), move(step.b)) if step.a.ndim else step for step in image.steps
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


def _operand(value: Any, dtype: str, carried: str | None = None) -> Array:
    """`value` as torch converts it to `dtype`. `carried` names the type that it is a carrier of."""
    tensor = torch.from_numpy(np.array(value))
    return to_numpy(
        (tensor.view(torch_dtype(carried)) if carried else tensor).to(torch_dtype(dtype))
    )


def _scale(image: Image, op: Scale, shape: Shape) -> Image:
    operands = [_operand(x, image.work) for x in (op.gain, op.offset)]
    if any(x.ndim for x in operands):
        try:
            full = (*image.planes, *image.window)
            operands = [np.broadcast_to(x, shape).reshape(full) for x in operands]
        except ValueError:
            raise MisfitError("its arrays must have the frame's shape") from None
    return replace(image, steps=(*image.steps, Step(AFFINE, *operands)))


def _clip(image: Image, op: Clip) -> Image:
    dtype = torch_dtype(image.work)
    least, most = -math.inf, math.inf
    low, high = least if op.min is None else op.min, most if op.max is None else op.max
    if image.work in INTEGERS:
        least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        if low > most or high < least:
            raise MisfitError(f"{image.work} holds no value in that range; put a Cast first")
        low, high = int(max(low, least)), int(min(high, most))
    step = Step(CLAMP, _operand(low, image.work), _operand(high, image.work))
    return replace(image, steps=(*image.steps, step))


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
    if np.iscomplexobj(given) and image.work not in COMPLEX:
        raise MisfitError(f"{image.work} cannot hold a complex fill; put a Cast first")
    fill = _operand(given, image.work)
    if image.work in ("bool", *INTEGERS) and not np.array_equal(fill, given):
        raise MisfitError(f"{image.work} cannot hold the fill; put ff.Cast(torch.float32) first")
    return replace(image, corner=(top, left), canvas=canvas, fill=fill)
