"""A patch is what NumPy's indexing gives, from every storage and by every route."""

import pickle
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import framefeed as ff
from tests.datasets.patches.cutting import STORAGES, assert_patches, cut, grid, narrowed, numbered
from tests.generated import given, st
from tests.support import assert_same, load, saved

VOLUME = numbered((9, 7, 11), "uint16")


def draw_choice(draw, side):
    index = st.integers(-side, side - 1)
    slices = st.slices(side).filter(lambda own: len(range(side)[own]))
    masks = st.lists(st.booleans(), min_size=side, max_size=side).filter(any)
    return draw(st.just(slice(None)) | slices | index | st.lists(index, min_size=1) | masks)


def draw_entry(draw, side):
    offsets = st.sets(st.integers(0, side - 1), min_size=1, max_size=6).map(sorted)
    return draw(st.integers(1, side) | offsets | st.none())


@given(storage=st.sampled_from(list(STORAGES)), data=st.data())
def test_any_box_of_any_selection_is_as_numpy_cuts_it(storage, data):
    check_a_cutting(storage, data.draw)


@pytest.mark.slow
@pytest.mark.parametrize("storage", STORAGES)
@given(data=st.data())
def test_every_storage_gives_any_box_as_numpy_cuts_it(storage, data):
    check_a_cutting(storage, data.draw)


