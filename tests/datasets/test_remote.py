"""DeePMD trees and feature folders in a bucket."""

import pickle
from collections import Counter

import h5py
import numpy as np
import pytest

import framefeed as ff
from tests.support import assert_same, load, noise, saved, write_system


def assert_as_local(remote, local):
    ours, theirs = load(remote, collate="pad"), load(local, collate="pad")
    assert ours.keys() == theirs.keys()
    for key, expected in theirs.items():
        assert_same(ours[key], expected)


def write_systems(root, count):
    for n in range(count):
        types = [0, 1, 0][: 2 + n % 2]
        write_system(root / f"{n:02}", types, (2, 3), ["O", "H"], n % 3 > 0, seed=n, energy=1)


def write_samples(root, count):
    for n in range(count):
        saved(root / f"s{n:02}/x.npy", noise((n + 1, 3), seed=n))
        saved(root / f"s{n:02}/{'y' if n % 3 else 'other'}.npy", noise(2, seed=n))


@pytest.mark.parametrize("name", ["tree", "tree/", "tree/*", "tree/**/0?"])
def test_a_tree_costs_one_listing_and_a_request_for_each_file(server, name):
    write_systems(server.folder / "tree", 9)
    server.set(delay=0.1)
    remote = ff.open_deepmd(server.s3(name), storage_options=server.options)
    requests = [request for request in server.requests() if "*" not in request.key]
    reads = Counter(request.key for request in requests if request.status == 206)
    assert set(reads.values()) == {1}
    assert sum(request.kind == "list" for request in requests) == 1 + (name == "tree/*")
    assert sum(request.in_flight == 1 for request in requests) < len(reads) / 3
    server.set(delay=0)
    assert_as_local(remote, ff.open_deepmd(f"{server.folder}/{name}"))
    assert remote.parts[1].name == server.s3("tree/01")


def test_a_list_of_systems_keeps_its_order_and_may_mix_stores(server):
    write_systems(server.folder, 4)
    local = [server.folder / name for name in ("03", "00", "02")]
    mixed = [server.s3("03"), local[1], server.s3("02")]
    assert_as_local(ff.open_deepmd(mixed, storage_options=server.options), ff.open_deepmd(local))


def test_systems_as_text_and_in_hdf5(server):
    (server.folder / "text").mkdir()
    (server.folder / "text/type.raw").write_text("0 1")
    (server.folder / "text/nopbc").touch()
    np.savetxt(server.folder / "text/coord.raw", noise((3, 6)))
    with h5py.File(server.folder / "a.hdf5", "w") as file:
        for name in "ab":
            file[f"{name}/type.raw"], file[f"{name}/nopbc"] = [0, 1], True
            file[f"{name}/set.000/coord.npy"] = noise((3, 6), seed=ord(name))
    for name in ("text", "a.hdf5", "a.hdf5#/b"):
        remote = ff.open(server.s3(name), storage_options=server.options)
        assert_as_local(remote, ff.open(f"{server.folder}/{name}"))


def test_a_folder_costs_one_listing_though_its_headers_are_read_later(server):
    write_samples(server.folder / "samples", 12)
    remote = ff.open(server.s3("samples/"), storage_options=server.options)
    copy, local = pickle.loads(pickle.dumps(remote)), ff.open(server.folder / "samples")
    assert_as_local(remote, local)
    assert sum(request.kind == "list" for request in server.requests()) == 1
    assert_as_local(copy, local)
    assert remote.names == local.names


def test_a_folder_that_is_pickled_unread_lists_itself_once_more(server):
    write_samples(server.folder / "samples", 12)
    remote = ff.open_folder(server.s3("samples"), storage_options=server.options)
    server.requests()
    assert_as_local(pickle.loads(pickle.dumps(remote)), ff.open(server.folder / "samples"))
    assert sum(request.kind == "list" for request in server.requests()) == 1


@pytest.mark.extras
@pytest.mark.parametrize("write", [write_systems, write_samples])
def test_minio_serves_trees_and_folders(minio, tmp_path, write):
    write(tmp_path, 5)
    remote = ff.open(minio.upload(tmp_path, write.__name__), storage_options=minio.options)
    assert_as_local(remote, ff.open(tmp_path))
