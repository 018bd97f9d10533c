"""The bound on memory, and sizes that are out of reach."""

import tracemalloc

import numpy as np
import pytest

import framefeed as ff
from tests.support import noise, order_of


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


@pytest.fixture
def uneven():
    """50,000 frames of 4 bytes, then 256 of 256 KiB."""
    return ff.concat([ff.synthetic(50_000, {"x": (1,)}), ff.synthetic(256, {"x": (1 << 16,)})])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4},
        {"batch_size": ff.Budget(1 << 17)},
        {"batch_size": 4, "shuffle": ff.Blocks(256, 1)},
        {"batch_size": 4, "shuffle": True, "weights": [100, 1]},
        {"batch_size": 4, "shuffle": True, "collate": "pad"},
        {"batch_sampler": np.arange(50_256).reshape(-1, 4)},
    ],
    ids=["ordered", "budget", "blocks", "weights", "padded", "sampled"],
)
def test_a_sudden_run_of_large_frames_stays_near_the_buffer(uneven, options):
    buffer = 8 << 20 if isinstance(options.get("batch_size"), ff.Budget) else 4 << 20
    options = {"collate": "pack", "device": "cpu", "buffer_bytes": buffer, **options}
    with ff.Loader(uneven, **options) as loader:
        next(iter(loader))
        tracemalloc.start()
        try:
            frames = sum(len(batch["frame_index"]) for batch in loader)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert frames == len(uneven)
    assert peak < 2.5 * buffer


def test_a_feed_loads_no_second_chunk_of_large_frames_past_the_buffer(uneven):
    with ff.Feed(uneven, device="cpu", buffer_bytes=4 << 20, threads=1) as feed:
        feed.prefetch_fused_batches([range(-12, 0)])
        feed.prefetch_fused_batches([range(-24, -12)])
        list(feed.get_fused_batches())
        # One thread works in turn, so a second chunk would have begun before this third.
        feed.cancel_prefetch()
        feed.prefetch_fused_batches([[0]])
        list(feed.get_fused_batches())
        assert feed.stats.frames == 13


@pytest.mark.parametrize(
    ("length", "shape", "batch", "message"),
    [
        (4, (2**31, 2**31), 4, "limit"),
        (64, (2**29, 2**29), 64, "limit"),
        (2**20, (2**15, 2**15), 2**12, "4,096 frames at once needs .* is free"),
        (2**50, (), 2**36, "needs .* is free"),
    ],
)
def test_a_batch_that_cannot_fit_is_refused_with_the_limit(length, shape, batch, message):
    def dataset():
        return ff.synthetic(length, {"x": shape})

    for load in (
        lambda: next(iter(ff.Loader(dataset(), batch, device="cpu"))),
        lambda: next(iter(ff.Loader(dataset(), batch_sampler=[range(batch)], device="cpu"))),
        lambda: ff.Feed(dataset(), device="cpu").load_batches([range(batch)]),
    ):
        with pytest.raises((MemoryError, ValueError), match=message):
            load()


def test_other_absurd_sizes_are_refused_with_the_limit():
    dataset = ff.synthetic(2**50, {"x": (2**20,)})
    with pytest.raises(ValueError, match="threads is too large.*limit is 4,096"):
        ff.Feed(dataset, threads=10**9, device="cpu")
    with pytest.raises(ValueError, match="A Budget has to look.*limit is 4,294,967,296"):
        ff.Loader(dataset, ff.Budget(2**21), device="cpu")
    with pytest.raises(IndexError, match="out of range"):
        ff.Feed(dataset, device="cpu").load_batches([range(2**70)])


def test_a_batch_size_beyond_the_dataset_is_one_batch():
    loader = ff.Loader(ff.synthetic(3, {"x": ()}), 2**61, buffer_bytes=2**61, device="cpu")
    assert order_of(loader) == [[0, 1, 2]]
