"""HDF5 files in a bucket lead to the same other files as local ones, and give what h5py gives."""

import h5py
import numpy as np
import pytest

import framefeed as ff
from tests.formats.blocks import counts, write
from tests.formats.test_hdf5_virtual import MAPPINGS, sources
from tests.support import assert_same, load, run_python

UNLIMITED = h5py.h5s.UNLIMITED


def opened(server, name, **options):
    return ff.open_frames(server.s3(name), storage_options=server.options, **options)


def assert_as_h5py(server, name="v.h5", address="v"):
    with h5py.File(server.folder / name) as file:
        expected = file[address][()].reshape(-1, *file[address].shape[-2:])
    dataset = opened(server, f"{name}#{address}", frame_ndim=2)
    order = np.random.default_rng(0).permutation(len(expected))
    assert len(dataset) == len(expected)
    assert_same(load(dataset, order)["frames"], expected[order])


@pytest.mark.parametrize("name", MAPPINGS)
@pytest.mark.parametrize("stored", ["u2", "u1"])
def test_a_virtual_dataset_is_put_together(server, name, stored):
    shape, mappings, _ = MAPPINGS[name]
    layout = h5py.VirtualLayout(shape, "u2")
    for source, (here, there) in zip(sources(server.folder, stored), mappings, strict=True):
        layout[here] = source if there == np.s_[:] else source[there]
    with h5py.File(server.folder / "v.h5", "w") as file:
        file.create_virtual_dataset("v", layout, fillvalue=9)
    assert_as_h5py(server)


def growing(start, stride, count, block):
    space = h5py.h5s.create_simple((0, 4, 6), (UNLIMITED, 4, 6))
    space.select_hyperslab((start, 0, 0), (count, 1, 1), (stride, 1, 1), (block, 4, 6))
    return space


GROWING = {
    "series": lambda: [(growing(0, 6, UNLIMITED, 6), b"%b.h5", h5py.h5s.create_simple((6, 4, 6)))],
    "turns": lambda: [
        (growing(3 * n, 6, UNLIMITED, 3), b"%d.h5" % n, growing(0, 1, 1, UNLIMITED)) for n in (0, 1)
    ],
    "every other": lambda: [(growing(1, 1, 1, UNLIMITED), b"1.h5", growing(1, 2, UNLIMITED, 1))],
}


@pytest.mark.parametrize("name", GROWING)
@pytest.mark.parametrize("stored", ["u2", "u1"])
def test_a_virtual_dataset_grows_with_its_sources(server, name, stored):
    """It has the name that its sources have, so HDF5 would find itself in place of each."""
    sources(server.folder, stored)
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_fill_value(np.array(9, "u2"))
    for here, source, there in GROWING[name]():
        settings.set_virtual(here, source, b"x", there)
    with h5py.File(server.folder / "v.h5", "w") as file:
        h5py.h5d.create(file.id, b"x", h5py.h5t.NATIVE_UINT16, growing(0, 1, 1, 1), settings)
    assert_as_h5py(server, address="x")


@pytest.mark.parametrize("given", ["../0.h5", "/written/elsewhere/1.h5"])
def test_a_link_leads_to_the_other_file_and_not_to_a_namesake(server, given):
    (server.folder / "inner").mkdir()
    sources(server.folder), sources(server.folder / "inner")
    write(server.folder / "inner/v.h5", counts((6, 4, 6), seed=7))
    with h5py.File(server.folder / "inner/v.h5", "a") as file:
        file["other"], file["g/v"] = h5py.ExternalLink(given, "/"), h5py.SoftLink("/other/x")
    assert_as_h5py(server, "inner/v.h5", "g/v")


@pytest.mark.parametrize("kind", ["link", "virtual", "raw"])
def test_a_remote_file_never_leads_to_a_local_one(server, tmp_path, kind):
    local = write(tmp_path / "local.h5", counts((6, 4, 6)))
    with h5py.File(server.folder / "v.h5", "w") as file:
        if kind == "link":
            file["v"] = h5py.ExternalLink(local, "x")
        elif kind == "raw":
            file.create_dataset("v", (6, 4), "u1", external=[(local, 0, 24)])
        else:
            layout = h5py.VirtualLayout((6, 4, 6), "u2")
            layout[:] = h5py.VirtualSource(local, "x", (6, 4, 6))
            file.create_virtual_dataset("v", layout)
    with pytest.raises(FileNotFoundError, match="s3://bucket/v.h5.*local.h5"):
        opened(server, "v.h5#v")


