"""PtyRAD's solver indexes its loader with the same tensors on the GPU in every iteration."""

import copy
import threading

import numpy as np
import pytest
import torch

from framefeed.compat.ptyrad import MeasDataLoader
from tests.support import assert_same, noise

SCAN = noise((12, 8, 8))


class OnGpu(torch.Tensor):
    """Counts how often it is read, which on a GPU waits for the training step."""

    is_cuda, reads = True, 0

    def tolist(self):
        self.reads += 1
        return super().tolist()

    def numpy(self, **options):
        self.reads += 1
        return super().numpy(**options)


@pytest.fixture
def loader(simulated):
    return MeasDataLoader(SCAN, preload_data=False, device="cuda")


def batches():
    return [
        torch.tensor(part).as_subclass(OnGpu) for part in np.arange(12)[::-1].reshape(4, 3).tolist()
    ]


def check(loader, index):
    assert_same(loader[index], SCAN[torch.Tensor.tolist(index)])


def test_later_iterations_read_no_index_and_load_in_the_background(simulated, loader):
    indices, threads = batches(), set()
    for index in [*indices, indices[0]]:
        check(loader, index)
    simulated.fail["wait"] = lambda: threads.add(threading.current_thread())
    for index in [*indices[1:], *indices]:
        check(loader, index)
    assert [index.reads for index in indices] == [1] * 4
    assert threads
    assert threading.current_thread() not in threads


def test_another_order_an_edited_index_and_a_copy_get_the_right_patterns(loader):
    indices = batches()
    for index in [*indices, *indices, *indices[::-1]]:
        check(loader, index)
    indices[2].sub_(1)
    for user in (loader, copy.deepcopy(loader)):
        for index in indices[::-1]:
            check(user, index)
    with pytest.raises(IndexError, match="12 frames"):
        loader[indices[0].add_(5)]
    check(loader, indices[1])
