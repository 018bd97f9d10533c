"""A shuffle that would decode blocks many times over warns, and the advice that it gives works."""

import itertools
import re
import warnings

import h5py
import numpy as np
import pytest

import framefeed as ff


def scan(path, counts, block, written=False, **options):
    """Frames of 128 KiB."""
    options = {"compression": "lzf", "chunks": (*block, 256, 256), **options}
    with h5py.File(path, "w") as file:
        made = file.create_dataset("x", (*counts, 256, 256), "u2", **options)
        if written:
            made[: block[0]] = np.ones((*block, 256, 256), "u2")
            file.flush()
            stored = made.id.read_direct_chunk((0, 0, 0))[1]
            for first in range(0, counts[0], block[0]):
                made.id.write_direct_chunk((first, 0, 0), stored)
    return ff.open_frames(path, frame_ndim=2)


def warnings_of(dataset, batch_size=32, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ff.Loader(dataset, batch_size, device="cpu", **options).close()
    assert all(warning.filename == __file__ for warning in caught)
    return [str(warning.message) for warning in caught]


def advice_in(message):
    return ff.Blocks(*map(int, re.search(r"ff.Blocks\((\d+), (\d+)\)", message).groups()))


@pytest.mark.parametrize(
    ("counts", "block", "options"),
    [
        ((8192,), (32,), {}),
        ((128, 64), (4, 8), {}),
        ((8192,), (32,), {"compression": None, "scaleoffset": 0}),
    ],
)
def test_the_warning_comes_once_and_its_advice_silences_it(tmp_path, counts, block, options):
    dataset = scan(tmp_path / "a.h5", counts, block, **options)
    (message,) = warnings_of(ff.concat([dataset, dataset]), shuffle=True)
    assert "a.h5#/x is stored in blocks of 32 frames" in message
    assert not warnings_of(dataset, shuffle=advice_in(message))
    assert warnings_of(dataset, shuffle=ff.Blocks(2, 4096))
    assert not warnings_of(dataset, shuffle=False)


@pytest.mark.parametrize(
    ("frames", "block", "compression"), [(1024, 32, "lzf"), (8192, 2, "lzf"), (8192, 32, None)]
)
def test_no_warning_where_little_is_decoded_again(tmp_path, frames, block, compression):
    dataset = scan(tmp_path / "a.h5", (frames,), (block,), compression=compression)
    assert not warnings_of(dataset, shuffle=True)


@pytest.mark.parametrize("options", [{"compression": "lzf"}, {"scaleoffset": 0}])
def test_ragged_frames_are_counted_by_their_rows(tmp_path, options):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (1 << 22, 128), "u2", chunks=(1 << 14, 128), **options)
    dataset = ff.open_frames({"x": ff.Ragged(path, np.arange(0, (1 << 22) + 1, 512))})
    (message,) = warnings_of(dataset, shuffle=True)
    assert "a.h5#/x is stored in blocks of 32 frames" in message
    assert not warnings_of(dataset, shuffle=advice_in(message))


def test_where_blocks_are_too_large_for_the_cache_no_shuffle_is_advised(tmp_path):
    (message,) = warnings_of(scan(tmp_path / "a.h5", (256, 256), (16, 16)), shuffle=True)
    assert "resident=True" in message and "ff.Blocks" not in message


def test_stored_order_warns_where_the_blocks_in_use_do_not_fit_the_cache(tmp_path):
    dataset = scan(tmp_path / "a.h5", (256, 256), (16, 16))
    (message,) = warnings_of(dataset)
    assert "needs 512 MiB of blocks at a time" in message and "up to 16 times" in message
    assert not warnings_of(dataset, int(re.search(r"batch_size=(\d+)", message)[1]))
    assert not warnings_of(dataset.subset(range(64)))


def test_fields_share_the_cache_in_stored_order(tmp_path):
    assert not warnings_of(scan(tmp_path / "a.h5", (64, 96), (16, 16)))
    both = ff.open_frames(dict.fromkeys("xy", tmp_path / "a.h5"), frame_ndim=2)
    assert "needs 384 MiB" in "".join(warnings_of(both))


@pytest.mark.parametrize(
    ("shape", "block", "compression"),
    [
        ((72, 1024, 1024), (72, 1024, 1024), "lzf"),
        ((64, 128, 256), (64, 64, 64), None),
    ],
    ids=["one large block", "uncompressed cubes"],
)
def test_stored_order_reads_each_block_once(tmp_path, shape, block, compression):
    values = np.broadcast_to(np.arange(shape[0], dtype="u1")[:, None, None], shape)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        made = file.create_dataset("x", data=values, chunks=block, compression=compression)
        stored = made.id.get_storage_size()
    with ff.Loader(ff.open(path), 2, device="cpu", io="pread") as loader:
        corners = [n for batch in loader for n in batch["frames"][:, -1, -1].tolist()]
        assert corners == list(range(shape[0]))
        assert loader.stats.bytes_by_route.get("pread", 0) <= stored


