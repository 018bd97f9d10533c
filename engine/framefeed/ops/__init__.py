"""Ops: fixed changes to each frame of a field, which kernels make while the frame is loaded.

The classes here only describe a change and check its arguments. `Dataset.transform` hands each op
to `append_op` in ops/folding.py, which adds it to the field's *recipe*: the kernel passes, called
*stages* (ops/stages.py), that turn stored bytes into values. Users' pickles name this module and
these fields, so neither may be renamed.

To add an op:

1. Describe it here, as a frozen dataclass that derives from `Op`.
2. Register its rule in ops/folding.py. The rule takes a recipe and a frame shape, and returns both
   as they are after the op. For an op that existing ones can express, this is all the code:

       @opaque
       @dataclass(frozen=True, repr=False)
       class Negate(Op):
           pass

       @append_op.register
       def _append_negate(op: Negate, recipe: Recipe, shape: Shape) -> Folded:
           return append_op(Scale(-1), recipe, shape)

   An op that picks pixels at regular steps needs no kernel either: see the rule for `Crop`.
3. Only new arithmetic touches the kernels. Give it a kind of `Step` beside `CLAMP` in
   jit/records.py, and enter that in `_C_CONSTANTS` there too. Write its rule like that for `Clip`;
   a step always has two operands, so pass zeros for any that it does not need.
   - For the CPU, write the step in devices/cpu/lines.py, and call it from image.py and bins.py.
   - For CUDA, add it to `apply` in devices/cuda/kernels/common.cuh.

   All three take a kind that they do not know for `AFFINE`. Both devices must do the same
   arithmetic in the same order: a test that takes the fixture `executor` runs on each.
4. To make it public, see docs/extending.md#making-it-public.
"""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from framefeed.base.descriptions import opaque
from framefeed.base.dtypes import FLOAT8, dtype_name, torch_dtype
from framefeed.base.errors import check_bool, check_int, require_unmasked
from framefeed.base.redaction import quoted


class Op:
    """The base of all ops. Each is a frozen dataclass, and has a rule in ops/folding.py."""

    def __repr__(self) -> str:
        arguments = []
        for name, value in vars(self).items():
            text = f"<array {value.shape}>" if isinstance(value, np.ndarray) else value
            arguments.append(f"{name}={text}")
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _set(self, name: str, value: object) -> None:
        """Replace a field of the frozen op with its checked form, during `__post_init__`."""
        object.__setattr__(self, name, value)


@opaque
@dataclass(frozen=True, repr=False)
class Cast(Op):
    """Convert the values to another type.

    A float becomes an integer by truncation: values out of range saturate, and NaN becomes 0.
    Complex values can only become complex ones. docs/ops.md#types has the rules for all ops.

    Args:
        dtype: A torch or NumPy type, or its name. It cannot be a float8 type.

    Example:
        >>> frames = ff.open_frames(np.array([[1.9, -5.0, 300.0]]))
        >>> frames.transform("frames", ff.Cast(torch.uint8))[0]["frames"].tolist()
        [1, 0, 255]
    """

    dtype: Any

    def __post_init__(self) -> None:
        name = dtype_name(self.dtype, "Cast's dtype")
        if name in FLOAT8:
            raise TypeError(f"Cast can convert from {name}, but not to it.")
        self._set("dtype", torch_dtype(name))


@opaque
@dataclass(frozen=True, repr=False)
class Orient(Op):
    """Flip or transpose the last two axes, in the order of the arguments.

    Args:
        flip_rows: Whether to reverse the order of the rows.
        flip_cols: Whether to reverse the order of the columns.
        transpose: Whether to exchange rows and columns, after any flips.

    Example:
        >>> frames = ff.open_frames(np.array([[[1, 2], [3, 4]]]))
        >>> frames.transform("frames", ff.Orient(flip_rows=True))[0]["frames"].tolist()
        [[3, 4], [1, 2]]
    """

    flip_rows: bool = False
    flip_cols: bool = False
    transpose: bool = False

    def __post_init__(self) -> None:
        for name in ("flip_rows", "flip_cols", "transpose"):
            self._set(name, check_bool(f"Orient's {name}", getattr(self, name)))


