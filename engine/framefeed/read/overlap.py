"""Waiting for many requests at once."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextvars import ContextVar, copy_context
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_THREADS = 64
_spare: ContextVar[threading.Semaphore | None] = ContextVar("spare threads", default=None)


def overlapped(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """`work` on each item, in the caller's context. The first failure in order is raised.

    Unlike a pool's, the threads are daemons: a stalled request delays neither Ctrl-C nor the exit.
    Calls from within `work` share them.
    """
    tasks = [(item, Future[_Result]()) for item in items]
    waiting, outer = deque(tasks), _spare.get()
    spare = outer or threading.Semaphore(_THREADS)

    def serve() -> None:
        while True:
            try:
                item, future = waiting.popleft()
            except IndexError:
                return
            try:
                future.set_result(work(item))
            except BaseException as error:
                waiting.clear()
                future.set_exception(error)

    def assist() -> None:
        _spare.set(spare)
        serve()
        spare.release()

    try:
        for _ in range(len(tasks) - bool(outer)):
            if not waiting or not spare.acquire(blocking=False):
                break
            threading.Thread(target=copy_context().run, args=[assist], daemon=True).start()
        if outer:
            serve()
        return [future.result() for _, future in tasks]
    finally:
        waiting.clear()


def interruptibly(work: Callable[[], _Result]) -> _Result:
    """Python handles Ctrl-C only on the main thread, and not while that is in a library's call."""
    if threading.current_thread() is not threading.main_thread():
        return work()
    return overlapped(lambda _: work(), [None])[0]
