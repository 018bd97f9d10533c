"""Work in the background runs once, or not at all."""

import threading
from concurrent.futures import CancelledError

import pytest

from framefeed.base.threads import Workers, worker_pool


@pytest.fixture
def held_up():
    """A pool of two, its workers, and the event that its first thread waits for."""
    freed, begun = threading.Event(), threading.Event()
    with worker_pool(2) as pool:
        workers = Workers(pool, 2)
        workers.submit(lambda: (begun.set(), freed.wait(20)))
        assert begun.wait(20)
        yield pool, workers, freed
        freed.set()


def test_work_that_is_refused_never_runs(held_up, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    (pool, workers, freed), ran = held_up, []
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert workers.submit(ran.append, "refused") is None
    freed.set()
    pool.shutdown()
    assert ran == []


def test_work_that_a_shutdown_drops_is_cancelled(held_up):
    pool, workers, freed = held_up
    workers.submit(freed.wait, 20)
    dropped = workers.submit(print)
    pool.shutdown(wait=False, cancel_futures=True)
    with pytest.raises(CancelledError):
        dropped.result(20)
