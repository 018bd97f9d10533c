"""What the consumer's thread does, what it leaves to the workers, and how its time is counted."""

import os
import signal
import threading
import time

import numpy as np
import pytest

import framefeed as ff
from framefeed.base.threads import is_worker
from framefeed.devices.cpu.executor import CpuExecutor
from framefeed.loading.footprint import Footprint
from tests.support import noise, order_of, saved

VALUES = noise((40, 6))


class Clock:
    """The timer's clock, which moves only when a test says so."""

    def __init__(self):
        self.seconds = 0

    def passing(self, seconds, items):
        """Yield the items. Each takes so long, and so does finding that there are no more."""
        for item in items:
            self.seconds += seconds
            yield item
        self.seconds += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr("framefeed.loading.stats.perf_counter", lambda: clock.seconds)
    return clock


def test_a_loader_counts_all_the_time_in_next_and_none_of_the_steps(clock):
    lists = clock.passing(1, [[n] for n in range(40)])
    with ff.Loader(ff.open_frames(VALUES), batch_sampler=lists, device="cpu") as loader:
        for _ in loader:
            clock.seconds += 1000
        assert loader.stats.wait_seconds == 41


def test_a_next_that_fails_is_counted_and_a_step_before_a_break_is_not(clock):
    def failing():
        clock.seconds += 7
        yield [99]

    with ff.Loader(ff.open_frames(VALUES), batch_sampler=failing(), device="cpu") as loader:
        with pytest.raises(IndexError):
            list(loader)
        assert loader.stats.wait_seconds == 7
    with ff.Loader(ff.open_frames(VALUES), device="cpu") as loader:
        for _ in loader:
            clock.seconds += 1000
            break
        assert loader.stats.wait_seconds == 0


def test_a_feed_counts_its_calls_and_none_of_the_steps(clock):
    with ff.Feed(ff.open_frames(VALUES), device="cpu") as feed:
        feed.load_batches(clock.passing(1, [[0], [1]]))
        feed.prefetch_fused_batches(clock.passing(10, [[2], [3]]))
        for _ in feed.get_fused_batches():
            clock.seconds += 1000
        assert feed.stats.wait_seconds == 33


@pytest.fixture
def loads(monkeypatch):
    """The frames of each chunk, and whether a worker loaded it. Every chunk counts as brief."""
    loads, load = [], CpuExecutor.load

    def watched(executor, plan, *rest):
        loads.append((len(plan.request.frames), is_worker()))
        return load(executor, plan, *rest)

    monkeypatch.setattr(CpuExecutor, "load", watched)
    monkeypatch.setattr("framefeed.loading.stats._BRIEF_SECONDS", 1000)
    return loads


def test_a_warm_loader_loads_a_brief_epoch_at_once_with_no_worker(loads):
    with ff.Loader(ff.open_frames(VALUES), 4, device="cpu") as loader:
        loads.clear()
        first = order_of(loader)
        assert min(loads) == (4, True)
        loads.clear()
        assert order_of(loader) == first
    assert loads == [(40, False)]


def test_an_epoch_of_one_brief_batch_gets_no_head_start(loads, tmp_path):
    dataset = ff.open_frames(saved(tmp_path / "a.npy", VALUES))
    with ff.Loader(dataset, 40, shuffle=True, device="cpu") as loader:
        loads.clear()
        assert len({tuple(order_of(loader)[0]) for _ in range(4)}) == 4
    assert loads == [(40, True)] + [(40, False)] * 3


@pytest.mark.parametrize("code", ["reader", "transform"])
def test_users_code_stays_on_the_workers_however_brief(loads, code):
    dataset, transforms = ff.open_frames(VALUES), [dict]
    if code == "reader":
        dataset, transforms = ff.from_reader([{"x": row} for row in VALUES]), []
    with ff.Loader(dataset, 4, batch_transforms=transforms, device="cpu") as loader:
        loads.clear()
        order_of(loader), order_of(loader)
    assert {on_worker for _, on_worker in loads} == {True}


def uneven_loader():
    """Its chunks are small, and cutting one has to look at the sizes of its frames."""
    lengths = np.tile([1, 200], 100)
    rows = ff.Ragged(np.zeros(lengths.sum()), np.append(0, lengths.cumsum()))
    dataset = ff.open_frames({"x": rows})
    return ff.Loader(dataset, 2, collate="pack", buffer_bytes=20_000, device="cpu")


def take_until(event, batches):
    """Take batches as a slow loop does, which leaves the cutting to the workers."""
    taken = []
    while not event.is_set():
        taken.append(next(batches)["frame_index"].tolist())
        time.sleep(0.01)
    return taken


def on_cutting_worker(monkeypatch, act):
    """Have a worker call `act` where it cuts a chunk, and return an event that is set before."""
    is_reached, batch_bytes, pid = threading.Event(), Footprint.batch_bytes, os.getpid()

    def watched(footprint, request):
        if is_worker() and os.getpid() == pid:
            is_reached.set()
            act()
        return batch_bytes(footprint, request)

    monkeypatch.setattr(Footprint, "batch_bytes", watched)
    return is_reached


PAIRS = np.arange(200).reshape(-1, 2).tolist()


def test_a_chunk_that_a_worker_fails_to_cut_is_cut_again_when_needed(monkeypatch):
    is_reached = on_cutting_worker(monkeypatch, lambda: 1 / 0)
    with uneven_loader() as loader:
        batches = iter(loader)
        assert take_until(is_reached, batches) + order_of(batches) == PAIRS


def test_a_child_that_is_forked_while_a_worker_cuts_goes_on(monkeypatch):
    has_forked = threading.Event()
    is_reached = on_cutting_worker(monkeypatch, lambda: has_forked.wait(20))
    with uneven_loader() as loader:
        batches = iter(loader)
        taken = take_until(is_reached, batches)
        if not (child := os.fork()):
            try:
                signal.alarm(20)
                os._exit(taken + order_of(batches) != PAIRS)
            finally:
                os._exit(2)
        has_forked.set()
        assert taken + order_of(batches) == PAIRS
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("is_refused", [False, True])
def test_workers_do_not_preempt_where_the_system_allows_it(monkeypatch, is_refused):
    def refuse(*_):
        raise PermissionError

    if is_refused:
        monkeypatch.setattr(os, "sched_setscheduler", refuse)
    policies = [lambda _: os.sched_getscheduler(0)]
    with ff.Loader(ff.open_frames(VALUES), 40, batch_transforms=policies, device="cpu") as loader:
        assert list(loader) == [os.SCHED_OTHER if is_refused else os.SCHED_BATCH]
    assert os.sched_getscheduler(0) == os.SCHED_OTHER
