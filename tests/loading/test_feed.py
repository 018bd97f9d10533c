"""The fused-prefetch API and the ownership of batches, on every executor, backend and route."""

import gc
import io
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import framefeed as ff
from framefeed.base.optional import is_installed
from tests.support import assert_same, noise, run_python, saved

FRAMES = 50


@pytest.fixture
def data(tmp_path):
    """A dataset with two files, a stored npz member and an array, and the values it should give."""
    images, labels, extra = (
        noise((FRAMES, 48, 96)),
        noise((FRAMES, 3), seed=1),
        noise(FRAMES, seed=2),
    )
    np.savez(tmp_path / "labels.npz", labels)
    files = [saved(tmp_path / "a.npy", images[:20]), saved(tmp_path / "b.npy", images[20:])]
    dataset = ff.open_frames({"image": files, "label": tmp_path / "labels.npz", "extra": extra})
    expected = {"image": images.astype(np.float64), "label": labels, "extra": extra}
    return dataset.transform("image", ff.Cast(torch.float64)), expected


def check(batch, expected, indices=None):
    frames = batch["frame_index"].cpu().numpy()
    assert list(batch) == [*expected, "frame_index"]
    assert indices is None or frames.tolist() == indices
    for name, values in expected.items():
        assert_same(batch[name], values[frames])


def test_indices_may_be_lists_arrays_or_tensors_and_negatives_wrap(target, data):
    dataset, expected = data
    lists = [
        [3, 49, 3, -1],
        np.array([19, 20], np.uint8),
        torch.tensor([-50]),
        range(5, 8),
        [torch.tensor(2)],
    ]
    with ff.Feed(dataset, **target) as feed:
        batches = feed.load_batches(lists)
        assert feed.load_batches([]) == []
    for batch, indices in zip(
        batches, [[3, 49, 3, 49], [19, 20], [0], [5, 6, 7], [2]], strict=True
    ):
        check(batch, expected, indices)


def test_the_route_asked_for_is_the_one_used(target, data):
    with ff.Feed(data[0], **target) as feed:
        feed.load_batches([[0, 30, 31]])
        stats = feed.stats
    assert stats.bytes_by_route == {target["io"]: 3 * (48 * 96 * 4 + 12), "memory": 12}
    assert stats.frames == 3
    assert stats.wait_seconds > 0


def test_chunks_come_first_in_first_out_and_two_deep(target, data):
    dataset, expected = data
    with ff.Feed(dataset, **target) as feed:
        assert (len(feed), feed.field_names) == (FRAMES, list(expected))
        assert not feed.has_pending_fused_batches()
        feed.prefetch_fused_batches([[0, 1], [2]])
        feed.prefetch_fused_batches([[40]], stream=None)
        with pytest.raises(RuntimeError, match="queue is full"):
            feed.prefetch_fused_batches([[3]])
        assert (feed.prefetch_count, feed.has_pending_fused_batches()) == (2, True)
        check(feed.load_batches([[9]])[0], expected, [9])
        for lists in ([[0, 1], [2]], [[40]]):
            for batch, indices in zip(feed.get_fused_batches(), lists, strict=True):
                check(batch, expected, indices)
        with pytest.raises(RuntimeError, match="No chunk is pending"):
            next(feed.get_fused_batches())


def test_cancelling_empties_the_queue_and_leaves_the_feed_usable(target, data):
    dataset, expected = data
    with ff.Feed(dataset, **target) as feed:
        for index in (None, 3):
            feed.prefetch_fused_batches([range(FRAMES)])
            feed.prefetch_fused_batches([[1]])
            feed.cancel_prefetch(index)
            assert feed.prefetch_count == 0
        feed.prefetch_fused_batches([[7]])
        check(next(feed.get_fused_batches()), expected, [7])


def test_many_threads_may_share_a_feed(target, data):
    dataset, expected = data

    def work(seed):
        for indices in np.random.default_rng(seed).integers(0, FRAMES, (6, 5)).tolist():
            check(feed.load_batches([indices])[0], expected, indices)

    with ff.Feed(dataset, **target) as feed, ThreadPoolExecutor(4) as pool:
        loads = [pool.submit(work, seed) for seed in range(4)]
        for first in range(10):
            feed.prefetch_fused_batches([[first, first + 20]])
            check(next(feed.get_fused_batches()), expected, [first, first + 20])
        for future in loads:
            future.result()
        assert feed.stats.frames == 4 * 6 * 5 + 20