@opaque
@dataclass(frozen=True, repr=False)
class Crop(Op):
    """Keep `frame[..., top:bottom, left:right]`.

    Args:
        window: `(top, bottom, left, right)`, none of them negative. The window must lie inside the
            frame, and hold at least one pixel.

    Example:
        >>> frames = ff.open_frames(np.arange(9).reshape(1, 3, 3))
        >>> frames.transform("frames", ff.Crop((0, 2, 1, 3)))[0]["frames"].tolist()
        [[1, 2], [4, 5]]
    """

    window: tuple[int, int, int, int]

    def __post_init__(self) -> None:
        window = _check_sides("Crop's window", self.window)
        top, bottom, left, right = window
        if top >= bottom or left >= right:
            raise ValueError(
                f"Crop's window {window} is empty: it is (top, bottom, left, right), half-open."
            )
        self._set("window", window)


@opaque
@dataclass(frozen=True, repr=False, eq=False)
class Scale(Op):
    """Compute `x * gain + offset` for each value `x`.

    Integers become float32. A complex `gain` or `offset` makes the values complex.

    Args:
        gain: A number, or an array that broadcasts to the frame's shape.
        offset: A number, or an array that broadcasts to the frame's shape.

    Example:
        >>> frames = ff.open_frames(np.array([[2, 4]]))
        >>> frames.transform("frames", ff.Scale(0.5, 10))[0]["frames"].tolist()
        [11.0, 12.0]
    """

    gain: Any = 1.0
    offset: Any = 0.0

    def __post_init__(self) -> None:
        self._set("gain", _copy_operand("Scale's gain", self.gain))
        self._set("offset", _copy_operand("Scale's offset", self.offset))


@opaque
@dataclass(frozen=True, repr=False)
class Clip(Op):
    """Limit the values to a range.

    NaN stays NaN. Integers stay integers if the bounds are whole numbers, and otherwise become
    float32. Complex values are refused.

    Args:
        min: The least value, or None for no limit.
        max: The greatest value, or None for no limit.

    Example:
        >>> frames = ff.open_frames(np.array([[-3, 2, 9]]))
        >>> frames.transform("frames", ff.Clip(0, 5))[0]["frames"].tolist()
        [0, 2, 5]
    """

    min: float | None = None
    max: float | None = None

    def __post_init__(self) -> None:
        for name in ("min", "max"):
            if getattr(self, name) is not None:
                bound = _copy_operand(f"Clip's {name}", getattr(self, name))
                if not isinstance(bound, numbers.Real) or math.isnan(bound):
                    raise ValueError(f"Clip's {name} must be a real number, not {bound!r}.")
                self._set(name, bound)
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"Clip's min ({self.min}) is above its max ({self.max}).")


@opaque
@dataclass(frozen=True, repr=False, eq=False)
class Pad(Op):
    """Add margins to the last two axes.

    Args:
        margins: Their widths in pixels, as `(top, bottom, left, right)`.
        fill: A number, or a template of the padded shape into which the frame is set. The field's
            type must be able to hold it.

    Example:
        >>> frames = ff.open_frames(np.array([[[1, 2]]]))
        >>> frames.transform("frames", ff.Pad((1, 0, 0, 1), 9))[0]["frames"].tolist()
        [[9, 9, 9], [1, 2, 9]]
    """

    margins: tuple[int, int, int, int]
    fill: Any = 0

    def __post_init__(self) -> None:
        self._set("margins", _check_sides("Pad's margins", self.margins))
        self._set("fill", _copy_operand("Pad's fill", self.fill))


@opaque
@dataclass(frozen=True, repr=False)
class Resample(Op):
    """Resize the last two axes by torch's bilinear interpolation, without antialiasing.

    The new sides are rounded down. Integers become float32.

    Args:
        scale: One factor for both axes, or `(rows, columns)`.
        conserve_intensity: Whether to divide the values by the product of the two factors.

    Example:
        >>> frames = ff.open_frames(np.array([[[0, 4]]]))
        >>> frames.transform("frames", ff.Resample((1, 2)))[0]["frames"].tolist()
        [[0.0, 1.0, 3.0, 4.0]]
    """

    scale: Any
    conserve_intensity: bool = False

    def __post_init__(self) -> None:
        _check_flag_after_factor(self, "conserve_intensity")
        scale = np.asarray(_copy_operand("Resample's scale", self.scale))
        is_real = scale.dtype.kind != "c"
        if (
            not is_real
            or scale.shape not in ((), (2,))
            or not np.all(np.isfinite(scale) & (scale > 0))
        ):
            raise ValueError(
                f"Resample's scale must be one or two positive numbers, not {self.scale!r}."
            )
        self._set("scale", tuple(float(s) for s in np.broadcast_to(scale, 2)))


