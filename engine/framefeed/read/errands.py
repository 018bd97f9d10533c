"""Calls that wait on a network, made on threads that nobody has to wait for."""

import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, Future, wait
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from framefeed.base.threads import is_worker, run_unless_cancelled

_Result = TypeVar("_Result")

_GLANCE_SECONDS = 0.05
_IDLE_SECONDS = 1
_exiting = threading.Event()
# Python joins the workers before it calls `atexit`'s functions. This hook alone comes earlier.
threading._register_atexit(_exiting.set)  # type: ignore[attr-defined]


class Errands:
    """Makes up to `most` calls at once, oldest first. Its threads end when they have been idle.

    A call may outlive its caller, so it must hold on to all the memory that it writes.
    """

    def __init__(self, most: int) -> None:
        self._most, self._closed = most, False
        self._queue: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._unfinished: set[Future[Any]] = set()
        self._threads: set[threading.Thread] = set()
        self._hiring = threading.Lock()

    def run(self, calls: Sequence[Callable[[], _Result]]) -> list[_Result]:
        """Each call's result. After an error or Ctrl-C, those that have not begun are dropped.

        Raises CancelledError at once on `close`, and in a worker thread when Python exits.
        """
        futures: list[Future[_Result]] = [Future() for _ in calls]
        try:
            for future, call in zip(futures, calls, strict=True):
                future.add_done_callback(self._unfinished.discard)
                self._unfinished.add(future)
                self._queue.put(partial(run_unless_cancelled, future, call))
            for first in range(0, len(futures), self._most):
                self._wait_for(futures[first : first + self._most])
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def _wait_for(self, futures: Collection[Future[Any]]) -> None:
        while futures:
            if self._closed or (_exiting.is_set() and is_worker()):
                raise CancelledError
            self._hire()
            done, futures = wait(futures, _GLANCE_SECONDS, FIRST_EXCEPTION)
            for future in done:
                future.result()

    def _hire(self) -> None:
        with self._hiring:
            while len(self._threads) < min(len(self._unfinished), self._most) and not self._closed:
                thread = threading.Thread(target=self._serve, name="errand", daemon=True)
                thread.start()
                self._threads.add(thread)

    def _serve(self) -> None:
        with suppress(Empty):
            while not self._closed:
                self._queue.get(timeout=_IDLE_SECONDS)()
        with self._hiring:
            self._threads.discard(threading.current_thread())

    def close(self) -> None:
        self._closed = True
        for _ in range(self._most):
            self._queue.put(lambda: None)
