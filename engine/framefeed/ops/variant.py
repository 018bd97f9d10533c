"""What a stage and an executor exchange: a kernel's name, and a place for its operands."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from framefeed.base.dtypes import Array, Element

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
