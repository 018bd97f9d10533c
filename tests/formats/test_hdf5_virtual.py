"""Virtual datasets and external links give what h5py gives, from the blocks behind them."""

import h5py
import numpy as np
import pytest

import framefeed as ff
from tests.formats.blocks import counts, load, was_read_by_extent, write

S = np.s_
MAPPINGS = {
    "end to end": ((12, 4, 6), [(S[:6], S[:]), (S[6:], S[:])], True),
    "interleaved": ((12, 4, 6), [(S[0::2], S[:]), (S[1::2], S[:])], True),
    "parts and gaps": ((12, 4, 6), [(S[7:10], S[1::2]), (S[1:3], S[4:])], True),
    "rows of a scan": ((2, 6, 4, 6), [(S[0], S[:]), (S[1], S[:])], True),
    "columns of a scan": ((6, 2, 4, 6), [(S[:, 0], S[:]), (S[:, 1], S[:])], True),
    "overlapping": ((9, 4, 6), [(S[:6], S[:]), (S[3:], S[:])], False),
    "modules": ((6, 9, 6), [(S[:, :4], S[:]), (S[:, 5:], S[:])], False),
    "half frames": ((12, 2, 6), [(S[:6], S[:, :2]), (S[6:], S[:, 2:])], False),
    "reshaped frames": ((12, 6, 4), [(S[:6], S[:]), (S[6:], S[:])], False),
}


def sources(folder, dtype="u2"):
    """One compressed and one contiguous."""
    write(folder / "0.h5", counts((6, 4, 6), dtype), chunks=(1, 4, 6), compression="gzip")
    write(folder / "1.h5", counts((6, 4, 6), dtype, seed=1))
    return [h5py.VirtualSource(f"{n}.h5", "x", (6, 4, 6), dtype) for n in range(2)]


def assert_as_h5py(path, by_extent):
    with h5py.File(path) as file:
        expected = file["v"][()].reshape(-1, *file["v"].shape[-2:])
    order = np.random.default_rng(0).permutation(len(expected))
    frames, routes = load(ff.open_frames(f"{path}#v", frame_ndim=2), order)
    np.testing.assert_array_equal(frames, expected[order])
    assert was_read_by_extent(routes) == by_extent


@pytest.mark.parametrize("name", MAPPINGS)
@pytest.mark.parametrize("stored", ["u2", "u1"])
def test_whole_frames_are_read_from_their_sources(tmp_path, name, stored):
    shape, mappings, by_extent = MAPPINGS[name]
    layout = h5py.VirtualLayout(shape, "u2")
    for source, (here, there) in zip(sources(tmp_path, stored), mappings, strict=True):
        layout[here] = source if there == S[:] else source[there]
    with h5py.File(path := tmp_path / "v.h5", "w") as file:
        file.create_virtual_dataset("v", layout, fillvalue=9)
    assert_as_h5py(path, by_extent and stored == "u2")


def test_a_numbered_series_is_read_from_its_sources(tmp_path):
    sources(tmp_path)
    space = h5py.h5s.create_simple((0, 4, 6), (h5py.h5s.UNLIMITED, 4, 6))
    space.select_hyperslab((0, 0, 0), (h5py.h5s.UNLIMITED, 1, 1), (6, 1, 1), (6, 4, 6))
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_virtual(space, b"%b.h5", b"x", h5py.h5s.create_simple((6, 4, 6)))
    with h5py.File(path := tmp_path / "v.h5", "w") as file:
        h5py.h5d.create(file.id, b"v", h5py.h5t.NATIVE_UINT16, space, settings)
    assert_as_h5py(path, True)


@pytest.mark.parametrize("virtual", [False, True])
def test_an_external_link_is_read_from_its_blocks(tmp_path, virtual):
    sources(tmp_path)
    with h5py.File(path := tmp_path / "v.h5", "w") as file:
        file["link" if virtual else "v"] = h5py.ExternalLink("0.h5", "x")
        if virtual:
            layout = h5py.VirtualLayout((6, 4, 6), "u2")
            layout[:] = h5py.VirtualSource(".", "link", (6, 4, 6))
            file.create_virtual_dataset("v", layout)
    assert_as_h5py(path, True)
