"""Compiling with Numba, and its disk cache."""

import gc
import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba import types
from numba.core import runtime
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock

_Function = TypeVar("_Function", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy"}
# These functions allocate nothing and have no branch to drop, and so compile sooner.
_LEAN = {**_OPTIONS, "no_cfunc_wrapper": True, "_nrt": False, "no_rewrites": True}

# A child forked while another thread compiles would find this lock taken for good.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


@cache
def _edition() -> str:
    """Numba notices changes only in the file that defines a function. Whatever compiled code takes
    from other files is in this package."""
    text = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(text).hexdigest()[:8]


class _Cache(FunctionCache):  # type: ignore[misc]
    """A cache only saves time, so nothing that goes wrong with it stops a run."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            # Numba's own way first imports all that it can compile, and SciPy: half of a start-up.
            # The short cut is private, so another release may lack it.
            with suppress(AttributeError, TypeError):
                runtime.rtsys.initialize(context)
                return self._load_overload(signature, context)
            return super().load_overload(signature, context)
        except Exception:  # Unpickling damaged files can raise anything.
            with suppress(OSError):
                self.flush()  # Saving would fail on a damaged index.
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, result)


@contextmanager
def _without_collections() -> Iterator[None]:
    """Compiling makes so many objects that the collector would walk all of torch's many times."""
    with global_compiler_lock:  # So that no other compiling thread, and no fork, sees it paused.
        enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if enabled:
                gc.enable()


def _cached(make: Callable[[Any], Any], function: Any, variant: str = "") -> Any:
    # Cache files and symbols are named after the function, so each variant needs its own name.
    function.__qualname__ = f"{function.__name__}_{variant}{_edition()}"
    made = make(function)
    made.compile = _without_collections()(made.compile)
    with suppress(RuntimeError):  # There is nowhere to write a cache.
        made._cache = _Cache(function)
    return made


def compiled(function: _Function) -> _Function:
    """Compile on first use. The function runs without the GIL."""
    return cast(_Function, _cached(numba.njit(nogil=True, **_LEAN), function))


def compiled_brief(function: _Function) -> _Function:
    """Compile a function so brief that giving up the GIL and waiting for it would cost more."""
    return cast(_Function, _cached(numba.njit(**_LEAN), function))


def compiled_inner(function: _Function) -> _Function:
    """Compile a function that only compiled code calls."""
    return cast(_Function, _cached(numba.njit(no_cpython_wrapper=True, **_LEAN), function))


def inlined(function: _Function) -> _Function:
    """A step of a kernel, pasted in where it is called, so that names of types stay constants."""
    return cast(_Function, numba.njit(inline="always")(function))


def compile_kernel(function: Callable[..., int], variant: str, arguments: int = 3) -> Any:
    """Compile a C function of integers, usually `(params, jobs, count)`, that has an `.address`."""
    make = partial(
        CFunc, sig=((types.int64,) * arguments, types.int64), locals={}, options=_OPTIONS
    )
    kernel = _cached(make, function, variant + "_")
    kernel.compile()
    return kernel
