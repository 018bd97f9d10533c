"""Small helpers that many tests share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import torch

import framefeed as ff

ROOT = Path(__file__).parents[1]


def saved(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, array)
    return path


def noise(shape, dtype="float32", seed=0):
    """Values in [0, 100) that differ from frame to frame."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    values = rng.random(shape) * 100
    if dtype.kind == "c":
        values = values + 1j * rng.random(shape)
    return np.asarray(values > 50 if dtype.kind == "b" else values).astype(dtype)


def tensor_of(array):
    array = np.asarray(array)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def load(dataset, indices=None, **options):
    """One batch, on the CPU: these frames, or all of them."""
    with ff.Feed(dataset, **{"device": "cpu", **options}) as feed:
        (batch,) = feed.load_batches([range(len(dataset)) if indices is None else indices])
    return {name: tensor.cpu() for name, tensor in batch.items()}


def assert_same(actual, expected):
    """The same type, shape and values, with NaN equal to NaN."""
    expected = expected if isinstance(expected, torch.Tensor) else tensor_of(expected)
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def assert_near(actual, expected, tolerance=1e-5):
    """Within `tolerance` of each frame's largest value."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    error, largest = (
        (x.abs().flatten(1).amax(1).double()) for x in (actual.cpu() - expected, expected)
    )
    assert (error <= tolerance * largest).all(), (error / largest).max()


def order_of(loader):
    """The frame numbers of one epoch, batch by batch."""
    return [batch["frame_index"].tolist() for batch in loader]


def write_system(path, types, frames=(3,), type_map=None, periodic=True, seed=0, **widths):
    """A DeePMD system with a set for each entry of `frames`. Returns its arrays, sets joined.

    `widths` gives more files by their values per frame.
    """
    path.mkdir(parents=True)
    (path / "type.raw").write_text("".join(f"{t}\n" for t in types))
    if type_map:
        (path / "type_map.raw").write_text("".join(f"{name}\n" for name in type_map))
    if not periodic:
        (path / "nopbc").touch()
    widths = {"coord": 3 * len(types), **({"box": 9} if periodic else {}), **widths}
    arrays = {
        key: noise((sum(frames), width), seed=(seed, i))
        for i, (key, width) in enumerate(widths.items())
    }
    for key, array in arrays.items():
        for number, part in enumerate(np.split(array, np.cumsum(frames)[:-1])):
            saved(path / f"set.{number:03}" / f"{key}.npy", part)
    return arrays


def run_python(code, *arguments, env=None, timeout=240, check=True, cwd=ROOT):
    """Run a script in a new process, with a time limit that turns a hang into a failure."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=cwd,
        env={**os.environ, **(env or {})},
    )
    assert not check or done.returncode == 0, (
        f"exit {done.returncode}\n{done.stdout[-3000:]}\n{done.stderr[-5000:]}"
    )
    return done
