"""Patches are an ordinary dataset."""

import itertools
import json
import tracemalloc

import numpy as np
import pytest
import torch

import framefeed as ff
from tests.datasets.patches.cutting import cut, grid, numbered
from tests.generated import given, st
from tests.support import assert_same, load, order_of, saved

VOLUME, SHAPE = numbered((6, 9, 10), "uint16"), (2, 4, 4)
CORNERS = grid(VOLUME.shape, SHAPE, 3)
CUBES = cut(VOLUME, SHAPE, CORNERS)


@pytest.fixture
def cubes(tmp_path):
    return ff.open_patches(saved(tmp_path / "volume.npy", VOLUME), SHAPE, step=3)


def test_it_describes_itself_and_gives_one_patch(cubes):
    assert cubes.fields == {
        "frames": (torch.uint16, SHAPE),
        "patch_start": (torch.int64, (3,)),
        "patch_part": (torch.int64, ()),
    }
    assert "27 frames" in repr(cubes)
    assert cubes.scan_shape == (3, 3, 3)
    assert_same(cubes[-1]["frames"], VOLUME[-2:, -4:, -4:])
    assert cubes[-1]["patch_start"].tolist() == [4, 5, 6]


@pytest.mark.parametrize("resident", [False, True])
def test_ops_subsets_and_joins_apply(executor, cubes, resident):
    scaled = cubes.transform("frames", ff.Orient(transpose=True), ff.Scale(2))
    windows = ff.open_patches(VOLUME[:, :4, :4].copy(), (2, None, None))
    joined = ff.concat([scaled.subset([20, 3]), windows.subset(slice(None, None, -2)), cubes])
    batch = load(joined, range(7), resident=resident, **executor)
    parts = [
        CUBES[[20, 3]].swapaxes(2, 3) * 2.0,
        cut(VOLUME, SHAPE, [[4, 0, 0], [2, 0, 0], [0] * 3]),
    ]
    assert_same(batch["frames"], np.concatenate([*parts, CUBES[:2]]).astype("f4"))
    assert batch["patch_start"][:, 0].tolist() == [4, 0, 4, 2, 0, 0, 0]


@pytest.mark.parametrize("collate", ["pad", "pack"])
@pytest.mark.parametrize("resident", [False, True])
def test_patches_of_two_lengths_are_collated_and_their_corners_stacked(collate, resident):
    joined = ff.concat([ff.open_patches(VOLUME, (n, 2, 2), at=[[1, 2, 3]]) for n in (1, 3)])
    batch = load(joined, collate=collate, resident=resident)
    rows = batch["frames"].numpy()[batch["frames_mask"] if collate == "pad" else ...]
    np.testing.assert_array_equal(rows, VOLUME[[1, 1, 2, 3], 2:4, 3:5])
    assert batch["patch_start"].tolist() == [[1, 2, 3]] * 2


def test_ranks_share_the_patches_and_weights_choose_files():
    dataset = ff.open_patches([VOLUME, VOLUME[:3] + 1], SHAPE, step=3)
    options = {"shuffle": True, "device": "cpu", "world_size": 3}
    orders = [order_of(ff.Loader(dataset, 4, rank=rank, **options)) for rank in range(3)]
    assert sorted(np.concatenate([*itertools.chain(*orders)])) == list(range(len(dataset)))
    weighted = ff.Loader(dataset, 4, shuffle=True, weights=[0, 1], device="cpu")
    assert {part for batch in weighted for part in batch["patch_part"].tolist()} == {1}


