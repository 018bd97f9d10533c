"""Work in the background runs once, or not at all."""

import threading
from concurrent.futures import CancelledError

import pytest

from framefeed.base.threads import Workers, temporary_workers, worker_pool
from tests.support import run_python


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


@pytest.mark.parametrize("count", [0, 2, 100])
def test_ranges_cover_the_work_once_and_in_order(count):
    with temporary_workers(3) as workers:
        parts = workers.split_range(range, count, 1 << 30)
    assert len(parts) == 3
    assert [number for part in parts for number in part] == list(range(count))


def test_python_still_has_its_private_exit_hook():
    assert callable(threading._register_atexit)


@pytest.mark.slow
@pytest.mark.parametrize("change", ["pass", "del threading._register_atexit"])
def test_a_worker_notices_the_exit_with_or_without_that_hook(change):
    code = f"""
        import concurrent.futures.process, concurrent.futures.thread, threading, time
        {change}
        from framefeed.base.threads import python_is_exiting, worker_pool

        def wait_for_exit():
            while not python_is_exiting():
                time.sleep(0.01)
            print("noticed")

        print(python_is_exiting(), flush=True)
        pool = worker_pool(1)
        pool.submit(wait_for_exit)
    """
    assert run_python(code, timeout=60).stdout.split() == ["False", "noticed"]


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [0, 0.3], ids=["busy", "idle"])
def test_python_exits_after_a_ctrl_c_while_the_first_thread_starts(seconds):
    code = f"""
        import threading, time
        from framefeed.base.threads import Workers, worker_pool

        start = threading.Thread.start

        def interrupted(thread):
            threading.Thread.start = start
            start(thread)
            time.sleep({seconds})
            raise KeyboardInterrupt

        threading.Thread.start = interrupted
        workers = Workers(worker_pool(2), 2)
        workers.submit(time.sleep, 0.1)
    """
    assert run_python(code, timeout=60, check=False).stderr.endswith("KeyboardInterrupt\n")
