"""Random splits, ours and torch's."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, random_split

import framefeed as ff
from tests.support import assert_same, load, noise, order_of

VALUES = noise((103, 2))
DATASET = ff.open_frames(VALUES)


def frames_of(sides):
    return [side.source_index(slice(None)).tolist() for side in sides]


@pytest.mark.filterwarnings("ignore:Length of split")
@pytest.mark.parametrize(
    "sizes", [[100, 3], [0, 103], [103], [0.9, 0.1], [1 / 3] * 3, [0.7, 0.2, 0.1], [1, 0]]
)
def test_the_sides_cover_the_dataset_and_are_as_long_as_torchs(sizes):
    sides = DATASET.split(sizes)
    assert list(map(len, sides)) == list(map(len, random_split(VALUES, sizes)))
    picked = frames_of(sides)
    assert sorted(frame for frames in picked for frame in frames) == list(range(103))
    for side, frames in zip(sides, picked, strict=True):
        assert frames == sorted(frames)
        if frames:
            assert_same(load(side)["frames"], VALUES[frames])


def test_every_frame_is_as_likely_to_be_held_out():
    held = [frames_of(DATASET.split([83, 20], seed=seed))[1] for seed in range(200)]
    counts = np.bincount(np.ravel(held), minlength=103)
    assert 17 < counts.min() <= counts.max() < 62  # Four deviations about the mean of 39.
    assert held[5] == frames_of(ff.synthetic(103, {"x": ()}).split([83, 20], seed=5))[1]


def test_a_split_is_the_same_in_every_release():
    """Otherwise a resumed run would train on what it had held out."""
    assert frames_of(DATASET.split([98, 5]))[1] == [11, 42, 47, 61, 87]


@pytest.mark.parametrize("sizes", [[100, 2], [0.5, 0.4], [104, -1], [1.5, -0.5], [np.nan, 1]])
def test_sizes_that_do_not_cover_the_dataset_are_refused(sizes):
    with pytest.raises(ValueError, match="add up to the 103 frames, or fractions"):
        DATASET.split(sizes)


@pytest.mark.parametrize("sizes", [0.9, [], "ab", {"train": 0.9, "test": 0.1}])
def test_sizes_have_to_be_a_list_of_numbers(sizes):
    with pytest.raises(TypeError, match=r"such as \[0.9, 0.1\]"):
        DATASET.split(sizes)


def test_torchs_subset_goes_wherever_a_dataset_does():
    outer, _ = random_split(DATASET, [50, 53], torch.Generator().manual_seed(0))
    subset = Subset(Subset(outer, range(40, 0, -2)), torch.tensor([3, -1, 3, 0]))
    wanted = np.stack([subset[i]["frames"] for i in range(4)])
    assert_same(load(subset)["frames"], wanted)
    assert_same(load(ff.concat([subset, DATASET]), range(4))["frames"], wanted)
    assert_same(load(ff.synthetic(4, {"x": ()}).with_fields({"y": subset}))["y"], wanted)
    np.testing.assert_allclose(ff.statistics(subset, "frames").mean, wanted.mean(0), rtol=1e-6)
    with ff.Loader(subset, 4, device="cpu") as loader, pickle.loads(pickle.dumps(loader)) as copy:
        assert_same(next(iter(copy))["frames"], wanted)


def test_a_state_is_refused_for_another_of_torchs_subsets():
    first, second = (ff.Loader(Subset(DATASET, p), device="cpu") for p in ([1, 2, 3], [0, 2, 3]))
    with first, second:
        assert order_of(first) == [[0], [1], [2]]
        with pytest.raises(ValueError, match="other data"):
            second.load_state_dict(first.state_dict())


def test_a_subset_that_changes_its_frames_is_not_bypassed():
    class Doubled(Subset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)["frames"]

        def __getitems__(self, indices):
            return [self[index] for index in indices]

    with pytest.raises(TypeError, match="not Doubled"):
        ff.Loader(Doubled(DATASET, [0]))
    with pytest.raises(TypeError, match="not list"):
        ff.Loader(Subset([1, 2], [0]))