def test_a_state_resumes_only_on_the_same_cutting():
    """All give 4 patches of zeros, so neither their number nor their bytes tell them apart."""
    zeros = np.zeros((12, 4), "u1")
    cuttings = [
        {"shape": (3,), "step": 3},
        {"shape": (3,), "step": 4},
        {"shape": ([0, 1, 3],), "step": 3},
        {"shape": (3,), "at": [0, 3, 6, 9]},
        {"shape": (3,), "at": [0, 6, 3, 9]},
        {"shape": (3,), "step": 3, "select": np.s_[::-1]},
        {"shape": (3,), "step": 3, "select": np.s_[:, [0, 2, 1, 3]]},
    ]

    def loader(cutting):
        return ff.Loader(ff.open_patches(zeros.copy(), **cutting), 1, shuffle=True, device="cpu")

    for cutting in cuttings:
        first = loader(cutting)
        batches = iter(first)
        next(batches), next(batches)
        state = json.loads(json.dumps(first.state_dict()))
        for other in cuttings:
            resumed = loader(other)
            if other is cutting:
                resumed.load_state_dict(state)
                assert order_of(resumed) == order_of(batches)
            else:
                with pytest.raises(ValueError, match="shape, step, at and select"):
                    resumed.load_state_dict(state)


def test_statistics_are_those_of_the_patches(cubes):
    found = ff.statistics(cubes, "frames")
    np.testing.assert_allclose(found.mean, CUBES.mean(axis=0), rtol=1e-6)


@pytest.mark.extras
@pytest.mark.needs("nvidia.dali")
def test_a_dali_graph_takes_patches(executor, cubes):
    from nvidia.dali import fn

    from framefeed.dali import Pipeline

    def graph(nodes):
        return {"frames": fn.transpose(nodes["frames"], perm=[2, 1, 0])}

    with Pipeline(ff.Loader(cubes, len(cubes), **executor), graph) as pipeline:
        (batch,) = pipeline
    assert_same(batch["frames"], CUBES.transpose(0, 3, 2, 1))
    assert_same(batch["patch_start"], CORNERS)


@pytest.mark.parametrize("resident", [False, True])
def test_billions_of_patches_take_no_memory(resident):
    if resident:
        array = numbered((100, 100, 100), "u1")
    else:
        array = np.broadcast_to(np.arange(3000, dtype="u2")[:, None], (3000, 3000, 3000))
    load(ff.open_patches(array, (2, 2, 2)), [0], resident=resident)
    tracemalloc.start()
    try:
        dataset = ff.open_patches(array, (2, 2, 2))
        with ff.Loader(dataset, 4, shuffle=True, device="cpu", resident=resident) as loader:
            batch = next(iter(loader))
            loader.state_dict()
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
    sides = np.subtract(array.shape, 1)
    corners = np.column_stack(np.unravel_index(batch["frame_index"].numpy(), sides))
    assert len(dataset) == sides.prod()
    assert_same(batch["patch_start"], corners)
    assert_same(batch["frames"], cut(array, (2, 2, 2), corners))


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ({"shape": (2,)}, r"0 and 1 overlap .*select=np.s_\[:8\] and select=np.s_\[8:\]"),
        ({"shape": (None, 4), "step": (None, 4)}, r"1 and 2 overlap .*select=np.s_\[:, :8\]"),
    ],
)
def test_a_split_of_overlapping_patches_is_refused_but_by_part(arguments, shown):
    dataset = ff.open_patches(list(np.zeros((2, 10, 10))), **arguments)
    for given_, by in itertools.product([dataset, ff.concat([dataset])], [None, "patch_part"]):
        with pytest.raises(ff.DataError, match=f'{shown}.*by="part"'):
            given_.split([0.5, 0.5], by=by)
    sides = dataset.split([0.5, 0.5], by="part")
    assert sorted(side.read("patch_part").unique().tolist() for side in sides) == [[0], [1]]
    with pytest.raises(ff.DataError, match="overlap"):
        sides[1].split([0.5, 0.5])


def test_patches_that_do_not_overlap_are_split():
    for dataset in (
        ff.open_patches({"x": np.zeros((8, 8)), "map": np.zeros((1, 8))}, (4, 2), step=(4, 2)),
        ff.open_patches(list(np.zeros((2, 16))), (4,)).subset([0, 4, 8, 12, 13, 17, 21, 25]),
    ):
        assert [len(side) for side in dataset.split([0.75, 0.25])] == [6, 2]


