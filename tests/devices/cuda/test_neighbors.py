"""What is particular to neighbour lists on a GPU. tests/datasets/atoms has the lists themselves."""

import pickle
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

import framefeed as ff
from bench.gpu.neighbors import neighbors as measure_neighbors
from framefeed.devices.cuda import compiler
from framefeed.devices.cuda.neighbors import VARIANT
from tests.datasets.atoms.structures import (
    Frame,
    assert_lists,
    crystal,
    dataset_of,
    every_pair,
    listed,
    rows_in,
)
from tests.devices.cuda.test_throttle import Training
from tests.simulation import kernels
from tests.support import assert_same, load

ON_GPU = {"device": "cuda", "backend": "native"}


def feed_of(frames, *transforms, dtype="float64", **options):
    dataset = dataset_of(frames, dtype)
    return ff.Feed(dataset, collate="pack", batch_transforms=transforms, **ON_GPU, **options)


def cost_of(gpu, transforms, batches, **options):
    """The calls of the device that the transforms add to those of one that does nothing."""

    def calls_with(transforms):
        calls = Counter()
        with feed_of([crystal(20, 5)] * 4, *transforms, **options) as feed:
            feed.load_batches(batches)  # The lane gets its buffers, and the portions their size.
            for name in ("launch", "empty", "pinned", "wait"):
                gpu.fail[name] = partial(calls.update, [name])
            feed.load_batches(batches)
            gpu.fail.clear()
        return calls

    return calls_with(transforms) - calls_with([dict])


@pytest.mark.parametrize("after", [[], [dict]], ids=["last", "followed"])
@pytest.mark.parametrize("batches", [1, 60])
@pytest.mark.parametrize(("most", "launches", "allocations"), [(None, 8, 4), (3, 9, 5)])
def test_a_chunk_costs_what_one_batch_does(simulated, most, launches, allocations, batches, after):
    transforms = [ff.Neighbors(3, max_neighbors=most), *after]
    cost = cost_of(simulated, transforms, [[0, 1]] * batches)
    assert cost == {"launch": launches, "empty": allocations, "pinned": 1, "wait": 1}


def test_lists_that_fill_several_portions_are_counted_together(simulated):
    pairs = len(every_pair(crystal(20, 5), 3))
    buffer = 32 * 10 * (28 * pairs + 16)  # A portion holds ten lists.
    cost = cost_of(simulated, [ff.Neighbors(3)], [[0]] * 15, buffer_bytes=buffer)
    assert (cost["launch"], cost["empty"], cost["pinned"]) == (7 + 2, 1 + 2 * 3, 1)


@pytest.mark.parametrize(("most", "launches", "allocations"), [(None, 8, 4), (3, 9, 5)])
def test_after_a_users_transform_each_batch_has_a_search(simulated, most, launches, allocations):
    transforms = [dict, ff.Neighbors(3, max_neighbors=most)]
    cost = cost_of(simulated, transforms, [[0, 1], [2], [3, 0, 1]])
    assert cost == {"launch": 3 * launches, "empty": 3 * allocations, "pinned": 3, "wait": 3}


def test_a_kept_list_holds_at_most_8_mib_and_pickles_its_own_bytes(simulated):
    frame = crystal(60, 5)
    with feed_of([frame], ff.Neighbors(3)) as feed:
        batch = feed.load_batches([[0]] * 250)[130]
    kept = {key: batch[key] for key in ("edge_index", "unit_shifts", "edge_ptr")}
    del batch
    nbytes = sum(tensor.nbytes for tensor in kept.values())
    assert nbytes < simulated.allocated() <= 8 << 20 < 250 * nbytes
    pickled = pickle.dumps(kept)
    assert len(pickled) < nbytes + 2000
    assert_lists(rows_in(pickle.loads(pickled), [0, 60]), [every_pair(frame, 3)])


SPARSE, DENSE = crystal(20, 30), crystal(20, 3.2)  # With next to no pairs, and with 38 kB of them.


@pytest.mark.slow
@pytest.mark.parametrize("most", [None, 2])
@pytest.mark.parametrize(
    "frames",
    [[DENSE] * 200, [SPARSE] * 300 + [DENSE] * 150, [crystal(300, 300)] * 150],
    ids=["dense", "suddenly dense", "all scratch"],
)
def test_lists_and_their_scratch_stay_within_twice_the_buffer(simulated, frames, most):
    training, buffer = Training(simulated, lead=128), 1 << 20
    transforms = [ff.Neighbors(3, max_neighbors=most)]
    options = {"collate": "pack", "batch_transforms": transforms, "buffer_bytes": buffer}
    with ff.Loader(dataset_of(frames), **options, **ON_GPU) as loader:
        training.run(loader)
    assert 0 < training.peak <= 2 * buffer


def test_the_first_chunks_lists_are_not_all_made_at_once(simulated):
    training, buffer = Training(simulated, lead=0), 1 << 20
    with feed_of([DENSE], ff.Neighbors(3), buffer_bytes=buffer) as feed:
        feed.prefetch_fused_batches([[0]] * 200)
        training.run(feed.get_fused_batches())
    assert 0 < training.peak <= buffer


