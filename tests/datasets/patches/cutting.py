"""Patches as NumPy cuts them, and an array in each kind of storage."""

import itertools

import h5py
import numpy as np

import framefeed as ff
from tests.support import assert_same, load, saved


def numbered(shape, dtype="int32"):
    """An array in which a misplaced value shows."""
    return (np.arange(np.prod(shape)) * 7 % 30011).reshape(shape).astype(dtype)


def narrowed(array, select):
    for axis, choice in enumerate(select):
        array = array.take(np.atleast_1d(np.arange(array.shape[axis])[choice]), axis)
    return array


def offsets_of(entry, side):
    if entry is None:
        return np.arange(side)
    return np.arange(entry) if isinstance(entry, int) else np.array(entry)


def grid(sides, shape, step=1):
    """The corners at even steps, with one more flush with each end."""
    steps = [step] * len(shape) if isinstance(step, int) else step
    by_axis = []
    for side, entry, each in zip(sides, shape, steps, strict=False):
        last = side - 1 - offsets_of(entry, side)[-1]
        by_axis.append(sorted({*range(0, last + 1, each), last}) if last >= 0 else [])
    return np.array(list(itertools.product(*by_axis)), np.int64).reshape(-1, len(shape))


def cut(array, shape, corners):
    offsets = [offsets_of(entry, side) for entry, side in zip(shape, array.shape, strict=False)]
    return np.stack([array[np.ix_(*map(np.add, corner, offsets))] for corner in corners])


def assert_patches(dataset, array, shape, corners, **options):
    """The dataset has just these patches of one array, in whatever order they are asked for."""
    assert len(dataset) == len(corners)
    order = np.random.default_rng(0).permutation(len(corners))[:200]
    batch = load(dataset, order, **options)
    assert_same(batch["frames"], cut(array, shape, corners[order]))
    assert_same(batch["patch_start"], corners[order])


def bytes_read(dataset, indices, **options):
    """The bytes that one batch fetches, by route."""
    with ff.Feed(dataset, **{"device": "cpu", "io": "pread", **options}) as feed:
        feed.load_batches([indices])
        return feed.stats.bytes_by_route


class Indexable:
    """An object that can only be sliced, and notes how."""

    def __init__(self, array, chunks=None):
        self._array, self.keys = array, []
        self.shape, self.dtype, self.chunks = array.shape, array.dtype, chunks

    def __getitem__(self, key):
        self.keys.append(key)
        return self._array[key]


def _with_gaps(folder, array):
    (folder / "x.raw").write_bytes(
        b"head!" + b"".join(row.tobytes() + b"gap" for row in array[:, None])
    )
    return ff.Raw(folder / "x.raw", array.dtype, array.shape[1:], header=5, gap=3)


def _deflated(folder, array):
    np.savez_compressed(folder / "x.npz", x=array)
    return folder / "x.npz"


def _backwards(_, array):
    return np.flip(np.flip(array).copy(order="F"))


def _memmap_view(folder, array):
    return np.load(saved(folder / "x.npy", array.repeat(2, -1)[::-1]), "r")[::-1][..., ::2]


def in_hdf5(folder, array, **options):
    with h5py.File(folder / "x.h5", "w") as file:
        file.create_dataset("x", data=array, **options)
    return f"{folder}/x.h5#x"


def _virtual(folder, array, **options):
    layout = h5py.VirtualLayout(array.shape, array.dtype)
    with h5py.File(folder / "rows.h5", "w") as file:
        for number in range(len(array)):
            row = file.create_dataset(str(number), data=array[number : number + 1], **options)
            layout[number : number + 1] = h5py.VirtualSource(row)
    with h5py.File(folder / "x.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    return f"{folder}/x.h5#x"


def _blocks(array):
    return tuple(min(side, 3) for side in array.shape)


STORAGES = {
    "npy": lambda folder, array: saved(folder / "x.npy", array),
    "fortran": lambda folder, array: saved(folder / "x.npy", np.asfortranarray(array)),
    "gaps": _with_gaps,
    "deflated": _deflated,
    "deflated fortran": lambda folder, array: _deflated(folder, np.asfortranarray(array)),
    "memory": lambda _, array: array,
    "backwards": _backwards,
    "memmap view": _memmap_view,
    "hdf5": in_hdf5,
    "hdf5 blocks": lambda f, array: in_hdf5(f, array, chunks=_blocks(array), compression="gzip"),
    "virtual": _virtual,
    "virtual blocks": lambda f, array: _virtual(f, array, chunks=_blocks(array[:1])),
    "object": lambda _, array: Indexable(array),
    "object with blocks": lambda _, array: Indexable(array, _blocks(array)),
}
