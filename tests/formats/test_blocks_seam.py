"""Any format can describe its arrays as blocks, in any files of any store."""

import gzip
import itertools
import math

import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import framefeed as ff
from framefeed.formats.arrays import StoredArray
from framefeed.formats.blocks.array import BlockArray, BlockListing
from framefeed.formats.blocks.codecs import Codec, crc32c
from framefeed.formats.registry import FORMATS
from framefeed.storage.file import STORES
from tests.formats.blocks import counts, load
from tests.test_seams import ToyStore

ENCODERS = {
    "gzip": gzip.compress,
    "zstd": imagecodecs.zstd_encode,
    "lz4": lambda data: imagecodecs.lz4_encode(data, header=True),
    "lzw": imagecodecs.lzw_encode,
    "packbits": imagecodecs.packbits_encode,
    "crc32c": lambda data: data + crc32c(data).to_bytes(4, "little"),
}


class Given:
    """A format whose one array is given."""

    def __init__(self, blocks):
        self.array = StoredArray(blocks.name, blocks.shape, blocks.dtype, blocks)

    def recognises(self, path, head):
        return head == b"GIVEN"

    def arrays(self, path, member):
        return [self.array]


def opened(values, block, names=(), order=None, opener=ff.open_frames, **options):
    """A dataset of these values, with a file for each block in a store of its own."""
    store = ToyStore({"toy://array": b"GIVEN"})
    padded = np.pad(values, [(0, -side % n) for side, n in zip(values.shape, block, strict=True)])
    corners = itertools.product(*map(range, [0] * values.ndim, values.shape, block))
    files = []
    for corner in corners:
        data = padded[tuple(map(slice, corner, np.add(corner, block)))].transpose(order).tobytes()
        for name in names:
            data = ENCODERS[name](data)
        store[path := f"toy://{corner}"] = data
        files.append(store.file(path))
    numbers = np.arange(len(files))[::-1]
    listing = BlockListing(files, numbers, 0, [files[n].size for n in numbers], numbers)
    codecs = tuple(map(Codec, names))
    blocks = BlockArray("toy", values.shape, values.dtype, block, codecs, lambda: listing, order)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(STORES, "toy", store)
        patch.setitem(FORMATS, "given", Given(blocks))
        return opener("toy://array", **options)


@given(data=st.data())
def test_any_order_and_chain_of_codecs_gives_the_values(data):
    shape = data.draw(st.lists(st.integers(1, 6), min_size=2, max_size=4))
    block = tuple(data.draw(st.integers(1, 7)) for _ in shape)
    order = tuple(data.draw(st.permutations(range(len(shape)))))
    names = data.draw(st.lists(st.sampled_from(sorted(ENCODERS)), max_size=3))
    values, ndim = counts(shape), data.draw(st.integers(1, len(shape) - 1))
    expected = values.reshape(math.prod(shape[:-ndim]), *shape[-ndim:])
    dataset = opened(values, block, names, order, frame_ndim=ndim)
    frames, routes = load(dataset, range(len(expected))[::-1])
    np.testing.assert_array_equal(frames, expected[::-1])
    assert set(routes) == {"remote", "decoded"}


def test_an_array_may_have_more_files_than_are_held_at_once():
    values = counts((20_100, 1))
    frames = load(opened(values, (1, 1)), [20_099, 3, 777])[0]
    np.testing.assert_array_equal(frames, values[[20_099, 3, 777]])


def test_crc32c_gives_the_standard_check_values():
    assert (crc32c(b"123456789"), crc32c(bytes(32)), crc32c(b"")) == (0xE3069283, 0x8A9136AA, 0)


@pytest.mark.parametrize("block", [(1,), (1, 0), (1 << 20, 1 << 20)])
def test_impossible_blocks_are_refused_by_name(block):
    with pytest.raises(ff.DataError, match="toy has"):
        BlockArray("toy", (4, 4), np.dtype("u2"), block, (), list)
