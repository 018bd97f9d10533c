"""The inputs of the GPU's self-tests: small ones, whose results are known without a GPU.

`for_kernel` tries a stage's kernel or a backend, `in_file` the direct route, `in_blocks` the
decoder, and `crystal` the neighbour search. The expected values come from NumPy and torch, and not
from the CPU's kernels, which would take long to compile.
"""

import math
import struct
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import interpolate

from framefeed.base.dtypes import INTEGERS, Array, Element, Shape, to_numpy, torch_dtype
from framefeed.base.optional import require
from framefeed.devices.neighbors import Structures
from framefeed.formats.arrays import StoredArray
from framefeed.formats.blocks.array import BlockArray, BlockListing, block_grid
from framefeed.formats.blocks.codecs import Codec
from framefeed.formats.blocks.frames import BlockSource
from framefeed.formats.boxes import BoxAxis
from framefeed.formats.packing import Packing
from framefeed.formats.spans.layout import WHOLE, span_layout
from framefeed.ops import Crop, Orient, Pad, Resample
from framefeed.ops.folding import fold_op
from framefeed.ops.stages import Bins, BoxCopy, Image, Random, Rows, Stage, Sum, Types, Variant
from framefeed.plan.column import Column, Run, column_from_runs
from framefeed.routes.sources import FrameNumbers, Memory
from framefeed.storage.file import File

BYTE_COPY = Rows(Element("uint8"), "uint8")
_FRAMES, _HEIGHT, _WIDTH = 3, 37, 83  # Odd sizes, and bytes over the 8 KiB that DALI copies twice.
_SHAPE = _FRAMES, _HEIGHT, _WIDTH


class KnownChunk(NamedTuple):
    """A field with a few frames, and the batch that they must give.

    Attributes:
        column: The field.
        expected: The batch of all its frames, on the CPU.
        decoded_on_gpu: Whether it only counts as right if the GPU has decoded it.
        has_nans: Whether some values are NaN, whose bits may differ between devices.
    """

    column: Column
    expected: torch.Tensor
    decoded_on_gpu: bool = False
    has_nans: bool = False


def in_file(file: File, offset: int, nbytes: int) -> KnownChunk:
    """Return one frame that is a part of a local file, and expect what a plain read gives."""
    content = np.fromfile(file.name, np.uint8, nbytes, offset=offset)
    run = Run(1, file, (nbytes,), (BYTE_COPY,), offset, nbytes=nbytes)
    return KnownChunk(column_from_runs([run]), torch.from_numpy(content)[None])


def for_kernel(variant: Variant) -> KnownChunk:
    """Return frames that go through a stage of this variant.

    They hold small whole numbers, which every type holds exactly. If the variant unpacks, they are
    stored packed, and a few are missing.
    """
    most = 1 if "bool" in (variant.source.name, variant.work) else 8
    numbers = np.random.default_rng(0).integers(0, most + 1, _SHAPE)
    packing, packed = None, numbers
    if variant.unpacked:
        packing, packed, numbers = _pack(variant, numbers)
    values = torch.from_numpy(packed).to(torch_dtype(variant.source.name))
    stored = to_numpy(values).byteswap() if variant.source.swapped else to_numpy(values)
    stage, expected, run_members = _CASES[variant.kernel](variant, numbers)
    nbytes = stored[0].nbytes
    source = Memory("a known chunk", stored)
    run = Run(_FRAMES, source, expected.shape[1:], (stage,), stride=nbytes, nbytes=nbytes)
    column = column_from_runs([run._replace(packing=packing, **run_members)])
    if variant.target in INTEGERS:
        expected = np.nan_to_num(expected)
    batch = torch.from_numpy(expected).to(torch_dtype(variant.target))
    return KnownChunk(column, batch, has_nans=packing is not None and bool(batch.isnan().any()))


def _pack(variant: Variant, numbers: Array) -> tuple[Packing, Array, Array]:
    """Return a packing, the numbers as it stores them, and their values in the variant's `work`."""
    packing = Packing(variant.source.name, str(variant.unpacked), 0.5, -3.0, missing=(100, 101))
    packed, values = 2 * numbers + 6, numbers.astype(float)
    # Away from the edges, where a resampled pixel would have a tap with no weight.
    where = slice(None), [10, 21], [30, 47]
    packed[where] = packing.missing
    values[where] = 0 if variant.work in INTEGERS else 1 if variant.work == "bool" else np.nan
    return packing, packed, values


