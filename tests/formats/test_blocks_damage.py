"""A damaged block or a changed file is an error that names it, and harms nothing else."""

import os
import zlib
from contextlib import suppress

import h5py
import numpy as np
import pytest

import framefeed as ff
from tests.formats.blocks import counts, load, write

VALUES = counts((3, 37, 41))
FILTERS = {
    "gzip": lambda _: {"compression": "gzip"},
    "lzf": lambda _: {"compression": "lzf", "shuffle": True},
    "fletcher32": lambda _: {"fletcher32": True},
    "bitshuffle+lz4": lambda plugin: plugin.Bitshuffle(256),
    "bitshuffle+zstd": lambda plugin: plugin.Bitshuffle(256, "zstd"),
    "bitshuffle": lambda plugin: plugin.Bitshuffle(256, "none"),
    "lz4": lambda plugin: plugin.LZ4(512),
    "blosc": lambda plugin: plugin.Blosc(),
    "zstd": lambda plugin: plugin.Zstd(),
}
BUILT_IN = "gzip", "lzf", "fletcher32"
every_filter = pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.extras] * (n not in BUILT_IN)) for n in FILTERS]
)


def written(path, name, values=VALUES):
    """The path, and the block of frame 1."""
    options = FILTERS[name](None if name in BUILT_IN else __import__("hdf5plugin"))
    write(path, values, chunks=(1, *values.shape[1:]), **options)
    with h5py.File(path) as file:
        return path, file["x"].id.read_direct_chunk((1, 0, 0))[1]


def with_block(path, block):
    with h5py.File(path, "r+") as file:
        file["x"].id.write_direct_chunk((1, 0, 0), bytes(block))
    return ff.open_frames(path)


@every_filter
def test_a_block_of_the_wrong_length_names_its_file_and_frame(tmp_path, name):
    path, block = written(tmp_path / "a.h5", name)
    longer = written(tmp_path / "longer.h5", name, counts((3, 38, 41)))[1]
    shorter = written(tmp_path / "shorter.h5", name, counts((3, 36, 41)))[1]
    for wrong in block[: len(block) // 2], block[:3], longer, shorter, bytes(100_000):
        dataset = with_block(path, wrong)
        with pytest.raises(ff.DataError, match=r"Frame 1 of .*a.h5#/x is damaged: .* of .*a.h5"):
            load(dataset, [2, 1, 0])
        np.testing.assert_array_equal(load(dataset, [2, 0])[0], VALUES[[2, 0]])


@every_filter
def test_no_length_in_a_block_lets_it_write_over_its_neighbours(tmp_path, name):
    """Frames are decoded in place in stored order, so frame 0 lies just past the damaged one."""
    path, block = written(tmp_path / "a.h5", name)
    rng, refused = np.random.default_rng(0), 0
    for at in [*range(0, 24, 2), *rng.integers(0, len(block) - 4, 8)]:
        for word in b"\xff\xff\xff\xff", b"\x7f\xff\xff\x7f", b"\0\0\0\0", rng.bytes(4):
            dataset, refused = with_block(path, block[:at] + word + block[at + 4 :]), refused + 1
            with suppress(ff.DataError):
                np.testing.assert_array_equal(load(dataset, [1, 0])[0][1], VALUES[0])
                refused -= 1
    assert refused or name == "bitshuffle"  # Any bytes are a valid shuffle.


def test_a_block_that_inflates_without_end_is_stopped_at_its_frame(tmp_path):
    path, _ = written(tmp_path / "a.h5", "gzip")
    with pytest.raises(ff.DataError, match="Frame 1 .* fails at zlib"):
        load(with_block(path, zlib.compress(bytes(5 << 20))), [1])


@pytest.mark.parametrize("io", ["mmap", "pread"])
def test_a_block_that_is_listed_past_the_end_of_its_file_is_refused(tmp_path, io):
    path, _ = written(tmp_path / "a.h5", "gzip")
    with h5py.File(path) as file:
        address = file["x"].id.get_chunk_info(1).byte_offset.to_bytes(8, "little")
    content = path.read_bytes()
    assert content.count(address) == 1
    for wrong in len(content) - 5, 1 << 40, (1 << 63) + 5:
        path.write_bytes(content.replace(address, wrong.to_bytes(8, "little")))
        with pytest.raises(ff.DataError, match=r"Frame 1 of .*a.h5.* claims .* in a file of"):
            load(ff.open_frames(path), [1], io=io)


@pytest.mark.parametrize("io", ["mmap", "pread"])
@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize("block", [(1, 37, 41), (3, 37, 41)])
def test_a_changed_file_is_noticed(tmp_path, io, used, block):
    path = write(tmp_path / "a.h5", VALUES, chunks=block, compression="gzip")
    with ff.Feed(ff.open_frames(path), device="cpu", io=io) as feed:
        if used:
            feed.load_batches([[0]])
        os.truncate(path, 100)
        with pytest.raises(ff.DataError, match=r"a.h5 went from .* to 100 bytes"):
            feed.load_batches([[1]])
