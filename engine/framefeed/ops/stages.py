"""Kernel stages: what is done to a frame's bytes, in terms that both executors understand.

Each stage names a kernel variant, and lays out that kernel's parameters as int64 values.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from framefeed.base.dtypes import COMPLEX, Array, Element, Shape, bits_of, size_of, to_numpy
from framefeed.jit.records import TAP_LANES

Place: TypeAlias = Callable[[Array], int]
"""Puts an array where kernels can read it, and returns its address there."""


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

    A job's table lists the source row of each output row, -1 giving zeros.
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
    """The table orders a 3N x 3N matrix along both axes; the job's AUX is N."""
    shifted: bool = False
    """The job's AUX is added to every value."""
    fill: int = 0
    count: int | None = None
    """Elements written per frame, where later stages change that number."""

    @property
    def variant(self) -> Variant:
        if self.source.name == self.target and self.fill >= 0:
            bits = bits_of(self.target)
            return Variant("rows", Element(bits, self.source.swapped), bits, bits)
        return Variant("rows", self.source, self.target, self.target)

    def params(self, place: Place) -> list[int]:
        return [self.width, self.repeat, self.broadcast, self.hessian, self.shifted, self.fill]


@dataclass(frozen=True)
class Types:
    """Translate a frame's AUX atom types, or with `tally` count them as `[N, N, per type...]`.

    A job's table holds the number of stored types, then the translation of each. Type -1 is a
    virtual atom. Any other value outside the table fails the job.
    """

    source: Element
    tally: bool = False
    count: int | None = None
    target = "int32"

    @property
    def variant(self) -> Variant:
        return Variant("types", self.source, "float64", self.target)

    def params(self, place: Place) -> list[int]:
        return [self.tally]


@dataclass(frozen=True)
class Sum:
    """Add up a frame's AUX rows in float64, in the order of the job's table.

    Values are first rounded to `work`, the type that the per-atom label is delivered in.
    """

    source: Element
    work: str
    count: int | None = None
    target = "float64"

    @property
    def variant(self) -> Variant:
        return Variant("sums", self.source, self.work, self.target)

    def params(self, place: Place) -> list[int]:
        return [0]


@dataclass(frozen=True)
class Random:
    """Uniform values on [0, 1) from `key`, the position, and the job's SOURCE: a frame number."""

    key: int
    count: int | None = None
    target = "float32"

    @property
    def variant(self) -> Variant:
        return Variant("random", Element(self.target), self.target, self.target)

    def params(self, place: Place) -> list[int]:
        return [self.key]


class Step(NamedTuple):
    """`x * a + b` or `clamp(x, a, b)`. The operands are 0-d, or shaped like the stage's window."""

    kind: int
    a: torch.Tensor
    b: torch.Tensor


@dataclass(frozen=True, eq=False)
class Image:
    """Read a strided window of each plane, apply `steps`, set it on a canvas, and resample that."""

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
    fill: torch.Tensor | None = None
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
        return int(np.prod((*self.planes, *self.out)))

    @property
    def variant(self) -> Variant:
        return Variant("image", self.source, self.work, self.target)

    def params(self, place: Place) -> list[int]:
        """The layout is in `tables`."""
        height, width = self.canvas
        fill = [0, 0, 0]
        if self.fill is not None:
            values = self.fill if self.fill.ndim else self.fill.expand(width)
            plane = height * width if values.ndim > 2 else 0
            fill = [place(to_numpy(values)), plane, width if values.ndim > 1 else 0]
        taps = [0] * 6
        if self.scale is not None:
            real = np.dtype(f"f{size_of(self.work) // (2 if self.work in COMPLEX else 1)}")
            taps = []
            for n, m, scale, gain in zip(
                self.canvas, self.out, self.scale, (self.gain, 1.0), strict=True
            ):
                index, weights = _taps(n, m, scale, real)
                taps += [place(index), place((weights * gain).astype(self.work)), int(m != n)]
        steps = [
            value
            for step in self.steps
            for value in (step.kind, *(place(to_numpy(x)) for x in step[1:]), step.a.ndim > 0)
        ]
        return [
            *(int(np.prod(self.planes)), self.plane_size, self.origin, *self.strides, *self.window),
            *(*self.corner, *self.canvas, *fill, *self.out, *taps, len(self.steps), *steps),
        ]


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
