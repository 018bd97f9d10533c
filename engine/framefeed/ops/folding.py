"""Add ops to a recipe, with as few passes over a frame as exact results allow.

Each op has one rule here, which is registered with `append_op`. A rule *folds* its op into the
recipe's last stage where that gives the same values, and otherwise adds a stage. Nothing is read or
computed: a crop, for example, only narrows the window through which an `Image` stage will look.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import singledispatch
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike

from framefeed.base.dtypes import (
    COMPLEX,
    FLOAT8,
    INTEGERS,
    NARROW_FLOATS,
    Array,
    Element,
    Shape,
    dtype_name,
    to_numpy,
    torch_dtype,
)
from framefeed.formats.arrays import MAX_FRAME_ELEMENTS
from framefeed.jit.records import AFFINE, CLAMP, MASK
from framefeed.ops import Bin, Cast, Clip, Crop, Mask, Op, Orient, Pad, Resample, Scale
from framefeed.ops.stages import Bins, BoxCopy, Image, Random, Recipe, Rows, Step

Folded: TypeAlias = tuple[Recipe, Shape]
"""A recipe, and the shape of the frames that it gives."""

_MAX_SIDE = 2**31 - 1  # Kernels hold row and column numbers in 32 bits.
_EXACT = ("bool", *INTEGERS)
_FULL_FLOATS = ("float32", "float64", *COMPLEX)


class MisfitError(ValueError):
    """An op does not fit the frames. The caller adds which op and which frames those are."""


@singledispatch
def append_op(op: Op, recipe: Recipe, shape: Shape) -> Folded:
    """Return the recipe and the frame shape after `op`, by the rule for its class.

    Raises `MisfitError` if the op does not fit frames of this shape and of the recipe's type.
    """
    raise NotImplementedError(f"{type(op).__name__} has no rule in ops/folding.py.")


def fold_op(image: Image, op: Op, shape: Shape) -> Image:
    """Return `image`, which gives frames of `shape`, after an op that is known to fold into it."""
    (stage,), _ = append_op(op, (image,), shape)
    assert isinstance(stage, Image)
    return stage


def with_unpacking(recipe: Recipe, stored: Element, unpacked: str | None, count: int) -> Recipe:
    """Return a recipe that reads `stored` numbers, and unpacks them to a type if one is named.

    `count` is how many a frame has. A first stage that cannot unpack, because its job's index map
    has another use, gets a stage before it.
    """
    first, *later = recipe
    assert not isinstance(first, Bins | BoxCopy | Random)
    if unpacked is None:
        return (replace(first, source=stored), *later)
    if isinstance(first, Image) or (isinstance(first, Rows) and first.only_converts):
        return (replace(first, source=stored, unpacked=unpacked), *later)
    unpack = Rows(stored, unpacked, count=count, unpacked=unpacked)
    return (unpack, replace(first, source=Element(unpacked)), *later)


# Types.


@append_op.register
def _append_cast(op: Cast, recipe: Recipe, shape: Shape) -> Folded:
    """Convert the values."""
    return with_type(recipe, dtype_name(op.dtype)), shape


def with_type(recipe: Recipe, dtype: str) -> Recipe:
    """Return the recipe followed by a conversion to `dtype`.

    The last stage takes the conversion, unless it ends with one already, whose rounding would then
    be skipped.
    """
    *earlier, last = recipe
    if last.target == dtype:
        return recipe
    if last.target in COMPLEX and dtype not in COMPLEX:
        raise MisfitError(f"a cast from {last.target} to {dtype} would drop the imaginary part")
    if isinstance(last, Rows) and last.read_type == last.target:
        return (*earlier, replace(last, target=dtype))
    if isinstance(last, Image) and last.work == last.target:
        only_masks = all(step.kind == MASK for step in last.steps)
        only_moves = last.read_type == last.work and only_masks and last.scale is None
        if only_moves and dtype in _FULL_FLOATS:
            # Converting as it reads leaves the stage able to take arithmetic in the new type.
            return (*earlier, _with_work_type(last, dtype))
        return (*earlier, replace(last, target=dtype))
    if isinstance(last, Bins) and last.result_type == last.target:
        return (*earlier, replace(last, target=dtype))
    return (*recipe, Rows(Element(last.target), dtype))


def _with_work_type(image: Image, work: str) -> Image:
    """Return the image, computed in another type. Its steps may only be clamps and masks."""

    def convert(operand: Array) -> Array:
        return _convert(operand, work, carried=image.work)

    steps = tuple(
        Step(kind, a if kind == MASK else convert(a), convert(b)) for kind, a, b in image.steps
    )
    fill = None if image.fill is None else convert(image.fill)
    return replace(image, work=work, target=work, steps=steps, fill=fill)


def _float_type(dtype: str) -> str:
    """Return the type that arithmetic with fractions gives for values of `dtype`."""
    return "float32" if dtype in (*_EXACT, *FLOAT8) else dtype


def _ready_for_arithmetic(recipe: Recipe, dtype: str) -> Recipe:
    """Return the recipe with its values in the type in which results of `dtype` are computed.

    Arithmetic on 16-bit floats is done in float32 and rounded after each op, as in torch.
    """
    recipe = with_type(recipe, dtype)
    return with_type(recipe, "float32") if dtype in ("float16", "bfloat16") else recipe


# Ops that change each value on its own.


@append_op.register
def _append_scale(op: Scale, recipe: Recipe, shape: Shape) -> Folded:
    """Add an affine step."""
    dtype = _float_type(recipe[-1].target)
    if np.iscomplexobj(op.gain) or np.iscomplexobj(op.offset):
        dtype = "complex128" if dtype in ("float64", "complex128") else "complex64"
    recipe = _ready_for_arithmetic(recipe, dtype)
    work = recipe[-1].target
    gain, offset = _convert(op.gain, work), _convert(op.offset, work)
    if gain.ndim or offset.ndim:
        gain, offset = _per_pixel(gain, shape), _per_pixel(offset, shape)
    return _append_step(Step(AFFINE, gain, offset), recipe, shape, dtype)


@append_op.register
def _append_clip(op: Clip, recipe: Recipe, shape: Shape) -> Folded:
    """Add a clamping step."""
    dtype = recipe[-1].target
    if dtype in COMPLEX:
        raise MisfitError("complex values have no order")
    low = -math.inf if op.min is None else op.min
    high = math.inf if op.max is None else op.max
    if dtype in INTEGERS and all(math.isinf(bound) or bound % 1 == 0 for bound in (low, high)):
        limits = torch.iinfo(torch_dtype(dtype))
        if low > limits.max or high < limits.min:
            raise MisfitError(f"{dtype} holds no value in that range; put a Cast first")
        low, high = int(max(low, limits.min)), int(min(high, limits.max))
    else:
        dtype = _float_type(dtype)
    recipe = _ready_for_arithmetic(recipe, dtype)
    work = recipe[-1].target
    step = Step(CLAMP, _convert(low, work), _convert(high, work))
    return _append_step(step, recipe, shape, dtype)


@append_op.register
def _append_mask(op: Mask, recipe: Recipe, shape: Shape) -> Folded:
    """Add a masking step."""
    dtype = recipe[-1].target
    # Broadcasting a row would take a list of pixel numbers for a mask of whole columns.
    if op.bad.shape[-2:] != shape[-2:]:
        raise MisfitError("bad must have the frame's shape, or that of its last two axes")
    fill = _convert_fill(np.asarray(op.fill), dtype)
    return _append_step(Step(MASK, _per_pixel(op.bad, shape), fill), recipe, shape, dtype)


def _append_step(step: Step, recipe: Recipe, shape: Shape, dtype: str) -> Folded:
    """Add a step whose operands have the type that `recipe` gives, and whose result has `dtype`."""
    last = recipe[-1]
    if isinstance(last, Bins) and last.target == last.real:
        return (*recipe[:-1], replace(last, later=(*last.later, step), target=dtype)), shape
    earlier, image = _split_off_image(recipe, shape)
    recipe, _ = _end_with_image(earlier, replace(image, steps=(*image.steps, step), target=dtype))
    return recipe, shape


# Ops on the last two axes.


@append_op.register
def _append_orient(op: Orient, recipe: Recipe, shape: Shape) -> Folded:
    """Flip an axis by reading it backwards from its end, and transpose by exchanging strides."""
    _require_two_axes(shape)
    earlier, image = _split_off_image(recipe, shape)
    origin, strides, window = image.origin, list(image.strides), image.window
    flipped = tuple(axis for axis, flip in ((-2, op.flip_rows), (-1, op.flip_cols)) if flip)
    for axis in flipped:
        origin += (window[axis] - 1) * strides[axis]
        strides[axis] *= -1
    if op.transpose:
        strides, window = strides[::-1], window[::-1]

    def orient(operand: Array) -> Array:
        operand = np.flip(operand, flipped)
        return operand.swapaxes(-1, -2) if op.transpose else operand

    image = _with_window(image, origin, (strides[0], strides[1]), window, orient)
    return _end_with_image(earlier, image)


@append_op.register
def _append_crop(op: Crop, recipe: Recipe, shape: Shape) -> Folded:
    """Narrow the window."""
    _require_two_axes(shape)
    earlier, image = _split_off_image(recipe, shape)
    top, bottom, left, right = op.window
    if bottom > image.window[0] or right > image.window[1]:
        raise MisfitError("the window (top, bottom, left, right) reaches outside the frame")
    image = _with_window(
        image,
        origin=image.origin + top * image.strides[0] + left * image.strides[1],
        strides=image.strides,
        window=(bottom - top, right - left),
        adapt=lambda operand: operand[..., top:bottom, left:right],
    )
    return _end_with_image(earlier, image)


@append_op.register
def _append_pad(op: Pad, recipe: Recipe, shape: Shape) -> Folded:
    """Set the window on a larger canvas."""
    _require_two_axes(shape)
    earlier, image = _split_off_image(recipe, shape)
    top, bottom, left, right = op.margins
    canvas = (top + image.window[0] + bottom, left + image.window[1] + right)
    given = np.asarray(op.fill)
    if given.shape[-2:] == canvas and given.size == math.prod(canvas):
        given = given.reshape(canvas)  # One template serves every plane.
    elif given.ndim and given.shape != (*image.planes, *canvas):
        raise MisfitError(f"the template must have the padded shape, {(*image.planes, *canvas)}")
    fill = _convert_fill(given, image.work)
    return _end_with_image(earlier, replace(image, corner=(top, left), canvas=canvas, fill=fill))


@append_op.register
def _append_resample(op: Resample, recipe: Recipe, shape: Shape) -> Folded:
    """Resample the canvas."""
    _require_two_axes(shape)
    dtype = _float_type(recipe[-1].target)
    if op.scale == (1, 1):
        return with_type(recipe, dtype), shape
    recipe = _ready_for_arithmetic(recipe, dtype)
    earlier, image = _split_off_image(recipe, shape, may_be_padded=True)
    height, width = image.canvas[0] * op.scale[0], image.canvas[1] * op.scale[1]
    _require_size(image.planes, height, width)
    if min(height, width) < 1:
        raise MisfitError(f"it would leave {int(height)} x {int(width)} pixels")
    gain = 1 / math.prod(op.scale) if op.conserve_intensity else 1.0
    return _end_with_image(earlier, replace(image, scale=op.scale, gain=gain, target=dtype))


@append_op.register
def _append_bin(op: Bin, recipe: Recipe, shape: Shape) -> Folded:
    """Crop to whole bins, and turn the image stage that does so into one that adds them up."""
    _require_two_axes(shape)
    down, across = op.factors
    height, width = shape[-2] // down, shape[-1] // across
    if not (height and width):
        raise MisfitError(f"it would leave {height} x {width} pixels")
    given = recipe[-1].target
    work = _sum_type(given, down * across)
    dtype = work if given in _EXACT and not op.mean else _float_type(given)
    if op.factors == (1, 1):
        return with_type(recipe, dtype), shape
    earlier, image = _split_off_image(recipe, shape)
    # Going straight to `work` could skip a rounding, or a step's overflow in the narrower type.
    is_exact = given == image.read_type and all(s.kind in (CLAMP, MASK) for s in image.steps)
    if given != work and not is_exact:
        earlier, image = _split_off_image((*recipe, Rows(Element(given), given)), shape)
    image = fold_op(image, Crop((0, height * down, 0, width * across)), shape)
    if given != work:
        image = _with_work_type(image, work)
    return (*earlier, Bins(image, op.factors, op.mean, dtype)), (*shape[:-2], height, width)


def _sum_type(dtype: str, count: int) -> str:
    """Return the type in which `count` values of `dtype` are added.

    It is never unsigned, because torch has few operations for wide unsigned types.
    """
    if dtype not in _EXACT:
        return "float32" if dtype in NARROW_FLOATS else dtype
    least, most = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for wide in ("int32", "int64"):
        if np.iinfo(wide).min <= count * least and count * most <= np.iinfo(wide).max:
            return wide
    return "float64"


# What the rules share.


def _split_off_image(
    recipe: Recipe, shape: Shape, *, may_be_padded: bool = False
) -> tuple[Recipe, Image]:
    """Return the earlier stages, and a last one that is an `Image` into which an op can fold.

    An image stage reads, applies its steps, pads, resamples and converts, in that order. So one
    that already does any of the last three is followed by a new one. Resampling comes after
    padding, and so passes `may_be_padded`.
    """
    last = recipe[-1]
    if isinstance(last, Image) and last.work == last.target and last.scale is None:
        if last.fill is None or may_be_padded:
            return recipe[:-1], last
    source, unpacked = Element(last.target), None
    if isinstance(last, Rows) and last.only_converts:
        # An image stage converts as it reads.
        recipe, source, unpacked = recipe[:-1], last.source, last.unpacked
    # The op may change the frame's size, so the earlier stages now have to state their own.
    earlier = tuple(
        stage
        if isinstance(stage, Image | Bins) or stage.count is not None
        else replace(stage, count=math.prod(shape))
        for stage in recipe
    )
    return earlier, Image.whole(source, last.target, shape, unpacked)


def _end_with_image(earlier: Recipe, image: Image) -> Folded:
    """Put together what `_split_off_image` took apart, if the kernels can hold the image."""
    _require_size(image.planes, *image.canvas)
    return (*earlier, image), (*image.planes, *image.out_shape)


def _with_window(
    image: Image,
    origin: int,
    strides: tuple[int, int],
    window: tuple[int, int],
    adapt: Callable[[Array], Array],
) -> Image:
    """Return the image with another window. `adapt` does the same to its per-pixel operands."""
    steps = tuple(
        Step(kind, adapt(a) if a.ndim else a, adapt(b) if b.ndim else b)
        for kind, a, b in image.steps
    )
    return replace(image, origin=origin, strides=strides, window=window, canvas=window, steps=steps)


def _require_two_axes(shape: Shape) -> None:
    """Refuse frames that are not images."""
    if len(shape) < 2:
        raise MisfitError("it needs two axes; if the file holds images, check frame_ndim")


def _require_size(planes: Shape, height: float, width: float) -> None:
    """Refuse frames that are too large for the kernels."""
    if max(height, width) > _MAX_SIDE or math.prod(planes) * height * width > MAX_FRAME_ELEMENTS:
        raise MisfitError(f"the limits are {_MAX_SIDE:,} pixels a side and 2**36 values a frame")


def _convert(value: ArrayLike, dtype: str, carried: str | None = None) -> Array:
    """Return `value` as torch converts it to `dtype`, in the NumPy carrier of that type.

    `carried` names the type that `value` holds, if it may be in a carrier itself.
    """
    array = np.array(value)
    # NumPy has two uint64 types, and torch refuses the one that it gives numbers from 2**63.
    tensor = torch.from_numpy(array.view(array.dtype.name))
    if carried:
        tensor = tensor.view(torch_dtype(carried))
    return to_numpy(tensor.to(torch_dtype(dtype)))


def _convert_fill(given: Array, dtype: str) -> Array:
    """Return a fill as `dtype`. Integers must hold it exactly; floats may only round it."""
    if np.iscomplexobj(given) and dtype not in COMPLEX:
        raise MisfitError(f"{dtype} cannot hold a complex fill; put a Cast first")
    fill = _convert(given, dtype)
    if dtype in _EXACT and not np.array_equal(fill, given):
        raise MisfitError(f"{dtype} cannot hold the fill; put ff.Cast(torch.float32) first")
    if dtype not in _EXACT:
        rounded = _convert(fill, "complex128", carried=dtype)
        limits = torch.finfo(torch_dtype(dtype))
        if not np.allclose(rounded, given, rtol=limits.eps, atol=limits.tiny, equal_nan=True):
            raise MisfitError(f"the fill is outside the range of {dtype}; put a Cast first")
    return fill


def _per_pixel(operand: Array, shape: Shape) -> Array:
    """Return the operand broadcast to the frame's shape, with at least two axes."""
    try:
        return np.atleast_2d(np.broadcast_to(operand, shape))
    except ValueError:
        raise MisfitError("its arrays must have the frame's shape") from None
