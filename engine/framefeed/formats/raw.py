"""Detector files with no header of their own."""

import math
import os
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch

from framefeed.base.dtypes import UNKNOWN_TO_NUMPY, carrier, name_of
from framefeed.base.errors import DataError, whole_number
from framefeed.base.warn import warn
from framefeed.formats import empad
from framefeed.formats.arrays import StoredArray, require_shape
from framefeed.read import paths
from framefeed.read.addresses import without_secrets
from framefeed.read.stores import File

_EMPAD = 'ff.Raw(path, "float32", (128, 128), gap=1024)'


@dataclass(frozen=True)
class Raw:
    """A file of bare frames: `header` bytes come first, and `gap` bytes follow every frame."""

    path: str | os.PathLike[str]
    dtype: Any
    frame_shape: tuple[int, ...]
    _: KW_ONLY
    header: int = 0
    gap: int = 0

    def __repr__(self) -> str:
        return without_secrets(
            f"Raw(path={self.path!r}, dtype={self.dtype!r}, frame_shape={self.frame_shape}, "
            f"header={self.header}, gap={self.gap})"
        )

    def __post_init__(self) -> None:
        name_of(self.dtype, "Raw's dtype")
        sides = self.frame_shape if np.ndim(self.frame_shape) else [self.frame_shape]
        shape = tuple(whole_number("Each side of Raw's frame_shape", side, 1) for side in sides)
        object.__setattr__(self, "frame_shape", shape)
        for name in ("header", "gap"):
            object.__setattr__(self, name, whole_number(f"Raw's {name}", getattr(self, name), 0))


def open_raw(raw: Raw) -> StoredArray:
    path, name = paths.name_of(raw.path), name_of(raw.dtype)
    file = File.at(path)
    require_shape(f"Each frame of {path}", (1, *raw.frame_shape))
    by_name = (
        isinstance(raw.dtype, torch.dtype)
        or name in UNKNOWN_TO_NUMPY
        or str(raw.dtype).startswith("torch.")
    )
    dtype = carrier(name) if by_name else np.dtype(raw.dtype)
    frame_bytes = math.prod(raw.frame_shape) * dtype.itemsize
    frames, rest = divmod(file.size - raw.header, frame_bytes + raw.gap)
    if rest or frames < 1:
        raise DataError(_misfit(raw, path, file.size, frame_bytes, dtype.itemsize))
    like_empad = dtype.itemsize == 4 and frame_bytes == empad.FRAME_BYTES and not raw.gap
    if like_empad and (file.size - raw.header) % empad.STRIDE == 0:
        warn(
            f"{path} is read as {frames:,} frames with no gap, but it also has the size of "
            f"{(file.size - raw.header) // empad.STRIDE:,} EMPAD frames. If it is from an EMPAD, "
            f"open its .xml file, or {_EMPAD}."
        )
    known_as = name if name in UNKNOWN_TO_NUMPY else None
    shape = (frames, *raw.frame_shape)
    return StoredArray(path, shape, dtype, file, raw.header, known_as=known_as, gap=raw.gap)


def _misfit(raw: Raw, path: str, size: int, frame_bytes: int, itemsize: int) -> str:
    stride, payload = frame_bytes + raw.gap, size - raw.header
    frames = max(payload // stride, 0)
    near = [f"{raw.header + n * stride:,} bytes ({n:,} frames)" for n in (frames, frames + 1) if n]
    message = (
        f"{path} has {size:,} bytes, which is not a header of {raw.header:,} and "
        f"whole frames of {frame_bytes:,} ({raw.frame_shape} {name_of(raw.dtype)}), each with a "
        "gap of "
        f"{raw.gap:,}. Sizes that would fit: {' or '.join(near)}."
    )
    if payload > 0:
        gaps = (g for g in (0, 128, 256, 384, 512, 768, 1024) if payload % (frame_bytes + g) == 0)
        sides = (64, 96, 128, 192, 256, 512, 1024)
        shapes = (n for n in sides if payload % (n * n * itemsize + raw.gap) == 0)
        fits = [*(f"gap={gap}" for gap in gaps), *(f"frame_shape=({n}, {n})" for n in shapes)]
        message += f" This file would fit {' or '.join(fits)}." if fits else ""
    if size and size % empad.STRIDE == 0:
        return f"{message} It has the size of {size // empad.STRIDE:,} EMPAD frames: {_EMPAD}."
    return f"{message} An EMPAD file has {empad.STRIDE:,} bytes for each frame: {_EMPAD}."