class KnownCrystal(NamedTuple):
    """A frame, and the neighbour list that it must give.

    Attributes:
        structures: The frame, on the CPU. It has no `types`.
        cutoff: The distance that pairs are shorter than.
        most: The neighbours that each atom keeps.
        pairs: Sorted rows of `i`, `j` and shift.
    """

    structures: Structures
    cutoff: float
    most: int
    pairs: Array


def crystal() -> KnownCrystal:
    """Return a skewed cell of several bins, with its pairs found by trying every image."""
    atoms, cutoff, most = 70, 3.0, 12
    cell = np.array([[7.0, 0, 0], [6, 9, 0], [1, 2, 8]])
    positions = np.random.default_rng(0).random((atoms, 3)) @ cell
    # For each atom, a row of `i`, `j` and shift for every `j` in each of 27 images.
    numbered = np.indices((atoms, atoms, 3, 3, 3)).reshape(5, atoms, -1).transpose(1, 2, 0)
    tried = numbered - np.array([0, 0, 1, 1, 1])
    vectors = positions[tried[..., 1]] - positions[:, None] + tried[..., 2:] @ cell
    lengths = np.linalg.norm(vectors, axis=2)
    # The very nearest is the atom itself.
    nearest = np.arange(atoms)[:, None], np.sort(lengths.argsort()[:, 1 : most + 1])
    structures = Structures(
        positions=torch.from_numpy(positions),
        atom_ptr=torch.from_numpy(np.array([0, atoms])),
        cells=torch.from_numpy(cell),
        pbc=torch.from_numpy(np.ones(3, bool)),
    )
    return KnownCrystal(structures, cutoff, most, pairs=tried[nearest][lengths[nearest] < cutoff])


class _StageCase(NamedTuple):
    """A stage, what it must make of the numbers, and the members of the run that it needs set."""

    stage: Stage
    expected: Array
    run_members: dict[str, Any]


def _rows(variant: Variant, numbers: Array) -> _StageCase:
    """Return a case that only converts the numbers."""
    # A stage that neither converts nor fills with -1 would be given the variant that copies bits.
    stage = Rows(variant.source, variant.target, fill=-1, unpacked=variant.unpacked)
    return _StageCase(stage, numbers, {})


def _image(variant: Variant, numbers: Array) -> _StageCase:
    """Return a case that transposes, pads with ones, and doubles floats in size, which is exact."""
    image = _image_stage(variant, Orient(transpose=True), Pad((1, 0, 2, 0), 1))
    images = np.pad(numbers.swapaxes(1, 2), ((0, 0), (1, 0), (2, 0)), constant_values=1)
    if variant.work in ("float32", "float64"):
        image = fold_op(image, Resample(2), image.out_shape)
        planes = torch.from_numpy(images.astype(float))
        images = interpolate(planes[None], scale_factor=2, mode="bilinear")[0].numpy()
    return _StageCase(replace(image, target=variant.target), images, {})


