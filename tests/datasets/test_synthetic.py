"""Frames that are made on the device."""

import pickle

import numpy as np
import pytest
import torch

import framefeed as ff
from tests.support import assert_same, load

FIELDS = {"pt": (), "eta": (), "hits": 5, "image": (3, 9, 9), "nothing": (0, 2)}


@pytest.mark.parametrize("resident", [False, True])
def test_values_depend_only_on_seed_field_and_index(target, resident):
    whole = load(ff.synthetic(40, FIELDS, seed=3))
    longer = ff.synthetic(90, dict(reversed(FIELDS.items())), seed=3).subset(slice(2, None))
    batch = load(pickle.loads(pickle.dumps(longer)), [37, 0, 5, 5], resident=resident, **target)
    for name in FIELDS:
        assert_same(batch[name], whole[name][[39, 2, 7, 7]])


def test_values_are_uniform_and_independent():
    first, second = (load(ff.synthetic(20_000, {"a": 2, "b": 2}, seed=seed)) for seed in (0, 1))
    columns = torch.cat([first["a"], first["b"], second["a"], first["a"].roll(1, 0)], 1).numpy()
    assert columns.dtype == np.float32
    assert columns.min() >= 0 and columns.max() < 1
    assert np.abs(np.sort(columns, 0) - np.linspace(0, 1, 20_000)[:, None]).max() < 0.015
    assert np.abs(np.corrcoef(columns.T) - np.eye(8)).max() < 0.03


@pytest.mark.parametrize(("rows", "sizes"), [(35, [32, 3]), (32, [32]), (1, [1]), (0, [])])
def test_the_last_batch_is_short_and_no_rows_give_no_batches(executor, rows, sizes):
    with ff.Loader(ff.synthetic(rows, FIELDS), 32, **executor) as loader:
        shapes = [(batch["pt"].shape, batch["image"].shape) for batch in loader]
        assert (len(loader), loader.stats.bytes_by_route) == (len(sizes), {})
    assert shapes == [((size,), (size, 3, 9, 9)) for size in sizes]


def test_a_huge_collection_costs_nothing_and_does_not_repeat(executor):
    dataset = ff.synthetic(1 << 40, {"x": 4})
    values = load(dataset, [0, 1 << 30, 1 << 32, -1], **executor)["x"]
    assert len(values.unique()) == 16
    assert_same(values[-1], dataset[-1]["x"])


def test_ops_apply_to_made_values(executor):
    dataset = ff.synthetic(6, {"image": (4, 4)})
    batch = load(dataset.transform("image", ff.Scale(2.0), ff.Pad((1, 1, 1, 1))), **executor)
    assert_same(batch["image"], torch.nn.functional.pad(load(dataset)["image"] * 2, (1,) * 4))


@pytest.mark.parametrize(
    ("length", "fields", "error", "message"),
    [
        (-1, {"x": ()}, ValueError, "length must be at least 0"),
        (1e3, {"x": ()}, TypeError, "length must be a whole number"),
        (1, {}, TypeError, "must map names to frame shapes"),
        (1, (3, 9, 9), TypeError, "must map names to frame shapes"),
        (1, {"x": (2, -1)}, ValueError, "side of 'x' must be at least 0"),
        (1, {"x": (None, 3)}, TypeError, "side of 'x' must be a whole number"),
    ],
)
def test_bad_arguments_are_named(length, fields, error, message):
    with pytest.raises(error, match=message):
        ff.synthetic(length, fields)
