"""The next epoch is begun before this one ends, and nothing but the waiting shows it."""

import os
import threading
import weakref
from functools import cache

import numpy as np
import pytest

import framefeed as ff
from framefeed.devices.cpu.executor import CpuExecutor
from tests.formats.blocks import write
from tests.storage import distant
from tests.support import assert_same, noise, order_of, saved

VALUES = noise((40, 6))


@pytest.fixture
def path(tmp_path):
    return saved(tmp_path / "a.npy", VALUES)


class Loads:
    """Watches the executor's seam. `fault` is raised by the load that starts with `frames`."""

    def __init__(self, monkeypatch):
        self.done, self.frames, self.fault = [], None, None
        self._changed, load = threading.Condition(), CpuExecutor.load

        def watched(executor, plan, *rest):
            frames = plan.request.frames.tolist()
            try:
                if self.fault and frames[: len(self.frames)] == self.frames:
                    raise self.fault
                return load(executor, plan, *rest)
            finally:
                with self._changed:
                    self.done.append(frames)
                    self._changed.notify_all()

        monkeypatch.setattr(CpuExecutor, "load", watched)

    def wait_for(self, batch):
        with self._changed:
            assert self._changed.wait_for(lambda: batch in [f[: len(batch)] for f in self.done], 20)


@pytest.fixture
def loads(monkeypatch):
    third_epoch()  # Before any load is watched.
    return Loads(monkeypatch)


def loader_of(dataset, batch_size=4, **options):
    return ff.Loader(dataset, batch_size, **{"shuffle": True, "device": "cpu", **options})


def expected(epoch, batch_size=4, **options):
    """From a new loader over an array, which never has a head start."""
    with loader_of(ff.open_frames(VALUES), batch_size, **options) as loader:
        loader.set_epoch(epoch)
        return order_of(loader)


@cache
def third_epoch():
    return expected(2)


def after_two_epochs(loader, loads):
    """The third epoch's order, once its first chunk has been loaded."""
    loads.done.clear()
    order_of(loader), order_of(loader)
    loads.wait_for(third_epoch()[0])
    return third_epoch()


@pytest.mark.parametrize("kind", ["file", "compressed", "ragged", "resident"])
def test_the_first_chunk_is_loaded_early_and_only_once(path, loads, kind):
    if kind == "compressed":
        path = write(path.with_suffix(".h5"), VALUES, chunks=(1, 6), compression="gzip")
    if kind == "ragged":
        rows = write(path.with_suffix(".h5"), VALUES.ravel(), chunks=(9,), compression="gzip")
        path = {"frames": ff.Ragged(rows, np.arange(41) * 6)}
    with loader_of(ff.open_frames(path), resident=kind == "resident") as loader:
        third = after_two_epochs(loader, loads)
        assert (loader.stats.frames, loader.epoch, loader.state_dict()["position"]) == (80, 2, 0)
        assert order_of(loader) == third
        assert loader.stats.frames == 120
    assert [frames[:4] for frames in loads.done].count(third[0]) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 3, "buffer_bytes": 6000},
        {"batch_size": ff.Budget(20), "rank": 1, "world_size": 3},
        {"shuffle": ff.Blocks(3, 2, per_rank=True), "rank": 1, "world_size": 2},
    ],
)
def test_epochs_and_states_are_those_of_new_loaders(path, executor, options):
    with loader_of(ff.open_frames(path), **options, **executor) as loader:
        for epoch in (0, 1, 2, 3, 3, 7, 8, 9, 2):
            loader.set_epoch(epoch)
            with loader_of(ff.open_frames(VALUES), **options) as new:
                new.set_epoch(epoch)
                for ours, theirs in zip(loader, new, strict=True):
                    assert_same(ours["frames"], theirs["frames"])
                    assert loader.state_dict() == new.state_dict()


def test_a_state_or_another_rank_is_not_served_the_early_chunk(path, loads, monkeypatch):
    with loader_of(ff.open_frames(path)) as loader:
        third = after_two_epochs(loader, loads)
        loader.load_state_dict({**loader.state_dict(), "position": 3})
        assert order_of(loader) == third[3:]
        order_of(loader)
        monkeypatch.setenv("RANK", "1")
        monkeypatch.setenv("WORLD_SIZE", "2")
        assert order_of(loader) == expected(4, rank=1, world_size=2)


def test_an_old_iterator_does_not_offer_a_used_chunk_again(path):
    with loader_of(ff.open_frames(path)) as loader:
        order_of(loader)
        next(old := iter(loader))
        for _ in range(8):
            next(old)
        loader.set_epoch(2)
        next(iter(loader))
        list(old)
        assert order_of(loader) == expected(2)


def test_a_file_that_changes_between_epochs_is_refused_at_the_first_batch(path, loads):
    with loader_of(ff.open_frames(path)) as loader:
        after_two_epochs(loader, loads)
        os.replace(saved(path.with_name("b.npy"), VALUES + 1), path)
        with pytest.raises(ff.DataError, match="was replaced"):
            next(iter(loader))


@pytest.mark.parametrize("lasts", [False, True])
def test_an_early_error_surfaces_only_if_its_own_epoch_meets_it(path, loads, lasts):
    loads.frames, loads.fault = third_epoch()[0], OSError("the disk is away")
    with loader_of(ff.open_frames(path)) as loader:
        third = after_two_epochs(loader, loads)
        if lasts:
            with pytest.raises(OSError, match="the disk is away"):
                next(iter(loader))
        loads.fault = None
        assert order_of(loader) == third


def test_several_chunks_are_loaded_early_and_a_later_ones_error_is_not_kept(path, loads):
    third = third_epoch()
    loads.frames, loads.fault = third[2], OSError("the disk is away")
    # A quarter of the buffer holds two batches.
    with loader_of(ff.open_frames(path), buffer_bytes=5000) as loader:
        after_two_epochs(loader, loads)
        loads.wait_for(third[2])
        loads.wait_for(third[4])
        loads.done.clear()
        loads.fault = None
        assert loader.stats.frames == 80
        assert order_of(loader) == third
        assert loader.stats.frames == 120
        assert third[2] + third[3] in loads.done and third[6] + third[7] in loads.done


def test_an_array_may_change_between_epochs(path):
    labels = np.zeros(40)
    with loader_of(ff.open_frames(path).with_fields({"label": labels}), threads=1) as loader:
        for epoch in range(4):
            labels[:] = epoch
            assert {value for batch in loader for value in batch["label"].tolist()} == {epoch}


def test_a_users_transform_is_not_called_before_its_epoch(path):
    calls, epoch = [], None
    transforms = [lambda batch: calls.append(epoch) or epoch]
    with loader_of(ff.open_frames(path), batch_transforms=transforms) as loader:
        for epoch in range(4):
            assert list(loader) == [epoch] * 10
    assert len(calls) == 40


def test_a_single_pass_and_a_bucket_load_nothing_more(path, loads, monkeypatch):
    remote = distant.installed(monkeypatch.setitem).plain(VALUES)
    for dataset, epochs in ((ff.open_frames(path), 1), (remote, 3)):
        with loader_of(dataset) as loader:
            loads.done.clear()
            for _ in range(epochs):
                order_of(loader)
        assert sum(map(len, loads.done)) == 40 * epochs


def test_a_dropped_loader_is_freed_with_its_early_chunk(path, loads):
    after_two_epochs(loader := loader_of(ff.open_frames(path)), loads)
    alive = weakref.ref(loader)
    del loader
    assert alive() is None
