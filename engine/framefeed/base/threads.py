"""Threads that split one piece of work between them."""

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, TypeVar

_Result = TypeVar("_Result")

_WORKER = "framefeed"
_LEAST_SHARE_BYTES = 3 << 20  # Below this, waking a thread costs about as much as it saves.


class Workers:
    """The calling thread, with up to `size - 1` helpers from a pool."""

    def __init__(self, pool: ThreadPoolExecutor | None = None, size: int = 1) -> None:
        self._pool, self._size = pool, size
        self._submitted: set[Future[Any]] = set()

    def submit(self, work: Callable[..., _Result], *arguments: Any) -> Future[_Result] | None:
        """Start work in the background. Until it ends, it has an equal claim on the helpers.

        Gives None where no thread can start, as after the main thread has ended. The work has
        then not begun, and never will.
        """
        future: Future[_Result] = Future()
        self._start(future, work, *arguments)
        self._submitted.add(future)
        future.add_done_callback(self._submitted.discard)
        return None if future.cancelled() else future

    def split(self, work: Callable[[int, int], _Result], nbytes: int) -> list[_Result]:
        """Run `work(share, shares)` for every share. Nothing is still running on return.

        All of the work takes about as long as copying `nbytes`.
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

    def _start(self, future: Future[_Result], work: Callable[..., _Result], *given: Any) -> None:
        """Queue the work, or else cancel its future.

        The pool's own future will not do: a pool that fails to start a thread raises, and gives
        none, but has still queued the work.
        """
        assert self._pool is not None
        try:
            queued = self._pool.submit(run_unless_cancelled, future, work, *given)
        except RuntimeError:  # No thread can start, or Python is exiting.
            future.cancel()
        else:
            queued.add_done_callback(lambda _: future.cancel())  # If a shutdown has dropped it.


def run_unless_cancelled(
    future: Future[_Result], work: Callable[..., _Result], *given: Any
) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work(*given))
        except BaseException as error:
            future.set_exception(error)
            del future  # The error's traceback would otherwise hold itself through this frame.


ALONE = Workers()


def worker_pool(size: int) -> ThreadPoolExecutor:
    """Its threads start on first use, and end when it is dropped."""
    return ThreadPoolExecutor(size, _WORKER)


def is_worker() -> bool:
    """Whether the calling thread is one of a `worker_pool`."""
    return threading.current_thread().name.startswith(_WORKER)


@contextmanager
def temporary_workers(size: int) -> Iterator[Workers]:
    """Workers whose threads are gone after the block."""
    with worker_pool(size) as pool:
        yield Workers(pool, size)
