"""Every call that needs a GPU or its driver, and nothing else.

Memory and events come from torch, launches go through CuPy, and direct reads through kvikio and
cuFile. Contexts, streams and bare copies need the driver itself.

The tests put a simulation in place of `Device` and of some functions here, so a new method needs
its twin in tests/simulation/gpu.py.
"""

import ctypes
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch

from framefeed.base.dtypes import Shape
from framefeed.base.optional import require
from framefeed.base.torch_internals import has_cuda_context
from framefeed.devices.cuda.compiler import ENTRY, compile_variant
from framefeed.devices.cuda.cupy_internals import load_function
from framefeed.devices.cuda.launch import THREADS, Launch
from framefeed.ops.stages import Variant
from framefeed.routes import gds
from framefeed.routes.cufile_exit import ClosingOrder, close_by_exit
from framefeed.routes.direct import DirectHandle

_NON_BLOCKING = 1  # A stream that does not wait for the default one.
_HIGH_PRIORITY = -1  # Short kernels here should not queue behind a training step's long ones.
_RELAXED = 2  # The capture mode of a thread whose calls leave other threads' graphs alone.
_BY_DESCRIPTOR = 1  # cuFile's type of handle for an open file descriptor.


def release_cached_memory() -> None:
    """Give the memory that torch has cached back to the GPUs."""
    torch.cuda.empty_cache()


def current_index() -> int | None:
    """Return this thread's current GPU, or None if the program has not touched CUDA yet."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]


def has_context(index: int) -> bool:
    """Return whether the program has set this GPU or used it. Asking for its name does neither."""
    return has_cuda_context(index)


@cache
def libcuda() -> ctypes.PyDLL:
    """Return the driver's library."""
    # PyDLL keeps the GIL: these calls are briefer than the wait to get it back.
    return ctypes.PyDLL("libcuda.so.1")


def _driver(function: str, *arguments: object) -> None:
    """Call a function of the driver, and raise if it returns an error."""
    if code := getattr(libcuda(), function)(*arguments):
        raise RuntimeError(f"{function} failed with CUDA error {code}.")


