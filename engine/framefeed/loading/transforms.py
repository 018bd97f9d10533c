"""Batch transforms: users' functions that run after collation, ahead of the consumer."""

import inspect
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from framefeed.base.locks import lock_for
from framefeed.base.threads import Workers
from framefeed.datasets.atoms.neighbors import Neighbors, bound
from framefeed.devices.cuda import device as hardware
from framefeed.devices.executor import Batch
from framefeed.loading.tensors import tensors_in
from framefeed.order.request import Request
from framefeed.order.shuffle import key_of

Transform: TypeAlias = Callable[..., Any]
Identities: TypeAlias = Callable[[Request], Iterable[object]]
"""Gives, for each batch of a chunk, the value that seeds its generator."""
_Seeded: TypeAlias = tuple[Batch, int]

_PORTION_BYTES = 8 << 20  # Of results, which may be many times larger than the batches loaded.
_PORTIONS_AHEAD = 3


def checked_transforms(transforms: Iterable[Transform] | None) -> tuple[Transform, ...]:
    listed = tuple(transforms) if isinstance(transforms, Iterable) else transforms
    if listed is not None and not (isinstance(listed, tuple) and all(map(callable, listed))):
        raise TypeError(f"batch_transforms must be a list of functions, not {transforms!r:.80}.")
    return listed or ()


def by_indices(request: Request) -> Iterable[object]:
    return (frames.tolist() for frames in np.split(request.frames, request.bounds[1:-1]))


class _Done(NamedTuple):
    """The results of a portion, up to the batch that raised an error, if one did."""

    results: deque[Any]
    errors: list[Exception]


class _Step(NamedTuple):
    function: Transform
    lock: AbstractContextManager[Any]
    takes_generator: bool


class _Portion:
    """Work for a pool of the process `pid`, or for the consumer where that pool has no thread."""

    def __init__(self, run: Callable[[], _Done], workers: Workers, pid: int) -> None:
        self._outcome: Callable[[], _Done] | _Done = run
        self._pid = pid
        self._future = workers.submit(self._run_once) if pid == os.getpid() else None

    def _run_once(self) -> _Done:
        """A forked child finds what its parent has done, which may have changed the batches."""
        if callable(self._outcome):
            self._outcome = self._outcome()
        return self._outcome

    def result(self) -> _Done:
        if self._future is None or self._pid != os.getpid():
            return self._run_once()
        try:
            return self._future.result()
        except CancelledError:
            raise RuntimeError("This object has been closed.") from None

    def cancel(self) -> None:
        if self._future is not None and self._pid == os.getpid():
            self._future.cancel()


class Transforms:
    """Runs the functions in turn on each batch. One thread at a time calls a user's.

    A chunk is sized by what is loaded. So that larger results cannot fill the memory, it is
    transformed in portions: the first at once, and the others a little ahead of the consumer.
    """

    def __init__(
        self,
        functions: Sequence[Transform],
        device: torch.device,
        count: Callable[[float], None],
        workers: Workers,
        count_wait: Callable[[float], None],
    ) -> None:
        """`count` is told the seconds that a portion took, and `count_wait` those it was late."""
        self._count, self._workers, self._count_wait = count, workers, count_wait
        self._device = hardware.Device(device.index) if device.type == "cuda" else None
        self._stream = self._device.new_stream() if self._device else None
        self._place = self._device.torch_device if self._device else torch.device("cpu")
        self._steps = [self._step(function) for function in functions]
        self._is_random = any(step.takes_generator for step in self._steps)
        self._portion = 1  # In batches, going by the latest result.
        self._pid = os.getpid()

    def _step(self, function: Transform) -> _Step:
        if type(function) is Neighbors:
            gpu = (self._device, self._stream) if self._device and self._stream else None
            return _Step(bound(function, self._workers, gpu), nullcontext(), False)
        owner = getattr(function, "__self__", function)
        return _Step(function, lock_for(owner), _takes_generator(function))

    def apply(
        self, batches: Iterator[Batch], identities: Callable[[], Iterable[object]], stream: Any
    ) -> Iterator[Any]:
        """Transform a chunk's batches. An error is raised when its batch is asked for."""
        seeds = map(_seed, identities()) if self._is_random else repeat(0)
        with self._surroundings():  # The batches are guarded for the stream that takes them.
            waiting = list(zip(batches, seeds, strict=False))
        return self._hand_over(self._run(_take(waiting, self._portion)), waiting, stream)

    @contextmanager
    def _surroundings(self) -> Iterator[None]:
        """Our stream, and the modes of a new thread even where a caller's own thread loads."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))  # This undoes `no_grad` too.
            for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(kind, enabled=False))
            if self._device and self._stream:
                stack.enter_context(self._device.using(self._stream))
            yield

    def _run(self, portion: list[_Seeded]) -> _Done:
        with self._surroundings():
            done = self._results(portion)
            if self._device and self._stream:
                self._device.wait(self._stream)
        if done.results:
            nbytes = sum(tensor.nbytes for tensor in tensors_in(done.results[-1], self._place))
            self._portion = max(1, _PORTION_BYTES // max(nbytes, 1))
        return done

    def _results(self, portion: list[_Seeded]) -> _Done:
        done, began, place = _Done(deque(), []), time.perf_counter(), self._place
        try:
            for batch, seed in portion:
                generator = torch.Generator(place).manual_seed(seed) if self._is_random else None
                for function, lock, random in self._steps:
                    with lock:
                        batch = function(batch, generator=generator) if random else function(batch)
                done.results.append(batch)
        except Exception as error:
            done.errors.append(error)
        self._count(time.perf_counter() - began)
        return done

    def _hand_over(self, done: _Done, waiting: list[_Seeded], stream: Any) -> Iterator[Any]:
        ahead: deque[_Portion] = deque()
        try:
            while True:
                while waiting and not done.errors and len(ahead) < _PORTIONS_AHEAD:
                    ahead.append(self._start(waiting))
                while done.results:
                    if self._device is not None:
                        self._guard(self._device, done.results[0], stream)
                    yield done.results.popleft()
                if done.errors:
                    raise done.errors.pop()
                if not ahead:
                    return
                began = time.perf_counter()
                done = ahead.popleft().result()
                self._count_wait(time.perf_counter() - began)
        finally:
            for portion in ahead:
                portion.cancel()

    def _start(self, waiting: list[_Seeded]) -> _Portion:
        return _Portion(partial(self._run, _take(waiting, self._portion)), self._workers, self._pid)

    def _guard(self, device: hardware.Device, result: object, stream: Any) -> None:
        tensors = tensors_in(result, self._place)
        for user in {device.current_stream(), stream} - {None}:
            device.record_stream(tensors, user)


def _take(waiting: list[_Seeded], count: int) -> list[_Seeded]:
    taken, waiting[:count] = waiting[:count], []
    return taken


def _takes_generator(function: Transform) -> bool:
    with suppress(ValueError):  # Some built-in functions have no signature.
        return "generator" in inspect.signature(getattr(function, "forward", function)).parameters
    return False


def _seed(identity: object) -> int:
    return int(key_of("transform", identity)[0])
