"""Files from real detectors and their programs, against what the usual readers gave."""

import csv
import hashlib

import pytest

import framefeed as ff
from tests.support import load

SCANS = {
    "Custom_movie.mrc": (30,),
    "EMD-3001.map": (25,),
    "002_4x2_6bit_roi128.mib": (8,),
    "Quad_1_Frame_CounterDepth_12_Rows_256.mib": (1,),
    "Single_1_Frame_CounterDepth_24_Rows_256.mib": (1,),
    "Single_9_Frame_CounterDepth_1_Rows_256RAW.mib": (9,),
    "test_diffraction_pattern.dm3": (1,),
    "nion_stack.dm4": (3,),
    "nion_4d.dm4": (3, 4),
    "map4x4.xml": (4, 4),
    "imagej_stack.tif": (2,),
    "gray.bigtiff.u1.tif": (2,),
    "predictor-3-gray-f32.tif": (1,),
    "v2_fortran.zarr": (3,),
    "v3_sharded.zarr": (4,),
    "zipped.zspy": (5,),
}


@pytest.mark.parametrize("name", SCANS)
def test_a_path_alone_gives_the_frames_and_the_scan(real_data, name):
    with open(real_data / "scans/expected.tsv") as table:
        (row,) = (row for row in csv.DictReader(table, delimiter="\t") if row["file"] == name)
    dataset = ff.open(real_data / "scans" / name)
    frames = load(dataset)["frames"].numpy()
    assert (frames.shape, frames.dtype) == (tuple(int(row[axis]) for axis in "NHW"), row["dtype"])
    assert hashlib.sha256(frames.tobytes()).hexdigest() == row["sha256"]
    assert dataset.scan_shape == SCANS[name]
