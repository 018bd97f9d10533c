"""Making the tensors of a padded batch: each is a *blank*, all spare, under its real rows.

torch does that on any device. On the CPU its calls would take longer than the neighbour search, and
each would give up the GIL. So there the blanks are made once, and one compiled call copies all.
"""

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import torch

from framefeed.base.dtypes import Array, Ints, Shape
from framefeed.base.locks import cached_property
from framefeed.jit.compiling import compiled, compiled_brief
from framefeed.jit.intrinsics import copy_bytes
from framefeed.jit.records import ALIGNMENT

_IN_NUMPY = {torch.bool, torch.int32, torch.int64, torch.float32, torch.float64}


class Spare(Enum):
    """How a number fills the spare rows of a tensor."""

    ALL = auto()
    """It is every value."""
    FIRST = auto()
    """It is the first of three, beside zeros."""
    DIAGONAL = auto()
    """It is the diagonal of each nine."""
    STEP = auto()
    """It is the step from each value to the next."""
    LARGEST = auto()
    """The largest real value takes its place, if there is one."""


class Form(NamedTuple):
    """What a tensor is padded to.

    Attributes:
        shape: Once it is padded.
        dtype: Its type.
        spare: How `number` fills its spare rows.
        number: See `spare`.
        axis: The one that is padded: 0, or 1 for the two rows of `edge_index`.
    """

    shape: Shape
    dtype: torch.dtype
    spare: Spare = Spare.ALL
    number: float = 0
    axis: int = 0

    def blank(self, device: torch.device | str) -> torch.Tensor:
        """Return a tensor in which all is spare."""
        if self.spare is Spare.STEP:
            return self.number * torch.arange(self.shape[0], dtype=self.dtype, device=device)
        if self.spare in (Spare.ALL, Spare.LARGEST):
            return torch.full(self.shape, self.number, dtype=self.dtype, device=device)
        blank = torch.zeros(self.shape, dtype=self.dtype, device=device)
        blank.view(-1, 3 if self.spare is Spare.FIRST else 9)[:, ::4] = self.number
        return blank


class _HostBlanks(NamedTuple):
    """The blanks of some forms, end to end.

    Attributes:
        content: Their bytes. Its memory goes on with enough true flags for any mask.
        table: For each, its first byte, its bytes, and the runs of rows that those are cut into.
        views: For each, the shape, type and first byte of its array.
        flags_address: Where the true flags are.
    """

    content: Array
    table: Ints
    views: list[tuple[Shape, np.dtype[np.generic], int]]
    flags_address: int


class Padder:
    """Pads tensors to some forms, and makes masks. Thread-safe.

    Args:
        forms: One for each tensor.
        mask_lengths: The length of each mask.
    """

    def __init__(self, forms: Sequence[Form], mask_lengths: Sequence[int]) -> None:
        self._forms = [*forms, *(Form((length,), torch.bool) for length in mask_lengths)]
        self._most_flags = max(mask_lengths)
        self._fits_numpy = all(form.dtype in _IN_NUMPY for form in forms)
        self._repeating = [at for at, form in enumerate(forms) if form.spare is Spare.LARGEST]

    def __call__(self, tensors: list[torch.Tensor], counts: Sequence[int]) -> list[torch.Tensor]:
        """Return the padded tensors, and then the masks, which are true in their first `counts`.

        Each tensor must have its form's type and shape, but for a padded axis that is no longer.
        """
        if self._fits_numpy and all(each.is_cpu and not each.requires_grad for each in tensors):
            return self._on_host([tensor.contiguous() for tensor in tensors], counts)
        results = []
        for form, tensor in zip(self._forms, tensors, strict=False):
            result, real = form.blank(tensor.device), tensor.shape[form.axis]
            if form.spare is Spare.LARGEST and real:
                result[:] = tensor.max()
            result.narrow(form.axis, 0, real).copy_(tensor)
            results.append(result)
        for form, count in zip(self._forms[len(tensors) :], counts, strict=True):
            results.append(torch.arange(form.shape[0], device=tensors[0].device) < count)
        return results

    @cached_property
    def _blanks(self) -> _HostBlanks:
        """The blanks on the host."""
        blanks = [form.blank("cpu").numpy() for form in self._forms]
        sizes = [math.ceil(blank.nbytes / ALIGNMENT) * ALIGNMENT for blank in blanks]
        starts = np.cumsum([0, *sizes]).tolist()
        content = np.ones(starts[-1] + self._most_flags, np.uint8)
        table, views = [], []
        for form, blank, start in zip(self._forms, blanks, starts, strict=False):
            content[start : start + blank.nbytes] = blank.ravel().view(np.uint8)
            table.append((start, blank.nbytes, math.prod(form.shape[: form.axis])))
            views.append((form.shape, blank.dtype, start))
        flags_address = content.ctypes.data + starts[-1]
        return _HostBlanks(content[: starts[-1]], np.array(table), views, flags_address)

    def _on_host(self, tensors: list[torch.Tensor], counts: Sequence[int]) -> list[torch.Tensor]:
        """Do as `__call__` with contiguous tensors, whose results share one allocation."""
        content, table, views, flags_address = self._blanks
        addresses = [*map(torch.Tensor.data_ptr, tensors), *[flags_address] * len(counts)]
        sources = np.array([*addresses, *[tensor.nbytes for tensor in tensors], *counts])
        memory = np.empty(len(content), np.uint8)
        _copy_over_blanks(memory, content, table, sources)
        arrays = [np.ndarray(shape, dtype, memory, start) for shape, dtype, start in views]
        for at in self._repeating:
            _repeat_largest(arrays[at].reshape(-1), tensors[at].numel())
        return list(map(torch.from_numpy, arrays))


@compiled
def _copy_over_blanks(memory: Array, blanks: Array, table: Ints, sources: Ints) -> None:
    """Fill `memory` as `blanks` is, but for the real bytes at the start of each run.

    `sources` has the address of each tensor's real bytes, and then the number of each's.
    """
    target, blank = np.int64(memory.ctypes.data), np.int64(blanks.ctypes.data)
    for tensor in range(len(table)):
        runs = table[tensor, 2]
        real, total = sources[len(table) + tensor] // runs, table[tensor, 1] // runs
        for run in range(runs):
            start = table[tensor, 0] + run * total
            copy_bytes(target + start, sources[tensor] + run * real, real)
            copy_bytes(target + start + real, blank + start + real, total - real)


@compiled_brief
def _repeat_largest(values: Array, real: int) -> None:
    """Set the values after the first `real` to the largest of those, if there are any."""
    if real:
        largest = values[0]
        for at in range(1, real):
            largest = max(largest, values[at])
        for at in range(real, len(values)):
            values[at] = largest
