"""A stack of images is one array with the axes that tifffile gives it, however its pages lie."""

import pickle

import pytest
import tifffile

import framefeed as ff
from support.detector_files import gatan_image, write_gatan
from tests.datasets.patches.cutting import assert_patches, grid, numbered


def uneven(path, array):
    """Each page has a longer description than the one before."""
    for number, page in enumerate(array):
        tifffile.imwrite(path, page, append=True, description="x" * 9 * number**2, metadata=None)


def pages_apart(path, array):
    """Tags lie between the pages, as Bio-Formats leaves them."""
    ome = tifffile.OmeXml()
    ome.addimage(array.dtype, array.shape, (6, 1, 1, *array.shape[2:], 1), axes="ZCYX")
    with tifffile.TiffWriter(path) as file:
        for number, page in enumerate(array.reshape(-1, *array.shape[2:])):
            file.write(page, description=None if number else ome.tostring(), metadata=None)


def compressed(path, array):
    tifffile.imwrite(path, array, ome=True, compression="zlib", photometric="minisblack")


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize(
    ("write", "sides"),
    [
        (uneven, (7, 100, 200)),
        (pages_apart, (3, 2, 100, 200)),
        (compressed, (3, 2, 20, 30)),
        (compressed, (20, 30)),
        (tifffile.imwrite, (20, 30)),
    ],
)
def test_boxes_reach_across_pages_and_keep_to_their_axes(tmp_path, write, sides, resident):
    array, path = numbered(sides, "uint16"), tmp_path / "x.tif"
    write(path, array)
    assert tifffile.imread(path).shape == sides
    shape, step = (3, 1, 9, 7)[: len(sides)], (1, 1, 38, 60)[-len(sides) :]
    dataset = pickle.loads(pickle.dumps(ff.open_patches(path, shape, step=step)))
    assert_patches(dataset, array, shape, grid(sides, shape, step), resident=resident)


def test_each_file_of_a_list_stays_one_part(tmp_path):
    uneven(tmp_path / "x.tif", numbered((7, 5, 6), "uint16"))
    dataset = ff.open_patches([tmp_path / "x.tif"] * 2, (5,))
    assert dataset.read("patch_part").tolist() == [0, 0, 0, 1, 1, 1]


def test_a_single_gatan_image_has_two_axes(tmp_path):
    array = numbered((6, 7), "uint16")
    write_gatan(tmp_path / "x.dm4", gatan_image(array))
    dataset = ff.open_patches(tmp_path / "x.dm4", (3, 3))
    assert_patches(dataset, array, (3, 3), grid(array.shape, (3, 3)))


def test_pages_that_are_compressed_in_different_ways_are_refused(tmp_path):
    for page, codec in zip(numbered((3, 5, 6), "uint16"), [None, "zlib", None], strict=True):
        tifffile.imwrite(tmp_path / "x.tif", page, append=True, compression=codec, metadata=None)
    with pytest.raises(ff.DataError, match=r"x\.tif are not all compressed.*tifffile\.imread"):
        ff.open_patches(tmp_path / "x.tif", (1,))