def pairs_of(frames, position, most, **options):
    """One frame's rows of `i`, `j` and shift, in the order that its batch has them."""
    transforms = [ff.Neighbors(3, max_neighbors=most)]
    batch = load(dataset_of(frames), collate="pack", batch_transforms=transforms, **options)
    first, stop = batch["edge_ptr"].tolist()[position : position + 2]
    before = sum(len(frame.positions) for frame in frames[:position])
    index, shifts = batch["edge_index"].cpu() - before, batch["unit_shifts"].cpu()
    return torch.cat([index.T, shifts], 1)[first:stop]


@pytest.mark.parametrize("most", [None, 40])
@pytest.mark.parametrize(
    "frame",
    [crystal(6, 4), crystal(150, 13), Frame(crystal(90, 11).positions)],
    ids=["one bin", "many bins", "open"],
)
def test_the_order_of_a_frames_pairs_does_not_depend_on_its_batch(executor, frame, most):
    alone = pairs_of([frame], 0, most, **executor)
    for mates in ([crystal(60, 4)], [crystal(1, 9)], [crystal(70, 10), frame, crystal(33, 7)]):
        assert_same(pairs_of([frame, *mates], 0, most, **executor), alone)
        assert_same(pairs_of([*mates, frame], len(mates), most, **executor), alone)


def test_a_frame_is_not_refused_for_the_atoms_of_another(executor):
    """It tries its one bin 19,683 times, so a slot shared with the first frame would be crowded."""
    tiny, empty = crystal(1, 0.24), Frame(np.zeros((0, 3)))
    frames = [crystal(300, 5.9), *[empty] * 609, tiny]
    found = pairs_of(frames, len(frames) - 1, None, **executor)
    assert_same(found, pairs_of([tiny], 0, None, **executor))


def test_the_kernel_is_tried_once_on_a_known_frame(simulated):
    simulated.restart()
    for _ in range(2):
        listed([crystal(5, 4)], 3, **ON_GPU)
    assert sum(variant.kernel == "neighbors" for variant, _ in simulated.launches) == 9 + 2 * 8


def test_a_kernel_that_lists_wrong_pairs_is_an_error(simulated, monkeypatch):
    simulated.restart()
    build = kernels.build
    right = compiler.kernel_source("neighbors")
    wrong = right.replace("rank += s.squares[n] < square", "rank += s.squares[n] > square")
    monkeypatch.setattr(kernels, "kernel_source", lambda _: wrong)
    planted = build.__wrapped__(VARIANT)
    monkeypatch.setattr(kernels, "kernel_source", compiler.kernel_source)
    monkeypatch.setattr(
        kernels, "build", lambda v: planted if v.kernel == "neighbors" else build(v)
    )
    with pytest.raises(RuntimeError, match="kernel neighbors.* does not work on cuda:0"):
        listed([crystal(5, 4)], 3, **ON_GPU)


@pytest.mark.gpu
@pytest.mark.hardware
@pytest.mark.parametrize("most", [None, 20])
def test_300000_atoms_have_the_cpus_pairs_and_one_order(most):
    frames = [crystal(20, 6.5), crystal(300_000, 170), *(crystal(192, 12.4, n) for n in range(40))]
    options = {"collate": "pack", "batch_transforms": [ff.Neighbors(5, max_neighbors=most)]}
    first, again = (load(dataset_of(frames), **options, **ON_GPU) for _ in range(2))
    assert all(torch.equal(first[key], again[key]) for key in first)
    bounds = np.cumsum([0, *(len(frame.positions) for frame in frames)])
    assert_lists(rows_in(first, bounds), listed(frames, 5, most))


@pytest.mark.gpu
@pytest.mark.hardware
@pytest.mark.parametrize("frame", [Frame(np.zeros((200_000, 3))), crystal(100_000, 0.3)])
def test_a_large_crowded_frame_is_refused(frame):
    with pytest.raises(ff.DataError, match="Frame 1 .* over 10,000 neighbours"):
        listed([crystal(5, 4), frame], 3, **ON_GPU)


@pytest.mark.gpu
def test_it_can_be_called_on_tensors_of_any_stream():
    frame = crystal(90, 7)
    given = {**frame._asdict(), "atom_ptr": [0, 90]}
    with torch.cuda.stream(torch.cuda.Stream()):
        batch = {key: torch.tensor(value, device="cuda") for key, value in given.items()}
        torch.cuda._sleep(10**8)
        result = ff.Neighbors(3)(batch | {"positions": batch["positions"] + 0})
        assert result["edge_index"].is_cuda
        result = {key: tensor.cpu() for key, tensor in result.items()}
    assert_lists(rows_in(result, [0, 90]), [every_pair(frame, 3)])


@pytest.mark.slow
def test_the_measurement_runs(simulated, tmp_path):
    results = list(measure_neighbors(tmp_path, [(2, 20, 0.07)], rounds=1, repeats=1))
    assert [result.against for result in results] == ["device-to-device copy", "the full list"]
