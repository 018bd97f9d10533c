"""Patches of a virtual HDF5 dataset come from the blocks of its sources, where they can."""

import pickle

import h5py
import numpy as np
import pytest

import framefeed as ff
from tests.datasets.patches.cutting import assert_patches, bytes_read, grid, numbered

ENTRY, SHAPE, STEP = (32, 40), (3, 9, 17), (1, 8, 9)
BLOCKS = {"chunks": (2, 8, 16), "compression": "gzip"}
IMAGES = {"chunks": (1, 8, 16), "compression": "lzf"}


def virtual(folder, mappings, options):
    """Return the path of a new virtual dataset, and its values as h5py reads them.

    A mapping is `(target, number of a source, entries of that)`. `options` are each source's.
    """
    layout = h5py.VirtualLayout((9, *ENTRY), "i4")
    sources = []
    for number, own in enumerate(options):
        shape = ENTRY if mappings[0][2] is ... else (7, *ENTRY)
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file.create_dataset("x", data=numbered(shape) + number, **own)
        sources.append(h5py.VirtualSource(f"{number}.h5", "x", shape, "i4"))
    for target, number, entries in mappings:
        layout[target] = sources[number][entries]
    with h5py.File(folder / "x.h5", "w") as file:
        file.create_virtual_dataset("x", layout, fillvalue=-1)
    with h5py.File(folder / "x.h5") as file:
        return folder / "x.h5", file["x"][:]


JOINED = [(np.s_[:4], 1, np.s_[2:6]), (np.s_[4:6], 0, np.s_[:2]), (np.s_[6:], 1, np.s_[:3])]
IN_TURN = [(np.s_[::2], 0, np.s_[:5]), (np.s_[1::2], 1, np.s_[3:])]
STACKED = [(number, number, ...) for number in range(9)]
HALVES = [(np.s_[:7, :16], 0, np.s_[:, 16:]), (np.s_[:7, 16:], 1, np.s_[:, :16])]
FROM_SOURCES = {
    "blocks": (JOINED, [BLOCKS] * 2),
    "contiguous": (JOINED, [{}] * 2),
    "writers in turn": (IN_TURN, [IMAGES] * 2),
    "images": (STACKED, [{}] * 9),
    "images in blocks": (STACKED, [{"chunks": (8, 16)}] * 9),
}
THROUGH_H5PY = {
    "within a block": (IN_TURN, [BLOCKS] * 2),
    "from within a block": ([(np.s_[:6], 0, np.s_[1:]), JOINED[2]], [BLOCKS] * 2),
    "other codecs": (JOINED, [BLOCKS, BLOCKS | {"shuffle": True}]),
    "a gap": (JOINED[::2], [BLOCKS] * 2),
    "halves": ([*HALVES, (np.s_[7:], 0, np.s_[:2])], [IMAGES] * 2),
}


@pytest.mark.parametrize("case", FROM_SOURCES | THROUGH_H5PY)
def test_patches_have_the_values_that_h5py_gives(tmp_path, case):
    path, values = virtual(tmp_path, *(FROM_SOURCES | THROUGH_H5PY)[case])
    dataset = pickle.loads(pickle.dumps(ff.open_patches(path, SHAPE, step=STEP)))
    assert ("pread" in bytes_read(dataset, [0])) == (case in FROM_SOURCES)
    for resident in False, True:
        assert_patches(dataset, values, SHAPE, grid(values.shape, SHAPE, STEP), resident=resident)


def test_the_sources_may_be_in_a_bucket(server):
    _, values = virtual(server.folder, *FROM_SOURCES["blocks"])
    dataset = ff.open_patches(server.s3("x.h5"), SHAPE, step=STEP, storage_options=server.options)
    assert_patches(dataset, values, SHAPE, grid(values.shape, SHAPE, STEP))


def test_a_block_that_a_source_lacks_is_refused(tmp_path):
    path, values = virtual(tmp_path, *FROM_SOURCES["blocks"])
    with h5py.File(tmp_path / "0.h5", "w") as file:
        file.create_dataset("x", (7, *ENTRY), "i4", **BLOCKS)[2:] = 1
    dataset = ff.open_patches(path, (3,))
    np.testing.assert_array_equal(dataset[6]["frames"], values[6:])
    with pytest.raises(ff.DataError, match=r"at \(2,\) of .*x.h5#/x .* never written"):
        dataset[2]
