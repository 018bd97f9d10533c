"""Kernel stages: what is done to a frame's bytes, in terms that both executors understand.

A *stage* is one pass of one kernel over a frame, and a *recipe* is the stages of a field, in order.
A stage holds what is the same for all its frames. What differs between them is in each frame's
*job* (`JOB` in jit/records.py): two pointers, the counts, an index map and the number `aux`.

Types are named as in torch. A kernel reads its `source` type, computes in its `work` type, and
writes its `target` type. A stage that has an `unpacked` type turns each stored number into a value
of that type as it reads it, by the `PACKING` record of the frame's job.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from framefeed.base.dtypes import INTEGERS, Array, Element, Shape, bit_exact_type, element_size
from framefeed.formats.packing import Packing
from framefeed.jit.records import (
    BINS,
    IMAGE,
    MASK,
    PACKING,
    RANDOM,
    ROWS,
    STEP,
    TAP_LANES,
    TYPES,
    Record,
    Records,
    make_record,
)

Upload: TypeAlias = Callable[[Array], int]
"""Puts a copy of an array where kernels can read it, and returns its address there.

The executor that provides this function owns the copy.
"""


class Variant(NamedTuple):
    """A kernel and the types that it is compiled for."""

    kernel: str
    source: Element
    work: str
    target: str
    unpacked: str | None = None

    def __str__(self) -> str:
        order = "_swapped" if self.source.swapped else ""
        unpacked = f"_unpacked_{self.unpacked}" if self.unpacked else ""
        return f"{self.kernel}_{self.source.name}{order}{unpacked}_{self.work}_{self.target}"


@dataclass(frozen=True)
class Rows:
    """A stage that converts a frame's values, and may reorder, repeat and pad them.

    A job's index map, if it has one, lists the source row of each output row; -1 gives zeros.
    """

    source: Element
    target: str
    width: int = 0
    """The output elements in a row, or 0 for a frame that is converted in its stored order."""
    repeat: int = 1
    """Each source element is written this many times."""
    broadcast: bool = False
    """Whether the source is a single row, which is written to every output row."""
    hessian: bool = False
    """Whether the index map orders a 3N x 3N matrix along both axes. The job's `aux` is N."""
    shifted: bool = False
    """Whether the job's `aux` is added to every value."""
    fill: int = 0
    """The value that pads a frame to the longest of its batch."""
    count: int | None = None
    """The elements written for each frame; None for as many as the finished frame has."""
    unpacked: str | None = None
    """The type that stored numbers are unpacked to, if they are. Its rows then stay in order."""

    @property
    def read_type(self) -> str:
        """The type of the values before they are converted to `target`."""
        return self.unpacked or self.source.name

    @property
    def only_converts(self) -> bool:
        """Whether it writes each value of a frame once, in its stored order, and nothing else."""
        return self == Rows(self.source, self.target, unpacked=self.unpacked)

    @property
    def variant(self) -> Variant:
        """The kernel to run. Types of one size share one, if they are only copied."""
        if self.source.name == self.target and self.fill >= 0 and not self.unpacked:
            bits = bit_exact_type(self.target)
            return Variant("rows", Element(bits, self.source.swapped), bits, bits)
        return Variant("rows", self.source, self.target, self.target, self.unpacked)

    def params(self, upload: Upload) -> Records:
        """Return the kernel's parameters, as a `ROWS` record."""
        return make_record(
            ROWS,
            width=self.width,
            repeat=self.repeat,
            broadcast=self.broadcast,
            hessian=self.hessian,
            shifted=self.shifted,
            fill=self.fill,
            itemsize=element_size(self.target),
        )


@dataclass(frozen=True)
class Types:
    """A stage that translates the types of a frame's atoms, of which the job's `aux` says how many.

    A job's index map holds the number of stored types, then the translation of each. Type -1 is a
    virtual atom. Any other value outside the map fails the job.
    """

    source: Element
    tally: bool = False
    """Whether to write the counts `[atoms, atoms, atoms of type 0, ...]` in place of the types."""
    count: int | None = None
    """As for `Rows`."""
    target = "int32"

    @property
    def variant(self) -> Variant:
        """The kernel to run."""
        return Variant("types", self.source, "float64", self.target)

    def params(self, upload: Upload) -> Records:
        """Return the kernel's parameters, as a `TYPES` record."""
        return make_record(TYPES, tally=self.tally)


@dataclass(frozen=True)
class Sum:
    """A stage that adds up a frame's `aux` rows in float64, in the order of the job's index map.

    Values are first rounded to `work`, the type that the per-atom label is delivered in.
    """

    source: Element
    work: str
    count: int | None = None
    """As for `Rows`."""
    target = "float64"

    @property
    def variant(self) -> Variant:
        """The kernel to run."""
        return Variant("sums", self.source, self.work, self.target)

    def params(self, upload: Upload) -> Records:
        """Return a placeholder, since this kernel has no parameters."""
        return np.zeros(1, np.int64)


