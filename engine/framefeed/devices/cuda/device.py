"""Every call that needs a GPU or its driver, and nothing else. Tests put a simulation here."""

import ctypes
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from typing import Any

import torch

from framefeed.base.dtypes import Shape
from framefeed.base.optional import require
from framefeed.devices.cuda.compiler import ENTRY, compile_variant
from framefeed.devices.cuda.launch import THREADS, Launch
from framefeed.ops.stages import Variant
from framefeed.read import gds
from framefeed.read.direct import Handle

_NON_BLOCKING = 1  # A stream that does not wait for the default one.
_HIGH_PRIORITY = -1  # Short kernels here should not queue behind a training step's long ones.
_RELAXED = 2  # The capture mode of a thread whose calls leave other threads' graphs alone.
_BY_DESCRIPTOR = 1


def device_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def current_index() -> int | None:
    """The current device, unless the program has not touched CUDA yet."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]


def has_context(index: int) -> bool:
    """Whether the program has set this device or used it. Asking for its name does neither."""
    return bool(torch._C._cuda_hasPrimaryContext(index))  # type: ignore[attr-defined]


@cache
def libcuda() -> Any:
    # PyDLL keeps the GIL: these calls are briefer than the wait to get it back.
    return ctypes.PyDLL("libcuda.so.1")


def _driver(function: str, *arguments: object) -> None:
    if code := getattr(libcuda(), function)(*arguments):
        raise RuntimeError(f"{function} failed with CUDA error {code}.")


@cache
def _context(index: int) -> c_void_p:
    """The device's primary context, which is the one that torch, CuPy and DALI use."""
    device, context = c_int(), c_void_p()
    _driver("cuDeviceGet", byref(device), index)
    _driver("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


@cache
def _kernel(variant: Variant, index: int, architecture: int) -> Any:
    """Loaded once for each device and kept: loading or unloading a module can stall the GPU."""
    module = require("cupy").cuda.Module()
    module.load(compile_variant(variant, architecture).image)
    return module.get_function(ENTRY)


_spare_streams: dict[int, list[int]] = defaultdict(list)
"""By device. A stream is never destroyed, because torch's allocator remembers it."""


class Stream:
    """One CUDA stream, as each library knows it. No one else has it while this object lives."""

    def __init__(self, handle: int, index: int) -> None:
        self.handle = handle
        self.in_torch = torch.cuda.ExternalStream(handle, index)  # type: ignore[no-untyped-call]
        cuda = require("cupy").cuda
        if hasattr(cuda.Stream, "from_external") and hasattr(self.in_torch, "__cuda_stream__"):
            self.in_cupy = cuda.Stream.from_external(self.in_torch)
        else:
            self.in_cupy = cuda.ExternalStream(handle, index)
        weakref.finalize(self, _spare_streams[index].append, handle)


class Device:
    """One GPU. What allocates, copies, loads, launches or waits belongs inside `using`."""

    def __init__(self, index: int) -> None:
        require("cupy")
        self.index = index
        self.torch_device = torch.device("cuda", index)
        properties = torch.cuda.get_device_properties(index)
        self.name: str = properties.name
        self.architecture: int = 10 * properties.major + properties.minor

    @contextmanager
    def _current(self) -> Iterator[None]:
        mode = c_int(_RELAXED)
        _driver("cuThreadExchangeStreamCaptureMode", byref(mode))
        try:
            # A new thread has no context until one is bound, and driver calls bind none. CuPy's
            # guard would, on leaving, make one on the device that it found: GPU 0, on every rank.
            with torch.cuda.device(self.index):
                _driver("cuCtxPushCurrent_v2", _context(self.index))
                try:
                    yield
                finally:
                    _driver("cuCtxPopCurrent_v2", byref(c_void_p()))
        finally:
            _driver("cuThreadExchangeStreamCaptureMode", byref(mode))

    def new_stream(self) -> Stream:
        """Not one of torch's, which it deals in turn from a pool that the user's come from too."""
        with self._current():
            try:
                handle = c_void_p(_spare_streams[self.index].pop())
            except IndexError:
                handle = c_void_p()
                _driver("cuStreamCreateWithPriority", byref(handle), _NON_BLOCKING, _HIGH_PRIORITY)
            return Stream(handle.value or 0, self.index)

    @contextmanager
    def using(self, stream: Stream) -> Iterator[None]:
        """Make this device and `stream` current, and keep this thread out of graph captures."""
        # Buffers made under a caller's inference mode could not be written outside it.
        with torch.inference_mode(False), self._current(), torch.cuda.stream(stream.in_torch):
            yield

    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        """A tensor from torch's allocator, which may reuse it in this stream's order once freed."""
        return torch.empty(shape, dtype=dtype, device=self.torch_device)

    def pinned(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Queue a copy between pinned and device memory."""
        target.copy_(source, non_blocking=True)

    def copy_bytes(self, target: int, source: int, nbytes: int, stream: Stream) -> None:
        """As `copy`, by address and keeping the GIL. The caller keeps both buffers alive."""
        addresses = c_void_p(target), c_void_p(source)
        _driver("cuMemcpyAsync", *addresses, c_size_t(nbytes), c_void_p(stream.handle))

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
        return torch.cuda.current_stream(self.index)

    def lead(self, stream: Stream) -> None:
        """Have `stream`, and not the host, wait for the work queued on the current stream."""
        stream.in_torch.wait_stream(self.current_stream())

    def follow(self, stream: Stream) -> None:
        """Have the current stream, and not the host, wait for the work queued on `stream`."""
        self.current_stream().wait_stream(stream.in_torch)

    def record_stream(self, tensors: Iterable[torch.Tensor], stream: Any) -> None:
        """Keep the allocator from reusing freed tensors until a torch stream has caught up."""
        for tensor in tensors:
            tensor.record_stream(stream)

    def free_bytes(self) -> int:
        cached = torch.cuda.memory_reserved(self.index) - torch.cuda.memory_allocated(self.index)
        return torch.cuda.mem_get_info(self.index)[0] + cached


# What follows belongs inside `Device.using`. Without a driver, opening cuFile never returns.


def open_cufile() -> None:
    require("kvikio.cufile_driver").driver_open()


@cache
def libcufile() -> Any:
    """The library that kvikio has loaded. Its functions return an error code first."""
    return ctypes.CDLL("libcufile.so.0")


def cufile_properties() -> gds.Properties:
    """Of the open driver. kvikio keeps its first answer, and does not show NVMe's own support."""
    library, properties = libcufile(), gds.Properties()
    if code := library.cuFileDriverGetProperties(byref(properties)):
        raise RuntimeError(f"cuFileDriverGetProperties failed with cuFile error {code}.")
    if hasattr(library, "cuFileDriverGetP2PFlags"):
        library.cuFileDriverGetP2PFlags(gds.NVME, byref(flags := c_uint()))
        properties.nvme_paths = flags.value
    return properties


def open_in_cufile(path: str) -> Handle:
    library, handle = libcufile(), c_void_p()
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    description = (ctypes.c_int64 * 3)(_BY_DESCRIPTOR, descriptor)
    if code := library.cuFileHandleRegister(byref(handle), description):
        os.close(descriptor)
        raise OSError(f"cuFileHandleRegister failed with cuFile error {code}.")

    def close() -> None:
        library.cuFileHandleDeregister(handle)
        os.close(descriptor)

    return Handle(close, ctypes.cast(library.cuFileRead, c_void_p).value or 0, handle.value or 0)


def open_in_kvikio(path: str) -> Handle:
    file = require("kvikio").CuFile(path, "r")
    return Handle(file.close, in_kvikio=file)


def register(memory: torch.Tensor) -> Callable[[], object]:
    """Let storage write straight to `memory`. The result undoes that, and holds it until then.

    Where cuFile refuses, as when the GPU's window on the bus is full, it reads through a buffer.
    """
    library = libcufile()
    refused = library.cuFileBufRegister(c_void_p(memory.data_ptr()), c_size_t(memory.nbytes), 0)
    return lambda: refused or library.cuFileBufDeregister(c_void_p(memory.data_ptr()))
