"""Graphs for nvalchemi's tests. Importing this skips them where it is not installed."""

import importlib.util
from functools import cache
from pathlib import Path

import pytest
import torch

from tests.support import assert_same

data = pytest.importorskip("nvalchemi.data")
pipes = pytest.importorskip("nvalchemi.data.datapipes")


def graphs(sizes=(3, 1, 6, 2, 6, 4, 5), seed=0, dtype=torch.float32):
    """nvalchemi's raw dicts. A lone atom has no edges."""
    random = torch.Generator().manual_seed(seed)

    def values(*shape):
        return torch.rand(shape, generator=random, dtype=dtype)

    return [
        {
            "atomic_numbers": torch.randint(1, 90, (atoms,), generator=random),
            "positions": values(atoms, 3),
            "forces": values(atoms, 3),
            "neighbor_list": torch.randint(atoms, (3 * (atoms - 1), 2), generator=random),
            "shifts": values(3 * (atoms - 1), 3),
            "energy": values(1, 1),
            "charge": values(1, 1),
            "cell": values(1, 3, 3),
            "pbc": values(1, 3) > 0.5,
        }
        for atoms in sizes
    ]


class Reader:
    """nvalchemi's `ReaderProtocol` over a list."""

    def __init__(self, samples, field_levels=None):
        self.samples, self.field_levels, self.closed = samples, field_levels, False

    def __len__(self):
        return len(self.samples)

    def read_many(self, indices):
        return [(dict(self.samples[i]), {}) for i in indices]

    def close(self):
        self.closed = True


@cache
def size_aware_sampler():
    """The real class, from its own file: the package around it needs all of PhysicsNeMo."""
    path = Path(data.__file__).parents[1] / "dynamics/sampler.py"
    spec = importlib.util.spec_from_file_location("nvalchemi_sampler", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.SizeAwareSampler


def assert_same_batch(ours, theirs):
    assert type(ours) is data.Batch
    assert (ours.keys, ours.level_keys) == (theirs.keys, theirs.level_keys)
    for name, tensor in theirs:
        assert_same(ours[name], tensor.cpu())
    for level in theirs.level_keys:
        assert_same(ours.level_ptr(level), theirs.level_ptr(level).cpu())
    for name in ("batch_idx", "batch_ptr", "num_nodes_per_graph"):
        assert_same(getattr(ours, name), getattr(theirs, name).cpu())
    assert (ours.num_nodes, ours.num_edges) == (theirs.num_nodes, theirs.num_edges)


def assert_same_graph(ours, theirs):
    assert type(ours) is type(theirs)
    ours, theirs = (
        {name: value for name, value in graph.to_dict().items() if isinstance(value, torch.Tensor)}
        for graph in (ours, theirs)
    )
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert_same(ours[name], tensor.cpu())