def test_kept_batches_survive_later_epochs(target, data):
    dataset, expected = data
    with ff.Loader(dataset, 4, shuffle=True, buffer_bytes=2_000_000, **target) as loader:
        kept = [*loader, *loader]
        for batch in loader:
            for tensor in batch.values():
                tensor.zero_()
    del loader
    gc.collect()
    assert len(kept) == 26
    for batch in kept:
        check(batch, expected)


def test_a_kept_view_keeps_its_memory(target, data):
    dataset, expected = data
    with ff.Loader(dataset, 4, buffer_bytes=2_000_000, **target) as loader:
        corners = [batch["image"][:, 0, :5].detach() for batch in loader]
    assert_same(torch.cat(corners), expected["image"][:, 0, :5])


def test_editing_one_batch_does_not_disturb_anothers_backward(target, data):
    dataset, expected = data
    with ff.Feed(dataset, **target) as feed:
        first, second = feed.load_batches([[0, 1], [2, 3]])
    weight = torch.ones(3, requires_grad=True, device=first["label"].device)
    loss = (first["label"] * weight).sum()
    second["label"].mul_(0)
    loss.backward()
    assert_same(weight.grad, expected["label"][:2].sum(axis=0))


def test_saving_a_batch_writes_only_its_bytes(target, data):
    dataset, expected = data
    with ff.Feed(dataset, **target) as feed:
        batch = feed.load_batches([[i] for i in range(FRAMES)])[7]
    torch.save(batch, file := io.BytesIO())
    assert file.tell() < sum(tensor.nbytes for tensor in batch.values()) + 4096
    file.seek(0)
    check(torch.load(file), expected, [7])


def test_resident_data_needs_its_files_no_more(target, data, tmp_path):
    dataset, expected = data
    with ff.Feed(dataset, resident=True, **target) as feed:
        for path in tmp_path.iterdir():
            path.unlink()
        check(feed.load_batches([[49, 0, 21]])[0], expected, [49, 0, 21])


def test_a_feed_made_under_inference_mode_still_serves_training(executor, data):
    with torch.inference_mode():
        feed = ff.Feed(data[0], **executor)
        feed.load_batches([[0]])
    with feed:
        label = feed.load_batches([[1]])[0]["label"]
    weight = torch.ones((), requires_grad=True, device=label.device)
    (label * weight).sum().backward()
    assert weight.grad.item() == pytest.approx(data[1]["label"][1].sum())


def test_taking_batches_under_inference_mode_leaves_the_later_ones_fit_for_training(data):
    with ff.Feed(data[0], device="cpu") as feed:
        feed.prefetch_fused_batches([[index] for index in range(50)])
        batches = feed.get_fused_batches()
        with torch.inference_mode():
            for _ in range(33):
                next(batches)
        assert [batch["label"].is_inference() for batch in batches] == [False] * 17


class Gated:
    """An array whose reads announce themselves, wait for permission, and may fail."""

    shape, dtype = (10, 2), np.dtype("float32")

    def __init__(self):
        self.entered, self.allowed, self.error = threading.Event(), threading.Event(), None

    def __getitem__(self, key):
        self.entered.set()
        assert self.allowed.wait(60)
        if self.error:
            raise self.error
        return np.arange(20, dtype=np.float32).reshape(10, 2)[key]


def test_prefetching_runs_while_the_caller_goes_on(executor):
    array = Gated()
    with ff.Feed(ff.open_frames(array), **executor) as feed:
        feed.prefetch_fused_batches([[4]])
        assert array.entered.wait(60)
        array.allowed.set()
        assert next(feed.get_fused_batches())["frames"].tolist() == [[8, 9]]


@pytest.mark.parametrize(
    "error", [KeyError("mine"), MemoryError(), OSError(5, "Input/output error")]
)
def test_a_background_error_arrives_with_its_type_and_the_feed_goes_on(executor, error):
    array = Gated()
    array.allowed.set()
    array.error = error
    with ff.Feed(ff.open_frames(array), **executor) as feed:
        feed.prefetch_fused_batches([[4]])
        with pytest.raises(type(error)):
            next(feed.get_fused_batches())
        array.error = None
        feed.prefetch_fused_batches([[1]])
        assert next(feed.get_fused_batches())["frames"].tolist() == [[2, 3]]


