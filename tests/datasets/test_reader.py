"""Other formats, through `from_reader`."""

import pickle
import threading
import time

import numpy as np
import pytest
import torch

import framefeed as ff
from tests.datasets.samples import assert_collated, clips
from tests.support import assert_same, load, noise


class Reader:
    """Counts its reads, refuses two at once, and gives the same array every time."""

    def __init__(self, length):
        self.length, self.reads = length, 0
        self.array, self.busy = np.zeros(3, np.float32), threading.Lock()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        assert self.busy.acquire(blocking=False)
        self.reads += 1
        self.array[:] = index
        time.sleep(0)
        self.busy.release()
        return {"x": self.array, "y": index}


@pytest.mark.parametrize("resident", [False, True])
def test_a_reader_is_streamed_or_resident(target, resident):
    samples = clips()
    batch = load(ff.from_reader(samples), [4, 1, 0, 4], collate="pad", resident=resident, **target)
    assert_collated(batch, samples, "pad")


def test_values_may_be_tensors_numbers_lists_or_views(executor):
    def sample(i):
        return {
            "tensor": torch.full((2,), i + 0.5, dtype=torch.bfloat16, requires_grad=True),
            "number": i,
            "flag": bool(i),
            "list": [i, 0.5],
            "view": noise((2, 3), ">f4", seed=i).T,
        }

    batch = load(ff.from_reader([sample(0), sample(1)]), **executor)
    assert_same(batch["tensor"], torch.tensor([[0.5, 0.5], [1.5, 1.5]], dtype=torch.bfloat16))
    for key in ("number", "flag", "list", "view"):
        assert_same(batch[key], np.stack([sample(0)[key], sample(1)[key]]))


def test_values_that_are_absent_or_none_are_missing(executor):
    samples = [{"a": 1}, {"a": None, "b": np.ones(2, "f4")}, {"a": 3, "b": np.ones(1, "u1")}, {}]
    batch = load(ff.from_reader(samples), collate="pad", **executor)
    assert (batch["a"].tolist(), batch["a_mask"].tolist()) == ([1, 0, 3, 0], [1, 0, 1, 0])
    assert_same(batch["b"], np.array([[0, 0], [1, 1], [1, 0], [0, 0]], "f4"))


def test_a_sample_is_read_once_for_all_its_fields_and_not_at_all_once_resident():
    dataset = ff.from_reader(reader := Reader(10))
    assert (len(dataset), reader.reads) == (10, 0)
    assert load(dataset, [3, 7, 3])["y"].tolist() == [3, 7, 3]
    assert reader.reads == 10 + 2
    with ff.Feed(dataset, resident=True, device="cpu") as feed:
        reader.reads = 0
        assert feed.load_batches([[9, 1]])[0]["x"][:, 0].tolist() == [9, 1]
    assert reader.reads == 0


def test_a_reader_need_not_be_thread_safe_and_may_reuse_its_arrays():
    with ff.Loader(ff.from_reader(Reader(300)), 4, shuffle=True, threads=4, device="cpu") as loader:
        batches = list(loader)
    assert len(batches) == 75
    for batch in batches:
        assert_same(batch["x"], batch["frame_index"].float()[:, None].expand(-1, 3))


def test_a_dataset_in_use_can_be_pickled():
    dataset = ff.from_reader(samples := clips())
    load(dataset, collate="pack")
    assert_collated(load(pickle.loads(pickle.dumps(dataset)), collate="pack"), samples, "pack")


def test_a_readers_error_reaches_the_consumer_with_its_type():
    dataset = ff.from_reader(samples := dict(enumerate(clips([1, 1]))))
    with ff.Loader(dataset, device="cpu") as loader, pytest.raises(KeyError):
        del samples[1]
        list(loader)


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (np.zeros(2), np.zeros(9), r"\(2,\).*now float64 of shape \(9,\)"),
        (np.zeros(2), None, "now missing"),
    ],
)
def test_a_sample_that_changes_shape_is_refused(before, after, words):
    dataset = ff.from_reader(samples := [{"x": np.zeros(2)}, {"x": before}])
    assert len(dataset.fields) == 1
    samples[1]["x"] = after
    with pytest.raises(ff.DataError, match=f"'x' in sample 1 .*{words}"):
        load(dataset, collate="pad")


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "is empty"),
        ([{}], "No sample .* has a value"),
        ([(np.zeros(1), 0)], "Sample 0 .* a dict of name to array"),
        ([{"x": 1}, {"x": "text"}], "'x' in sample 1 .* holds strings"),
        ([{"x": [[1], [1, 2]]}], "'x' in sample 0 .* is not an array"),
    ],
)
def test_bad_samples_are_named(samples, message):
    with pytest.raises(ff.DataError, match=message):
        load(ff.from_reader(samples))


@pytest.mark.parametrize("reader", ["data.lmdb", iter([])])
def test_what_cannot_be_indexed_is_refused(reader):
    with pytest.raises(TypeError, match="needs __len__ and __getitem__"):
        ff.from_reader(reader)


@pytest.mark.parametrize("fault", [IndexError, StopIteration])
@pytest.mark.parametrize("walk", [iter, torch.utils.data.DataLoader])
def test_an_error_on_first_use_is_not_taken_for_an_empty_dataset(fault, walk):
    class Reader(list):
        def __getitem__(self, index):
            if index == 2:
                raise fault("a bug")
            return {"x": index}

    with pytest.raises(ff.DataError, match="Sample 2 of the reader Reader raised .*a bug"):
        list(walk(ff.from_reader(Reader(range(4)))))
