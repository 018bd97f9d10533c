"""Compiling with Numba, and its disk cache."""

import hashlib
import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba import types
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys

_Function = TypeVar("_Function", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy"}
# These functions allocate nothing and have no branch to drop, and so compile sooner.
_LEAN = {**_OPTIONS, "no_cfunc_wrapper": True, "_nrt": False, "no_rewrites": True}

# Compiled code takes in constants and primitives from these files, but Numba's cache notices
# changes only in the file that defines a function.
_SHARED_SOURCES = (
    "compiling.py",
    "copying.py",
    "records.py",
    "convert.py",
    "vector.py",
    "intrinsics.py",
)


# A child forked while another thread compiles would find this lock taken for good.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


@cache
def _edition() -> str:
    here = Path(__file__).parent
    text = b"".join((here / name).read_bytes() for name in _SHARED_SOURCES)
    return hashlib.sha256(text).hexdigest()[:8]


class _Cache(FunctionCache):  # type: ignore[misc]
    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba would first import all that it can compile, and SciPy: half of a start-up."""
        if not hasattr(self, "_load_overload"):
            return super().load_overload(signature, context)
        rtsys.initialize(context)
        return self._load_overload(signature, context)


def _cached(make: Callable[[Any], Any], function: Any, variant: str = "") -> Any:
    # Cache files and symbols are named after the function, so each variant needs its own name.
    function.__qualname__ = f"{function.__name__}_{variant}{_edition()}"
    made = make(function)
    try:
        made._cache = _Cache(function)
    except RuntimeError as error:
        if "no locator available" not in str(error):  # Nowhere to write a cache.
            raise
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


def compile_kernel(function: Callable[[int, int, int], int], variant: str) -> Any:
    """Compile `function(params, jobs, count)` so that `call` can run it by its `.address`."""
    make = partial(CFunc, sig=((types.int64,) * 3, types.int64), locals={}, options=_OPTIONS)
    kernel = _cached(make, function, variant + "_")
    kernel.compile()
    return kernel
