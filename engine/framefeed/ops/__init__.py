"""Transforms, as frozen descriptions. `fuse` turns a chain of them into kernel stages."""

import math
import numbers
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

import numpy as np
import torch

from framefeed.base.dtypes import FLOAT8, name_of, torch_dtype
from framefeed.base.errors import whole_number


class _Op:
    def __repr__(self) -> str:
        values = {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]
        parts = (
            f"{name}=<array {value.shape}>" if isinstance(value, np.ndarray) else f"{name}={value}"
            for name, value in values.items()
        )
        return f"{type(self).__name__}({', '.join(parts)})"

    def _settle(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


@dataclass(frozen=True, repr=False)
class Cast(_Op):
    """Convert to `dtype`. Floats become integers by truncation, saturating, with NaN as 0."""

    dtype: Any

    def __post_init__(self) -> None:
        name = name_of(self.dtype, "Cast's dtype")
        if name in FLOAT8:
            raise TypeError(f"Cast can convert from {name}, but not to it.")
        self._settle("dtype", torch_dtype(name))


@dataclass(frozen=True, repr=False)
class Orient(_Op):
    """Reverse the order of the rows, then of the columns, then transpose."""

    flip_rows: bool = False
    flip_cols: bool = False
    transpose: bool = False


@dataclass(frozen=True, repr=False)
class Crop(_Op):
    """Keep the half-open `window` `(top, bottom, left, right)` of the last two axes."""

    window: tuple[int, int, int, int]

    def __post_init__(self) -> None:
        top, bottom, left, right = window = _sides("Crop's window", self.window)
        if top >= bottom or left >= right:
            raise ValueError(
                f"Crop's window {window} is empty: it is (top, bottom, left, right), half-open."
            )
        self._settle("window", window)


@dataclass(frozen=True, repr=False, eq=False)
class Scale(_Op):
    """`x * gain + offset`; each is a number or an array of the frame's shape."""

    gain: Any = 1.0
    offset: Any = 0.0

    def __post_init__(self) -> None:
        self._settle("gain", _operand("Scale's gain", self.gain))
        self._settle("offset", _operand("Scale's offset", self.offset))


@dataclass(frozen=True, repr=False)
class Clip(_Op):
    """Limit values to `[min, max]`; NaN stays. Integers stay integers under whole-number bounds."""

    min: float | None = None
    max: float | None = None

    def __post_init__(self) -> None:
        for name in ("min", "max"):
            if getattr(self, name) is not None:
                bound = _operand(f"Clip's {name}", getattr(self, name))
                if not isinstance(bound, numbers.Real) or math.isnan(bound):
                    raise ValueError(f"Clip's {name} must be a real number, not {bound!r}.")
                self._settle(name, bound)
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"Clip's min ({self.min}) is above its max ({self.max}).")


@dataclass(frozen=True, repr=False, eq=False)
class Pad(_Op):
    """Add `margins` `(top, bottom, left, right)` to the last two axes.

    `fill` is a number, or a template of the padded shape whose window the frame overwrites.
    """

    margins: tuple[int, int, int, int]
    fill: Any = 0

    def __post_init__(self) -> None:
        self._settle("margins", _sides("Pad's margins", self.margins))
        self._settle("fill", _operand("Pad's fill", self.fill))


@dataclass(frozen=True, repr=False)
class Resample(_Op):
    """torch's bilinear interpolation of the last two axes, by one factor or `(rows, columns)`.

    `conserve_intensity` divides by the product of the factors.
    """

    scale: Any
    conserve_intensity: bool = False

    def __post_init__(self) -> None:
        scale = np.asarray(_operand("Resample's scale", self.scale))
        real = scale.dtype.kind != "c" and scale.shape in ((), (2,))
        if not real or not np.all(np.isfinite(scale) & (scale > 0)):
            raise ValueError(
                f"Resample's scale must be one or two positive numbers, not {self.scale!r}."
            )
        self._settle("scale", tuple(float(s) for s in np.broadcast_to(scale, 2)))


@dataclass(frozen=True, repr=False)
class Bin(_Op):
    """Sum windows of `factors` pixels, one number or `(rows, columns)`, or take their `mean`.

    Leftover rows and columns are dropped. Sums of integers are int32 where every possible sum fits,
    else int64, else float64. Their means are float32.
    """

    factors: Any
    mean: bool = False

    def __post_init__(self) -> None:
        if np.shape(self.factors) not in ((), (2,)):
            raise ValueError(
                f"Bin's factors must be one number or (rows, columns), not {self.factors!r}."
            )
        if not isinstance(self.mean, bool | np.bool_):
            raise TypeError(
                f"Bin's mean must be True or False, not {self.mean!r}. Two factors are given "
                "together, as in ff.Bin((2, 4))."
            )
        pair = self.factors if np.ndim(self.factors) else [self.factors] * 2
        self._settle("factors", tuple(whole_number("Each of Bin's factors", n, 1) for n in pair))


@dataclass(frozen=True, repr=False, eq=False)
class Mask(_Op):
    """Set the pixels where `bad` is true, or not zero, to the number `fill`, whatever they held.

    `bad` has the frame's shape, or that of its last two axes.
    """

    bad: Any
    fill: Any = 0

    def __post_init__(self) -> None:
        bad, fill = _operand("Mask's bad", self.bad), _operand("Mask's fill", self.fill)
        if not np.ndim(bad):
            raise ValueError(f"Mask's bad must be an array with a value for each pixel, not {bad}.")
        if np.ndim(fill):
            raise ValueError(f"Mask's fill must be one number, not an array of shape {fill.shape}.")
        self._settle("bad", _operand("Mask's bad", bad != 0))
        self._settle("fill", fill)


Op: TypeAlias = Cast | Orient | Crop | Scale | Clip | Pad | Resample | Bin | Mask


def _sides(name: str, value: Any) -> tuple[int, ...]:
    if np.shape(value) != (4,):
        raise ValueError(f"{name} must be (top, bottom, left, right), not {value!r}.")
    return tuple(whole_number(f"Each of {name}", side, 0) for side in value)


def _operand(name: str, value: Any) -> Any:
    """A Python number, or a read-only copy of an array, so that later edits change nothing."""
    if isinstance(value, torch.Tensor):
        narrow = value.is_floating_point() and value.itemsize < 4
        value = (value.float() if narrow else value).numpy(force=True)
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{name} must be a number or a numeric array, not {value!r}.")
    if array.ndim == 0:
        return array.item()
    array = array.astype(array.dtype.newbyteorder("="), order="C")
    array.flags.writeable = False
    return array