@pytest.mark.slow
def test_with_the_advice_an_epoch_reads_the_file_less_than_twice(tmp_path):
    dataset = scan(path := tmp_path / "a.h5", (8192,), (32,), written=True)
    advice = advice_in(*warnings_of(dataset, shuffle=True))
    with ff.Loader(dataset, 32, shuffle=advice, device="cpu", io="pread") as loader:
        assert sum(len(batch["frames"]) for batch in loader) == 8192
        assert loader.stats.bytes_by_route["pread"] < 2 * path.stat().st_size


def volume(path, sides, block, compression="lzf"):
    """Its blocks are all the same."""
    with h5py.File(path, "w") as file:
        made = file.create_dataset("x", sides, "u2", chunks=block, compression=compression)
        made[tuple(map(slice, block))] = 1
        file.flush()
        stored = made.id.read_direct_chunk((0,) * len(sides))[1]
        if compression:
            for corner in itertools.product(*map(range, [0] * len(sides), sides, block)):
                made.id.write_direct_chunk(corner, stored)
    return path


CUBES, STEPS = ((512, 1024, 1024), (64, 64, 64)), ((8192, 256, 256), (32, 256, 256))


@pytest.mark.parametrize(
    ("stored", "shape", "step"),
    [
        (CUBES, (64, 64, 64), 1),
        (CUBES, (16, 16, 16), 1),
        (CUBES, (16, 16, 16), 16),
        (STEPS, (3,), 1),
    ],
)
def test_patches_get_one_warning_and_its_advice_silences_it(tmp_path, stored, shape, step):
    path = volume(tmp_path / "a.h5", *stored)
    dataset = ff.open_patches({"x": path, "y": path}, shape, step=step)
    (message,) = warnings_of(dataset, shuffle=True)
    assert f"a.h5#/x is stored in blocks of shape {stored[1]}" in message
    assert not warnings_of(dataset, shuffle=advice_in(message))
    assert warnings_of(dataset, shuffle=ff.Blocks(1, 32))
    assert warnings_of(dataset, shuffle=ff.Blocks(advice_in(message).size, 4096))
    assert not warnings_of(dataset, shuffle=False)


def test_ranks_that_share_each_run_of_patches_are_advised_their_own(tmp_path):
    cubes = ff.open_patches(volume(tmp_path / "a.h5", *CUBES), (64, 64, 64))
    ranks = {"rank": 0, "world_size": 8}
    (message,) = warnings_of(cubes, shuffle=ff.Blocks(16, 16), **ranks)
    assert "ff.Blocks(16, 32, per_rank=True)" in message
    assert not warnings_of(cubes, shuffle=ff.Blocks(16, 32, per_rank=True), **ranks)


def test_no_warning_where_patches_decode_little_again(tmp_path):
    path = volume(tmp_path / "a.h5", *CUBES)
    cubes = ff.open_patches(path, (64, 64, 64))
    assert not warnings_of(cubes, shuffle=ff.Blocks(8, 32))
    assert not warnings_of(cubes.subset(range(len(cubes) // 8)), shuffle=True)
    for options in {"step": 64}, {"select": np.s_[:128]}, {"at": [[0, 0, 0], [99, 99, 99]]}:
        assert not warnings_of(ff.open_patches(path, (64, 64, 64), **options), shuffle=True)
    plain = volume(tmp_path / "b.h5", *CUBES, compression=None)
    assert not warnings_of(ff.open_patches(plain, (64, 64, 64)), shuffle=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.* is stored in blocks")
@pytest.mark.parametrize(("stored", "shape"), [(CUBES, (64, 64, 64)), (STEPS, (3,))])
def test_with_the_advice_patches_read_under_a_quarter(tmp_path, stored, shape):
    path = volume(tmp_path / "a.h5", *stored)
    advice = advice_in(*warnings_of(ff.open_patches(path, shape), shuffle=True))
    read = []
    for shuffle in True, advice:
        options = {"shuffle": shuffle, "epoch_size": 512, "device": "cpu", "io": "pread"}
        with ff.Loader(ff.open_patches(path, shape), 16, **options) as loader:
            assert sum(len(batch["frames"]) for batch in loader) == 512
            read.append(loader.stats.bytes_by_route["pread"])
    assert read[1] < read[0] / 4
