"""Background work and other state that stay right across a fork, and while Python exits.

A forked child has its parent's memory, but only the thread that forked. So it must neither wait
for work on the parent's pools, nor take a lock that one of their threads may have held. And once
the main thread has ended, a pool accepts no more work, though other threads may still want some.
"""

import os
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Generic, TypeVar

from framefeed.base.threads import Workers

_Value = TypeVar("_Value")


class PerProcess(Generic[_Value]):
    """A value that only the process that stored it can see. A forked child finds none.

    It takes no lock, since a fork could copy one while it is held. A pickled copy is empty.

    Args:
        value: The value for this process. None stands for no value.
    """

    def __init__(self, value: _Value | None = None) -> None:
        self.set(value)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PerProcess, ()

    def get(self) -> _Value | None:
        """Return this process's value, or None if it has stored none."""
        return self._by_pid.get(os.getpid())

    def set(self, value: _Value | None) -> None:
        """Store this process's value, and let go of any that was inherited."""
        self._by_pid: dict[int, _Value] = {} if value is None else {os.getpid(): value}

    def get_or_make(self, make: Callable[[], _Value]) -> _Value:
        """Return this process's value, after storing `make()` if there is none.

        Threads that race here may each call `make`, but all of them get the same value.
        """
        value = self.get()
        if value is None:
            value = self._by_pid.setdefault(os.getpid(), make())
            self.set(value)
        return value


class _Once(Generic[_Value]):
    """A function that remembers its result, and then lets go of its arguments."""

    def __init__(self, work: Callable[[], _Value]) -> None:
        self._work: Callable[[], _Value] | None = work
        self._result: _Value

    def __call__(self) -> _Value:
        if self._work is not None:
            self._result = self._work()
            self._work = None
        return self._result


class Task(Generic[_Value]):
    """Work that starts on a pool. Where the pool cannot do it, whoever needs the result does.

    That is so in a forked child, and where no thread can start, as while Python exits. A child gets
    the result that its parent had finished, if it had, so work that changes its arguments is not
    done to them twice.

    Args:
        work: The function to call.
        workers: The pool, which this process must have made. With None, the work waits until its
            result is needed.
        fallback: If given, it is called whenever this process's pool has no result to give: in
            place of the work, of a parent's result, and of raising `CancelledError`. Only the pool
            then refers to the work, so a shutdown frees its arguments.
    """

    def __init__(
        self,
        work: Callable[[], _Value],
        workers: Workers | None,
        fallback: Callable[[], _Value] | None = None,
    ) -> None:
        self._has_fallback = fallback is not None
        if fallback is None:
            work = fallback = _Once(work)
        self._run_here: Callable[[], _Value] | None = fallback
        self._future: PerProcess[Future[_Value]] = PerProcess(
            None if workers is None else workers.submit(work)
        )

    @property
    def is_under_way(self) -> bool:
        """Whether the pool has the work, and has not finished it."""
        future = self._future.get()
        return future is not None and not future.done()

    def result(self) -> _Value:
        """Wait for the work or do it, and hand over its result or raise its error. Call this once.

        Raises:
            CancelledError: `cancel` or a shutdown has dropped the work, and there is no fallback.
        """
        run_here, future = self._run_here, self._future.get()
        if run_here is None:
            raise RuntimeError("This task's result has been taken already.")
        # The caller alone decides how long the result lives.
        self._run_here = None
        self._future.set(None)
        if future is not None:
            try:
                return future.result()
            except CancelledError:
                if not self._has_fallback:
                    raise
            finally:
                del future  # An error's traceback would otherwise hold itself through this frame.
        return run_here()

    def cancel(self) -> None:
        """Drop the work if it is still waiting for a thread of this process. This does not wait."""
        future = self._future.get()
        if future is not None:
            future.cancel()