def test_values_in_one_raw_file_are_read_and_in_several_are_refused(server):
    (values := counts((6, 4), "u1")).tofile(server.folder / "a.raw")
    with h5py.File(server.folder / "v.h5", "w") as file:
        file.create_dataset("one", (6, 4), "u1", external=[("a.raw", 0, 24)])
        file.create_dataset("two", (6, 4), "u1", external=[("a.raw", 0, 12), ("a.raw", 12, 12)])
    assert_same(load(opened(server, "v.h5#one"))["frames"], values)
    with pytest.raises(ff.DataError, match="v.h5#/two keeps its values in raw files"):
        load(opened(server, "v.h5#two"))


def test_a_masters_data_files_are_fetched_together(server):
    values = counts((20, 3, 4, 6))
    with h5py.File(server.folder / "a_master.h5", "w") as master:
        for number, part in enumerate(values, 1):
            write(server.folder / f"{number}.h5", part, chunks=(1, 4, 6), compression="gzip")
            master[f"entry/data/data_{number:06}"] = h5py.ExternalLink(f"{number}.h5", "x")
    with h5py.File(server.folder / "a.h5", "w") as side:
        side.create_group("STEM Metadata").attrs.update(NumPixelsY=6, NumPixelsX=10)
    server.set(delay=0.2)
    dataset = opened(server, "a_master.h5")
    requests = server.requests()
    assert len(requests) == 22
    assert max(request.in_flight for request in requests) >= 10
    assert dataset.scan_shape == (6, 10)
    server.set(delay=0)
    assert_same(load(dataset)["frames"], values.reshape(60, 4, 6))


@pytest.mark.parametrize("user_block", [0, 512])
def test_an_index_of_blocks_is_fetched_level_by_level(server, user_block):
    values = counts((1200, 16, 64))
    with h5py.File(server.folder / "a.h5", "w", userblock_size=user_block) as file:
        file.create_dataset("x", data=values, chunks=(1, 16, 64))
    dataset = opened(server, "a.h5")
    server.requests()
    server.set(delay=0.2)
    assert_same(load(dataset, [900])["frames"], values[[900]])
    requests = server.requests()
    assert len(requests) > 20
    assert sum(request.in_flight == 1 for request in requests) <= 5


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("change", ["replaced", "refused"])
def test_a_failure_while_listing_blocks_is_not_taken_for_damage(server, libver, change):
    def write_file(seed):
        with h5py.File(server.folder / "a.h5", "w", libver=libver) as file:
            values, most = counts((600, 16, 16), seed=seed), (None, 16, 16)
            file.create_dataset("x", data=values, chunks=(1, 16, 16), maxshape=most)

    write_file(0)
    dataset = opened(server, "a.h5")
    write_file(1) if change == "replaced" else server.fail(403)
    with pytest.raises((ff.DataError, PermissionError), match=f"was {change}") as caught:
        load(dataset, [599])
    assert "damaged" not in str(caught.value)


@pytest.mark.slow
def test_collecting_h5pys_objects_on_a_requests_thread_does_not_hang(server):
    """Freeing one takes h5py's lock, which the thread that waits for the request holds."""
    with h5py.File(server.folder / "a.h5", "w") as file:
        file["first"], file["g/x"] = counts((100, 1000)), counts((7, 3))
    code = """
        import gc, sys, threading
        import h5py
        from framefeed.formats.resolve import stored_arrays
        def take_the_lock(*_):
            if threading.current_thread() is not threading.main_thread():
                h5py.h5s.create_simple((1,))
        gc.callbacks.append(take_the_lock)
        gc.set_threshold(1, 1 << 30)
        print(stored_arrays(sys.argv[1], "x")[0].shape)
    """
    assert run_python(code, server.http("a.h5#g/x"), timeout=30).stdout == "(7, 3)\n"
