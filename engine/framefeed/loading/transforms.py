"""Batch transforms: users' functions that run after collation, ahead of the consumer.

A chunk is sized by what is loaded, but a transform's results may be many times larger. So a chunk
is transformed in *portions* of a few batches, which are sized by their results.
"""

import gc
import inspect
import operator
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from itertools import repeat
from types import FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import torch

from framefeed.base.locks import lock_for
from framefeed.base.redaction import quoted
from framefeed.base.tasks import PerProcess, Task
from framefeed.base.threads import Workers
from framefeed.base.torch_internals import sparse_coo_parts, view_base
from framefeed.datasets.atoms.batch_axes import Axes, note_axes
from framefeed.datasets.atoms.neighbors import (
    Neighbors,
    bind_to_chunks,
    bind_to_loader,
    restore_cutoff,
)
from framefeed.datasets.atoms.pad_graphs import PadGraphs, search_before
from framefeed.devices.executor import Batch
from framefeed.order.request import Request
from framefeed.order.shuffle import rng_key

if TYPE_CHECKING:
    from framefeed.devices.cuda.device import Device
    from framefeed.loading.throttle import Throttle

Transform: TypeAlias = Callable[..., Any]
SeedKeys: TypeAlias = Callable[[Request], Iterable[object]]
"""Gives, for each batch of a chunk, the value from which its generator's seed is hashed."""
_Input: TypeAlias = tuple[Batch | Callable[[], Batch], int]
"""What the first transform takes, and the seed of the batch's generator."""

_PORTION_BYTES = 8 << 20  # Of results.
_PORTIONS_AHEAD = 3
_PORTIONS_IN_BUFFER = 32  # On a GPU. With those of the chunks ahead, about ten exist at a time.


def validate_transforms(transforms: Iterable[Transform] | None) -> tuple[Transform, ...]:
    """Return a user's `batch_transforms` as a tuple, or raise `TypeError`."""
    if transforms is None:
        return ()
    if isinstance(transforms, Iterable):
        functions = tuple(transforms)
        if all(map(callable, functions)):
            return functions
    raise TypeError(f"batch_transforms must be a list of functions, not {quoted(transforms):.80}.")


def keys_from_indices(request: Request) -> Iterable[object]:
    """Return each batch's list of frames as its seed key. A `Feed` has no other to give."""
    return (frames.tolist() for frames in np.split(request.frames, request.bounds[1:-1]))


class _PortionOutcome(NamedTuple):
    """What has become of a portion's batches."""

    results: deque[Any]
    """Those of the batches before any error, in order."""
    errors: list[Exception]
    """The error that ended the portion, if one did. It is popped as it is raised, so that its
    traceback does not hold the error itself."""
    left_over: list[_Input]
    """The batches that were not transformed because the portion was full."""


class _BoundTransform(NamedTuple):
    """A batch transform, and how to call it."""

    function: Transform
    lock: AbstractContextManager[Any]
    """Held during a call."""
    takes_generator: bool
    cutoff: float | None = None
    """That of a `Neighbors`."""


