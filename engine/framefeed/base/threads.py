"""The threads that compute: pools, splitting work between them, and noticing Python's exit.

Calls that wait on a network have other threads, in `storage.request_pool`.
"""

import math
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

_Result = TypeVar("_Result")

_THREAD_NAME = "framefeed"
_LEAST_SHARE_BYTES = 3 << 20  # Below this, waking a thread costs about as much as it saves.


class Workers:
    """The calling thread, with helpers from a pool.

    Args:
        pool: Where the helpers come from. Without one, `split` runs all the work itself.
        size: The most threads, with the caller, that one `split` uses.
    """

    def __init__(self, pool: ThreadPoolExecutor | None = None, size: int = 1) -> None:
        self._pool, self._size = pool, size
        self._submitted: set[Future[Any]] = set()
        """The background work that has not ended."""

    def submit(self, work: Callable[..., _Result], *arguments: Any) -> Future[_Result] | None:
        """Start work in the background. Until it ends, it has an equal claim on the helpers.

        Returns None where no thread can start, as after the main thread has ended. The work has
        then not begun, and never will.
        """
        future: Future[_Result] = Future()
        self._start(future, work, *arguments)
        self._submitted.add(future)
        future.add_done_callback(self._submitted.discard)
        return None if future.cancelled() else future

    def split(self, work: Callable[[int, int], _Result], nbytes: int) -> list[_Result]:
        """Run `work(share, shares)` for every share, and return the results in order.

        Nothing is still running on return, even after an error. `nbytes` decides the number of
        shares: all of the work should take about as long as copying that many bytes.
        """
        threads = math.ceil(self._size / max(len(self._submitted), 1))
        shares = min(threads, nbytes // _LEAST_SHARE_BYTES)
        if shares <= 1 or self._pool is None:
            return [work(0, 1)]
        futures: list[Future[_Result]] = [Future() for _ in range(1, shares)]
        try:
            for share, future in enumerate(futures, 1):
                self._start(future, work, share, shares)
            results = [work(0, shares)]
            for share, future in enumerate(futures, 1):
                # A share that no helper has taken yet is done sooner here.
                results.append(work(share, shares) if future.cancel() else future.result())
        except BaseException:
            # The helpers write to memory that the caller is about to free.
            wait([future for future in futures if not future.cancel()])
            raise
        return results

    def split_range(
        self, work: Callable[[int, int], _Result], count: int, nbytes: int
    ) -> list[_Result]:
        """Do as `split`, but run `work(start, stop)` on equal parts of `range(count)`.

        A part may be empty.
        """

        def run_share(share: int, shares: int) -> _Result:
            return work(count * share // shares, count * (share + 1) // shares)

        return self.split(run_share, nbytes)

    def _start(
        self, future: Future[_Result], work: Callable[..., _Result], *arguments: Any
    ) -> None:
        """Queue the work, or else cancel its future.

        The pool's own future will not do: a pool that fails to start a thread raises, and gives
        none, but has still queued the work.
        """
        queued = self.offer(partial(run_unless_cancelled, future, work, *arguments))
        if queued is None:
            future.cancel()
        else:
            queued.add_done_callback(lambda _: future.cancel())  # If a shutdown has dropped it.

    def offer(self, work: Callable[[], _Result]) -> Future[_Result] | None:
        """Queue work at the least cost to the caller. It has no claim on the helpers.

        Returns None where no thread can start. The work may then run later, or never.
        """
        assert self._pool is not None
        try:
            return self._pool.submit(work)
        except RuntimeError:  # No thread can start, or Python is exiting.
            return None
        except KeyboardInterrupt:
            _register_a_thread(self._pool)
            raise


def _register_a_thread(pool: ThreadPoolExecutor) -> None:
    """Have a pool start a thread that it knows of, after Ctrl-C has cut a start short.

    The pool has no record of the thread that it was starting. At exit it wakes only those that it
    knows, which then wake the rest; with none, Python would wait for that thread for ever.
    """
    done = threading.Event()
    try:
        with suppress(RuntimeError):
            pool.submit(done.wait)  # The unknown thread may be idle, and take this one.
            pool.submit(done.wait)
    finally:
        done.set()


def run_unless_cancelled(
    future: Future[_Result], work: Callable[..., _Result], *arguments: Any
) -> None:
    """Run `work` and put its result or error in `future`, unless that is cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)
            del future  # The error's traceback would otherwise hold itself through this frame.


ALONE = Workers()
"""The calling thread, with no helpers."""


def worker_pool(size: int) -> ThreadPoolExecutor:
    """Return a pool whose threads start on first use, and end when it is dropped."""
    return ThreadPoolExecutor(size, _THREAD_NAME, initializer=_never_preempt)


def _never_preempt() -> None:
    """Tell Linux that this thread, when it wakes, is not to take the core of one that is running.

    It would often take the core of the consumer that woke it, for milliseconds. Its share of the
    cores stays the same.
    """
    with suppress(OSError):  # A sandbox may refuse.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def is_worker() -> bool:
    """Return whether the calling thread belongs to a `worker_pool`."""
    return threading.current_thread().name.startswith(_THREAD_NAME)


@contextmanager
def temporary_workers(size: int) -> Iterator[Workers]:
    """Give workers whose threads are gone after the block."""
    with worker_pool(size) as pool:
        yield Workers(pool, size)


def _watch_for_exit() -> threading.Event | None:
    """Return an event that is set before Python joins the pools' threads; None if that fails.

    The functions of `atexit` run after that join. Only this private hook comes earlier.
    """
    event = threading.Event()
    try:
        threading._register_atexit(event.set)  # type: ignore[attr-defined]
    except (AttributeError, TypeError, RuntimeError):
        return None
    return event


_exit_began = _watch_for_exit()


def python_is_exiting() -> bool:
    """Return whether the main thread has ended, so that Python waits for the pools' threads."""
    if _exit_began is not None:
        return _exit_began.is_set()
    # From the same moment, every pool refuses work. Asking in this way costs a thread.
    try:
        with ThreadPoolExecutor(1) as probe:
            probe.submit(int)
    except RuntimeError:
        return True
    return False
