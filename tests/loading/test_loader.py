"""Epochs, batch samplers, torch's DataLoader, and the bound on memory."""

import pickle
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

import framefeed as ff
from tests.support import assert_same, load, noise, order_of, saved, write_system

VALUES = noise((10, 3))


@pytest.fixture
def dataset(tmp_path):
    return ff.open_frames(saved(tmp_path / "a.npy", VALUES))


@pytest.fixture
def loader(dataset):
    with ff.Loader(dataset, 4, shuffle=True, device="cpu") as loader:
        yield loader


def test_iterating_again_gives_the_next_epoch_and_set_epoch_goes_back(loader):
    assert isinstance(loader, IterableDataset)
    first, second = order_of(loader), order_of(loader)
    assert (first != second, loader.epoch, len(loader)) == (True, 2, 3)
    loader.set_epoch(0)
    assert order_of(loader) == first
    loader.sampler.set_epoch(1)
    assert order_of(loader) == second


def test_an_epoch_ends_with_its_last_batch_not_with_stop_iteration(loader):
    batches = iter(loader)
    for _ in range(len(loader)):
        assert loader.epoch == 0
        next(batches)
    assert (loader.epoch, loader.state_dict()["position"]) == (1, 0)
    assert list(batches) == []
    assert loader.epoch == 1


def test_iter_alone_starts_nothing_and_fixes_nothing(loader):
    loader.set_epoch(5)
    expected = order_of(loader)
    loader.set_epoch(0)
    threads, frames = threading.active_count(), loader.stats.frames
    batches = iter(loader)
    assert (threading.active_count() <= threads, loader.stats.frames) == (True, frames)
    loader.set_epoch(5)
    assert order_of(batches) == expected


def test_after_an_early_exit_the_same_epoch_starts_again(loader):
    peeked = next(iter(loader))["frame_index"].tolist()
    batches = order_of(loader)
    assert (batches[0], len(batches), loader.epoch) == (peeked, 3, 1)


def test_repeating_the_current_epoch_keeps_the_position(loader):
    batches = iter(loader)
    next(batches)
    loader.set_epoch(0)
    next(batches)
    assert loader.state_dict()["position"] == 2


def test_two_live_iterators_do_not_disturb_each_other(loader):
    pairs = list(zip(loader, loader, strict=True))
    assert len(pairs) == 3
    for first, second in pairs:
        assert_same(first["frames"], second["frames"])
    assert loader.epoch == 1


def test_a_pickled_loader_iterates_as_the_original_would(loader):
    loader.load_state_dict({**loader.state_dict(), "epoch": 2, "position": 1})
    next(iter(loader))
    with pickle.loads(pickle.dumps(loader)) as copy:
        assert len(batches := order_of(copy)) == 2
    assert batches == order_of(loader)


def test_any_torch_batch_sampler_decides_the_order(target, dataset):
    sampler = BatchSampler(DistributedSampler(dataset, 2, 1), 2, drop_last=False)
    with ff.Loader(dataset, batch_sampler=sampler, **target) as loader:
        loader.sampler.set_epoch(3)
        assert (sampler.sampler.epoch, len(loader)) == (3, 3)
        for batch, indices in zip(loader, sampler, strict=True):
            assert_same(batch["frames"], VALUES[indices])


def test_a_batch_sampler_may_be_endless_and_may_reuse_its_list(dataset):
    def endless():
        indices = [0]
        while True:
            yield indices
            indices[0] = (indices[0] + 1) % 10

    with ff.Loader(dataset, batch_sampler=endless(), device="cpu") as loader:
        assert order_of(batch for batch, _ in zip(loader, range(25), strict=False)) == [
            [i % 10] for i in range(25)
        ]


def test_a_batch_sampler_excludes_other_ordering_and_state(dataset):
    with pytest.raises(ValueError, match="cannot be combined with batch_size, shuffle, world_size"):
        ff.Loader(dataset, 2, shuffle=True, world_size=2, batch_sampler=[[0]], device="cpu")
    with ff.Loader(dataset, batch_sampler=[[0]], device="cpu") as loader:
        for call in (loader.state_dict, lambda: loader.load_state_dict({})):
            with pytest.raises(RuntimeError, match="batch_sampler"):
                call()


def test_the_loader_works_inside_a_dataloader_without_workers_only(loader):
    wrapped = DataLoader(loader, batch_size=None)
    assert len(wrapped) == 3
    for batch in wrapped:
        assert_same(batch["frames"], VALUES[batch["frame_index"]])
    with pytest.raises(RuntimeError, match="has its own threads"):
        list(DataLoader(loader, batch_size=None, num_workers=1, multiprocessing_context="fork"))


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_dataset_works_in_dataloader_workers(dataset, start):
    assert_same(dataset[3]["frames"], VALUES[3])
    batches = list(
        DataLoader(dataset, 4, num_workers=2, multiprocessing_context=start, timeout=240)
    )
    assert_same(torch.cat([batch["frames"] for batch in batches]), VALUES)
    assert order_of(batches) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


@pytest.mark.parametrize("io", ["mmap", "pread"])
def test_memory_is_bounded_by_the_buffer_not_the_data(tmp_path, io):
    path = tmp_path / "sparse.npy"
    np.lib.format.open_memmap(path, "w+", np.float32, (4000, 128, 128)).flush()
    with ff.Loader(
        ff.open_frames(path), 4, shuffle=True, device="cpu", io=io, buffer_bytes=8 << 20
    ) as loader:
        ff.Feed(ff.open_frames(path), device="cpu", io=io).load_batches([[0]])
        order_of(ff.Loader(ff.synthetic(9, {"x": ()}), shuffle=True, device="cpu"))
        tracemalloc.start()
        try:
            assert len(order_of(loader)) == 1000
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert 1 << 20 < peak < 12 << 20


def test_memory_is_used_again_only_once_it_is_free(tmp_path):
    with ff.Feed(ff.open_frames(noise((4, 200, 200))), device="cpu") as feed:

        def load():
            return feed.load_batches([[0, 1]])[0]["frames"]

        kept = load().numpy()[1, 5:]
        second = load().data_ptr()
        assert abs(second - kept.ctypes.data) > kept.nbytes
        assert load().data_ptr() == second


@pytest.mark.parametrize("subset", [False, True])
def test_a_run_of_large_frames_is_loaded_in_small_chunks(subset):
    dataset = ff.concat([ff.synthetic(300, {"x": (250_000,)}), ff.synthetic(10**6, {"x": (4,)})])
    dataset = dataset.subset(slice(300)) if subset else dataset
    with ff.Loader(dataset, device="cpu", buffer_bytes=16 << 20) as loader:
        for step, _ in zip(range(200), loader, strict=False):
            assert loader.stats.frames - step <= 17


def test_a_field_whose_rows_are_no_longer_atoms_gets_its_own_offsets(tmp_path):
    for atoms in (4, 6):
        write_system(tmp_path / str(atoms), [0] * atoms, (1,), force=3 * atoms)
    dataset = ff.open_deepmd(tmp_path).transform("force", ff.Pad((0, 2, 0, 0)))
    batch = load(dataset.transform("coord", ff.Scale(2)), collate="pack")
    assert (batch["atom_ptr"].tolist(), batch["force_ptr"].tolist()) == ([0, 4, 10], [0, 6, 14])
    assert "coord_ptr" not in batch
