"""Kernel stages: what is done to a frame's bytes, in terms that both executors understand.

Each stage names a kernel variant, and lays out that kernel's parameters as a record.
"""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from framefeed.base.dtypes import Element, bits_of, size_of
from framefeed.jit.records import RANDOM, ROWS, TYPES, Records, filled
from framefeed.ops.images import Bins, Image
from framefeed.ops.variant import Place, Variant

__all__ = ["Bins", "Image", "Random", "Recipe", "Rows", "Stage", "Sum", "Types", "Variant"]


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


Stage: TypeAlias = Rows | Types | Sum | Random | Image | Bins
Recipe: TypeAlias = tuple[Stage, ...]
