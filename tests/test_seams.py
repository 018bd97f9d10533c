"""A format and a store are added without touching the engine."""

import io

import numpy as np
import pytest

import framefeed as ff
from framefeed.formats.arrays import StoredArray
from framefeed.formats.registry import FORMATS
from framefeed.read.stores import STORES, File
from tests.support import assert_same, load, noise


class ToyFormat:
    """`TOY`, a byte that gives the width, then rows of that many float32 values."""

    def recognises(self, path, lead):
        return lead.startswith(b"TOY")

    def arrays(self, path, member):
        file = File.at(path)
        with file.open() as stream:
            width = stream.read(4)[3]
        shape = ((file.size - 4) // (4 * width), width)
        return [StoredArray(path, shape, np.dtype("<f4"), file, offset=4)]


class ToyStore(dict):
    """Files in a dict of name to bytes."""

    __hash__ = object.__hash__

    def file(self, name):
        if name not in self:
            raise FileNotFoundError(name)
        return File(name, len(self[name]), hash(self[name]), self)

    def listing(self, folder, deep):
        return [self.file(name) for name in self if name.startswith(f"{folder}/")]

    def read(self, file, offset, memory):
        file.confirm()
        memory[:] = self[file.name][offset : offset + len(memory)]


VALUES = noise((12, 5))


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setitem(FORMATS, "toy", ToyFormat())
    monkeypatch.setitem(STORES, "toy", ToyStore())
    return STORES["toy"]


def test_a_new_format_is_read_by_every_route(store, target, tmp_path):
    (tmp_path / "a.toy").write_bytes(b"TOY\5" + VALUES.tobytes())
    assert_same(load(ff.open(tmp_path / "a.toy"), [7, 2], **target)["frames"], VALUES[[7, 2]])


def test_a_new_store_serves_old_and_new_formats(store, target):
    np.save(npy := io.BytesIO(), VALUES[:4])
    np.savez_compressed(npz := io.BytesIO(), VALUES[4:8])
    store["toy://box/a"], store["toy://box/b"] = npy.getvalue(), npz.getvalue()
    store["toy://box/c"] = b"TOY\5" + VALUES[8:].tobytes()
    order = [11, 0, 5, 1, 8]
    assert_same(load(ff.open("toy://box/*"), order, **target)["frames"], VALUES[order])


def test_a_file_that_changes_in_its_store_is_refused(store):
    store["toy://box/a"] = b"TOY\5" + VALUES.tobytes()
    dataset = ff.open("toy://box/a")
    store["toy://box/a"] = b"TOY\5" + (VALUES + 1).tobytes()
    with pytest.raises(ff.DataError, match="toy://box/a was replaced"):
        load(dataset)
