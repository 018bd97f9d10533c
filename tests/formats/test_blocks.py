"""Compressed blocks give what h5py gives."""

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import framefeed as ff

BUILT_IN = [
    {},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True, "fletcher32": True},
    {"compression": "lzf"},
    {"compression": "lzf", "shuffle": True},
    {"shuffle": True},
    {"fletcher32": True},
]


def plugin_filters():
    import hdf5plugin as p

    return [
        *(p.Bitshuffle(n, name) for n in (0, 16) for name in ("lz4", "zstd", "none")),
        *(p.Blosc(name, shuffle=n) for n, name in enumerate(("lz4", "zstd", "blosclz"))),
        *(p.LZ4(), p.LZ4(nbytes=64), p.Zstd(), {**p.Zstd(), "shuffle": True, "fletcher32": True}),
    ]


def counts(shape, dtype="u2", seed=0):
    return np.random.default_rng(seed).poisson(2, shape).astype(dtype)


def write(path, values, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, **options)
    return str(path)


def load(dataset, indices, **options):
    """The frames, and the bytes by route."""
    with ff.Feed(dataset, **{"device": "cpu", **options}) as feed:
        return feed.load_batches([indices])[0]["frames"].cpu().numpy(), feed.stats.bytes_by_route


def was_read_by_extent(routes):
    return bool({"mmap", "pread"} & set(routes))


def compare_with_h5py(path, data, filters):
    draw = data.draw
    shape = tuple(draw(st.lists(st.integers(1, 9), min_size=1, max_size=5)))
    block = tuple(draw(st.sampled_from([1, side, draw(st.integers(1, 11))])) for side in shape)
    dtype = draw(st.sampled_from(["u1", "<u2", ">u2", ">i4", "<f4", "<f8", "<c16", "?"]))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    # Noise does not shrink, so some filters are skipped on it.
    values = rng.integers(0, draw(st.sampled_from([2, 1 << 16])), shape).astype(dtype)
    written = tuple(slice(draw(st.sampled_from([0, 0, side // 2])), None) for side in shape)
    unlimited = draw(st.sets(st.integers(0, len(shape) - 1), max_size=2))
    most = tuple(None if i in unlimited else shape[i] + block[i] for i in range(len(shape)))
    version, lead = draw(st.sampled_from(["earliest", "latest"])), draw(st.sampled_from([0, 512]))
    with h5py.File(path, "w", libver=version, userblock_size=lead) as file:
        fill = np.array(draw(st.sampled_from([0, 7])), dtype)
        options = {"chunks": block, "maxshape": most, "fillvalue": fill}
        made = file.create_dataset("x", shape, dtype, **options, **draw(st.sampled_from(filters)))
        made[written] = values[written]
    with h5py.File(path) as file:
        expected = file["x"][()]
    ndim, last = draw(st.integers(0, len(shape) - 1)), draw(st.booleans())
    if last:
        expected = np.moveaxis(expected.reshape(*shape[:ndim], -1), -1, 0)
    else:
        expected = expected.reshape(-1, *shape[len(shape) - ndim :])
    dataset = ff.open_frames(path, frame_ndim=ndim, frames_last=last)
    io = draw(st.sampled_from(["mmap", "pread"]))
    for indices in rng.integers(0, len(expected), 5), rng.permutation(len(expected)):
        np.testing.assert_array_equal(load(dataset, indices, io=io)[0], expected[indices])


@settings(max_examples=120)
@given(data=st.data())
def test_any_shape_and_block_shape_reads_as_h5py_does(tmp_path_factory, data):
    compare_with_h5py(tmp_path_factory.mktemp("blocks") / "a.h5", data, BUILT_IN)


@pytest.mark.extras
@settings(max_examples=200)
@given(data=st.data())
def test_the_filters_of_detectors_read_as_h5py_does(tmp_path_factory, data):
    compare_with_h5py(tmp_path_factory.mktemp("blocks") / "a.h5", data, plugin_filters())
