"""The batches of a chunk share a search, and get the lists that each would get alone."""

import itertools

import numpy as np
import pytest
import torch

import framefeed as ff
from tests.datasets.atoms.structures import (
    MIXED,
    Frame,
    assert_lists,
    crystal,
    dataset_of,
    every_pair,
    nearest_of,
    rows_in,
)
from tests.support import assert_same, saved, write_system

NO_ATOMS, NO_PAIRS = Frame(np.zeros((0, 3))), crystal(2, 50)
FRAMES = [*MIXED, NO_ATOMS, NO_PAIRS, crystal(70, 8), Frame(crystal(75, 9).positions)]
BATCHES = [[5], [0, 1], [5, 5], [7], [6], [3, 5, 2], [8, 4, 0], [6, 3], [2], [7, 8], [1, 5], [5]]


def feed_of(dataset, *transforms, **options):
    return ff.Feed(dataset, collate="pack", batch_transforms=transforms, **options)


def assert_as_if_alone(feed, batches):
    """Compare a chunk's batches with those of chunks of one, and return them."""
    together = feed.load_batches(batches)
    for batch, indices in zip(together, batches, strict=True):
        (alone,) = feed.load_batches([indices])
        assert list(batch) == list(alone)
        for key, tensor in batch.items():
            assert_same(tensor.cpu(), alone[key].cpu())
            assert tensor.is_contiguous()
    return together


@pytest.mark.parametrize("buffer", [1, 1 << 20, 1 << 28])
@pytest.mark.parametrize(("most", "dtype"), [(None, "float32"), (5, "float64"), (None, "float16")])
def test_a_batch_has_the_same_bits_in_any_chunk(executor, most, dtype, buffer):
    neighbors = ff.Neighbors(3, max_neighbors=most)
    with feed_of(dataset_of(FRAMES, dtype), neighbors, buffer_bytes=buffer, **executor) as feed:
        together = assert_as_if_alone(feed, BATCHES)
    for batch, indices in zip(together, BATCHES, strict=True):
        frames = [FRAMES[index] for index in indices]
        frames = [Frame(f.positions.astype(dtype), f.cell.astype(dtype), f.pbc) for f in frames]
        expected = [nearest_of(f, every_pair(f, 3), most or np.inf) for f in frames]
        bounds = np.cumsum([0, *(len(frame.positions) for frame in frames)])
        assert_lists(rows_in(batch, bounds), expected)


@pytest.mark.parametrize("frame", [NO_ATOMS, NO_PAIRS], ids=["no atoms", "no pairs"])
def test_a_chunk_may_have_no_pair_at_all(executor, frame):
    with feed_of(dataset_of([frame, MIXED[0]]), ff.Neighbors(3), **executor) as feed:
        first, second = feed.load_batches([[0], [0, 0]])
    assert (first["edge_ptr"].tolist(), second["edge_ptr"].tolist()) == ([0, 0], [0, 0, 0])
    assert (second["edge_index"].shape, second["unit_shifts"].shape) == ((2, 0), (0, 3))


def test_virtual_atoms_leave_the_other_batches_alone(executor, tmp_path):
    frames = [crystal(8, 4, seed) for seed in range(3)]
    types = np.array([[0, -1] * 4, [-1] * 8, [0] * 8])
    write_system(tmp_path / "s", [0] * 8, [3], ["H"], True)
    coord, box, _ = zip(*frames, strict=True)
    for key, values in {"coord": coord, "box": box, "real_atom_types": types}.items():
        saved(tmp_path / f"s/set.000/{key}.npy", np.reshape(values, (3, -1)))
    with feed_of(ff.open_deepmd(tmp_path), ff.Neighbors(3), **executor) as feed:
        some, none, every = assert_as_if_alone(feed, [[0], [1], [2]])
    assert set(some["edge_index"].flatten().tolist()) == {0, 2, 4, 6}
    assert none["edge_ptr"].tolist() == [0, 0]
    assert_lists(rows_in(every, [0, 8]), [every_pair(frames[2], 3)])


def test_a_later_transform_may_change_its_batch_in_place(executor):
    def spoil(batch):
        pairs = batch["edge_index"].clone()
        batch["positions"].fill_(torch.nan)
        batch["edge_index"].fill_(-1)
        return {"pairs": pairs}

    def after_the_list(batch):  # The simulated card runs kernels only when it has to.
        if batch["positions"].is_cuda:
            torch.cuda.current_stream().synchronize()
        return batch

    transforms = ff.Neighbors(3, max_neighbors=5), after_the_list, spoil
    with feed_of(dataset_of(FRAMES), *transforms, buffer_bytes=1 << 20, **executor) as feed:
        assert len(assert_as_if_alone(feed, BATCHES)[3]["pairs"][0]) == 70 * 5


BAD = {
    "position that is NaN": Frame(np.full((4, 3), np.nan)),
    "singular cell": Frame(np.eye(3), pbc=(0, 0, 1)),
    "over 10,000 neighbours": crystal(40, 0.7),
}


@pytest.mark.parametrize(("problem", "later"), list(itertools.permutations(BAD, 2)))
def test_an_error_names_its_frame_and_comes_after_the_earlier_batches(executor, problem, later):
    dataset = dataset_of([crystal(5, 4), BAD[later], crystal(6, 4), BAD[problem]])
    with feed_of(dataset, ff.Neighbors(3), **executor) as feed:
        feed.prefetch_fused_batches([[0, 0], [2], [2, 0, 3], [1], [0]])
        batches = feed.get_fused_batches()
        assert_lists(rows_in(next(batches), [0, 5, 10]), [every_pair(crystal(5, 4), 3)] * 2)
        assert_lists(rows_in(next(batches), [0, 6]), [every_pair(crystal(6, 4), 3)])
        with pytest.raises(ff.DataError, match=f"Frame 3 of the dataset has .*{problem}"):
            next(batches)


def test_a_batch_of_another_form_is_refused_after_the_earlier_ones(executor):
    positions = ff.Ragged(np.zeros((3, 3)), [0, 1, 3])
    pbc = ff.Ragged(np.zeros(5, bool), [0, 3, 5])
    dataset = ff.open_frames({"positions": positions, "pbc": pbc})
    with feed_of(dataset, ff.Neighbors(3), **executor) as feed:
        feed.prefetch_fused_batches([[0], [1]])
        batches = feed.get_fused_batches()
        assert next(batches)["edge_ptr"].tolist() == [0, 0]
        with pytest.raises(ValueError, match=r"pbc has shape \(2,\)"):
            next(batches)
