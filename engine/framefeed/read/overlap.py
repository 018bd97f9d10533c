"""Waiting for many requests at once."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextvars import copy_context
from typing import TypeVar

_Item, _Result = TypeVar("_Item"), TypeVar("_Result")
_THREADS = 64


def overlapped(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """`work` on each item, in the caller's context. The first failure in order is raised.

    Unlike a pool's, the threads are daemons: a stalled request delays neither Ctrl-C nor the exit.
    """
    tasks = [(item, Future[_Result]()) for item in items]
    waiting = deque(tasks)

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

    try:
        for _ in tasks[:_THREADS]:
            threading.Thread(target=copy_context().run, args=[serve], daemon=True).start()
        return [future.result() for _, future in tasks]
    finally:
        waiting.clear()


def interruptibly(work: Callable[[], _Result]) -> _Result:
    """Python handles Ctrl-C only on the main thread, and not while that is in a library's call."""
    if threading.current_thread() is not threading.main_thread():
        return work()
    return overlapped(lambda _: work(), [None])[0]
