"""The options that Feed and Loader share, checked, and with "auto" decided."""

import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch

from framefeed.base.errors import one_of, whole_number
from framefeed.base.machine import default_threads, local_rank
from framefeed.base.optional import install_hint, installed, require
from framefeed.devices.cuda import device as hardware
from framefeed.devices.cuda import known
from framefeed.devices.cuda.executor import require_right, verify
from framefeed.devices.cuda.first_use import cause_of_failure, give_up
from framefeed.plan.spec import Collate
from framefeed.read.node_cache import NodeCache

_DEFAULT_BUFFER_BYTES = 256 << 20
_CUDA_LANES = 3  # One chunk can be read while a second is copied and a third is converted.


class Options(NamedTuple):
    """As the user gave them."""

    device: Any = "auto"
    backend: str = "auto"
    io: str = "auto"
    collate: Collate = "stack"
    resident: bool = False
    threads: int | None = None
    buffer_bytes: int | None = None
    batch_transforms: tuple[Any, ...] = ()
    cache: str | os.PathLike[str] | None = None
    cache_bytes: int | None = None


class Settings(NamedTuple):
    device: torch.device
    backend: str
    io: str
    threads: int
    buffer_bytes: int
    cache: NodeCache | None


def settle(options: Options) -> Settings:
    """What is asked for by name and is not available is an error, never a silent fallback."""
    backend = one_of("backend", options.backend, ("auto", "dali", "native"))
    io = one_of("io", options.io, ("auto", "mmap", "pread", "direct"))
    device = choose_device(options.device)
    if device.type == "cuda" and options.device == "auto" and not installed("cupy"):
        warnings.warn(
            f"There is a GPU, but without CuPy batches stay on the CPU: {install_hint('cupy')}. "
            'Pass device="cpu" if that is what you want.',
            stacklevel=5,
        )
        device = torch.device("cpu")
    on_gpu = device.type == "cuda"
    if backend == "dali":
        require("nvidia.dali")
    if on_gpu and backend != "native" and installed("nvidia.dali"):
        backend = "dali" if _dali_works(device.index, named=backend == "dali") else "native"
    elif backend == "auto":
        backend = "native"
    if io == "direct":
        if not on_gpu:
            raise ValueError(
                'io="direct" reads into GPU memory, but the device is the CPU. Use "mmap" or '
                '"pread", '
                f"or a CUDA device with kvikio: {install_hint('kvikio')}."
            )
        require("kvikio")
    threads = (
        max(default_threads(), _CUDA_LANES if on_gpu else 1)
        if options.threads is None
        else options.threads
    )
    buffer_bytes = _DEFAULT_BUFFER_BYTES if options.buffer_bytes is None else options.buffer_bytes
    return Settings(
        device,
        backend,
        io,
        whole_number("threads", threads, 1),
        whole_number("buffer_bytes", buffer_bytes, 1),
        _node_cache(options.cache, options.cache_bytes),
    )


def _node_cache(folder: Any, limit: int | None) -> NodeCache | None:
    if folder is None:
        if limit is not None:
            raise ValueError("cache_bytes needs cache=, the folder to keep fetched ranges in.")
        return None
    if not isinstance(folder, str | os.PathLike) or "://" in os.fspath(folder):
        raise TypeError("cache must be the path of a folder on this machine.")
    limit = None if limit is None else whole_number("cache_bytes", limit, 1)
    return NodeCache(Path(folder).expanduser().absolute(), limit)


def _dali_works(index: int, named: bool) -> bool:
    """Whether DALI uploads a known chunk correctly. If not, this warns once or raises."""

    def trial() -> None:
        verify(known.for_kernel(known.BYTE_COPY.variant), index, "dali")

    # What would fail without DALI too is not to be blamed on it.
    require_right(known.BYTE_COPY.variant, index)
    if cause := cause_of_failure(("DALI", index), trial):
        give_up(f"DALI does not work here: {cause}", named=named, instead='backend="native"')
    return not cause


def choose_device(wanted: Any) -> torch.device:
    """The CPU, or a CUDA device with its index."""
    if isinstance(wanted, str) and wanted == "auto":
        wanted = "cuda" if hardware.device_count() else "cpu"
    try:
        device = torch.device("cuda", wanted) if isinstance(wanted, int) else torch.device(wanted)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f'device must be "auto", "cpu" or a CUDA device, not {wanted!r}.')
    if device.type == "cpu":
        return torch.device("cpu")
    count = hardware.device_count()
    if not count:
        cause = (
            "finds no GPU"
            if torch.version.cuda
            else "was built without CUDA; install a CUDA build of it"
        )
        raise RuntimeError(
            f"device={wanted!r} was asked for, but torch {torch.__version__} {cause}. "
            f"The GPU path also needs CuPy: {install_hint('cupy')}."
        )
    given: int | None = device.index
    index = _default_index(count) if given is None else given
    if index >= count:
        raise RuntimeError(f"device={wanted!r} was asked for, but torch sees only {count} GPU(s).")
    return torch.device("cuda", index)


def _default_index(count: int) -> int:
    """The device that the program has chosen, or else the local rank's."""
    # A scheduler may show each rank only its own GPU, which is then device 0.
    own, current = local_rank() % count, hardware.current_index()
    if current != 0 or own == 0:
        return current or own
    # Device 0 is also current where nothing was chosen. Choosing or using it leaves a context.
    return 0 if hardware.has_context(0) and not hardware.has_context(own) else own
