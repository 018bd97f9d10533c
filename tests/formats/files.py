"""Files as other programs write them."""

import numpy as np

import framefeed as ff
from tests.support import load


def npy_bytes(text, payload=b"", version=1, length=None, newline=True):
    """An .npy file with this header text, padded so that the payload starts at `length`."""
    prefix, text = 10 if version == 1 else 12, text.encode()
    end = b"\n" * newline
    text = text.ljust((length or 0) - prefix - len(end)) + end
    return (
        b"\x93NUMPY"
        + bytes([version, 0])
        + len(text).to_bytes(prefix - 8, "little")
        + text
        + payload
    )


def header(descr, shape, fortran=False):
    return f"{{'descr': {descr!r}, 'fortran_order': {fortran}, 'shape': {shape}, }}"


def written(path, content):
    path.write_bytes(content)
    return path


def frames_of(source, indices=None, feed=None, **options):
    return load(ff.open_frames(source, **options), indices, **feed or {})["frames"]


def as_frames(array, frame_ndim, frames_last):
    """What NumPy makes of `open_frames`' options."""
    if frames_last:
        array = np.moveaxis(array, range(frame_ndim), range(-frame_ndim, 0))
    return array.reshape(-1, *array.shape[array.ndim - frame_ndim :])


class Plain:
    """The least that counts as an array."""

    def __init__(self, array):
        self.shape, self.dtype, self._array = array.shape, array.dtype, array

    def __getitem__(self, key):
        return self._array[key]