def check_a_cutting(storage, draw):
    sides = draw(st.lists(st.integers(1, 7), min_size=1, max_size=4))
    if draw(st.booleans()):  # So that rows lie too far apart to share a read.
        sides[draw(st.integers(len(sides) > 1, len(sides) - 1))] *= 150 if len(sides) > 1 else 9
    array = numbered(sides, draw(st.sampled_from(["u1", ">u2", "f4", "i8", "c16"])))
    select = tuple(
        draw_choice(draw, side) if side < 99 else draw(st.sampled_from(np.s_[:, 3::2, ::-140]))
        for side in sides[: draw(st.integers(0, len(sides)))]
    )
    left = narrowed(array, select)
    shape = [draw_entry(draw, side) for side in left.shape[: draw(st.integers(1, left.ndim))]]
    step = [draw(st.integers(1, 4)) * (side // 50 + 1) for side in left.shape[: len(shape)]]
    corners, where = grid(left.shape, shape, step), {"step": step}
    if draw(st.booleans()):
        corners = corners[draw(st.lists(st.integers(0, len(corners) - 1), min_size=1))]
        where = {"at": corners}
    with tempfile.TemporaryDirectory() as folder:
        dataset = ff.open_patches(
            STORAGES[storage](Path(folder), array), shape, select=select, **where
        )
        if draw(st.booleans()):
            dataset = pickle.loads(pickle.dumps(dataset))
        for options in ({"io": "pread"}, {"io": "mmap"}, {"resident": True}):
            assert_patches(dataset, left, shape, corners, **options)


@pytest.mark.parametrize("resident", [False, True])
def test_every_device_and_route_gives_windows_and_cubes(target, tmp_path, resident):
    path = saved(tmp_path / "x.npy", VOLUME)
    for shape in [(4,), ([0, 1, 5], 3, 4)]:
        dataset = ff.open_patches(path, shape, step=2)
        corners = grid(VOLUME.shape, shape, 2)
        assert_patches(dataset, VOLUME, shape, corners, resident=resident, **target)


@pytest.mark.parametrize("dtype", ["u1", ">u2", "f4", "i8", "c16"])
def test_the_device_gathers_boxes_of_any_type_from_arrays_that_start_anywhere(executor, dtype):
    array, shape = numbered((5, 6, 7), dtype), (2, [0, 2, 3], range(0, 5, 2))
    dataset = ff.open_patches({"odd": np.ones((5, 1, 1), "u1"), "frames": array}, shape)
    assert_patches(dataset, array, shape, grid(array.shape, shape), resident=True, **executor)


@pytest.mark.parametrize("options", [{}, {"cache": True}, {"resident": True}], ids=str)
def test_a_bucket_gives_windows_and_cubes(server, tmp_path, options):
    array = numbered((6, 40, 600))
    saved(server.folder / "x.npy", array)
    options = {"cache": tmp_path / "cache"} if "cache" in options else options
    for shape in [(2,), (2, 5, 9)]:
        dataset = ff.open_patches(
            server.s3("x.npy"), shape, step=17, storage_options=server.options
        )
        assert_patches(dataset, array, shape, grid(array.shape, shape, 17), **options)


@pytest.mark.parametrize("resident", [False, True])
def test_files_differ_in_size_and_type_and_a_small_one_gives_none(tmp_path, resident):
    arrays = [numbered((5, 6), "u1"), numbered((2, 9), "u1"), numbered((7, 4), ">i2")]
    for number, array in zip((1, 2, 10), arrays, strict=True):
        saved(tmp_path / f"f{number}.npy", array)
    dataset = ff.open_patches(tmp_path / "f*.npy", (3, 4), step=2)
    corners = [grid(array.shape, (3, 4), 2) for array in arrays]
    batch = load(dataset, resident=resident)
    assert [part.stop - part.start for part in dataset.parts] == [4, 0, 3]
    assert batch["patch_part"].tolist() == [0] * 4 + [2] * 3
    assert_same(batch["patch_start"], np.concatenate(corners))
    assert_same(
        batch["frames"], np.concatenate([cut(arrays[n], (3, 4), corners[n]) for n in (0, 2)])
    )


def test_corners_are_given_for_each_file_or_for_all():
    arrays = [numbered((5, 6)), -numbered((7, 4)), numbered((1, 1))]
    each = [torch.tensor([[3, 0], [0, 4]]), [[5, 2]], []]
    batch = load(ff.open_patches(arrays, (2, 2), at=each))
    assert_same(
        batch["frames"], np.stack([arrays[0][3:, :2], arrays[0][:2, 4:], arrays[1][5:, 2:]])
    )
    assert batch["patch_part"].tolist() == [0, 0, 1]
    batch = load(ff.open_patches(arrays[:2], (2, 2), at=[(1, 2), (0, 0)]))
    assert batch["patch_start"].tolist() == [[1, 2], [0, 0]] * 2
    assert load(ff.open_patches(np.arange(9), 2, at=[7, 1]))["frames"].tolist() == [[7, 8], [1, 2]]


def test_changing_the_corners_afterwards_changes_nothing():
    at = np.array([[1], [3]])
    dataset = ff.open_patches(np.arange(5), (2,), at=at)
    at[:] = 10**9
    assert load(dataset)["frames"].tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("resident", [False, True])
def test_no_corners_give_an_empty_dataset(resident):
    dataset = ff.open_patches(VOLUME, (2, 2), at=np.empty((0, 2), int))
    assert dataset.fields["frames"].shape == (2, 2, 11)
    with ff.Loader(dataset, 2, device="cpu", resident=resident) as loader:
        assert not list(loader)


@pytest.mark.parametrize("resident", [False, True])
def test_fields_share_a_box_and_an_axis_of_length_one_serves_every_patch(resident):
    years = [numbered((6, 5, 8)), -numbered((7, 5, 8))]
    height = numbered((1, 1, 8), "f4")
    dataset = ff.open_patches(
        {"height": height, "state": years}, (2, None, 3), step=3, select=np.s_[2:, [4, 0, 1]]
    )
    corners = [grid((len(year) - 2, 3, 8), (2, None, 3), 3) for year in years]
    states = [cut(y[2:, [4, 0, 1]], (2, None, 3), c) for y, c in zip(years, corners, strict=True)]
    batch = load(dataset, resident=resident)
    assert_same(batch["state"], np.concatenate(states))
    assert_same(batch["height"], cut(height, (1, 1, 3), np.concatenate(corners) * [0, 0, 1]))


def test_each_field_may_have_a_selection_of_its_own(tmp_path):
    path = saved(tmp_path / "x.npy", VOLUME)
    select = {"now": np.s_[:-1, ..., ::5], "next": np.s_[1:, 2]}
    batch = load(ff.open_patches({"now": path, "next": path, "all": VOLUME[1:]}, 1, select=select))
    assert_same(batch["now"], VOLUME[:-1, None, :, ::5])
    assert_same(batch["next"], VOLUME[1:, None, 2:3])
    assert_same(batch["all"], VOLUME[1:, None])


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("shape", [(3,), ([0, 2], 2)])
def test_a_patch_stays_within_one_sequence(shape, resident):
    values, offsets = numbered((21, 3)), [0, 0, 6, 8, 11, 11, 20, 21]
    dataset = ff.open_patches(ff.Ragged(values, offsets), shape, step=2)
    corners = np.concatenate(
        [
            grid((stop - start, 3), shape, 2) + (start, 0)[: len(shape)]
            for start, stop in zip(offsets, offsets[1:], strict=False)
        ]
    )
    assert_patches(dataset, values, shape, corners, resident=resident)
    given = ff.open_patches(ff.Ragged(values, offsets), shape, at=corners)
    assert_patches(given, values, shape, corners)


@pytest.mark.parametrize("resident", [False, True])
def test_each_file_is_unpacked_by_its_own_attributes(executor, tmp_path, resident):
    stored, expected = numbered((4, 6), "i2"), []
    for number, scale in enumerate([0.5, -2.0]):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file["x"] = stored
            file["x"].attrs.update(scale_factor=np.float32(scale), _FillValue=np.int16(49))
        values = np.where(stored == 49, np.nan, stored * scale).astype("f4")
        expected.append(cut(values, (2, 3), grid((4, 6), (2, 3))))
    batch = load(ff.open_patches(f"{tmp_path}/*.h5#x", (2, 3)), resident=resident, **executor)
    assert_same(batch["frames"], np.concatenate(expected))


def test_tensors_and_raw_files_keep_types_that_numpy_lacks(tmp_path):
    values = torch.arange(24).reshape(4, 6).bfloat16()
    values.view(torch.int16).numpy().tofile(tmp_path / "x.bin")
    for source in (values, ff.Raw(tmp_path / "x.bin", torch.bfloat16, (6,))):
        for resident in (False, True):
            batch = load(ff.open_patches(source, (2, 3), at=[[1, 2]]), resident=resident)
            assert_same(batch["frames"][0], values[1:3, 2:5])