@dataclass(frozen=True)
class Random:
    """A stage that makes uniform values on [0, 1), and reads nothing.

    A value depends on `key`, its position, and the job's `source`, which here is a frame number.
    """

    key: int
    count: int | None = None
    """As for `Rows`."""
    target = "float32"

    @property
    def variant(self) -> Variant:
        """The kernel to run."""
        return Variant("random", Element(self.target), self.target, self.target)

    def params(self, upload: Upload) -> Records:
        """Return the kernel's parameters, as a `RANDOM` record."""
        return make_record(RANDOM, key=self.key)


@dataclass(frozen=True)
class BoxCopy:
    """A stage that gathers a box of `count` values from an array on the device, bit for bit.

    A job's `source` is the box's first row, and its index map is the `PATTERN` of the others.
    """

    target: str
    count: int

    @property
    def source(self) -> Element:
        """The type that is read. Any other byte order is left to the next stage."""
        return Element(self.target)

    @property
    def variant(self) -> Variant:
        """The kernel to run. Types of one size share one."""
        bits = bit_exact_type(self.target)
        return Variant("box_copy", Element(bits), bits, bits)

    def params(self, upload: Upload) -> Records:
        """Return the size of a value."""
        return np.array([element_size(self.target)])


class Step(NamedTuple):
    """One change that an `Image` or a `Bins` stage makes to each value `x`.

    - `AFFINE` gives `x * a + b`.
    - `CLAMP` limits `x` to the range from `a` to `b`.
    - `MASK` gives `b` where the bool `a` is true, and `x` elsewhere.

    An operand is 0-d, or has a value for each pixel of the window in every plane.
    """

    kind: int
    a: Array
    b: Array


@dataclass(frozen=True, eq=False)
class Image:
    """A stage that works on each *plane* of a frame, which is its last two axes.

    It reads a strided *window* of the plane, applies `steps`, sets the result on a *canvas* that
    may be larger, and resamples that. Pairs are `(rows, columns)`.

    Operands are NumPy arrays in the carrier of `work`. They are not tensors, because torch moves a
    tensor's memory to send it to another process.
    """

    source: Element
    work: str
    target: str
    planes: Shape
    """The frame's axes before the last two."""
    plane_size: int
    """The elements in one plane of the source."""
    origin: int
    """The element of a source plane that is the window's first."""
    strides: tuple[int, int]
    """The source elements from one row or column of the window to the next. A flip negates one."""
    window: tuple[int, int]
    corner: tuple[int, int]
    """Where the window starts on the canvas."""
    canvas: tuple[int, int]
    steps: tuple[Step, ...] = ()
    fill: Array | None = None
    """What the canvas holds: 0-d, one plane of it or all of them. None if nothing is padded."""
    scale: tuple[float, float] | None = None
    """The factors by which the canvas is resampled, if it is."""
    gain: float = 1.0
    """Multiplies the resampled values."""
    unpacked: str | None = None
    """The type that stored numbers are unpacked to, if they are."""

    @classmethod
    def whole(
        cls, source: Element, work: str, shape: Shape, unpacked: str | None = None
    ) -> "Image":
        """Return a stage that only converts frames to `work`. Under two axes, a frame is a row."""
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
            unpacked=unpacked,
        )

    @property
    def read_type(self) -> str:
        """The type of the values before they are converted to `work`."""
        return self.unpacked or self.source.name

    @property
    def out_shape(self) -> tuple[int, int]:
        """The shape of each plane that is written."""
        scale = self.scale or (1, 1)
        return int(self.canvas[0] * scale[0]), int(self.canvas[1] * scale[1])

    @property
    def count(self) -> int:
        """The elements written for each frame."""
        return math.prod((*self.planes, *self.out_shape))

    @property
    def variant(self) -> Variant:
        """The kernel to run."""
        return Variant("image", self.source, self.work, self.target, self.unpacked)

    @property
    def masks(self) -> bool:
        """Whether any of the steps is a mask."""
        return any(step.kind == MASK for step in self.steps)

    def params(self, upload: Upload) -> Records:
        """Upload the operands, and return the kernel's parameters as an `IMAGE` record."""
        record = _window_record(IMAGE, self, upload)
        height, width = self.canvas
        record["height"] = self.window[0]
        record["top"], record["left"] = self.corner
        record["canvas_height"], record["canvas_width"] = self.canvas
        record["out_height"], record["out_width"] = self.out_shape
        if self.fill is not None:
            record["fill"] = upload(self.fill if self.fill.ndim else self.fill.repeat(width))
            record["fill_plane"] = height * width if self.fill.ndim > 2 else 0
            record["fill_row"] = width if self.fill.ndim > 1 else 0
        if self.scale is not None:
            precision = np.finfo(self.work).dtype
            for axis, name in enumerate("yx"):
                length, outputs = self.canvas[axis], self.out_shape[axis]
                index, weights = _bilinear_taps(length, outputs, self.scale[axis], precision)
                gain = self.gain if axis == 0 else 1.0  # One axis's weights apply it for both.
                record[f"{name}_index"] = upload(index)
                record[f"{name}_next"] = 0 if outputs == length else 1
                record[f"{name}_weights"] = upload((weights * gain).astype(self.work))
        return record


