"""Any array that zarr writes gives what zarr reads."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import framefeed as ff
from tests.formats.files import as_frames, frames_of
from tests.support import assert_same, noise

pytestmark = [pytest.mark.extras, pytest.mark.filterwarnings("ignore:::zarr")]
DTYPES = ["?", "u1", "i2", "u2", "i8", "f2", "f4", "c8"]


def named(name, **configuration):
    return {"name": name, "configuration": configuration}


@st.composite
def layouts(draw):
    """The options that both versions share, and the part of the array that is written."""
    shape = draw(st.lists(st.integers(1, 9), min_size=1, max_size=4))
    dtype = np.dtype(draw(st.sampled_from(DTYPES)))
    options = {
        "shape": shape,
        "chunks": tuple(draw(st.integers(1, side + 1)) for side in shape),
        "dtype": dtype,
        "fill_value": draw(st.sampled_from([0, 1, *[np.nan, -np.inf] * (dtype.kind in "fc")])),
    }
    return options, tuple(slice(draw(st.integers(0, side // 2)), None) for side in shape)


def assert_read_alike(folder, data, options, part):
    import zarr

    zipped = data.draw(st.booleans(), label="zipped")
    store = zarr.storage.ZipStore(folder / "x", mode="w") if zipped else folder / "x"
    array = zarr.create_array(store, name=data.draw(st.sampled_from([None, "a/b"])), **options)
    array[part] = noise(array.shape, array.dtype)[part]
    expected = array[...]
    array.store.close()
    axes = {
        "frame_ndim": data.draw(st.integers(0, array.ndim - 1), label="frame_ndim"),
        "frames_last": data.draw(st.booleans(), label="frames_last"),
    }
    expected = as_frames(expected, **axes)
    order = np.random.default_rng(0).permutation(len(expected))
    assert_same(frames_of(folder / "x", order, **axes), expected[order])


@pytest.mark.slow
@settings(max_examples=60)
@given(layout=layouts(), data=st.data())
def test_version_2(tmp_path_factory, layout, data):
    from numcodecs import get_codec

    options, part = layout
    dtype = options["dtype"].newbyteorder(data.draw(st.sampled_from("<>")))
    filters = [
        {"id": "shuffle", "elementsize": dtype.itemsize},
        {"id": "crc32c", "location": "end"},
    ]
    filters += [{"id": "delta", "dtype": dtype.str}] * (dtype.kind in "iu" and dtype.isnative)
    compressors = [None, *({"id": name} for name in ("blosc", "gzip", "lz4", "zlib", "zstd"))]
    options |= {
        "zarr_format": 2,
        "dtype": dtype,
        "order": data.draw(st.sampled_from("CF")),
        "filters": data.draw(st.lists(st.sampled_from(filters).map(get_codec), max_size=1)),
        "compressors": data.draw(st.sampled_from(compressors)),
        "chunk_key_encoding": {"name": "v2", "separator": data.draw(st.sampled_from("./"))},
    }
    assert_read_alike(tmp_path_factory.mktemp("zarr"), data, options, part)


@pytest.mark.slow
@settings(max_examples=60)
@given(layout=layouts(), data=st.data())
def test_version_3(tmp_path_factory, layout, data):
    options, part = layout
    orders = data.draw(st.lists(st.permutations(range(len(part))), max_size=1))
    compressors = [
        named("zstd", level=1, checksum=True),
        named("gzip", level=1),
        named("blosc", cname="lz4", clevel=1, shuffle="bitshuffle", typesize=2, blocksize=0),
        named("crc32c"),
    ]
    keys = data.draw(st.sampled_from(["default", "v2"])), data.draw(st.sampled_from("./"))
    options |= {
        "filters": [named("transpose", order=order) for order in orders],
        "serializer": named("bytes", endian=data.draw(st.sampled_from(["little", "big"]))),
        "compressors": data.draw(st.lists(st.sampled_from(compressors), max_size=2)),
        "chunk_key_encoding": named(keys[0], separator=keys[1]),
    }
    if data.draw(st.booleans(), label="sharded"):
        shard = tuple(side * data.draw(st.integers(1, 3)) for side in options["chunks"])
        location = data.draw(st.sampled_from(["start", "end"]))
        options["shards"] = {"shape": shard, "index_location": location}
    assert_read_alike(tmp_path_factory.mktemp("zarr"), data, options, part)


def test_a_damaged_shard_index_is_named(tmp_path):
    import zarr

    zarr.create_array(tmp_path, data=noise((4, 3)), chunks=(1, 3), shards=(2, 3))
    content = bytearray((shard := tmp_path / "c/1/0").read_bytes())
    content[-12] ^= 1
    shard.write_bytes(content)
    with pytest.raises(ff.DataError, match="c/1/0 is truncated or damaged: the checksum"):
        frames_of(tmp_path)