def test_a_chunk_past_the_buffer_waits_until_it_is_asked_for(data):
    dataset, expected = data
    with ff.Feed(dataset, device="cpu", buffer_bytes=1, threads=1) as feed:
        feed.prefetch_fused_batches([[0]])
        feed.prefetch_fused_batches([[1, 2]])
        list(feed.get_fused_batches())
        time.sleep(0.05)  # Time enough for a thread to load it, if one had been asked.
        assert feed.stats.frames == 1
        check(next(feed.get_fused_batches()), expected, [1, 2])


def test_the_callers_index_array_is_neither_kept_nor_changed(data):
    indices = np.array([-1, 2])
    with ff.Feed(data[0], device="cpu") as feed:
        feed.prefetch_fused_batches([indices])
        assert indices.tolist() == [-1, 2]
        indices[:] = 0
        check(next(feed.get_fused_batches()), data[1], [49, 2])


@pytest.mark.parametrize(
    ("indices", "error", "message"),
    [
        ([0, 50], IndexError, "50 is out of range for a dataset of 50"),
        ([-51], IndexError, "-51"),
        ([2**70], IndexError, str(2**70)),
        (np.array([2**63], np.uint64), IndexError, str(2**63)),
        ([], ValueError, "empty"),
        ([1.5], TypeError, "whole numbers"),
        ([True], TypeError, "whole numbers"),
        (3, TypeError, "flat list"),
    ],
)
def test_bad_indices_are_refused_at_once(data, indices, error, message):
    with ff.Feed(data[0], device="cpu") as feed:
        for call in (feed.load_batches, feed.prefetch_fused_batches):
            with pytest.raises(error, match=message):
                call([indices])
        assert feed.prefetch_count == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "fast"}, "backend must be one of"),
        ({"io": "nmap"}, "'mmap'"),
        ({"io": "direct"}, "kvikio"),
        ({"device": "meta"}, "device must be"),
        ({"threads": 0}, "threads must be at least 1"),
        ({"buffer_bytes": -1}, "buffer_bytes"),
        ({"collate": "zip"}, "collate must be one of"),
        ({"collate": {"imgae": "pad"}}, "Did you mean 'image'"),
    ],
)
def test_bad_options_are_named(data, options, message):
    with pytest.raises(ValueError, match=message):
        ff.Feed(data[0], **{"device": "cpu", **options})


def test_what_is_named_and_missing_says_what_to_install(data, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    with pytest.raises(ImportError, match="pip install nvidia-dali"):
        ff.Feed(data[0], device="cpu", backend="dali")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="pip install cupy"):
        ff.Feed(data[0], device="cuda")


def test_auto_takes_the_gpu_and_dali_where_they_are(simulated, data):
    with ff.Feed(data[0]) as feed:
        assert (
            f"device=cuda:0, backend={'dali' if is_installed('nvidia.dali') else 'native'}"
            in repr(feed)
        )


def test_auto_warns_when_only_cupy_is_missing(simulated, data, monkeypatch):
    monkeypatch.setattr("framefeed.loading.options.is_installed", lambda _: False)
    with pytest.warns(UserWarning, match="pip install cupy"), ff.Feed(data[0]) as feed:
        assert "device=cpu" in repr(feed)


def test_a_closed_feed_says_so_and_may_be_closed_again(data):
    feed = ff.Feed(data[0], device="cpu")
    feed.close()
    feed.close()
    with pytest.raises(RuntimeError, match="closed"):
        feed.load_batches([[0]])


def test_a_used_feed_and_its_dataset_pickle(data):
    dataset, expected = data
    with ff.Feed(dataset, device="cpu") as feed:
        feed.prefetch_fused_batches([[0]])
        assert_same(dataset[-1]["image"], expected["image"][-1])
        with pickle.loads(pickle.dumps(feed)) as copy:
            check(copy.load_batches([[25]])[0], expected, [25])


@pytest.mark.slow
def test_importing_loads_no_nvidia_package_and_starts_no_thread():
    run_python("""
        import sys, threading
        import torch
        before = set(sys.modules)
        import framefeed
        loaded = {name.split(".")[0] for name in set(sys.modules) - before}
        assert not loaded & {"nvidia", "cupy", "kvikio", "cuda"}, loaded
        assert threading.active_count() == 1
    """)


def test_text_is_no_flag_for_resident():
    with pytest.raises(TypeError, match="resident must be True or False"):
        ff.Feed(ff.synthetic(4, {"x": ()}), device="cpu", resident="no")
