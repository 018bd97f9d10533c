"""On patches, `ff.Blocks` takes each run from one region, and every patch still comes once."""

import itertools
import pickle
import tracemalloc

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import framefeed as ff
from tests.datasets.patches.cutting import Indexable
from tests.formats.blocks import write


def in_blocks(sides, block, shape, **options):
    return ff.open_patches(Indexable(np.zeros(sides, "u1"), block), shape, **options)


def unwritten(path, sides, block):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", sides, "u1", chunks=block, compression="lzf", fillvalue=1)
    return path


def loader_of(dataset, shuffle, batch_size=512, **options):
    return ff.Loader(dataset, batch_size, shuffle=shuffle, device="cpu", **options)


def epoch(loader, key="frame_index"):
    return torch.cat([batch[key] for batch in loader]).numpy()


def runs_of(dataset, size, **options):
    """The corners of each whole run."""
    corners = epoch(loader_of(dataset, ff.Blocks(size, 1), **options), "patch_start")
    return corners[: len(corners) // size * size].reshape(-1, size, corners.shape[1])


def blocks_under(runs, block):
    """How many blocks the corners of each run lie in."""
    return np.array([len(np.unique(run // block, axis=0)) for run in runs])


@given(data=st.data())
def test_every_patch_comes_once_from_any_files_and_subsets(data):
    rank = data.draw(st.integers(1, 3))
    small = st.tuples(*[st.integers(1, 4)] * rank)
    members = []
    for _ in range(data.draw(st.integers(1, 3))):
        sides = data.draw(st.tuples(*[st.integers(4, 9)] * rank))
        select = data.draw(st.sampled_from([np.s_[:], np.s_[1:], np.s_[::-2], [3, 0, 1, 1]]))
        block, step = data.draw(small | st.none()), data.draw(small)
        patches = in_blocks(sides, block, (2,) * rank, step=step, select=(select,))
        ends = sorted(data.draw(st.integers(0, len(patches))) for _ in range(2))
        chosen = range(*ends)[:: data.draw(st.sampled_from([1, -1, 2]))]
        members.append(
            patches.subset(
                data.draw(st.sampled_from([range(len(patches)), chosen, list(chosen)[::-1]]))
            )
        )
    dataset = ff.concat(members)
    shuffle = ff.Blocks(data.draw(st.integers(1, 9)), data.draw(st.integers(1, 4)))
    frames = [batch["frame_index"].tolist() for batch in loader_of(dataset, shuffle)]
    assert sorted(itertools.chain(*frames)) == list(range(len(dataset)))


def test_a_run_is_a_random_sample_of_one_blocks_corners():
    dataset = in_blocks((27, 19, 19), (8, 8, 8), (4, 4, 4))
    runs = runs_of(dataset, 8)
    assert (blocks_under(runs, 8) == 1).all()
    # Eight random draws from 0 to 7 span 6.2 on average. Neighbours would span 0 on two axes.
    assert np.allclose(np.ptp(runs, axis=1).mean(axis=0), 6.2, atol=0.2)
    assert len(np.unique(runs[:40, 0] // 8, axis=0)) > 8
    assert not np.array_equal(runs, runs_of(dataset, 8, seed=1))


def test_a_run_that_passes_its_region_goes_on_in_a_neighbour():
    runs = runs_of(in_blocks((13, 17, 13), (4, 4, 4), (2, 2, 2)), 7)
    assert set(blocks_under(runs, 4)) == {1, 2}
    assert np.ptp(runs // 4, axis=1).sum(axis=1).max() == 1


@pytest.mark.parametrize("select", [np.s_[2:], np.s_[61::-1]])
def test_regions_follow_the_blocks_and_not_the_selection(select):
    runs = runs_of(in_blocks((64,), (8,), (1,), select=(select,)), 2)
    assert (blocks_under(np.arange(64)[select][runs], 8) == 1).all()


def test_regions_grow_along_the_axis_on_which_patches_overlap():
    runs = runs_of(in_blocks((68, 8, 8), (1, 4, 4), (5, 4, 4), step=(1, 4, 4)), 16)
    assert (np.ptp(runs, axis=1) == [15, 0, 0]).all()


def test_windows_of_a_plain_file_come_in_runs_of_neighbours(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((203, 1024), "f4"))
    runs = runs_of(ff.open_patches(tmp_path / "a.npy", (3,)), 16)
    assert (np.ptp(runs, axis=1) == 15).all()


def test_the_field_with_the_smaller_blocks_decides():
    fields = {
        name: Indexable(np.zeros((17, 17), "u1"), (n, n)) for name, n in (("a", 16), ("b", 4))
    }
    fields["static"] = Indexable(np.zeros((1, 17), "u1"), (1, 17))
    assert (blocks_under(runs_of(ff.open_patches(fields, (2, 2)), 8), 4) == 1).all()


def test_the_windows_of_a_run_share_their_reads(tmp_path):
    values = np.zeros((131, 64, 64), "f4")
    dataset = ff.open_patches(write(tmp_path / "a.h5", values, chunks=(1, 64, 64)), (4,))
    loader = loader_of(dataset, ff.Blocks(16, 2), 4, io="pread")
    assert len(epoch(loader)) == 128
    assert loader.stats.bytes_by_route["pread"] < 1.2 * values.nbytes


CORNERS = np.random.default_rng(0).integers(0, 32, (1500, 2))
CHOICES = {
    "at": lambda: in_blocks((33, 33), (8, 8), (2, 2), at=CORNERS),
    "indices": lambda: in_blocks((33, 33), (8, 8), (2, 2)).subset(CORNERS @ [32, 1]),
    "range": lambda: in_blocks((33, 33), (8, 8), (2, 2)).subset(range(1000, 40, -1)),
    "strided": lambda: in_blocks((33, 33), (8, 8), (2, 2)).subset(range(5, 1000, 3)),
}


@pytest.mark.parametrize("choice", CHOICES)
def test_chosen_patches_keep_to_regions(choice):
    dataset = CHOICES[choice]()
    assert sorted(epoch(loader_of(dataset, ff.Blocks(4, 3)))) == list(range(len(dataset)))
    runs = runs_of(dataset, 4)
    assert blocks_under(runs, 8).mean() < 1.25
    assert np.ptp(runs, axis=1).mean(axis=0).min() > 3


def test_patches_of_sequences_come_once_and_near_each_other():
    tokens = ff.Ragged(np.zeros(9000, "u8"), np.array([0, 10, 12, 3000, 9000]))
    dataset = ff.open_patches(tokens, (4,))
    order = epoch(loader_of(dataset, ff.Blocks(8, 1)))
    assert sorted(order) == list(range(len(dataset)))
    assert 256 < np.median(np.ptp(order[:8000].reshape(-1, 8), axis=1)) < 512


@pytest.mark.parametrize("mixed", [False, True])
def test_weights_hold_and_no_part_repeats_early(mixed):
    dataset = ff.concat([in_blocks((side, 9), (4, 4), (2, 2)) for side in (9, 25)])
    if mixed:
        dataset = dataset.subset(np.random.default_rng(0).permutation(256))
    loader = loader_of(dataset, ff.Blocks(4, 2), weights=[1, 1])
    lengths = np.bincount(epoch(loader), minlength=256)
    assert np.bincount(lengths).tolist() == [64, 128, 64]


@pytest.mark.parametrize("per_rank", [False, True])
def test_ranks_and_sized_epochs_share_out_every_patch(per_rank):
    dataset = in_blocks((13, 21), (4, 4), (2, 2))
    seen = []
    for rank in range(3):
        options = {"rank": rank, "world_size": 3, "epoch_size": 60}
        loader = loader_of(dataset, ff.Blocks(4, 3, per_rank), 5, **options)
        seen += [frame for _ in range(4) for frame in epoch(loader)]
    assert sorted(seen) == list(range(240))


def test_a_state_resumes_exactly_and_not_on_other_blocks(tmp_path):
    def loader(block):
        path = unwritten(tmp_path / f"{block}.h5", (20, 20), (block, block))
        return loader_of(ff.open_patches(path, (3, 3)), ff.Blocks(4, 3), 10)

    first = loader(4)
    copy, batches = pickle.loads(pickle.dumps(first)), iter(first)
    for _ in range(7):
        next(batches)
    state = first.state_dict()
    rest = epoch(batches)
    np.testing.assert_array_equal(epoch(copy)[70:], rest)
    (resumed := loader(4)).load_state_dict(state)
    np.testing.assert_array_equal(epoch(resumed), rest)
    with pytest.raises(ValueError, match="On a copy with other blocks, call loader.set_epoch"):
        loader(5).load_state_dict(state)


@pytest.mark.filterwarnings("ignore:.* is stored in blocks")
@pytest.mark.parametrize("chosen", [range(10**10), range(12345, 10**10), range(0, 10**10, 3)])
def test_ten_billion_patches_need_no_table(tmp_path, chosen):
    path = unwritten(tmp_path / "a.h5", (2200, 2200, 2200), (16, 16, 16))
    dataset = ff.open_patches(path, (2, 2, 2)).subset(chosen)
    runs_of(dataset, 4, epoch_size=4)  # This compiles.
    tracemalloc.start()
    runs = runs_of(dataset, 4, epoch_size=256)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20
    assert np.median(blocks_under(runs, 16)) <= 2
