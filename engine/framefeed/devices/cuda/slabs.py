"""A chunk's tensors as views of a few allocations, called slabs.

An allocation for each tensor would cost several times as much, and give up the GIL each time. The
views share their slab's storage, since `record_stream` does nothing for a storage made any other
way.
"""

import math
import weakref
from collections.abc import Callable
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._utils import _unflatten_dense_tensors

from framefeed.base.dtypes import Array, Shape, torch_dtype
from framefeed.jit.records import ALIGNMENT
from framefeed.plan.chunk import Output

_SLAB_BYTES = 8 << 20  # The most that a smaller tensor keeps alive.

_planned: weakref.WeakKeyDictionary[Any, tuple[Output, list[int]]] = weakref.WeakKeyDictionary()
"""By a slab's storage: the output that planning made, and the address of each of its batches."""


class Carved(NamedTuple):
    slabs: list[torch.Tensor]
    tensors: list[torch.Tensor]
    """One for each batch, as are the addresses."""
    addresses: list[int]


def carve(output: Output, empty: Callable[[Shape, torch.dtype], torch.Tensor]) -> Carved:
    """Memory for one key of a chunk's batches, so that a small tensor never pins a large one."""
    dtype, (slabs, tensors, addresses) = torch_dtype(output.dtype), (carved := Carved([], [], []))
    for layout in _layouts(tuple(output.shapes), dtype.itemsize):
        if len(layout.shapes) == 1:
            slabs.append(empty(layout.shapes[0], dtype))
            tensors.append(slabs[-1])
        else:
            slabs.append(empty((layout.nbytes // dtype.itemsize,), dtype))
            tensors += _views(slabs[-1], layout)
        addresses += map(slabs[-1].data_ptr().__add__, layout.offsets)
    if output.values is not None:
        for slab in slabs:
            _planned[slab.untyped_storage()] = output, addresses
    return carved


def on_host(offsets: torch.Tensor) -> Array:
    """The values of a batch's offset table, from the plan if possible, so that nothing waits."""
    output, addresses = _planned.get(offsets.untyped_storage(), (None, []))
    if output and output.values is not None and offsets.data_ptr() in addresses:
        batch = addresses.index(offsets.data_ptr())
        if offsets.shape == output.shapes[batch] and not offsets._version:
            return output.values[output.before[batch] : output.before[batch + 1]]
    return offsets.numpy(force=True)


class _Layout:
    """Where the batches of one slab lie. Each starts at a multiple of ALIGNMENT."""

    def __init__(self) -> None:
        self.shapes: list[Shape] = []
        self.offsets: list[int] = []
        self.models: list[torch.Tensor] = []
        """The shapes of the batches and of the gaps between them, in order."""
        self.is_batch: list[bool] = []
        self.empty: list[int] = []
        """The batches that have no elements."""
        self.nbytes = 0

    def add(self, shape: Shape, nbytes: int, itemsize: int) -> None:
        if gap := -self.nbytes % ALIGNMENT:
            self.models.append(_model((gap // itemsize,)))
            self.is_batch.append(False)
        if not nbytes:
            self.empty.append(len(self.shapes))
        self.shapes.append(shape)
        self.offsets.append(self.nbytes + gap)
        self.models.append(_model(shape))
        self.is_batch.append(True)
        self.nbytes += gap + nbytes


@lru_cache(64)
def _layouts(shapes: tuple[Shape, ...], itemsize: int) -> list[_Layout]:
    layouts = [_Layout()]
    for shape in shapes:
        nbytes = math.prod(shape) * itemsize
        if layouts[-1].shapes and layouts[-1].nbytes + nbytes > _SLAB_BYTES:
            layouts.append(_Layout())
        layouts[-1].add(shape, nbytes, itemsize)
    return layouts


@lru_cache(1 << 12)
def _model(shape: Shape) -> torch.Tensor:
    """A tensor of this shape with no memory to speak of, made without giving up the GIL."""
    return torch.from_numpy(np.ndarray(shape, np.uint8, bytearray(1), strides=(0,) * len(shape)))


def _views(slab: torch.Tensor, layout: _Layout) -> list[torch.Tensor]:
    # Made out of autograd's sight, each has a version of its own, so that editing one batch does
    # not break `backward()` through another.
    with torch._C._AutoDispatchBelowADInplaceOrView():
        parts = _unflatten_dense_tensors(slab, layout.models)  # type: ignore[no-untyped-call]
        views: list[torch.Tensor] = list(compress(parts, layout.is_batch))
        for batch in layout.empty:  # Older torch flattens these.
            views[batch] = views[batch].view(layout.shapes[batch])
    for view in views:
        view.__dict__ = {"__reduce_ex__": (alone := _Alone(view)), "__deepcopy__": alone}
    return views


class _Alone(weakref.ref[torch.Tensor]):
    """Has `torch.save`, pickle and `deepcopy` take a view's own bytes, and not its whole slab."""

    __slots__ = ()

    def __call__(self, protocol_or_memo: object) -> Any:  # type: ignore[override]
        view = super().__call__()
        assert view is not None
        twin = view.detach().clone().requires_grad_(view.requires_grad)
        vars(twin).update(item for item in vars(view).items() if item[1] is not self)
        return twin.__reduce_ex__(protocol_or_memo) if isinstance(protocol_or_memo, int) else twin  # type: ignore[no-untyped-call]