@dataclass(frozen=True, eq=False)
class Bins:
    """A stage that adds up bins of `factors` pixels, in the same pass as it reads `image`.

    That image is not padded or resampled, and its window holds whole bins. Sums are made in its
    `work` type: down each column of a bin, then from left to right.
    """

    image: Image
    factors: tuple[int, int]
    mean: bool
    target: str
    later: tuple[Step, ...] = ()
    """The steps that are applied to the sums or means."""

    @property
    def source(self) -> Element:
        """The type that is read."""
        return self.image.source

    @property
    def real(self) -> str:
        """The type in which the mean and the `later` steps are computed."""
        return real_type(self.image.work)

    @property
    def result_type(self) -> str:
        """The type of the values before they are converted to `target`."""
        return self.real if self.mean or self.later else self.image.work

    @property
    def out_shape(self) -> tuple[int, int]:
        """The shape of each plane that is written."""
        return self.image.window[0] // self.factors[0], self.image.window[1] // self.factors[1]

    @property
    def count(self) -> int:
        """The elements written for each frame."""
        return math.prod((*self.image.planes, *self.out_shape))

    @property
    def variant(self) -> Variant:
        """The kernel to run."""
        return Variant("bins", self.source, self.image.work, self.target, self.image.unpacked)

    def params(self, upload: Upload) -> Records:
        """Upload the operands, and return the kernel's parameters as a `BINS` record."""
        record = _window_record(BINS, self.image, upload)
        record["down"], record["across"] = self.factors
        record["out_height"], record["out_width"] = self.out_shape
        record["mean"] = self.mean
        record["later"] = _upload_steps(self.later, upload)
        record["later_count"] = len(self.later)
        return record


Stage: TypeAlias = Rows | Types | Sum | Random | BoxCopy | Image | Bins
"""Each has a `target` type, a `count` of the elements that it writes, a `variant` and `params`."""
Recipe: TypeAlias = tuple[Stage, ...]


def real_type(work: str) -> str:
    """Return the type in which sums of the type `work` are divided and scaled."""
    return "float32" if work in INTEGERS else work


def compared_type(stored: str) -> str:
    """Return the type in which stored numbers are compared with the missing ones, exactly."""
    return "float32" if stored == "float16" else stored


def packing_table(packing: Packing) -> Array:
    """Return the bytes of a `PACKING` record, and of the missing numbers that follow it."""
    factors = packing.scale, packing.offset
    with np.errstate(over="ignore"):  # Factors that float32 cannot hold are used as float64.
        record = np.array([(*factors, *factors, len(packing.missing))], PACKING)
    missing = np.array(packing.missing, compared_type(packing.stored))
    return np.concatenate([record.view(np.uint8), missing.view(np.uint8)])


def _window_record(record: Record, image: Image, upload: Upload) -> Records:
    """Return a record with the members that `IMAGE` and `BINS` share: the window and the steps."""
    return make_record(
        record,
        planes=math.prod(image.planes),
        plane_size=image.plane_size,
        origin=image.origin,
        step_y=image.strides[0],
        step_x=image.strides[1],
        width=image.window[1],
        steps=_upload_steps(image.steps, upload),
        step_count=len(image.steps),
    )


def _upload_steps(steps: tuple[Step, ...], upload: Upload) -> int:
    """Upload the steps with their operands, and return the address of their `STEP` records."""
    records = np.zeros(len(steps), STEP)
    for number, (kind, a, b) in enumerate(steps):
        step = make_record(STEP, kind=kind, per_pixel=a.ndim > 0, a=upload(a), b=upload(b))
        records[number] = step[0]
    return upload(records)


def _bilinear_taps(
    length: int, outputs: int, scale: float, precision: np.dtype[np.floating]
) -> tuple[Array, Array]:
    """Return each output's lower source index along an axis, and the weights of that and the next.

    Positions are rounded once, to the data's precision, as torch rounds them. An axis that keeps
    its length is copied. The last output is repeated up to a multiple of `TAP_LANES`.
    """
    padded = -(-outputs // TAP_LANES) * TAP_LANES
    output = np.minimum(np.arange(padded), outputs - 1)
    step = float(precision.type(1 / scale))
    position = output if outputs == length else step * (output + 0.5) - 0.5
    position = np.maximum(position, 0).astype(precision)
    index = np.minimum(position.astype(np.int32), length - 1)
    upper = np.clip(position - index.astype(precision), 0, 1)
    return index, np.stack([1 - upper, upper]).astype(np.float64)
