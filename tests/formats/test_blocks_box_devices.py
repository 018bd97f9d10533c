"""Patches of HDF5 blocks reach every device. This module imports only what gpu-check has."""

import pickle

import pytest

import framefeed as ff
from tests.datasets.patches.cutting import assert_patches, grid, numbered
from tests.formats.blocks import write


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "gzip", "shuffle": True, "fletcher32": True},
        {"compression": "lzf", "dtype": ">i2"},
        pytest.param("Blosc", marks=[pytest.mark.extras, pytest.mark.needs("hdf5plugin")]),
        pytest.param("Bitshuffle", marks=[pytest.mark.extras, pytest.mark.needs("hdf5plugin")]),
    ],
    ids=["plain", "gzip", "big-endian", "blosc", "bitshuffle"],
)
@pytest.mark.needs("imagecodecs")
def test_hdf5_filters_on_every_device(tmp_path, options, executor):
    if isinstance(options, str):
        import hdf5plugin

        options = getattr(hdf5plugin, options)()
    values = numbered((9, 20, 30), "i2")
    path = write(tmp_path / "a.h5", values, chunks=(4, 8, 16), **options)
    for shape in (3, 9, 17), (4,):  # The second is whole blocks, which are decoded in place.
        dataset = pickle.loads(pickle.dumps(ff.open_patches(path, shape, step=2)))
        assert_patches(dataset, values, shape, grid(values.shape, shape, 2), **executor)
