"""The doctor's checks of a GPU: every kernel, backend and route, against the CPU or a plain read.

A check gives its *failure*: what went wrong, in words, or None if it passed. No check raises. This
module imports the CUDA code, so import it only where there is a GPU.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from framefeed.base.dtypes import Array
from framefeed.base.optional import is_installed
from framefeed.datasets.atoms.neighbors import Neighbors
from framefeed.datasets.atoms.schema import DEEPMD
from framefeed.datasets.dataset import Dataset
from framefeed.datasets.deepmd.dataset import open_deepmd
from framefeed.datasets.deepmd.labels import Label
from framefeed.datasets.deepmd.systems import MIXED_TYPES
from framefeed.datasets.frames import open_frames
from framefeed.datasets.patches.opener import open_patches
from framefeed.datasets.synthetic import synthetic
from framefeed.devices.cuda import device as hardware
from framefeed.devices.cuda import known
from framefeed.devices.cuda.decoding import ELEMENT_SIZES
from framefeed.devices.cuda.executor import verify, verify_decoding
from framefeed.devices.cuda.routing import cufile_state
from framefeed.devices.neighbors import Edges, sorted_pairs
from framefeed.loading.feed import Feed
from framefeed.ops import Bin, Cast, Clip, Mask, Orient, Pad, Resample, Scale
from framefeed.routes import direct, gds
from framefeed.storage.file import File

DECODING = "kernel bitshuffle"
"""The name of the check that decides where bitshuffle with LZ4 is decoded."""
_MOST_NAMES = 2000  # Of the files under a folder that are looked at.
_DIRECT_BYTES = 9 << 20  # Several requests.


def describe_gpu(device: torch.device) -> tuple[str, gds.CuFileState]:
    """Return the GPU's name and compute capability in words, and the state of cuFile on it."""
    try:
        gpu = hardware.Device(device.index)
    except ImportError:
        return "unusable without CuPy", gds.CuFileState()
    with gpu.using(gpu.new_stream()):
        return f"{gpu.name}, compute capability {gpu.architecture / 10}", cufile_state()


def compare_with_cpu(device: torch.device) -> Iterator[tuple[str, str | None]]:
    """Check every kernel, then each backend and host route. Yield each name and its failure."""
    backends = ["native", "dali"] if is_installed("nvidia.dali") else ["native"]
    with tempfile.TemporaryDirectory() as folder:
        samples = _write_samples(Path(folder))
        for name, dataset in samples.items():
            yield f"kernel {name}", _failure(_compare_batches, device, dataset, "native", "pread")
        boxes = open_patches(Path(folder, "scan.npy"), (2, [0, 3, 4], 50), step=20)
        compare_resident = partial(_compare_batches, resident=True)
        yield "kernel boxes", _failure(compare_resident, device, boxes, "native", "pread")
        yield "kernel neighbors", _failure(_compare_pairs, device, samples["atoms"])
        if is_installed("imagecodecs"):
            yield DECODING, _failure(_compare_decoding, device)
        for backend in backends:
            for io in ("mmap", "pread"):
                failure = _failure(_compare_batches, device, samples["cast"], backend, io)
                yield f"route {backend} {io}", failure


def find_sample_file(path: Path) -> File | None:
    """Return `path`, or the largest of the first files under it, if it can be read directly."""
    below = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    names = [str(path), *islice(below, _MOST_NAMES)]
    files = [File.stat(name) for name in names if os.path.isfile(name) and os.access(name, os.R_OK)]
    large = [file for file in files if file.size >= direct.LEAST_BYTES]
    return max(large, key=lambda file: file.size, default=None)


def try_direct_read(file: File, device: torch.device) -> tuple[str, str | None]:
    """Read the file's end directly and plainly. Return what that shows of GDS, and the failure."""
    nbytes = min(file.size, _DIRECT_BYTES)
    try:
        chunk = known.in_file(file, file.size - nbytes, nbytes)
        return verify(chunk, device.index, io="direct"), None
    except Exception as error:  # Whatever went wrong is the finding.
        return gds.POSIX, f"{type(error).__name__}: {error}"


