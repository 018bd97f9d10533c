"""Batch transforms: users' functions that run after collation, ahead of the consumer."""

import gc
import inspect
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import repeat
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

import numpy as np
import torch

from framefeed.base.threads import ALONE, Workers
from framefeed.datasets.atoms.neighbors import Neighbors, bound
from framefeed.devices.cuda import device as hardware
from framefeed.devices.executor import Batch
from framefeed.formats.memory import lock_of
from framefeed.order.request import Request
from framefeed.order.shuffle import key_of

Transform: TypeAlias = Callable[..., Any]
Identities: TypeAlias = Callable[[Request], Iterable[object]]
"""Gives, for each batch of a chunk, the value that seeds its generator."""

_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys(
        [torch.sparse_csr, torch.sparse_bsr], ("crow_indices", "col_indices", "values")
    ),
    **dict.fromkeys(
        [torch.sparse_csc, torch.sparse_bsc], ("ccol_indices", "row_indices", "values")
    ),
}


def checked_transforms(transforms: Iterable[Transform] | None) -> tuple[Transform, ...]:
    listed = tuple(transforms) if isinstance(transforms, Iterable) else transforms
    if listed is not None and not (isinstance(listed, tuple) and all(map(callable, listed))):
        raise TypeError(f"batch_transforms must be a list of functions, not {transforms!r:.80}.")
    return listed or ()


def by_indices(request: Request) -> Iterable[object]:
    return (frames.tolist() for frames in np.split(request.frames, request.bounds[1:-1]))


class Transforms:
    """Runs the functions in turn on each batch. One thread at a time calls a user's."""

    def __init__(
        self,
        functions: Sequence[Transform],
        device: torch.device,
        count: Callable[[float], None],
        workers: Workers = ALONE,
    ) -> None:
        """`count` is told the seconds that each chunk took."""
        self._count = count
        self._device = hardware.Device(device.index) if device.type == "cuda" else None
        self._stream = self._device.new_stream() if self._device else None
        self._steps = [self._step(function, workers) for function in functions]
        self._is_random = any(random for _, _, random in self._steps)

    def _step(
        self, function: Transform, workers: Workers
    ) -> tuple[Transform, AbstractContextManager[Any], bool]:
        """What to call, the lock to hold meanwhile, and whether it takes a generator."""
        if type(function) is Neighbors:
            gpu = (self._device, self._stream) if self._device and self._stream else None
            return bound(function, workers, gpu), nullcontext(), False
        owner = getattr(function, "__self__", function)
        return function, lock_of(owner), _takes_generator(function)

    def apply(
        self, batches: Iterator[Batch], identities: Callable[[], Iterable[object]], stream: Any
    ) -> Iterator[Any]:
        """Transform a chunk's batches now. An error is raised when its batch is asked for."""
        seeds = map(_seed, identities()) if self._is_random else repeat(0)
        if self._device is None or self._stream is None:
            return self._hand_over(*self._results(batches, seeds), stream)
        with self._device.using(self._stream):
            results, error = self._results(batches, seeds)
            self._device.wait(self._stream)
        return self._hand_over(results, error, stream)

    def _results(
        self, batches: Iterator[Batch], seeds: Iterator[int]
    ) -> tuple[deque[Any], list[Exception]]:
        results, errors, began = deque[Any](), [], time.perf_counter()
        place = self._device.torch_device if self._device else "cpu"
        try:
            for batch, seed in zip(batches, seeds, strict=False):
                generator = torch.Generator(place).manual_seed(seed) if self._is_random else None
                for function, lock, random in self._steps:
                    with lock:
                        batch = function(batch, generator=generator) if random else function(batch)
                results.append(batch)
        except Exception as error:
            errors.append(error)
        self._count(time.perf_counter() - began)
        return results, errors

    def _hand_over(
        self, results: deque[Any], errors: list[Exception], stream: Any
    ) -> Iterator[Any]:
        while results:
            if self._device is not None:
                tensors = _tensors_in(results[0], self._device.torch_device)
                for user in {self._device.current_stream(), stream} - {None}:
                    self._device.record_stream(tensors, user)
            yield results.popleft()
        if errors:
            raise errors.pop()


def _takes_generator(function: Transform) -> bool:
    with suppress(ValueError):  # Some built-in functions have no signature.
        return "generator" in inspect.signature(getattr(function, "forward", function)).parameters
    return False


def _seed(identity: object) -> int:
    return int(key_of("transform", identity)[0])


def _tensors_in(result: object, device: torch.device) -> list[torch.Tensor]:
    """The tensors on `device` that any kind of object holds."""
    tensors, seen, pending = [], {}, [result]
    while pending:
        thing = pending.pop()
        if id(thing) in seen or isinstance(thing, type | ModuleType | FunctionType):
            continue
        seen[id(thing)] = thing  # Held, so that no other object gets its id.
        if not isinstance(thing, torch.Tensor):
            pending += gc.get_referents(thing)
        elif thing.layout in _SPARSE_PARTS:  # These have no `record_stream` of their own.
            pending += [getattr(thing, part)() for part in _SPARSE_PARTS[thing.layout]]
        elif thing.device == device:
            tensors.append(thing)
    return tensors
