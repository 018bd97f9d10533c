"""Threads that split one piece of work between them."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

_Result = TypeVar("_Result")

_LEAST_SHARE_BYTES = 1 << 20  # Below this, waking a thread costs about as much as it saves.
_MOST_THREADS = 16  # Memory bandwidth is spent by then.


def default_threads() -> int:
    """This process's part of the cores that it may run on."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    neighbours = os.environ.get("LOCAL_WORLD_SIZE", "1")
    ranks = max(1, int(neighbours)) if neighbours.isdecimal() else 1
    return max(1, min((cores or 1) // ranks, _MOST_THREADS))


class Crew:
    """The calling thread, with up to `size - 1` helpers from a pool."""

    def __init__(self, pool: ThreadPoolExecutor | None = None, size: int = 1) -> None:
        self._pool, self._size = pool, size

    def split(self, work: Callable[[int, int], _Result], nbytes: int) -> list[_Result]:
        """Run `work(share, shares)` for every share. Nothing is still running on return."""
        shares = min(self._size, nbytes // _LEAST_SHARE_BYTES)
        if shares <= 1 or self._pool is None:
            return [work(0, 1)]
        futures = []
        try:
            for share in range(1, shares):
                try:
                    futures.append(self._pool.submit(work, share, shares))
                except RuntimeError:  # The pool has shut down, as it does when Python exits.
                    break
            results = [work(share, shares) for share in (0, *range(len(futures) + 1, shares))]
            for share, future in enumerate(futures, 1):
                # A share that no helper has taken yet is done sooner here.
                results.append(work(share, shares) if future.cancel() else future.result())
        except BaseException:
            # The helpers write to memory that the caller is about to free.
            wait([future for future in futures if not future.cancel()])
            raise
        return results


ALONE = Crew()


@contextmanager
def temporary_crew(size: int) -> Iterator[Crew]:
    """A crew whose threads are gone after the block."""
    with ThreadPoolExecutor(size, "framefeed") as pool:
        yield Crew(pool, size)
