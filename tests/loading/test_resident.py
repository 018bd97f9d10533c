"""resident=True: the stored bytes are read once, and stay on the device."""

import tracemalloc
from collections import Counter
from unittest import mock

import h5py
import numpy as np
import pytest
import torch

import framefeed as ff
from framefeed.routes.local import LocalFiles
from tests.formats.bitshuffled import write_bitshuffled
from tests.support import assert_same, load, noise, saved

X = noise((20, 6, 5), "u2")


def test_the_stored_type_is_kept_and_the_file_is_read_once(target, tmp_path):
    dataset = ff.open_frames(path := saved(tmp_path / "x.npy", X))
    with ff.Feed(
        dataset.transform("frames", ff.Cast(torch.float32)), resident=True, **target
    ) as feed:
        assert sum(feed.stats.bytes_by_route.values()) == X.nbytes
        path.unlink()
        for _ in range(2):
            (batch,) = feed.load_batches([range(19, -1, -1)])
            assert_same(batch["frames"], X[::-1].astype("f4"))
            batch["frames"].zero_()
        assert feed.stats.bytes_by_route["resident"] == 2 * X.nbytes


def test_only_the_frames_of_a_subset_are_loaded_each_once(executor, tmp_path):
    paths = [
        saved(tmp_path / f"{i}.npy", x)
        for i, x in enumerate((X[:8], X[8:11], X[11:].astype(">u2")))
    ]
    picks = [19, 2, 2, 12, 7]
    dataset = ff.open_frames(paths).subset(picks).with_fields({"label": np.arange(5)})
    with ff.Feed(dataset, resident=True, **executor) as feed:
        assert sum(feed.stats.bytes_by_route.values()) == 4 * X[0].nbytes + 5 * 8
        (batch,) = feed.load_batches([range(5)])
    assert_same(batch["frames"], X[picks])
    assert batch["label"].tolist() == [0, 1, 2, 3, 4]


def test_frames_of_unequal_length_are_packed(executor):
    batch = load(
        ff.open_frames([X[:3], X[3:6, :2]]), [4, 1], resident=True, collate="pack", **executor
    )
    assert_same(batch["frames"], np.concatenate([X[4, :2], X[1]]))


def test_data_that_takes_several_steps_to_read_arrives_whole(executor):
    large = np.arange(40 << 18, dtype=np.int32).reshape(40, -1)
    dataset = ff.open_frames({"x": [large[:, :3].copy(), large], "y": np.arange(80)})
    batch = load(dataset, range(80), resident=True, collate="pack", **executor)
    assert_same(batch["x"], np.concatenate([large[:, :3].ravel(), large.ravel()]))
    assert batch["y"].tolist() == list(range(80))


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.slow
def test_a_step_is_read_while_the_one_before_is_uploaded(simulated, tmp_path, compressed):
    values, path = (
        np.zeros((70, 512, 512), np.float32),
        tmp_path / ("x.h5" if compressed else "x.npy"),
    )
    values[:, 0, 0] = np.arange(70)
    write_bitshuffled(path, values) if compressed else saved(path, values)
    dataset, queued_while_reading, read = ff.open_frames(path), [], LocalFiles.read

    def noting(*arguments):
        queued_while_reading.append(simulated.pending())
        return read(*arguments)

    with mock.patch.object(LocalFiles, "read", noting), mock.patch.object(simulated, "jitter"):
        batch = load(
            dataset, [69, 0, 40], resident=True, device="cuda", backend="native", io="pread"
        )
    assert_same(batch["frames"], values[[69, 0, 40]])
    assert [count > 0 for count in queued_while_reading] == [False, True, True]


@pytest.mark.parametrize("picks", [range(20), [7, 3, 3, 19]])
def test_a_reader_is_called_once_for_each_frame(executor, picks):
    calls = Counter()

    class Reader(list):
        def __getitem__(self, index):
            calls[index] += 1
            return super().__getitem__(index)

    samples = [{"a": np.full(1 + i % 3, i), "a_": np.float32(i), "c": X[i]} for i in range(20)]
    dataset = ff.from_reader(Reader(samples)).subset(picks)
    calls.clear()
    batch = load(dataset, range(len(picks)), resident=True, collate="pack", **executor)
    assert calls == Counter(set(picks))
    assert_same(batch["a"], np.concatenate([samples[i]["a"] for i in picks]))
    assert_same(batch["c"], np.concatenate(X[list(picks)]))


@pytest.mark.parametrize("kind", [ff.Loader, ff.Feed])
def test_closing_frees_the_resident_bytes(kind):
    dataset = ff.open_frames(np.zeros((128, 1 << 16), np.uint8))
    tracemalloc.start()
    try:
        owner = kind(dataset, resident=True, device="cpu")
        _under_way = kind is ff.Loader and (batches := iter(owner), next(batches))
        held, _ = tracemalloc.get_traced_memory()
        owner.close()
        assert held - tracemalloc.get_traced_memory()[0] > 7 << 20
    finally:
        tracemalloc.stop()


def test_epochs_equal_streamed_ones(executor, tmp_path):
    dataset = ff.open_frames(saved(tmp_path / "x.npy", X))
    with ff.Loader(dataset, 6, shuffle=True, resident=True, **executor) as loader:
        batches = [*loader, *loader]
    assert len(batches) == 8
    for batch in batches:
        assert_same(batch["frames"], X[batch["frame_index"].tolist()])


def test_what_cannot_fit_is_refused_at_once_with_both_sizes(executor, tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("data", (1 << 24, 512, 512), "u2", chunks=(1, 512, 512))
    dataset = ff.open_frames(tmp_path / "x.h5").transform("frames", ff.Cast(torch.float32))
    with pytest.raises(MemoryError, match=r"8,192.0 GiB.* only [\d,]+ bytes .*resident=False"):
        ff.Feed(dataset, resident=True, **executor)


def test_generated_frames_that_a_subset_leaves_out_cost_nothing():
    generated, stored = ff.synthetic(1 << 50, {"x": (2,)}), torch.rand(4, 2)
    both = ff.concat([ff.open_frames({"x": stored}), generated, ff.open_frames({"x": -stored})])
    (batch,) = ff.Loader(both.subset([-1, 9, 2, 1 << 49, -3]), 5, resident=True, device="cpu")
    drawn = generated[5]["x"], generated[(1 << 49) - 4]["x"]
    expected = torch.stack([-stored[3], drawn[0], stored[2], drawn[1], -stored[1]])
    assert torch.equal(batch["x"], expected)
