"""Merlin's raw mode, which stores pixels as the chips deliver them."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from framefeed.base.dtypes import Array, Shape
from framefeed.formats.arrays import Slicer
from framefeed.read.stores import File

STORED_BITS = {1: 1, 6: 8, 12: 16}
"""Of a pixel, by the depth of the counter."""
_CHIP = 256
QUAD_STORED, QUAD = (_CHIP, 4 * _CHIP), (2 * _CHIP, 2 * _CHIP)


@dataclass(frozen=True, eq=False)
class Packed:
    """An array of frames whose pixels fill big-endian 64-bit words, from the lowest bits up."""

    file: File
    shape: Shape
    header_bytes: int
    bits: int
    is_quad: bool
    chunks: None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("<u2" if self.bits == 16 else "u1")

    def opened(self) -> AbstractContextManager[Slicer]:
        return nullcontext(self._read)

    def _read(self, key: tuple[slice, ...]) -> Array:
        frames, *rest = key or [slice(None)]
        start, stop, _ = frames.indices(self.shape[0])
        stride = self.file.size // self.shape[0]
        stored = np.empty((stop - start, stride), np.uint8)
        self.file.read_into(start * stride, stored.reshape(-1).data)
        pixels = stored[:, self.header_bytes :].view(">u8").astype("<u8").view(self.dtype)
        if self.bits == 1:
            pixels = np.unpackbits(pixels, axis=1, bitorder="little")
        images = _assembled(pixels) if self.is_quad else pixels.reshape(-1, *self.shape[1:])
        return images[(slice(None), *rest)]


def _assembled(pixels: Array) -> Array:
    """A stored row runs through all four chips, and the bottom two are mounted upside down."""
    bottom_right, bottom_left, top_right, top_left = np.split(
        pixels.reshape(-1, *QUAD_STORED), 4, 2
    )
    turned = np.s_[:, ::-1, ::-1]
    return np.block([[top_left, top_right], [bottom_left[turned], bottom_right[turned]]])
