"""Calls that wait on a network, made on threads that nobody has to wait for."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future, wait
from functools import partial
from typing import TypeVar

from framefeed.base.threads import is_worker, run_unless_cancelled

_Result = TypeVar("_Result")

_GLANCE_SECONDS = 0.05
_exiting = threading.Event()
# Python joins the workers before it calls `atexit`'s functions. This hook alone comes earlier.
threading._register_atexit(_exiting.set)  # type: ignore[attr-defined]


class Errands:
    """Makes up to `most` calls at once, oldest first. Its threads end when none is left.

    A call may outlive its caller, so it must hold on to all the memory that it writes.
    """

    def __init__(self, most: int) -> None:
        self._queue: deque[Callable[[], None]] = deque()
        self._vacancies = threading.Semaphore(most)
        self._closed = False

    def run(self, calls: Iterable[Callable[[], _Result]]) -> list[_Result]:
        """Each call's result. After an error or Ctrl-C, those that have not begun are dropped.

        Raises CancelledError at once on `close`, and in a worker thread when Python exits.
        """
        futures: list[Future[_Result]] = []
        try:
            for call in calls:
                futures.append(Future())
                self._queue.append(partial(run_unless_cancelled, futures[-1], call))
            return [self._result(future) for future in futures]
        finally:
            while futures:
                futures.pop().cancel()

    def _result(self, future: Future[_Result]) -> _Result:
        while not future.done():
            if self._closed or (_exiting.is_set() and is_worker()):
                raise CancelledError
            for _ in range(len(self._queue)):
                if not self._vacancies.acquire(blocking=False):
                    break
                threading.Thread(target=self._serve, name="errand", daemon=True).start()
            wait([future], _GLANCE_SECONDS)
        try:
            return future.result()
        finally:
            del future  # An error's traceback would otherwise hold itself through this frame.

    def _serve(self) -> None:
        try:
            while not self._closed:
                self._queue.popleft()()
        except IndexError:
            pass
        finally:
            self._vacancies.release()

    def close(self) -> None:
        self._closed = True
