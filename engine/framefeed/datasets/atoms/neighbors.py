"""Neighbours: the batch transform that lists the pairs of atoms within a cutoff."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Real
from typing import Any

import torch

from framefeed.base.errors import DataError, whole_number
from framefeed.base.machine import default_threads
from framefeed.base.threads import Workers, temporary_workers
from framefeed.devices.cpu.neighbors import CpuNeighbors
from framefeed.devices.cuda import device as hardware
from framefeed.devices.cuda.neighbors import CudaNeighbors
from framefeed.devices.executor import Batch
from framefeed.devices.neighbors import Edges, FrameError, Structures
from framefeed.jit.records import FARTHEST, MOST_NEIGHBORS, Fault

_LEAST_CUTOFF, _MOST_CUTOFF = 1e-12, 1e9  # Squares of distances have to fit in a float32.
_MOST_ATOMS = 1 << 30
_PROBLEMS = {
    Fault.BAD_BOUNDS: "has bounds in atom_ptr that do not rise from 0 to the number of positions.",
    Fault.BAD_CELL: "has a cell vector that is NaN, infinite or over {farthest:g} long.",
    Fault.SINGULAR: (
        "has a singular cell: its vectors on the periodic axes are zero, or lie in one line or "
        "plane. Give it a cell, or make pbc false on those axes."
    ),
    Fault.BAD_POSITION: (
        "has a position that is NaN, infinite, beyond {farthest:g} or 2**29 cells away."
    ),
    Fault.CROWDED: (
        f"has an atom with over {MOST_NEIGHBORS:,} neighbours within {{cutoff:g}}, which is the "
        "limit. Check that its positions, its cell and the cutoff are in the same unit."
    ),
}


@dataclass(frozen=True)
class Neighbors:
    """A batch transform that adds every pair of atoms closer than `cutoff`, in both directions.

    It takes packed atoms under `open_atoms`' keys or `open_deepmd`'s, and adds `edge_index`
    (rows `i` and `j`, sorted by `i`), `unit_shifts` and `edge_ptr`. A pair's vector is
    `positions[j] - positions[i] + unit_shifts @ cell`. `max_neighbors` keeps the nearest for
    each `i`. The pairs are the same on every run and every device.
    """

    cutoff: float
    _: KW_ONLY
    max_neighbors: int | None = None

    def __post_init__(self) -> None:
        cutoff: Any = self.cutoff
        cutoff = cutoff.item() if getattr(cutoff, "ndim", None) == 0 else cutoff
        if not isinstance(cutoff, Real):
            raise TypeError(f"cutoff must be a number, not {cutoff!r:.80}.")
        if not _LEAST_CUTOFF <= float(cutoff) <= _MOST_CUTOFF:
            raise ValueError(
                f"cutoff must be between {_LEAST_CUTOFF:g} and {_MOST_CUTOFF:g}, not {cutoff}."
            )
        object.__setattr__(self, "cutoff", float(cutoff))
        if self.max_neighbors is not None:
            most = whole_number("max_neighbors", self.max_neighbors, 1)
            object.__setattr__(self, "max_neighbors", most)

    def __call__(self, batch: Batch) -> Batch:
        return _with_edges(self._find, self.cutoff, batch)

    def _find(self, structures: Structures) -> Edges:
        if structures.positions.is_cuda:
            device = hardware.Device(structures.positions.device.index)
            find = CudaNeighbors(self.cutoff, self.max_neighbors, device, device.new_stream())
            return find.from_current_stream(structures)
        with temporary_workers(default_threads()) as workers:
            return CpuNeighbors(self.cutoff, self.max_neighbors, workers)(structures)


def bound(
    neighbors: Neighbors,
    workers: Workers,
    gpu: tuple[hardware.Device, hardware.Stream] | None = None,
) -> Callable[[Batch], Batch]:
    """The transform as a loader runs it, on its threads and its stream. It is thread-safe."""
    rule = neighbors.cutoff, neighbors.max_neighbors
    own = CudaNeighbors(*rule, *gpu) if gpu else CpuNeighbors(*rule, workers)
    place = gpu[0].torch_device if gpu else torch.device("cpu")

    def find(structures: Structures) -> Edges:
        # An earlier transform may have moved the batch to another device.
        return (own if structures.positions.device == place else neighbors._find)(structures)

    return partial(_with_edges, find, neighbors.cutoff)


def _with_edges(find: Callable[[Structures], Edges], cutoff: float, batch: Batch) -> Batch:
    try:
        return {**batch, **find(_structures(batch))._asdict()}
    except FrameError as error:
        frame = f"Frame {error.frame} of the batch"
        if len(indices := batch.get("frame_index", ())) > error.frame:
            frame = f"Frame {int(indices[error.frame])} of the dataset"
        problem = _PROBLEMS[error.fault].format(cutoff=cutoff, farthest=FARTHEST * cutoff)
        raise DataError(f"{frame} {problem}") from None


def _structures(batch: Batch) -> Structures:
    """Check all that needs no look at a value, which on a GPU would be a wait."""
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"Neighbors takes a dict of tensors, not a {type(batch).__name__}. Put it before the "
            "transform that makes one."
        )
    name, cell_name = ("coord", "box") if "positions" not in batch else ("positions", "cell")
    if name not in batch:
        raise ValueError(f"Neighbors needs positions or coord, but the batch has {list(batch)}.")
    positions, atom_ptr = batch[name], batch.get("atom_ptr", batch.get(f"{name}_ptr"))
    if atom_ptr is None or atom_ptr.ndim != 1 or positions.shape[1:] != (3,):
        raise ValueError(
            f"Neighbors needs {name} of shape (atoms, 3) and atom_ptr, but the batch has "
            f'{name} of shape {tuple(positions.shape)}, and {list(batch)}. Use collate="pack".'
        )
    if cell_name in batch and "pbc" not in batch:
        raise ValueError(f"The batch has a {cell_name} but no pbc to say which axes are periodic.")
    atoms = whole_number("The number of atoms", positions.shape[0], 0, _MOST_ATOMS)
    frames = whole_number("The number of frames", atom_ptr.shape[0] - 1, 1, _MOST_ATOMS)

    def ready(key: str, sizes: tuple[int, ...], *dtypes: torch.dtype) -> Any:
        if (tensor := batch.get(key)) is None:
            return None
        if tensor.numel() not in sizes:
            raise ValueError(
                f"{key} has shape {tuple(tensor.shape)}, which does not fit {frames:,} frames "
                f"with {atoms:,} atoms."
            )
        return _plain(tensor, positions.device, *dtypes)

    floats = torch.float64, torch.float32
    return Structures(
        _plain(positions, positions.device, *floats),
        _plain(atom_ptr, positions.device, torch.int64),
        ready(cell_name, (9 * frames,), *floats),
        ready("pbc", (frames, 3 * frames), torch.bool),
        ready("atype", (atoms,), torch.int32),
    )


def _plain(tensor: torch.Tensor, device: torch.device, *dtypes: torch.dtype) -> torch.Tensor:
    if tensor.requires_grad or tensor.dtype not in dtypes or tensor.device != device:
        tensor = tensor.detach().to(device, tensor.dtype if tensor.dtype in dtypes else dtypes[0])
    return tensor.contiguous()