@cache
def _primary_context(index: int) -> c_void_p:
    """Return the GPU's primary context, which is the one that torch, CuPy and DALI use."""
    device, context = c_int(), c_void_p()
    _driver("cuDeviceGet", byref(device), index)
    _driver("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


@cache
def _load_kernel(variant: Variant, index: int, architecture: int) -> Any:
    """Compile a kernel and load it into the current context, which is that of GPU `index`.

    It is kept for good, since loading or unloading a module can stall the GPU.
    """
    return load_function(compile_variant(variant, architecture).image, ENTRY)


_spare_streams: dict[int, list[int]] = defaultdict(list)
"""By GPU, the handles that are not in use. None is destroyed: torch's allocator remembers it."""


class SharedStream:
    """One CUDA stream, as each library knows it. No one else has it while this object lives.

    Args:
        handle: The driver's handle.
        index: Its GPU.

    Attributes:
        handle: For the driver and for DALI.
        in_torch: The same stream for torch, as `in_cupy` is for CuPy.
    """

    def __init__(self, handle: int, index: int) -> None:
        self.handle = handle
        self.in_torch = torch.cuda.ExternalStream(handle, index)  # type: ignore[no-untyped-call]
        # CUDA's stream protocol: its version, and the handle.
        described = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
        self.in_cupy = require("cupy").cuda.Stream.from_external(described)
        weakref.finalize(self, _spare_streams[index].append, handle)


class Device:
    """One GPU. What allocates, copies, loads, launches or waits belongs inside `using`.

    Args:
        index: Its number among the visible GPUs.

    Attributes:
        index: That number.
        torch_device: The same GPU for torch.
        name: Its model.
        architecture: Its compute capability, such as 90 for 9.0.
    """

    def __init__(self, index: int) -> None:
        self._cupy = require("cupy")
        self.index = index
        self.torch_device = torch.device("cuda", index)
        properties = torch.cuda.get_device_properties(index)
        self.name: str = properties.name
        self.architecture: int = 10 * properties.major + properties.minor

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Bind the device's context to this thread, and keep the thread out of graph captures."""
        # A new thread has no context until one is bound, and driver calls bind none. CuPy's
        # guard would, on leaving, make one on the device that it found: GPU 0, on every rank.
        with torch.cuda.device(self.index):
            _driver("cuCtxPushCurrent_v2", _primary_context(self.index))
            try:
                mode = c_int(_RELAXED)
                _driver("cuThreadExchangeStreamCaptureMode", byref(mode))
                try:
                    yield
                finally:
                    _driver("cuThreadExchangeStreamCaptureMode", byref(mode))
            finally:
                _driver("cuCtxPopCurrent_v2", byref(c_void_p()))

    def new_stream(self) -> SharedStream:
        """Return a high-priority stream that nothing else uses.

        It is not one of torch's, which are dealt in turn from a pool that the user's come from too.
        """
        with self._current():
            try:
                handle = c_void_p(_spare_streams[self.index].pop())
            except IndexError:
                handle = c_void_p()
                _driver("cuStreamCreateWithPriority", byref(handle), _NON_BLOCKING, _HIGH_PRIORITY)
            return SharedStream(handle.value or 0, self.index)

    @contextmanager
    def using(self, stream: SharedStream) -> Iterator[None]:
        """Make this device and `stream` current in torch and CuPy, outside any graph capture."""
        # Buffers made under a caller's inference mode could not be written outside it.
        with torch.inference_mode(False), self._current(), torch.cuda.stream(stream.in_torch):
            # CuPy's device is that of the bound context.
            previous = self._cupy.cuda.get_current_stream()
            try:
                with stream.in_cupy:
                    yield
            finally:
                previous.use()  # The block alone forgets a stream that the caller set with `use`.

    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        """Allocate a tensor. Once it is freed, torch may reuse it in the current stream's order."""
        return torch.empty(shape, dtype=dtype, device=self.torch_device)

    def pinned(self, nbytes: int) -> torch.Tensor:
        """Allocate host memory that the GPU can copy from and to by itself."""
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Queue a copy between pinned and device memory, in the current stream."""
        target.copy_(source, non_blocking=True)

    def copy_bytes(self, target: int, source: int, nbytes: int, stream: SharedStream) -> None:
        """Queue a copy between two addresses, without giving up the GIL.

        The caller keeps both buffers alive until the stream has made it.
        """
        to, start, handle = c_void_p(target), c_void_p(source), c_void_p(stream.handle)
        _driver("cuMemcpyAsync", to, start, c_size_t(nbytes), handle)

    def load(self, variant: Variant) -> Any:
        """Return a kernel for `launch`. The first call for a variant compiles it."""
        return _load_kernel(variant, self.index, self.architecture)

    def launch(self, kernel: Any, launch: Launch, stream: SharedStream) -> None:
        """Queue a kernel. The caller keeps the memory that its arguments point to alive."""
        kernel((launch.blocks,), (THREADS,), launch.arguments, stream=stream.in_cupy)

    def wait(self, stream: SharedStream) -> None:
        """Sleep, without the GIL, until the work queued on `stream` is done."""
        event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        event.record(stream.in_torch)
        event.synchronize()

    def record_event(self, stream: torch.cuda.Stream) -> torch.cuda.Event | None:
        """Return an event that follows the work queued on a torch stream so far.

        Returns None while that stream is captured into a graph, whose events cannot be waited for.
        """
        # On leaving, `torch.cuda.stream` sets the device that it found, which makes a context
        # there. That would be GPU 0, for a program that names its GPU and never sets it.
        with torch.cuda.device(self.index), torch.cuda.stream(stream):
            if torch.cuda.is_current_stream_capturing():
                return None
        event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        event.record(stream)
        return event

    def wait_for(self, event: torch.cuda.Event) -> None:
        """Sleep, without the GIL, until an event of `record_event` has been reached."""
        event.synchronize()

    def current_stream(self) -> torch.cuda.Stream:
        """Return the calling thread's torch stream on this device."""
        return torch.cuda.current_stream(self.index)

    def wait_for_current(self, stream: SharedStream) -> None:
        """Have `stream`, and not the host, wait for the work queued on the current stream."""
        stream.in_torch.wait_stream(self.current_stream())

    def make_current_wait(self, stream: SharedStream) -> None:
        """Have the current stream, and not the host, wait for the work queued on `stream`."""
        self.current_stream().wait_stream(stream.in_torch)

    def record_stream(self, tensors: Iterable[torch.Tensor], stream: Any) -> None:
        """Keep the allocator from reusing freed tensors until a torch stream has caught up."""
        for tensor in tensors:
            tensor.record_stream(stream)

    def free_bytes(self) -> int:
        """Return the memory that is free on the GPU, with that which torch has cached."""
        cached = torch.cuda.memory_reserved(self.index) - torch.cuda.memory_allocated(self.index)
        return torch.cuda.mem_get_info(self.index)[0] + cached


# What follows belongs inside `Device.using`. Without a driver, opening cuFile never returns.


def open_cufile() -> None:
    """Open cuFile's driver, until the process exits."""
    driver = require("kvikio.cufile_driver")
    driver.driver_open()
    close_by_exit(ClosingOrder.DRIVER, driver.driver_close)


@cache
def libcufile() -> ctypes.CDLL:
    """Return cuFile's library, which kvikio has loaded.

    Most of its functions return a struct that starts with an error code, which ctypes reads as an
    int.
    """
    return ctypes.CDLL("libcufile.so.0")


def cufile_properties() -> gds.Properties:
    """Ask cuFile for the properties of its driver, which is open.

    kvikio would keep its first answer, and does not show NVMe's own support.
    """
    library, properties = libcufile(), gds.Properties()
    if code := library.cuFileDriverGetProperties(byref(properties)):
        raise RuntimeError(f"cuFileDriverGetProperties failed with cuFile error {code}.")
    if hasattr(library, "cuFileDriverGetP2PFlags"):  # The system's cuFile may be of any release.
        flags = c_uint()
        library.cuFileDriverGetP2PFlags(gds.NVME, byref(flags))
        properties.nvme_paths = flags.value
    return properties


def open_in_cufile(path: str) -> DirectHandle:
    """Open a file for reads by `cuFileRead`. Raise an OSError if cuFile refuses it."""
    library, handle = libcufile(), c_void_p()
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    # A `CUfileDescr_t`: the type of handle, the descriptor, and no table of operations.
    description = (ctypes.c_int64 * 3)(_BY_DESCRIPTOR, descriptor)
    if code := library.cuFileHandleRegister(byref(handle), description):
        os.close(descriptor)
        raise OSError(f"cuFileHandleRegister failed with cuFile error {code}.")

    def close() -> None:
        library.cuFileHandleDeregister(handle)
        os.close(descriptor)

    return DirectHandle(
        close, ctypes.cast(library.cuFileRead, c_void_p).value or 0, handle.value or 0
    )


def open_in_kvikio(path: str) -> DirectHandle:
    """Open a file for reads by kvikio, which uses POSIX reads where cuFile does not serve."""
    file = require("kvikio").CuFile(path, "r")
    return DirectHandle(file.close, in_kvikio=file)


def register_with_cufile(memory: torch.Tensor) -> Callable[[], object]:
    """Let storage write straight to `memory`, and return a function that undoes that.

    That function keeps `memory` alive. Where cuFile refuses, as when the GPU's window on the bus is
    full, it reads through a buffer of its own.
    """
    library = libcufile()
    refused = library.cuFileBufRegister(c_void_p(memory.data_ptr()), c_size_t(memory.nbytes), 0)

    def deregister() -> None:
        if not refused:
            library.cuFileBufDeregister(c_void_p(memory.data_ptr()))

    return deregister