def _bins(variant: Variant, numbers: Array) -> _StageCase:
    """Return a case that adds windows of 5 x 2 pixels, whose sums every type holds."""
    height, width = _HEIGHT // 5 * 5, _WIDTH // 2 * 2
    stage = Bins(_image_stage(variant, Crop((0, height, 0, width))), (5, 2), False, variant.target)
    windows = numbers[:, :height, :width].reshape(_FRAMES, -1, 5, width // 2, 2)
    return _StageCase(stage, windows.sum(axis=(2, 4)), {})


def _image_stage(variant: Variant, *ops: Orient | Pad | Crop) -> Image:
    """Return the image stage that applies these ops to the frames."""
    image = Image.whole(variant.source, variant.work, (_HEIGHT, _WIDTH), variant.unpacked)
    for op in ops:
        image = fold_op(image, op, image.out_shape)
    return image


def _types(variant: Variant, numbers: Array) -> _StageCase:
    """Return a case that takes the numbers for atom types, and reverses their numbering."""
    renamed = np.arange(9, dtype=np.int32)[::-1]
    members = {"index_map": np.insert(renamed, 0, len(renamed)), "aux": _HEIGHT * _WIDTH}
    return _StageCase(Types(variant.source), renamed[numbers], members)


def _sums(variant: Variant, numbers: Array) -> _StageCase:
    """Return a case that adds up each frame's rows."""
    return _StageCase(Sum(variant.source, variant.work), numbers.sum(axis=1), {"aux": _HEIGHT})


def _random(variant: Variant, numbers: Array) -> _StageCase:
    """Return a case that expects 0, then SplitMix64's published outputs from the seed 0."""
    top_bits = np.array([[0x000000], [0xE220A8], [0x6E789E]])
    members = {"source": FrameNumbers("frame numbers"), "stride": 1, "nbytes": 0}
    return _StageCase(Random(0), top_bits / (1 << 24), members)


def _box_copy(variant: Variant, numbers: Array) -> _StageCase:
    """Return a case that takes every other row, and of each some columns that follow no rule."""
    rows, columns, size = range(0, _HEIGHT, 2), (0, 1, 5, 40, _WIDTH - 1), variant.source.size
    axes = BoxAxis(range(_HEIGHT), rows, False), BoxAxis(range(_WIDTH), columns, False)
    pattern = span_layout(axes, (_WIDTH * size, size), size, WHOLE).rows
    boxes = numbers[:, ::2].take(columns, axis=2)
    return _StageCase(BoxCopy(variant.target, boxes[0].size), boxes, {"index_map": pattern})


_CASES: dict[str, Callable[[Variant, Array], _StageCase]] = {
    "rows": _rows,
    "image": _image,
    "bins": _bins,
    "types": _types,
    "sums": _sums,
    "random": _random,
    "box_copy": _box_copy,
}


def encode_block(values: Array, piece: int) -> bytes:
    """Return the values as HDF5's bitshuffle filter stores them, in LZ4 pieces of `piece` elements.

    NumPy shuffles the bits and liblz4 compresses them, so this shares nothing with our decoders.
    """
    elements = np.frombuffer(values.tobytes(), np.uint8).reshape(-1, values.itemsize)
    packed = len(elements) - len(elements) % 8
    parts = [struct.pack(">QI", values.nbytes, piece * values.itemsize)]
    for start in range(0, packed, piece):
        bits = np.unpackbits(elements[start : min(start + piece, packed)], 1, bitorder="little")
        rows = np.packbits(bits.T, 1, bitorder="little")
        stored = require("imagecodecs").lz4_encode(rows.tobytes(), header=False)
        parts += [struct.pack(">I", len(stored)), bytes(stored)]
    return b"".join([*parts, elements[packed:].tobytes()])


@contextmanager
def in_blocks(element_bytes: int) -> Iterator[KnownChunk]:
    """Give the frames of two temporary files: one with a block for each frame, and one in tiles.

    Between them they have every kind of sequence, short last pieces, raw tails and edge blocks.
    """
    rng, dtype = np.random.default_rng(0), np.dtype(f"u{element_bytes}")
    values = rng.poisson(0.2, _SHAPE).astype(dtype)
    values[0, :20] = np.frombuffer(rng.bytes(values[0, :20].nbytes), dtype).reshape(20, -1)
    values[1] = np.resize(values[0, 0, :24], _SHAPE[1:])
    with tempfile.TemporaryDirectory() as folder:
        whole = _stored_run(Path(folder, "known frames"), values, (1, *_SHAPE[1:]), piece=1024)
        tiled = _stored_run(Path(folder, "known tiles"), values, (2, 19, 45), piece=256)
        expected = np.concatenate([values, values]).view(np.uint8).reshape(2 * len(values), -1)
        yield KnownChunk(
            column_from_runs([whole, tiled]), torch.from_numpy(expected), decoded_on_gpu=True
        )


def _stored_run(path: Path, values: Array, block: Shape, piece: int) -> Run:
    """Write the values to a file in blocks of this shape, and return their frames as bytes."""
    grid = block_grid(values.shape, block)
    padded = np.pad(values, [(0, -side % n) for side, n in zip(values.shape, block, strict=True)])
    split = padded.reshape(np.column_stack([grid, block]).ravel()).transpose(0, 2, 4, 1, 3, 5)
    stored = [encode_block(each, piece) for each in split.reshape(math.prod(grid), -1)]
    path.write_bytes(b"".join(stored))
    sizes = np.array([len(each) for each in stored])
    listing = BlockListing(
        [File.stat(str(path))], np.arange(len(sizes)), sizes.cumsum() - sizes, sizes
    )
    codecs = (Codec("bitshuffle+lz4", values.itemsize),)
    blocks = BlockArray(path.name, values.shape, values.dtype, block, codecs, lambda: listing)
    array = StoredArray(path.name, values.shape, values.dtype, blocks)
    source, nbytes = BlockSource(array, blocks, frame_ndim=2, frames_last=False), values[0].nbytes
    return Run(len(values), source, (nbytes,), (BYTE_COPY,), stride=1, nbytes=nbytes)
