"""Small chunks whose batches are known without a GPU, to try kernels, backends and routes on."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import interpolate

from framefeed.base.dtypes import Array, Element, to_numpy, torch_dtype
from framefeed.ops import Crop, Orient, Pad, Resample
from framefeed.ops.folding import folded
from framefeed.ops.stages import Bins, Image, Random, Rows, Stage, Sum, Types, Variant
from framefeed.plan.column import Column, Run, column_of
from framefeed.read.sources import Memory, Resident
from framefeed.read.stores import File

BYTE_COPY = Rows(Element("uint8"), "uint8")
_FRAMES, _HEIGHT, _WIDTH = 3, 37, 83  # Odd sizes, and bytes over the 8 KiB that DALI copies twice.


class Known(NamedTuple):
    column: Column
    expected: torch.Tensor
    """The batch of all its frames."""


def in_file(file: File, offset: int, nbytes: int) -> Known:
    """A part of a file, as a plain read gives it."""
    content = np.fromfile(file.name, np.uint8, nbytes, offset=offset)
    run = Run(1, file, (nbytes,), (BYTE_COPY,), offset, nbytes=nbytes)
    return Known(column_of([run]), torch.from_numpy(content)[None])


def for_kernel(variant: Variant) -> Known:
    """Small whole numbers, which every type holds exactly, through a stage of this variant."""
    most = 1 if "bool" in (variant.source.name, variant.work) else 8
    numbers = np.random.default_rng(0).integers(0, most + 1, (_FRAMES, _HEIGHT, _WIDTH))
    values = torch.from_numpy(numbers).to(torch_dtype(variant.source.name))
    stored = to_numpy(values).byteswap() if variant.source.swapped else to_numpy(values)
    stage, expected, details = _CASES[variant.kernel](variant, numbers)
    nbytes = stored[0].nbytes
    source = Memory("a known chunk", stored)
    run = Run(_FRAMES, source, expected.shape[1:], (stage,), stride=nbytes, nbytes=nbytes)
    column = column_of([run._replace(**details)])
    return Known(column, torch.from_numpy(expected).to(torch_dtype(variant.target)))


class Crystal(NamedTuple):
    structures: tuple[torch.Tensor, ...]
    cutoff: float
    most: int
    pairs: Array
    """Rows of `i`, `j` and shift, in order."""


def crystal() -> Crystal:
    """Several bins of a skewed cell, with the nearest neighbours found by trying every image."""
    atoms, cutoff, most = 70, 3.0, 12
    cell = np.array([[7.0, 0, 0], [6, 9, 0], [1, 2, 8]])
    positions = np.random.default_rng(0).random((atoms, 3)) @ cell
    numbered = np.indices((atoms, atoms, 3, 3, 3)).reshape(5, atoms, -1).transpose(1, 2, 0)
    tried = numbered - np.array([0, 0, 1, 1, 1])
    vectors = positions[tried[..., 1]] - positions[:, None] + tried[..., 2:] @ cell
    lengths = np.linalg.norm(vectors, axis=2)
    nearest = np.arange(atoms)[:, None], np.sort(lengths.argsort()[:, 1 : most + 1])
    given = positions, np.array([0, atoms]), cell, np.ones(3, bool)
    pairs = tried[nearest][lengths[nearest] < cutoff]
    return Crystal(tuple(map(torch.from_numpy, given)), cutoff, most, pairs)


class _Case(NamedTuple):
    stage: Stage
    expected: Array
    details: dict[str, Any]
    """Of the run."""


def _rows(variant: Variant, numbers: Array) -> _Case:
    # A stage that neither converts nor fills with -1 would be given the variant that copies bits.
    return _Case(Rows(variant.source, variant.target, fill=-1), numbers, {})


def _image(variant: Variant, numbers: Array) -> _Case:
    """Transposed, set on a canvas of ones, and where the type allows enlarged, which is exact."""
    image = _folded(variant, Orient(transpose=True), Pad((1, 0, 2, 0), 1))
    images = np.pad(numbers.swapaxes(1, 2), ((0, 0), (1, 0), (2, 0)), constant_values=1)
    if variant.work in ("float32", "float64"):
        image = folded(image, Resample(2), image.out)
        planes = torch.from_numpy(images.astype(float))
        images = interpolate(planes[None], scale_factor=2, mode="bilinear")[0].numpy()
    return _Case(replace(image, target=variant.target), images, {})


def _bins(variant: Variant, numbers: Array) -> _Case:
    """Windows of 5 x 2 pixels, whose sums every type holds."""
    height, width = _HEIGHT // 5 * 5, _WIDTH // 2 * 2
    stage = Bins(_folded(variant, Crop((0, height, 0, width))), (5, 2), False, variant.target)
    windows = numbers[:, :height, :width].reshape(_FRAMES, -1, 5, width // 2, 2)
    return _Case(stage, windows.sum(axis=(2, 4)), {})


def _folded(variant: Variant, *ops: Orient | Pad | Crop) -> Image:
    image = Image.whole(variant.source, variant.work, (_HEIGHT, _WIDTH))
    for op in ops:
        image = folded(image, op, image.out)
    return image


def _types(variant: Variant, numbers: Array) -> _Case:
    renamed = np.arange(9, dtype=np.int32)[::-1]
    details = {"index_map": np.insert(renamed, 0, len(renamed)), "aux": _HEIGHT * _WIDTH}
    return _Case(Types(variant.source), renamed[numbers], details)


def _sums(variant: Variant, numbers: Array) -> _Case:
    return _Case(Sum(variant.source, variant.work), numbers.sum(axis=1), {"aux": _HEIGHT})


def _random(variant: Variant, numbers: Array) -> _Case:
    """SplitMix64's first outputs from the seed 0, as published, to 24 bits."""
    top_bits = np.array([[0x000000], [0xE220A8], [0x6E789E]])
    details = {"source": Resident("frame numbers", None, 0), "stride": 1, "nbytes": 0}
    return _Case(Random(0), top_bits / (1 << 24), details)


_CASES: dict[str, Callable[[Variant, Array], _Case]] = {
    "rows": _rows,
    "image": _image,
    "bins": _bins,
    "types": _types,
    "sums": _sums,
    "random": _random,
}
