"""What is particular to neighbour lists on a GPU. tests/datasets/atoms has the lists themselves."""

import numpy as np
import pytest
import torch

import framefeed as ff
from bench import gpu_neighbors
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
from tests.simulation import kernels
from tests.support import load

ON_GPU = {"device": "cuda", "backend": "native"}


@pytest.mark.parametrize(("most", "launches"), [(None, 8), (3, 9)])
def test_a_batch_costs_one_wait_and_a_few_launches(simulated, most, launches):
    dataset, waits = dataset_of([crystal(20, 5)] * 4), []
    simulated.fail["wait"] = lambda: waits.append(1)

    def waits_with(transform):
        with ff.Feed(dataset, collate="pack", batch_transforms=[transform], **ON_GPU) as feed:
            waits.clear()
            feed.load_batches([[0, 1], [2], [3, 0, 1]])
        return len(waits)

    assert waits_with(ff.Neighbors(3, max_neighbors=most)) == waits_with(dict) + 3
    assert sum(variant.kernel == "neighbors" for variant, _ in simulated.launches) == 3 * launches


def test_the_kernel_is_tried_once_on_a_known_frame(simulated):
    simulated.restart()
    for _ in range(2):
        listed([crystal(5, 4)], 3, **ON_GPU)
    assert sum(variant.kernel == "neighbors" for variant, _ in simulated.launches) == 9 + 2 * 8


def test_a_kernel_that_lists_wrong_pairs_is_an_error(simulated, monkeypatch):
    simulated.restart()
    build = kernels.build
    right = compiler.source_of("neighbors")
    wrong = right.replace("rank += s.squares[n] < square", "rank += s.squares[n] > square")
    monkeypatch.setattr(kernels, "source_of", lambda _: wrong)
    planted = build.__wrapped__(VARIANT)
    monkeypatch.setattr(kernels, "source_of", compiler.source_of)
    monkeypatch.setattr(
        kernels, "build", lambda v: planted if v.kernel == "neighbors" else build(v)
    )
    with pytest.raises(RuntimeError, match="kernel neighbors.* does not work on cuda:0"):
        listed([crystal(5, 4)], 3, **ON_GPU)


@pytest.mark.gpu
@pytest.mark.parametrize("most", [None, 20])
def test_300000_atoms_have_the_cpus_pairs_and_one_order(most):
    frames = [crystal(20, 6.5), crystal(300_000, 170), *(crystal(192, 12.4, n) for n in range(40))]
    options = {"collate": "pack", "batch_transforms": [ff.Neighbors(5, max_neighbors=most)]}
    first, again = (load(dataset_of(frames), **options, **ON_GPU) for _ in range(2))
    assert all(torch.equal(first[key], again[key]) for key in first)
    bounds = np.cumsum([0, *(len(frame.positions) for frame in frames)])
    assert_lists(rows_in(first, bounds), listed(frames, 5, most))


@pytest.mark.gpu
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


def test_the_measurement_runs(simulated, tmp_path):
    results = list(gpu_neighbors.neighbors(tmp_path, [(2, 20, 0.07)], rounds=1, repeats=1))
    assert [result.against for result in results] == ["device-to-device copy", "the full list"]
