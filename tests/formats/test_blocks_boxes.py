"""Patches of arrays in blocks have NumPy's values, and take only the blocks that they need."""

import h5py
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

import framefeed as ff
from tests.datasets.patches.cutting import assert_patches, bytes_read, cut, grid, narrowed, numbered
from tests.formats.blocks import load, write
from tests.formats.test_blocks_seam import ENCODERS, opened


@st.composite
def selections(draw, side):
    index = st.integers(0, side - 1)
    slices = st.builds(slice, index, st.none(), st.sampled_from([1, 2, 3, -1, -2]))
    return draw(st.just(slice(None)) | slices | st.lists(index, min_size=1, max_size=8))


@st.composite
def entries(draw, side):
    offsets = st.sets(st.integers(0, side - 1), min_size=1, max_size=3).map(sorted)
    return draw(st.integers(1, side) | offsets | st.none())


def draw_cut(data, values):
    """The options of `open_patches`, the selected values, and the corners."""
    select = tuple(data.draw(selections(side)) for side in values.shape)
    selected = narrowed(values, select)
    sides = selected.shape[: data.draw(st.integers(1, values.ndim))]
    shape = tuple(data.draw(entries(side)) for side in sides)
    step = tuple(data.draw(st.integers(1, 4)) for _ in sides)
    return {"shape": shape, "step": step, "select": select}, selected, grid(sides, shape, step)


@given(data=st.data())
def test_any_patches_of_any_blocks_have_numpys_values(data):
    sides = data.draw(st.lists(st.integers(1, 7), min_size=1, max_size=4))
    block = tuple(data.draw(st.integers(2, 6)) for _ in sides)
    order = tuple(data.draw(st.permutations(range(len(sides)))))
    names = data.draw(st.lists(st.sampled_from(sorted(ENCODERS)), max_size=2))
    values = numbered(sides, data.draw(st.sampled_from(["u1", "i2", "f4", "f8"])))
    options, selected, corners = draw_cut(data, values)
    dataset = opened(values, block, names, order, ff.open_patches, **options)
    assert_patches(dataset, selected, options["shape"], corners)


@given(data=st.data())
def test_any_patches_of_large_uncompressed_blocks_have_numpys_values(data):
    values = numbered((5, 6, 1100), "f8")
    block = tuple(
        data.draw(st.integers(least, side + 1)) for least, side in ((1, 5), (2, 6), (500, 1100))
    )
    order = tuple(data.draw(st.permutations(range(3))))
    options, selected, corners = draw_cut(data, values)
    dataset = opened(values, block, (), order, ff.open_patches, **options)
    chosen = np.random.default_rng(0).integers(len(corners), size=6)
    np.testing.assert_array_equal(
        load(dataset, chosen)[0], cut(selected, options["shape"], corners[chosen])
    )


@pytest.mark.parametrize(
    "options",
    [
        {"tile": (16, 32), "compression": "zlib", "predictor": True},
        {"tile": (64, 64)},
        {"rowsperstrip": 7, "compression": "lzw"},
    ],
)
def test_tiffs_in_tiles_and_short_strips(tmp_path, options):
    values = numbered((5, 90, 70), "u2")
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="minisblack", **options)
    dataset = ff.open_patches(tmp_path / "a.tif", shape := (2, 20, 33), step=(1, 9, 11))
    assert_patches(dataset, values, shape, grid(values.shape, shape, (1, 9, 11)))


@pytest.mark.extras
@pytest.mark.parametrize(
    "options",
    [
        {"zarr_format": 2, "order": "F"},
        {"zarr_format": 2, "compressors": None},
        {"shards": (8, 32, 64)},
        {"shards": (8, 32, 64), "compressors": None},
    ],
)
def test_zarr_with_unwritten_blocks_from_every_store(server, tmp_path, options):
    import zarr

    values = numbered((9, 40, 70), "f4")
    values[4:8, :32] = 7
    zarr.create_array(
        server.folder / "a.zarr", data=values, chunks=(4, 16, 32), fill_value=7, **options
    )
    shape, corners = (3, 9, 40), grid(values.shape, (3, 9, 40), 5)
    in_bucket = ff.open_patches(server.s3("a.zarr"), shape, step=5, storage_options=server.options)
    for location in server.folder / "a.zarr", server.http("a.zarr"):
        assert_patches(ff.open_patches(location, shape, step=5), values, shape, corners)
    for _ in range(2):
        server.requests()
        assert_patches(in_bucket, values, shape, corners, cache=tmp_path / "cache")
    assert not server.requests()


