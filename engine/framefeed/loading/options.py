"""The options that Feed and Loader share, checked, and with "auto" decided."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

from framefeed.base.errors import check_choice, check_int
from framefeed.base.machine import default_threads, gpu_count
from framefeed.base.optional import install_hint, is_installed, require
from framefeed.base.redaction import quoted
from framefeed.base.warn import warn
from framefeed.loading.gpu_choice import default_gpu, visible_gpu_count
from framefeed.plan.spec import Collate
from framefeed.routes.node_cache import NodeCache

_DEFAULT_BUFFER_BYTES = 256 << 20
_CUDA_LANES = 3  # One chunk can be read while a second is copied and a third is converted.


class Options(NamedTuple):
    """The options as the user gave them. `Loader` explains each."""

    device: str | int | torch.device = "auto"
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
    """What an engine runs with: the options, with the defaults filled in."""

    device: torch.device
    """The CPU, or a CUDA device with its index."""
    backend: str
    """Either "dali" or "native"."""
    io: str
    """It may still be "auto", since an executor picks a route for each chunk."""
    threads: int
    buffer_bytes: int
    cache: NodeCache | None


def validate_options(options: Options) -> None:
    """Refuse values that would be wrong on any device."""
    check_choice("backend", options.backend, ("auto", "dali", "native"))
    check_choice("io", options.io, ("auto", "mmap", "pread", "direct"))
    if options.threads is not None:
        check_int("threads", options.threads, 1)
    if options.buffer_bytes is not None:
        check_int("buffer_bytes", options.buffer_bytes, 1)


def leaves_gpu_open(options: Options) -> bool:
    """Return whether the options ask for one of several GPUs, and do not say which."""
    wanted = options.device
    if not isinstance(wanted, str | torch.device) or str(wanted) not in ("auto", "cuda"):
        return False
    return is_installed("cupy") and visible_gpu_count() > 1


def resolve_options(options: Options) -> Settings:
    """Decide the device, backend and defaults. What is named and is not available is an error."""
    validate_options(options)
    device = choose_device(options.device)
    if device.type == "cuda" and options.device == "auto" and not is_installed("cupy"):
        warn(
            f"There is a GPU, but without CuPy batches stay on the CPU: {install_hint('cupy')}. "
            'Pass device="cpu" if that is what you want.'
        )
        device = torch.device("cpu")
    on_gpu = device.type == "cuda"
    backend = _choose_backend(options.backend, device)
    if options.io == "direct":
        if not on_gpu:
            raise ValueError(
                'io="direct" reads into GPU memory, but the device is the CPU. Use "mmap" or '
                f'"pread", or a CUDA device with kvikio: {install_hint("kvikio")}.'
            )
        require("kvikio")
    threads = options.threads
    if threads is None:
        threads = max(default_threads(), _CUDA_LANES if on_gpu else 1)
    buffer_bytes = _DEFAULT_BUFFER_BYTES if options.buffer_bytes is None else options.buffer_bytes
    return Settings(
        device=device,
        backend=backend,
        io=options.io,
        threads=int(threads),
        buffer_bytes=int(buffer_bytes),
        cache=node_cache(options),
    )


def node_cache(options: Options) -> NodeCache | None:
    """Return the cache that the options ask for, if any."""
    folder, limit = options.cache, options.cache_bytes
    if folder is None:
        if limit is not None:
            raise ValueError("cache_bytes needs cache=, the folder to keep fetched ranges in.")
        return None
    if not isinstance(folder, str | os.PathLike) or "://" in os.fspath(folder):
        raise TypeError("cache must be the path of a folder on this machine.")
    limit = None if limit is None else check_int("cache_bytes", limit, 1)
    return NodeCache(Path(folder).expanduser().absolute(), limit)


def _choose_backend(wanted: str, device: torch.device) -> str:
    """Return "dali" or "native". On a GPU, DALI is taken only after a trial."""
    if wanted == "dali":
        require("nvidia.dali")
    if device.type == "cuda" and wanted != "native" and is_installed("nvidia.dali"):
        return "dali" if _dali_works(device.index, named=wanted == "dali") else "native"
    return "native" if wanted == "auto" else wanted


def _dali_works(index: int, named: bool) -> bool:
    """Return whether DALI uploads a known chunk to this GPU correctly.

    If it does not, this raises where the user has `named` DALI, and otherwise warns once.
    """
    from framefeed.devices.cuda import known
    from framefeed.devices.cuda.executor import check_kernel, verify
    from framefeed.devices.cuda.first_use import cause_of_failure, fall_back_or_raise

    def trial() -> None:
        verify(known.for_kernel(known.BYTE_COPY.variant), index, "dali")

    # What would fail without DALI too is not to be blamed on it.
    check_kernel(known.BYTE_COPY.variant, index)
    if cause := cause_of_failure(("DALI", index), trial):
        fall_back_or_raise(
            f"DALI does not work here: {cause}", named=named, instead='backend="native"'
        )
    return not cause


def choose_device(wanted: Any) -> torch.device:
    """Return what a user's `device` means now: the CPU, or a CUDA device with its index."""
    if isinstance(wanted, str) and wanted == "auto":
        wanted = "cuda" if gpu_count() else "cpu"
    try:
        device = torch.device("cuda", wanted) if isinstance(wanted, int) else torch.device(wanted)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f'device must be "auto", "cpu" or a CUDA device, not {quoted(wanted)}.')
    if device.type == "cpu":
        return torch.device("cpu")
    count = gpu_count()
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
    named_index: int | None = device.index
    index = default_gpu(count) if named_index is None else named_index
    if index >= count:
        raise RuntimeError(f"device={wanted!r} was asked for, but torch sees only {count} GPU(s).")
    return torch.device("cuda", index)