class TransformRunner:
    """Runs the functions in turn on each batch. One thread at a time calls a user's.

    A chunk's first portion is transformed at once, and the others a little ahead of the consumer.
    A portion is sized by the latest result. On a GPU it also ends as soon as it is full.

    Args:
        functions: The batch transforms, of which there is at least one.
        axes: Those of the keys of packed atoms, to note again where a function drops the note.
        gpu: The device that the batches are on, or None for the CPU.
        buffer_bytes: The loader's, which on a GPU also bounds a portion.
        workers: They run the portions after a chunk's first.
        throttle: On a GPU, it counts the results and holds back those portions.
        count_time: It is told the seconds that a portion took.
    """

    def __init__(
        self,
        functions: Sequence[Transform],
        *,
        axes: Axes | None,
        gpu: "Device | None",
        buffer_bytes: int,
        workers: Workers,
        throttle: "Throttle | None",
        count_time: Callable[[float], None],
    ) -> None:
        self._axes = axes
        self._gpu = gpu
        self._stream = gpu.new_stream() if gpu else None
        self._device = gpu.torch_device if gpu else torch.device("cpu")
        self._workers = PerProcess(workers)  # A forked child may inherit a chunk under way.
        self._throttle = throttle
        self._count_time = count_time
        self._portion_bytes = _PORTION_BYTES
        if gpu:
            self._portion_bytes = min(_PORTION_BYTES, buffer_bytes // _PORTIONS_IN_BUFFER)
        self._portion_batches = 1  # Going by the latest result.
        self._defer_searches: Callable[[list[Batch]], list[Callable[[], Batch]]] | None = None
        self._transforms: list[_BoundTransform] = []
        self._on_gpu = (gpu, self._stream) if gpu and self._stream else None
        first, *later = functions
        if type(first) is Neighbors:
            # A chunk's batches share searches. So each batch is turned into a function that gives
            # it with its neighbours, and the first transform is to call that.
            first = search_before(first, later)
            self._defer_searches = bind_to_chunks(first, workers, self._on_gpu, self._portion_bytes)
            self._transforms.append(
                _BoundTransform(
                    operator.call, nullcontext(), takes_generator=False, cutoff=first.cutoff
                )
            )
            functions = later
        self._transforms += [self._bind(function, workers) for function in functions]
        self._is_random = any(transform.takes_generator for transform in self._transforms)

    def _bind(self, function: Transform, workers: Workers) -> _BoundTransform:
        """Give a user's function its lock. `Neighbors` needs none, and gets threads or a stream."""
        if type(function) is Neighbors:
            search = bind_to_loader(function, workers, self._on_gpu)
            return _BoundTransform(
                search, nullcontext(), takes_generator=False, cutoff=function.cutoff
            )
        if type(function) is PadGraphs:  # It has no state, so it needs no lock either.
            return _BoundTransform(function, nullcontext(), takes_generator=False)
        return _BoundTransform(function, _lock_of(function), has_generator_parameter(function))

    def apply(
        self,
        batches: Iterator[Batch],
        seed_keys: Callable[[], Iterable[object]],
        stream: torch.cuda.Stream | None,
    ) -> Iterator[Any]:
        """Transform a chunk's batches. An error is raised when its batch is asked for.

        Args:
            batches: As the executor gave them.
            seed_keys: Gives a key for each batch. It is called only if a transform draws at random.
            stream: A stream that may use the results beside the consumer's current one, or None.
        """
        seeds = map(_seed, seed_keys()) if self._is_random else repeat(0)
        with self._transform_context():  # The batches are guarded for the stream that takes them.
            loaded = list(batches)
        inputs = loaded if self._defer_searches is None else self._defer_searches(loaded)
        waiting: list[_Input] = list(zip(inputs, seeds, strict=False))
        first = self._run_portion(_pop_first(waiting, self._portion_batches))
        return self._hand_over(first, waiting, stream)

    @contextmanager
    def _transform_context(self) -> Iterator[None]:
        """Enter our stream, and the modes of a new thread even where a caller's own one loads."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))  # This undoes `no_grad` too.
            for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(kind, enabled=False))
            if self._gpu and self._stream:
                stack.enter_context(self._gpu.using(self._stream))
            yield

    def _start_portion(self, portion: list[_Input]) -> Task[_PortionOutcome]:
        """Start transforming a portion in the background, if a thread can."""
        return Task(partial(self._run_throttled, portion), self._workers.get())

    def _run_throttled(self, portion: list[_Input]) -> _PortionOutcome:
        """Transform a portion once the consumer's streams are near enough."""
        if self._throttle is not None:
            self._throttle.wait()
        return self._run_portion(portion)

    def _run_portion(self, portion: list[_Input]) -> _PortionOutcome:
        """Transform a portion, wait until its results are complete, and size the next one."""
        with self._transform_context():
            outcome = self._call_functions(portion)
            if self._gpu and self._stream:
                self._gpu.wait(self._stream)
        if outcome.results:
            latest_bytes = max(self._result_bytes(outcome.results[-1]), 1)
            self._portion_batches = max(1, self._portion_bytes // latest_bytes)
        return outcome

    def _call_functions(self, portion: list[_Input]) -> _PortionOutcome:
        """Call the functions on each batch, until one raises or the portion is full."""
        outcome = _PortionOutcome(results=deque(), errors=[], left_over=[])
        began = time.perf_counter()
        nbytes = 0
        try:
            for batch, seed in portion:
                generator = None
                if self._is_random:
                    generator = torch.Generator(self._device).manual_seed(seed)
                cutoff = None
                for function, lock, takes_generator, own_cutoff in self._transforms:
                    if self._axes is not None:
                        note_axes(self._axes, batch)
                    if cutoff is not None:
                        restore_cutoff(batch, cutoff)
                    cutoff = own_cutoff or cutoff
                    with lock:
                        if takes_generator:
                            batch = function(batch, generator=generator)
                        else:
                            batch = function(batch)
                outcome.results.append(batch)
                if self._gpu is not None:
                    nbytes += self._result_bytes(batch)
                    if nbytes > self._portion_bytes:
                        outcome.left_over.extend(portion[len(outcome.results) :])
                        break
        except Exception as error:
            outcome.errors.append(error)
        self._count_time(time.perf_counter() - began)
        return outcome

    def _result_bytes(self, result: object) -> int:
        """Return a result's size. On a GPU, that includes what its views keep alive."""
        tensors = _find_tensors(result, self._device)
        return _bytes_held_by(tensors) if self._gpu else sum(tensor.nbytes for tensor in tensors)

    def _hand_over(
        self, outcome: _PortionOutcome, waiting: list[_Input], stream: torch.cuda.Stream | None
    ) -> Iterator[Any]:
        """Yield the results of a first portion and then of the `waiting` batches, in order.

        This runs on the consumer's thread, and keeps a few portions under way.
        """
        ahead: deque[Task[_PortionOutcome]] = deque()
        try:
            while True:
                if outcome.left_over:
                    ahead.appendleft(self._start_portion(outcome.left_over.copy()))
                    outcome.left_over.clear()  # Only the task is to keep those batches.
                while waiting and not outcome.errors and len(ahead) < _PORTIONS_AHEAD:
                    ahead.append(self._start_portion(_pop_first(waiting, self._portion_batches)))
                while outcome.results:
                    if self._gpu is not None:
                        self._guard(self._gpu, outcome.results[0], stream)
                    yield outcome.results.popleft()
                if outcome.errors:
                    raise outcome.errors.pop()
                if not ahead:
                    return
                try:
                    outcome = ahead.popleft().result()
                except CancelledError:
                    raise RuntimeError("This object has been closed.") from None
        finally:
            for task in ahead:
                task.cancel()

    def _guard(self, gpu: "Device", result: object, stream: torch.cuda.Stream | None) -> None:
        """Keep a result's memory for the streams that may use it, and count it as held by them."""
        tensors = _find_tensors(result, self._device)
        for user in {gpu.current_stream(), stream} - {None}:
            gpu.record_stream(tensors, user)
        if self._throttle is not None:
            self._throttle.count(_bytes_held_by(tensors))


def _pop_first(inputs: list[_Input], count: int) -> list[_Input]:
    """Remove up to `count` inputs from the front of a list, and return them."""
    first = inputs[:count]
    del inputs[:count]
    return first


def _lock_of(function: Transform) -> AbstractContextManager[Any]:
    """Return the lock of a user's function, which every loader that calls it shares.

    The methods of one object do not share a lock: one of them may wait for the batches of a loader
    that calls another.
    """
    if isinstance(function, MethodType):
        # Each look-up of a method makes a new object, and a decorator may give several one name.
        return lock_for(function.__self__, str(id(function.__func__)))
    return lock_for(function)


def has_generator_parameter(function: Transform) -> bool:
    """Return whether a function, or a module's `forward`, has a parameter named `generator`."""
    with suppress(ValueError):  # Some built-in functions have no signature.
        return "generator" in inspect.signature(getattr(function, "forward", function)).parameters
    return False


def _seed(key: object) -> int:
    """Return the seed of the generator for the batch with this key."""
    return int(rng_key("transform", key)[0])


def _find_tensors(result: object, device: torch.device) -> list[torch.Tensor]:
    """Return the tensors on `device` that any kind of object holds.

    The garbage collector knows what each object refers to, so no container needs a case of its own.
    """
    tensors = []
    seen: dict[int, object] = {}
    pending = [result]
    while pending:
        thing = pending.pop()
        # Through a class, a module or a function, the search would reach the whole program.
        if id(thing) in seen or isinstance(thing, type | ModuleType | FunctionType):
            continue
        seen[id(thing)] = thing  # Held, so that no other object gets its id.
        if not isinstance(thing, torch.Tensor):
            pending += gc.get_referents(thing)
        elif thing.layout != torch.strided and (parts := _sparse_parts(thing)):
            pending += parts  # A sparse tensor has no `record_stream` of its own.
        elif thing.device == device:
            tensors.append(thing)
    return tensors


def _sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the dense tensors that hold a sparse one's data, or none if it is not sparse."""
    if tensor.layout == torch.sparse_coo:
        return sparse_coo_parts(tensor)
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return []


def _bytes_held_by(tensors: list[torch.Tensor]) -> int:
    """Return the bytes of these tensors, with a view counted as the tensor that it was made of.

    Batches that share a slab are not views in this sense, so each counts only its own part.
    """
    bases = list(map(view_base, tensors))
    return sum({id(base): base.nbytes for base in bases}.values())
