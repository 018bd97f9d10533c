"""What the tests of blocks share."""

import h5py
import numpy as np

import framefeed as ff


def counts(shape, dtype="u2", seed=0):
    return np.random.default_rng(seed).poisson(2, shape).astype(dtype)


def write(path, values, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, **options)
    return str(path)


def load(dataset, indices, **options):
    """The frames, and the bytes by route."""
    with ff.Feed(dataset, **{"device": "cpu", **options}) as feed:
        (batch,) = feed.load_batches([indices])
        return batch["frames"].cpu().numpy(), feed.stats.bytes_by_route


def was_read_by_extent(routes):
    return bool({"mmap", "pread"} & set(routes))
