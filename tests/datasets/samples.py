"""Samples of unequal size, and what NumPy makes of them."""

import numpy as np

from tests.support import assert_same, noise, saved


def clips(lengths=(3, 0, 7, 1, 5)):
    return [
        {
            "video": noise((length, 4), seed=i),
            "tokens": noise((2 * length + 1,), "int64", seed=i),
            "score": noise((), seed=i),
        }
        for i, length in enumerate(lengths)
    ]


def write_folder(root, samples):
    for number, sample in enumerate(samples):
        (root / f"s{number:03}").mkdir(parents=True)
        for key, value in sample.items():
            saved(root / f"s{number:03}" / f"{key}.npy", value)
    return root


def padded(arrays, fill=0):
    """The batch and its mask."""
    lengths = np.array([len(array) for array in arrays])
    batch = np.full((len(arrays), lengths.max(), *arrays[0].shape[1:]), fill, arrays[0].dtype)
    for row, array in zip(batch, arrays, strict=True):
        row[: len(array)] = array
    return batch, np.arange(lengths.max()) < lengths[:, None]


def packed(arrays):
    """The batch and its offsets."""
    return np.concatenate(arrays), np.cumsum([0, *map(len, arrays)])


def assert_collated(batch, samples, mode):
    """`batch` is what `mode` makes of the samples that it names, and has nothing else."""
    chosen = [samples[i] for i in batch["frame_index"].tolist()]
    expected = {}
    for key in chosen[0]:
        arrays = [np.asarray(sample[key]) for sample in chosen]
        if mode == "stack" or not arrays[0].ndim:
            expected[key] = np.stack(arrays)
        elif mode == "pad":
            expected[key], expected[f"{key}_mask"] = padded(arrays)
        else:
            expected[key], expected[f"{key}_ptr"] = packed(arrays)
    assert batch.keys() == {*expected, "frame_index"}
    for key, array in expected.items():
        assert_same(batch[key], array)
