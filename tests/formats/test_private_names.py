"""The private parts of h5py, imagecodecs and tifffile, and what happens without each."""

import ctypes
import importlib
import inspect
import sys
from operator import attrgetter

import h5py
import numpy as np
import pytest
import tifffile

import framefeed as ff
from framefeed.formats.blocks import codecs, imagecodecs_symbols
from framefeed.formats.hdf5 import h5py_internals
from framefeed.formats.tiff.tifffile_internals import skip_even_pages
from tests.formats.blocks import counts, load, was_read_by_extent, write
from tests.formats.test_hdf5_virtual import sources

H5PY_NAMES = ["_objects.phil", "defs.__file__", "h5fd.fileobj_driver"]
BLOCK_FUNCTIONS = ["H5Pget_chunk_opts", "H5Dget_chunk_index_type", "H5Dchunk_iter"]
HDF5_FUNCTIONS = [*BLOCK_FUNCTIONS, "H5Sselect_project_intersection"]
IMAGECODECS_FUNCTIONS = {
    "_blosc": ["blosc_decompress_ctx"],
    "_deflate": [
        "libdeflate_alloc_decompressor",
        "libdeflate_free_decompressor",
        "libdeflate_gzip_decompress_ex",
        "libdeflate_zlib_decompress",
    ],
    "_h5checksum": ["H5_checksum_fletcher32"],
    "_lz4": ["LZ4_decompress_safe"],
    "_lzf": ["lzf_decompress"],
    "_zstd": ["ZSTD_createDCtx", "ZSTD_decompressDCtx", "ZSTD_freeDCtx"],
}
VALUES = counts((6, 4, 6))


@pytest.fixture
def remove(monkeypatch):
    """Hides a dotted name of h5py, a module of imagecodecs, or a C function of any library."""
    find_function = ctypes.CDLL.__getitem__

    def hide(name):
        def find_others(library, wanted):
            if wanted == name:
                raise AttributeError(f"undefined symbol: {name}")
            return find_function(library, wanted)

        if name in H5PY_NAMES:
            monkeypatch.delattr(f"h5py.{name}")
        elif name in IMAGECODECS_FUNCTIONS:
            monkeypatch.setitem(sys.modules, f"imagecodecs.{name}", None)
        else:
            monkeypatch.setattr(ctypes.CDLL, "__getitem__", find_others)
        codecs.codec_step.cache_clear()

    return hide


def test_h5py_has_each_private_name_that_is_used():
    for name in [*H5PY_NAMES, "h5p.PropFAID.set_fileobj_driver"]:
        assert attrgetter(name)(h5py) is not None
    assert list(h5py_internals.C_FUNCTIONS) == HDF5_FUNCTIONS
    for name in HDF5_FUNCTIONS:
        assert ctypes.CDLL(h5py.defs.__file__)[name]


def test_h5pys_classes_have_what_their_subclasses_call_and_override():
    inspect.signature(h5py.Group).bind("identifier")
    inspect.signature(h5py.Dataset).bind("identifier", readonly=True)
    assert {"get", "__getitem__", "__contains__"} <= vars(h5py.Group).keys()
    assert {"shape", "ndim", "size", "__getitem__", "read_direct"} <= vars(h5py.Dataset).keys()


def test_imagecodecs_has_each_c_function_that_is_used():
    modules = {name: module for module, names in IMAGECODECS_FUNCTIONS.items() for name in names}
    assert modules == imagecodecs_symbols.MODULES_BY_FUNCTION
    for name, module in modules.items():
        assert ctypes.CDLL(importlib.import_module(f"imagecodecs.{module}").__file__)[name]


@pytest.mark.parametrize(
    "name",
    ["_objects.phil", "defs.__file__", *BLOCK_FUNCTIONS, "_deflate", "libdeflate_zlib_decompress"],
)
def test_without_a_private_name_local_blocks_are_read_through_h5py(tmp_path, remove, name):
    path = write(tmp_path / "x.h5", VALUES, chunks=(1, 4, 6), compression="gzip")
    assert was_read_by_extent(load(ff.open_frames(path), [4, 1])[1])
    remove(name)
    frames, routes = load(ff.open_frames(path), [4, 1])
    np.testing.assert_array_equal(frames, VALUES[[4, 1]])
    assert not was_read_by_extent(routes)


@pytest.mark.parametrize(
    "name", ["_objects.phil", "h5fd.fileobj_driver", "H5Sselect_project_intersection"]
)
def test_a_private_name_that_a_remote_file_needs_is_named(server, remove, name):
    layout = h5py.VirtualLayout((6, 8, 6), "u2")
    layout[:, :4], layout[:, 4:] = sources(server.folder)
    with h5py.File(server.folder / "v.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
    remove(name)
    with pytest.raises(ImportError, match=f"h5py .* lacks .*{name}"):
        load(ff.open_frames(server.s3("v.h5"), storage_options=server.options), [0])


@pytest.mark.parametrize("name", ["_zstd", "ZSTD_decompressDCtx"])
def test_a_c_function_that_a_tiff_needs_is_named(tmp_path, remove, name):
    tifffile.imwrite(tmp_path / "x.tif", VALUES, compression="zstd")
    remove(name)
    with pytest.raises(ImportError, match="imagecodecs .* lacks ZSTD_decompressDCtx"):
        load(ff.open_frames(tmp_path / "x.tif"), [0])


@pytest.mark.parametrize("options", [{}, {"bigtiff": True, "byteorder": ">"}, {"imagej": True}])
@pytest.mark.parametrize("cut", [0, 1, 1000])
def test_even_pages_are_those_that_tifffile_finds_one_by_one(tmp_path, options, cut):
    path = tmp_path / "x.tif"
    tifffile.imwrite(path, np.zeros((5000, 5, 6), "u2"), **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size - cut])
    with tifffile.TiffFile(path) as plain, tifffile.TiffFile(path) as skipped:
        skip_even_pages(skipped)
        assert len(skipped.pages._offsets) > 4980
        assert len(skipped.pages) == len(plain.pages)
        assert skipped.pages._offsets == plain.pages._offsets


def test_an_hdf5_that_gives_wrong_offsets_is_refused_only_for_blocks(tmp_path, monkeypatch):
    plain = write(tmp_path / "plain.h5", VALUES)
    chunked = write(tmp_path / "chunked.h5", VALUES, chunks=(1, 4, 6))
    monkeypatch.setattr(h5py.version, "hdf5_version_tuple", (1, 14, 3))
    monkeypatch.setattr(h5py.version, "hdf5_version", "1.14.3")
    np.testing.assert_array_equal(load(ff.open_frames(plain), [2])[0], VALUES[[2]])
    with pytest.raises(ImportError, match="chunked.h5#/x .* 1.14.4 or later, .* HDF5 1.14.3"):
        ff.open_frames(chunked)