@opaque
@dataclass(frozen=True, repr=False)
class Bin(Op):
    """Sum windows of whole pixels along the last two axes, or take their mean.

    Rows and columns that do not fill a window are dropped. Sums of integers are int32 where every
    possible sum fits, else int64, else float64, and their means are float32. See
    docs/ops.md#binning.

    Args:
        factors: The pixels along each side of a window: one number, or `(rows, columns)`.
        mean: Whether to divide each sum by the number of pixels in a window.

    Example:
        >>> frames = ff.open_frames(np.arange(8, dtype="u2").reshape(1, 2, 4))
        >>> frames.transform("frames", ff.Bin(2))[0]["frames"].tolist()
        [[10, 18]]
    """

    factors: Any
    mean: bool = False

    def __post_init__(self) -> None:
        if np.shape(self.factors) not in ((), (2,)):
            raise ValueError(
                f"Bin's factors must be one number or (rows, columns), not {quoted(self.factors)}."
            )
        _check_flag_after_factor(self, "mean")
        pair = self.factors if np.ndim(self.factors) else [self.factors] * 2
        self._set("factors", tuple(check_int("Each of Bin's factors", n, 1) for n in pair))


@opaque
@dataclass(frozen=True, repr=False, eq=False)
class Mask(Op):
    """Set bad pixels to one number, whatever they held.

    See docs/ops.md#masking.

    Args:
        bad: An array of the frame's shape, or that of its last two axes. It is true, or not zero,
            at each bad pixel.
        fill: The number, which the field's type must be able to hold.

    Example:
        >>> frames = ff.open_frames(np.array([[[5, 65535, 7]]]))
        >>> frames.transform("frames", ff.Mask([[0, 1, 0]]))[0]["frames"].tolist()
        [[5, 0, 7]]
    """

    bad: Any
    fill: Any = 0

    def __post_init__(self) -> None:
        bad = _copy_operand("Mask's bad", self.bad)
        fill = _copy_operand("Mask's fill", self.fill)
        if not np.ndim(bad):
            raise ValueError(f"Mask's bad must be an array with a value for each pixel, not {bad}.")
        if np.ndim(fill):
            raise ValueError(f"Mask's fill must be one number, not an array of shape {fill.shape}.")
        self._set("bad", _copy_operand("Mask's bad", bad != 0))
        self._set("fill", fill)


def _check_flag_after_factor(op: Op, name: str) -> None:
    """Refuse a flag that is no bool. That includes 1, which may be meant as a second factor."""
    value, kind = getattr(op, name), type(op).__name__
    if not isinstance(value, bool | np.bool_):
        raise TypeError(
            f"{kind}'s {name} must be True or False, not {quoted(value)}. Two factors are given "
            f"together, as in ff.{kind}((2, 4))."
        )


def _check_sides(name: str, value: Any) -> tuple[int, ...]:
    """Return the argument `name` as four whole numbers, none of them negative."""
    if np.shape(value) != (4,):
        raise ValueError(f"{name} must be (top, bottom, left, right), not {quoted(value)}.")
    return tuple(check_int(f"Each of {name}", side, 0) for side in value)


def _copy_operand(name: str, value: Any) -> Any:
    """Return a Python number, or a read-only copy of an array, so later edits change nothing."""
    if isinstance(value, torch.Tensor):
        if value.is_floating_point() and value.itemsize < 4:
            value = value.float()  # NumPy has no bfloat16 or float8.
        value = value.numpy(force=True)
    require_unmasked(name, value)
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{name} must be a number or a numeric array, not {quoted(value)}.")
    if array.ndim == 0:
        return array.item()
    array = array.astype(array.dtype.newbyteorder("="), order="C")
    array.flags.writeable = False
    return array