def test_a_split_sees_that_fields_and_joined_datasets_share_an_array(tmp_path):
    path = saved(tmp_path / "tokens.npy", np.arange(33))

    def opened(select, source=path):
        return ff.open_patches(source, (4,), step=4, select=select)

    shifted = opened({"x": np.s_[:-1], "y": np.s_[1:]}, {"x": path, "y": path})
    for dataset in (shifted, ff.concat([opened(np.s_[:16]), opened([15, 16, 17, 19])])):
        with pytest.raises(ff.DataError, match=r"overlap in .*tokens\.npy"):
            dataset.split([0.5, 0.5])
    apart = ff.concat([opened(np.s_[:16]), opened(np.s_[31:15:-1])])
    for dataset in (shifted.subset(slice(None, None, 2)), apart):
        assert sum(map(len, dataset.split([0.5, 0.5]))) == len(dataset)


VIEWS = {
    "shifted": lambda a: (a[:-1], a[1:]),
    "other columns": lambda a: (a[:-1, :, :3], a[1:, :, 3:]),
    "one column": lambda a: (a[:-1], a[1:, :, 2]),
    "same rows": lambda a: (a[1:], a[1:, :, 2]),
    "diagonal": lambda a: (a[:-1, 2:], a[1:, :-2]),
    "apart": lambda a: (a[:4], a[4:8]),
    "interleaved": lambda a: (a[:-1:2], a[1::2]),
    "stepped": lambda a: (a[:4], a[:8:2]),
    "reversed": lambda a: (a[1:], a[:0:-1]),
    "transposed": lambda a: (a[:6], a[:6].swapaxes(0, 1)),
}


@pytest.mark.parametrize("views", VIEWS)
@pytest.mark.parametrize("in_file", [False, True])
def test_a_split_is_refused_exactly_if_patches_share_values_through_views(tmp_path, views, in_file):
    array = np.arange(9 * 6 * 5).reshape(9, 6, 5)
    x, y = VIEWS[views](np.load(saved(tmp_path / "a.npy", array), "r") if in_file else array)
    corners = grid(x.shape, (2, 2), 2)
    boxes = zip(cut(x, (2, 2), corners), cut(y, (2, 2), corners), strict=True)
    values = np.concatenate([np.union1d(*pair) for pair in boxes])
    dataset = ff.open_patches({"x": x, "y": y}, (2, 2), step=2)
    if len(set(values)) < len(values):
        with pytest.raises(ff.DataError, match="two views of one array.*select"):
            dataset.split([0.5, 0.5])
    else:
        assert sum(map(len, dataset.split([0.5, 0.5]))) == len(corners)


def test_a_split_sees_that_joined_views_share_values():
    tokens = np.arange(40)
    apart, shared = ([tokens[:20], tokens[start : start + 20]] for start in (20, 19))
    assert list(map(len, ff.open_patches(apart, 4, step=4).split([0.5, 0.5]))) == [5, 5]
    with pytest.raises(ff.DataError, match="Patches 4 and 5 .* overlap"):
        ff.concat([ff.open_patches(each, 4, step=4) for each in shared]).split([0.5, 0.5])


def test_a_budget_counts_the_rows_of_patches(cubes):
    assert set(map(len, order_of(ff.Loader(cubes, ff.Budget(7), device="cpu")))) == {3}


def test_billions_of_overlapping_patches_are_refused_at_once():
    with pytest.raises(ff.DataError, match="overlap"):
        ff.open_patches(np.broadcast_to(0, (10**6, 10**4)), (2, 2), step=(1, 2)).split([0.5, 0.5])


@given(corners=st.lists(st.tuples(*[st.integers(0, 9)] * 3), min_size=2, max_size=6))
def test_a_split_is_refused_exactly_if_two_boxes_meet(corners):
    covered = np.zeros((12, 13, 14), int)
    for z, y, x in corners:
        covered[z : z + 3, y : y + 4, x : x + 5] += 1
    dataset = ff.open_patches(covered, (3, 4, 5), at=corners)
    if covered.max() > 1:
        with pytest.raises(ff.DataError, match="overlap"):
            dataset.split([0.5, 0.5])
    else:
        assert sum(map(len, dataset.split([0.5, 0.5]))) == len(corners)
