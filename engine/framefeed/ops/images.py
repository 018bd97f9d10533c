"""The stages that work on the last two axes of a frame."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import INTEGERS, Array, Element, Shape
from framefeed.jit.records import BINS, IMAGE, MASK, STEP, TAP_LANES, Record, Records, filled
from framefeed.ops.variant import Place, Variant


class Step(NamedTuple):
    """`x * a + b`, `clamp(x, a, b)`, or as a mask `b if a else x`.

    The operands are 0-d, or shaped like the planes of the window. A mask's `a` is bool.
    """

    kind: int
    a: Array
    b: Array


@dataclass(frozen=True, eq=False)
class Image:
    """Read a strided window of each plane, apply `steps`, set it on a canvas, and resample that.

    Operands are NumPy arrays in the carrier of `work`: torch moves a tensor's memory to send it.
    """

    source: Element
    work: str
    target: str
    planes: Shape
    plane_size: int
    origin: int
    strides: tuple[int, int]
    window: tuple[int, int]
    corner: tuple[int, int]
    canvas: tuple[int, int]
    steps: tuple[Step, ...] = ()
    fill: Array | None = None
    """0-d, one plane of the canvas or all of them."""
    scale: tuple[float, float] | None = None
    gain: float = 1.0
    """Multiplies the resampled values."""

    @classmethod
    def whole(cls, source: Element, work: str, shape: Shape) -> "Image":
        """Frames of this shape as they lie, converted to `work`."""
        height, width = (1, 1, *shape)[-2:]
        return cls(
            source,
            work,
            target=work,
            planes=shape[:-2],
            plane_size=height * width,
            origin=0,
            strides=(width, 1),
            window=(height, width),
            corner=(0, 0),
            canvas=(height, width),
        )

    @property
    def out(self) -> tuple[int, int]:
        scale = self.scale or (1, 1)
        return int(self.canvas[0] * scale[0]), int(self.canvas[1] * scale[1])

    @property
    def count(self) -> int:
        return math.prod((*self.planes, *self.out))

    @property
    def variant(self) -> Variant:
        return Variant("image", self.source, self.work, self.target)

    @property
    def masks(self) -> bool:
        return any(step.kind == MASK for step in self.steps)

    def params(self, place: Place) -> Records:
        image = _reading(IMAGE, self, place)
        image["height"] = self.window[0]
        image["top"], image["left"] = self.corner
        image["canvas_height"], image["canvas_width"] = height, width = self.canvas
        image["out_height"], image["out_width"] = self.out
        if self.fill is not None:
            image["fill"] = place(self.fill if self.fill.ndim else self.fill.repeat(width))
            image["fill_plane"] = height * width if self.fill.ndim > 2 else 0
            image["fill_row"] = width if self.fill.ndim > 1 else 0
        axes = zip("yx", self.canvas, self.out, self.scale or (), (self.gain, 1.0), strict=False)
        for axis, length, outputs, scale, gain in axes:
            index, weights = _taps(length, outputs, scale, np.finfo(self.work).dtype)
            image[f"{axis}_index"], image[f"{axis}_next"] = place(index), outputs != length
            image[f"{axis}_weights"] = place((weights * gain).astype(self.work))
        return image


@dataclass(frozen=True, eq=False)
class Bins:
    """Add up windows of `factors` pixels of `image`, which has no canvas and no leftover pixels.

    Sums are made in the image's `work`: down each column of a window, then from left to right. The
    mean and the `later` steps are computed in `real`.
    """

    image: Image
    factors: tuple[int, int]
    mean: bool
    target: str
    later: tuple[Step, ...] = ()

    @property
    def source(self) -> Element:
        return self.image.source

    @property
    def real(self) -> str:
        return real_type(self.image.work)

    @property
    def computed(self) -> str:
        """The type of the values before they are converted to `target`."""
        return self.real if self.mean or self.later else self.image.work

    @property
    def out(self) -> tuple[int, int]:
        return self.image.window[0] // self.factors[0], self.image.window[1] // self.factors[1]

    @property
    def count(self) -> int:
        return math.prod((*self.image.planes, *self.out))

    @property
    def variant(self) -> Variant:
        return Variant("bins", self.source, self.image.work, self.target)

    def params(self, place: Place) -> Records:
        bins = _reading(BINS, self.image, place)
        bins["down"], bins["across"] = self.factors
        bins["out_height"], bins["out_width"] = self.out
        bins["mean"] = self.mean
        bins["later"], bins["later_count"] = _placed(self.later, place), len(self.later)
        return bins


def real_type(work: str) -> str:
    """The type in which sums of `work` are divided and scaled."""
    return "float32" if work in INTEGERS else work


def _reading(record: Record, image: Image, place: Place) -> Records:
    """A record that says where the image's window is and what its steps are."""
    return filled(
        record,
        planes=math.prod(image.planes),
        plane_size=image.plane_size,
        origin=image.origin,
        step_y=image.strides[0],
        step_x=image.strides[1],
        width=image.window[1],
        steps=_placed(image.steps, place),
        step_count=len(image.steps),
    )


def _placed(steps: tuple[Step, ...], place: Place) -> int:
    records = np.zeros(len(steps), STEP)
    for number, (kind, a, b) in enumerate(steps):
        records[number] = filled(STEP, kind=kind, per_pixel=a.ndim > 0, a=place(a), b=place(b))[0]
    return place(records)


def _taps(
    length: int, outputs: int, scale: float, real: np.dtype[np.floating]
) -> tuple[Array, Array]:
    """For each output along an axis: its lower source index, and the weights of that and the next.

    Positions are rounded once, to the data's precision, as torch rounds them. An axis that keeps
    its length is copied.
    """
    j = np.minimum(np.arange(-(-outputs // TAP_LANES) * TAP_LANES), outputs - 1)
    position = j if outputs == length else float(real.type(1 / scale)) * (j + 0.5) - 0.5
    position = np.maximum(position, 0).astype(real)
    index = np.minimum(position.astype(np.int32), length - 1)
    upper = np.clip(position - index.astype(real), 0, 1)
    return index, np.stack([1 - upper, upper]).astype(np.float64)
