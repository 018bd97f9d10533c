"""Every call that needs a GPU or its driver, and nothing else. Tests put a simulation here."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch

from framefeed.base.dtypes import Shape
from framefeed.base.optional import require
from framefeed.devices.cuda.compiler import ENTRY, compile_variant
from framefeed.devices.cuda.launch import THREADS, Launch
from framefeed.ops.stages import Variant
from framefeed.read.gds import CuFileState


def device_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def chosen_index() -> int | None:
    """The current device, unless the program has not touched CUDA yet."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]


def open_direct(path: str) -> Any:
    """A kvikio handle, which reads into device memory."""
    return require("kvikio").CuFile(path, "r")


def cufile_state() -> CuFileState:
    kvikio, defaults = require("kvikio"), require("kvikio.defaults")
    if defaults.is_compat_mode_preferred():
        return CuFileState(used=False)
    driver = require("kvikio.cufile_driver").properties
    return CuFileState(
        used=True,
        forced=defaults.get("compat_mode") == kvikio.CompatMode.OFF,
        driver=bool(driver.is_gds_available),
        may_fall_back=bool(driver.allow_compat_mode),
        threshold=int(defaults.get("gds_threshold")),
        threads=int(defaults.get("num_threads")),
    )


@cache
def _kernel(variant: Variant, index: int, architecture: int) -> Any:
    """Loaded once for each device and kept: loading or unloading a module can stall the GPU."""
    module = require("cupy").cuda.Module()
    module.load(compile_variant(variant, architecture).image)
    return module.get_function(ENTRY)


class Stream(NamedTuple):
    """One CUDA stream, as each library knows it."""

    in_torch: Any
    in_cupy: Any
    handle: int


class Device:
    """One GPU. `empty`, `pinned`, `copy`, `load`, `launch` and `wait` belong inside `using`."""

    def __init__(self, index: int) -> None:
        self._cupy = require("cupy")
        self.index = index
        self.dali_id: int | None = index
        self.torch_device = torch.device("cuda", index)
        properties = torch.cuda.get_device_properties(index)
        self.name: str = properties.name
        self.architecture: int = 10 * properties.major + properties.minor

    @contextmanager
    def _current(self) -> Iterator[None]:
        # torch's guard is outside. On leaving, CuPy's sets the device that it found, and from
        # CUDA 12 that makes a context there: every rank would take memory on GPU 0.
        with torch.cuda.device(self.index), self._cupy.cuda.Device(self.index):
            yield

    def new_stream(self) -> Stream:
        # High priority: short kernels here should not queue behind a training step's long ones.
        stream = torch.cuda.Stream(self.torch_device, priority=-1)  # type: ignore[no-untyped-call]
        cuda = self._cupy.cuda
        with self._current():
            if hasattr(cuda.Stream, "from_external") and hasattr(stream, "__cuda_stream__"):
                return Stream(stream, cuda.Stream.from_external(stream), stream.cuda_stream)
            return Stream(
                stream, cuda.ExternalStream(stream.cuda_stream, self.index), stream.cuda_stream
            )

    @contextmanager
    def using(self, stream: Stream) -> Iterator[None]:
        """Make this device and `stream` current on this thread."""
        # Buffers made under a caller's inference mode could not be written outside it.
        with torch.inference_mode(False), self._current(), torch.cuda.stream(stream.in_torch):
            # A new thread has no context until a runtime call binds one; driver calls do not.
            stream.in_torch.query()
            yield

    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        """A tensor from torch's allocator, which may reuse it in this stream's order once freed."""
        return torch.empty(shape, dtype=dtype, device=self.torch_device)

    def pinned(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Queue a copy between pinned and device memory."""
        target.copy_(source, non_blocking=True)

    def load(self, variant: Variant) -> Any:
        return _kernel(variant, self.index, self.architecture)

    def launch(self, kernel: Any, launch: Launch, stream: Stream) -> None:
        kernel((launch.blocks,), (THREADS,), launch.arguments, stream=stream.in_cupy)

    def wait(self, stream: Stream) -> None:
        """Sleep, without the GIL, until the work queued on `stream` is done."""
        event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        event.record(stream.in_torch)
        event.synchronize()

    def current_stream(self) -> Any:
        """The calling thread's torch stream on this device."""
        return torch.cuda.current_stream(self.torch_device)

    def record_stream(self, tensors: Iterable[torch.Tensor], stream: Any) -> None:
        """Keep the allocator from reusing freed tensors until a torch stream has caught up."""
        for tensor in tensors:
            tensor.record_stream(stream)

    def free_bytes(self) -> int:
        cached = torch.cuda.memory_reserved(self.index) - torch.cuda.memory_allocated(self.index)
        return torch.cuda.mem_get_info(self.index)[0] + cached
