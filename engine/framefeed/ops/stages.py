"""Kernel stages: what is done to a frame's bytes, in terms that both executors understand.

Each stage names a kernel variant, and lays out that kernel's parameters as a record.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from framefeed.base.dtypes import Array, Element, Shape, bits_of, size_of
from framefeed.jit.records import IMAGE, RANDOM, ROWS, STEP, TAP_LANES, TYPES, Records, filled

Place: TypeAlias = Callable[[Array], int]
"""Puts a copy of an array where kernels can read it, and returns its address there."""


class Variant(NamedTuple):
    """A kernel and the types that it is compiled for."""

    kernel: str
    source: Element
    work: str
    target: str

    def __str__(self) -> str:
        order = "_swapped" if self.source.swapped else ""
        return f"{self.kernel}_{self.source.name}{order}_{self.work}_{self.target}"


@dataclass(frozen=True)
class Rows:
    """Swap, cast and reorder rows of `width` output elements; pad with `fill`.

    A job's index map lists the source row of each output row, -1 giving zeros.
    """

    source: Element
    target: str
    width: int = 0
    """0 for a frame that is converted as it lies."""
    repeat: int = 1
    """Each source element is written this many times."""
    broadcast: bool = False
    """The source is a single row, written to every output row."""
    hessian: bool = False
    """The index map orders a 3N x 3N matrix along both axes; the job's `aux` is N."""
    shifted: bool = False
    """The job's `aux` is added to every value."""
    fill: int = 0
    count: int | None = None
    """Elements written per frame, where later stages change that number."""

    @property
    def variant(self) -> Variant:
        if self.source.name == self.target and self.fill >= 0:
            bits = bits_of(self.target)
            return Variant("rows", Element(bits, self.source.swapped), bits, bits)
        return Variant("rows", self.source, self.target, self.target)

    def params(self, place: Place) -> Records:
        return filled(
            ROWS,
            width=self.width,
            repeat=self.repeat,
            broadcast=self.broadcast,
            hessian=self.hessian,
            shifted=self.shifted,
            fill=self.fill,
            itemsize=size_of(self.target),
        )


@dataclass(frozen=True)
class Types:
    """Translate a frame's `aux` atom types, or with `tally` count them as `[N, N, per type...]`.

    A job's index map holds the number of stored types, then the translation of each. Type -1 is a
    virtual atom. Any other value outside the map fails the job.
    """

    source: Element
    tally: bool = False
    count: int | None = None
    target = "int32"

    @property
    def variant(self) -> Variant:
        return Variant("types", self.source, "float64", self.target)

    def params(self, place: Place) -> Records:
        return filled(TYPES, tally=self.tally)


@dataclass(frozen=True)
class Sum:
    """Add up a frame's `aux` rows in float64, in the order of the job's index map.

    Values are first rounded to `work`, the type that the per-atom label is delivered in.
    """

    source: Element
    work: str
    count: int | None = None
    target = "float64"

    @property
    def variant(self) -> Variant:
        return Variant("sums", self.source, self.work, self.target)

    def params(self, place: Place) -> Records:
        return np.zeros(1, np.int64)


@dataclass(frozen=True)
class Random:
    """Uniform values on [0, 1) from `key`, the position, and the job's `source`: a frame number."""

    key: int
    count: int | None = None
    target = "float32"

    @property
    def variant(self) -> Variant:
        return Variant("random", Element(self.target), self.target, self.target)

    def params(self, place: Place) -> Records:
        return filled(RANDOM, key=self.key)


class Step(NamedTuple):
    """`x * a + b` or `clamp(x, a, b)`. The operands are 0-d, or shaped like the stage's window."""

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

    def params(self, place: Place) -> Records:
        steps = np.zeros(len(self.steps), STEP)
        for number, (kind, a, b) in enumerate(self.steps):
            steps[number] = filled(STEP, kind=kind, per_pixel=a.ndim > 0, a=place(a), b=place(b))[0]
        image = filled(
            IMAGE,
            planes=math.prod(self.planes),
            plane_size=self.plane_size,
            origin=self.origin,
            steps=place(steps),
            step_count=len(steps),
        )
        image["step_y"], image["step_x"] = self.strides
        image["height"], image["width"] = self.window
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


Stage: TypeAlias = Rows | Types | Sum | Random | Image
Recipe: TypeAlias = tuple[Stage, ...]
