"""Locks that survive a fork."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary


def fork_safe_lock() -> threading.Lock:
    """A module's lock. A fork waits until it is free, so a child never finds it taken."""
    lock = threading.Lock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock


_locks: WeakValueDictionary[tuple[int, int], threading.RLock] = WeakValueDictionary()
_finding = fork_safe_lock()


def lock_for(thing: object) -> threading.RLock:
    """An object's lock, which may be held for long. Each process has its own."""
    with _finding:
        return _locks.setdefault((os.getpid(), id(thing)), threading.RLock())


@contextmanager
def without_warnings() -> Iterator[None]:
    """Two threads in `catch_warnings` at once could leave warnings off for good."""
    with lock_for(warnings), warnings.catch_warnings(action="ignore"):
        yield
