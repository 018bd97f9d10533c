"""The codecs that a block may have passed through."""

from typing import Literal, NamedTuple, TypeAlias

from framefeed.base.dtypes import Shape

Name: TypeAlias = Literal[
    "zlib",  # HDF5's gzip, TIFF's deflate and Zarr's zlib.
    "gzip",  # With a gzip header, as in Zarr.
    "zstd",
    "blosc",
    "lzf",
    "lz4",  # Zarr's: the decoded size in four bytes, then one LZ4 block.
    "lz4 pieces",  # HDF5's.
    "bitshuffle",
    "bitshuffle+lz4",
    "bitshuffle+zstd",
    "shuffle",
    "lzw",
    "packbits",
    "delta",  # TIFF's predictor 2.
    "float delta",  # TIFF's predictor 3.
    "fletcher32",
    "crc32c",
]


class Codec(NamedTuple):
    """One step from values to stored bytes. Byte order and axis order belong to the array."""

    name: Name
    itemsize: int = 1
    """For the shuffles: the bytes of an element."""
    dtype: str = "u1"
    """For the deltas: the array's `dtype.str`."""
    row: Shape = (1, 1)
    """For the deltas: the pixels in a row of a block, and the samples in a pixel."""
    piece: int = 0
    """For plain bitshuffle: the elements that are shuffled together, or 0 for its default."""
