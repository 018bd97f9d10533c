"""What is tried once in a process, before a user's batches depend on it."""

import threading
from collections.abc import Callable, Hashable

import torch

from framefeed.base.errors import DataError
from framefeed.base.warn import warn

causes: dict[Hashable, str] = {}
"""For each thing that was tried, why it failed, or nothing."""
warned: set[str] = set()
_lock = threading.RLock()  # One trial may need another.


class WrongBytesError(RuntimeError):
    """A known chunk did not come out as expected."""


def cause_of_failure(
    thing: Hashable, trial: Callable[[], object], failure: type[Exception] = Exception
) -> str:
    """Why `trial` raised a `failure` when it first ran for `thing`; empty if it did not."""
    with _lock:
        if thing not in causes:
            try:
                trial()
                causes[thing] = ""
            except (DataError, MemoryError, torch.cuda.OutOfMemoryError):
                raise  # These say nothing of the thing, and may not happen again.
            except failure as error:
                causes[thing] = f"{type(error).__name__}: {error}"
        return causes[thing]


def require_kernel(variant: Hashable, index: int, trial: Callable[[], object]) -> None:
    """Raise unless this kernel got a known result right when it was first tried."""
    if cause := cause_of_failure(("kernel", variant, index), trial, WrongBytesError):
        raise RuntimeError(
            f'The kernel {variant} does not work on cuda:{index} ({cause}). Use device="cpu", and '
            "report this with the output of `framefeed doctor`."
        )


def give_up(problem: str, *, named: bool, instead: str) -> None:
    """Raise for what the user `named`. For what "auto" chose, warn once, and carry on."""
    problem = problem.rstrip(".")
    if named:
        raise RuntimeError(f"{problem}. Use {instead}, or run `framefeed doctor`.")
    with _lock:
        if problem not in warned:
            warned.add(problem)
            warn(f"{problem}. Using {instead} instead.")