def test_files_of_other_sizes_and_blocks_share_a_batch(tmp_path):
    arrays = [numbered((length, 12)) + length for length in (9, 14, 5, 11)]
    for number, values in enumerate(arrays):
        write(tmp_path / f"{number}.h5", values, chunks=(2 + number // 3, 5), compression="lzf")
    dataset = ff.open_patches(f"{tmp_path}/*.h5", (3, 4), select=np.s_[::-1])
    expected = np.concatenate(
        [cut(each[::-1], (3, 4), grid(each.shape, (3, 4))) for each in arrays]
    )
    order = np.random.default_rng(0).permutation(len(expected))
    np.testing.assert_array_equal(load(dataset, order)[0], expected[order])


@pytest.mark.parametrize(
    ("shape", "options", "places"),
    [
        ((4, 4), {"at": [[0, 0], [1, 3], [2, 2]]}, [(0, 0), (0, 1), (1, 0), (1, 1)]),
        (([0, 1, 17], 2), {"at": [[0, 5]]}, [(0, 1), (4, 1)]),
        ((1,), {"at": [[9]], "select": np.s_[:, [22, 1, 23, 0]]}, [(2, 0), (2, 5)]),
        ((1,), {"at": [[9]], "select": np.s_[:, ::-9]}, [(2, 1), (2, 3), (2, 5)]),
    ],
)
def test_a_batch_reads_the_blocks_that_it_needs_and_each_once(tmp_path, shape, options, places):
    path = write(tmp_path / "a.h5", numbered((24, 24)), chunks=(4, 4), compression="gzip")
    with h5py.File(path) as file:
        sizes = [file["x"].id.get_chunk_info_by_coord((4 * y, 4 * x)).size for y, x in places]
    dataset = ff.open_patches(path, shape, **options)
    assert bytes_read(dataset, range(len(dataset)))["pread"] == sum(sizes)


def test_a_later_batch_finds_the_blocks_in_the_cache(tmp_path):
    path = write(tmp_path / "a.h5", numbered((24, 24)), chunks=(8, 8), compression="gzip")
    dataset = ff.open_patches(path, (4, 4))
    assert "pread" in bytes_read(dataset, [0])
    assert "pread" not in bytes_read(dataset, [1])


def test_of_uncompressed_blocks_only_the_wanted_spans_are_read(tmp_path):
    values = numbered((12, 20, 32, 64), "f4")
    path = write(tmp_path / "a.h5", values, chunks=(4, 20, 32, 64))
    dataset = ff.open_patches(path, (3,), select=np.s_[:, [0, 3, 5, 7]])
    assert_patches(dataset, values[:, [0, 3, 5, 7]], (3,), grid((12,), (3,)))
    assert bytes_read(dataset, [2, 3])["pread"] == values[2:6, :4].nbytes


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_unwritten_blocks_give_the_fill_value_or_are_refused(tmp_path, compression):
    expected = np.full((8, 8), 5, "i4")
    expected[:4] = numbered((4, 8))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, fill in ("filled", 5), ("bare", None):
            options = {"chunks": (4, 4), "fillvalue": fill, "compression": compression}
            file.create_dataset(name, (8, 8), "i4", **options)[:4] = expected[:4]
    filled, bare = (ff.open_patches(f"{tmp_path}/a.h5#{key}", (2, 3)) for key in ("filled", "bare"))
    assert_patches(filled, expected, (2, 3), grid((8, 8), (2, 3)))
    np.testing.assert_array_equal(load(bare, [12])[0][0], expected[2:4, :3])
    with pytest.raises(ff.DataError, match=r"at \(3, 0\) of .*a.h5#/bare .* never written"):
        load(bare, [0, 18])


def test_a_damaged_block_is_named_and_spares_the_other_patches(tmp_path):
    values = numbered((128, 128))
    path = write(tmp_path / "a.h5", values, chunks=(64, 64), compression="gzip")
    with h5py.File(path, "r+") as file:
        file["x"].id.write_direct_chunk((64, 64), b"broken")
    dataset = ff.open_patches(path, (8, 8), at=[[56, 60], [60, 60]])
    np.testing.assert_array_equal(load(dataset, [0])[0][0], values[56:64, 60:68])
    with pytest.raises(ff.DataError, match=r"Frame 1 of .*a.h5#/x is damaged: its block at byte"):
        load(dataset, [0, 1])


@pytest.mark.slow
@pytest.mark.extras
@pytest.mark.filterwarnings("ignore:.* is stored in blocks")
def test_values_hold_while_the_cache_is_left_out_and_taken_up_again(tmp_path):
    import hdf5plugin

    values = np.broadcast_to(np.arange(1024, dtype="u2")[:, None, None], (1024, 512, 1024))
    path = write(tmp_path / "a.h5", values, chunks=(64, 64, 64), **hdf5plugin.Blosc())
    dataset = ff.open_patches(path, (8, 8, 8))
    scattered = np.random.default_rng(0).integers(len(dataset), size=(8, 256))
    with ff.Feed(dataset, device="cpu") as feed:
        for indices in *scattered, *[scattered[0]] * 8:
            before = feed.stats.bytes_by_route
            (batch,) = feed.load_batches([indices])
            expected = batch["patch_start"][:, :1].numpy() + np.arange(8)
            np.testing.assert_array_equal(batch["frames"][:, :, 7, 7], expected)
        after = feed.stats.bytes_by_route
    assert {route for route in after if after[route] > before[route]} <= {"decoded", "memory"}
