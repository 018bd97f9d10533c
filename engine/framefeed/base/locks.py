"""Locks that survive a fork."""

import os
import threading


def fork_safe_lock() -> threading.Lock:
    """A module's lock. A fork waits until it is free, so a child never finds it taken."""
    lock = threading.Lock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock
