"""Fold ops into a recipe, using as few passes over a frame as exact results allow."""

import math
from dataclasses import replace

import numpy as np

from framefeed.base.dtypes import COMPLEX, FLOAT8, INTEGERS, NARROW_FLOATS, Element, Shape, name_of
from framefeed.jit.records import MASK
from framefeed.ops import Bin, Cast, Clip, Crop, Mask, Op, Resample, Scale
from framefeed.ops.folding import MisfitError, folded, step_of, widened
from framefeed.ops.stages import Bins, Image, Recipe, Rows

__all__ = ["MisfitError", "cast", "fuse"]

_FULL_FLOATS = ("float32", "float64", *COMPLEX)


def fuse(recipe: Recipe, shape: Shape, op: Op) -> tuple[Recipe, Shape]:
    """The recipe and frame shape after `op`."""
    if isinstance(op, Cast):
        return cast(recipe, name_of(op.dtype)), shape
    if len(shape) < 2 and not isinstance(op, Scale | Clip | Mask):
        raise MisfitError("it needs two axes; if the file holds images, check frame_ndim")
    dtype = _result_type(recipe[-1].target, op)
    if isinstance(op, Bin):
        return _bin(recipe, shape, op, dtype)
    if isinstance(op, Resample) and op.scale == (1, 1):
        return cast(recipe, dtype), shape
    # Arithmetic on 16-bit floats is done in float32 and rounded after each op, as in torch.
    rounds = isinstance(op, Scale | Clip | Resample) and dtype in ("float16", "bfloat16")
    recipe = cast(cast(recipe, dtype), "float32" if rounds else dtype)
    last = recipe[-1]
    if isinstance(last, Bins) and last.target == last.real and isinstance(op, Scale | Clip | Mask):
        later = (*last.later, step_of(op, last.real, shape))
        return (*recipe[:-1], replace(last, later=later, target=dtype)), shape
    earlier, image = _open_image(recipe, shape, op)
    image = folded(image, op, shape)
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
        only_masks = all(step.kind == MASK for step in last.steps)
        only_moves = last.source.name == last.work and only_masks and last.scale is None
        if only_moves and dtype in _FULL_FLOATS:
            return (*earlier, widened(last, dtype))
        return (*earlier, replace(last, target=dtype))
    if isinstance(last, Bins) and last.computed == last.target:
        return (*earlier, replace(last, target=dtype))
    return (*recipe, Rows(Element(last.target), dtype))


def _bin(recipe: Recipe, shape: Shape, op: Bin, dtype: str) -> tuple[Recipe, Shape]:
    down, across = op.factors
    height, width = shape[-2] // down, shape[-1] // across
    if not (height and width):
        raise MisfitError(f"it would leave {height} x {width} pixels")
    if op.factors == (1, 1):
        return cast(recipe, dtype), shape
    given = recipe[-1].target
    work = _sum_type(given, down * across)
    earlier, image = _open_image(recipe, shape, op)
    if given not in (work, image.source.name):  # Going straight to `work` would skip a rounding.
        earlier, image = _open_image((*recipe, Rows(Element(given), given)), shape, op)
    image = folded(image, Crop((0, height * down, 0, width * across)), shape)
    bins = Bins(image if given == work else widened(image, work), op.factors, op.mean, dtype)
    return (*earlier, bins), (*shape[:-2], height, width)


def _sum_type(dtype: str, count: int) -> str:
    """The type in which `count` values are added. torch has few ops for wide unsigned types."""
    if dtype not in ("bool", *INTEGERS):
        return "float32" if dtype in NARROW_FLOATS else dtype
    most = count * (1 if dtype == "bool" else np.iinfo(dtype).max)
    least = count * (0 if dtype == "bool" else np.iinfo(dtype).min)
    for wide in ("int32", "int64"):
        if np.iinfo(wide).min <= least and most <= np.iinfo(wide).max:
            return wide
    return "float64"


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
    elif isinstance(op, Bin):
        if dtype in ("bool", *INTEGERS) and not op.mean:
            return _sum_type(dtype, math.prod(op.factors))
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
        s if isinstance(s, Image | Bins) or s.count is not None else replace(s, count=size)
        for s in recipe
    )
    return earlier, Image.whole(source, last.target, shape)