def _write_samples(folder: Path) -> dict[str, Dataset]:
    """Write and open small datasets that between them need every kernel."""
    rng = np.random.default_rng(0)
    np.save(folder / "scan.npy", rng.integers(0, 60_000, (24, 96, 100)).astype(">u2"))
    arrays = folder / "system" / "set.000"
    arrays.mkdir(parents=True)
    (arrays.parent / "type.raw").write_text("0\n" * 7)
    (arrays.parent / "type_map.raw").write_text("H\nO\n")
    for name, width in {DEEPMD.positions: 21, DEEPMD.cell: 9, "atom_dos": 14}.items():
        np.save(arrays / f"{name}.npy", rng.random((24, width), np.float32))
    np.save(arrays / f"{MIXED_TYPES}.npy", rng.integers(0, 2, (24, 7)))
    scan = open_frames(folder / "scan.npy")
    cast = scan.transform("frames", Cast(torch.float32))
    labels = [Label("atom_dos", 2, atomic=True), Label("dos", 2, reduce="atom_dos")]
    return {
        "copy": scan,
        "cast": cast,
        "pad": cast.transform(
            "frames", Orient(transpose=True), Scale(0.5, 1), Clip(9), Pad((1, 2, 3, 4))
        ),
        "resample": cast.transform("frames", Pad((8, 8, 8, 8)), Resample((2, 1.5))),
        "bin": scan.transform("frames", Mask(rng.random((96, 100)) < 0.1), Bin((5, 3), mean=True)),
        "atoms": open_deepmd(arrays.parent, type_map=["O", "H"], fields=labels),
        "random": synthetic(24, {"x": (5, 33)}),
    }


def _failure(compare: Callable[..., str | None], *arguments: Any) -> str | None:
    """Run a comparison, and return its failure, or the error that it raised, in words."""
    try:
        return compare(*arguments)
    except Exception as error:  # Whatever went wrong is the finding.
        return f"{type(error).__name__}: {error}"


def _compare_decoding(device: torch.device) -> None:
    """Raise unless known blocks are decoded right, for every size of element."""
    for element_bytes in ELEMENT_SIZES:
        verify_decoding(element_bytes, device.index)


def _compare_pairs(device: torch.device, atoms: Dataset) -> str | None:
    """Compare the GPU's neighbour list with the CPU's, and return the failure."""

    def pairs(on: torch.device | str) -> Array:
        search = [Neighbors(0.3)]
        with Feed(
            atoms, device=on, collate="pack", backend="native", batch_transforms=search
        ) as feed:
            (batch,) = feed.load_batches([range(len(atoms))])
        return sorted_pairs(Edges(**{key: batch[key] for key in Edges._fields}))

    return None if np.array_equal(pairs(device), pairs("cpu")) else "differs from the CPU's list"


def _compare_batches(
    device: torch.device, dataset: Dataset, backend: str, io: str, resident: bool = False
) -> str | None:
    """Compare two batches that the GPU loads with the CPU's, and return the failure."""
    index_lists = [[23, 0, 7], list(range(8, 20))]
    with Feed(dataset, device="cpu") as feed:
        expected = feed.load_batches(index_lists)
    with Feed(dataset, device=device, backend=backend, io=io, resident=resident) as feed:
        feed.prefetch_fused_batches(index_lists)  # On a new thread, as a Loader's chunks are.
        found = list(feed.get_fused_batches())
    for gpu_batch, cpu_batch in zip(found, expected, strict=True):
        for name, tensor in cpu_batch.items():
            limit = 1e-5 * float(tensor.abs().max()) if tensor.dtype == torch.float32 else 0
            difference = (gpu_batch[name].cpu().double() - tensor.double()).abs().max()
            if difference > limit or difference.isnan():
                return f"{name} differs from the CPU's result"
    return None
