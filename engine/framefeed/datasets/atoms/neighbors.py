"""`Neighbors`, the batch transform that lists the pairs of atoms within a cutoff.

This module checks a batch, hands it to the search of its device, and words the errors. The searches
are in devices/, and devices/neighbors.py explains them. A loader does not call the transform, but
binds it to its own threads or stream, with `bind_to_loader` or `bind_to_chunks`. The CUDA code is
imported only once there is a GPU to run it on.

Users' pickles name this module, so the class stays here with its fields as they are.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from framefeed.base.descriptions import opaque
from framefeed.base.errors import DataError, check_int
from framefeed.base.machine import default_threads
from framefeed.base.redaction import quoted
from framefeed.base.threads import Workers, temporary_workers
from framefeed.datasets.atoms.batch_axes import atom_offsets_key
from framefeed.datasets.atoms.schema import DEEPMD, IS_VIRTUAL, find_schema
from framefeed.devices.cpu.neighbors import CpuNeighbors, SpareEdges
from framefeed.devices.executor import Batch
from framefeed.devices.neighbors import Edges, FrameError, Search, Structures, prepare_structures
from framefeed.devices.shared_searches import share_searches
from framefeed.jit.records import FARTHEST, MOST_NEIGHBORS, Fault

if TYPE_CHECKING:
    from framefeed.devices.cuda.device import Device, SharedStream
    from framefeed.devices.cuda.neighbors import CudaNeighbors

_Gpu: TypeAlias = "tuple[Device, SharedStream]"

_LEAST_CUTOFF, _MOST_CUTOFF = 1e-12, 1e9  # Squares of distances have to fit in a float32.
_MOST_ATOMS = 1 << 30
_CUTOFF_ATTRIBUTE = "neighbor_cutoff"
"""The tensors of a list carry its cutoff, since a batch holds only tensors, all on one device."""
_FAULT_MESSAGES = {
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


@opaque
@dataclass(frozen=True)
class Neighbors:
    """A batch transform that adds every pair of atoms closer than `cutoff`, in both directions.

    It takes packed atoms, under the keys of `ff.open_atoms` or of `ff.open_deepmd`. Give it to a
    loader's `batch_transforms`, or call it on a batch. For B frames with E pairs, it adds:

    - `edge_index`, int64 `(2, E)`: rows `i` and `j` number the batch's atoms, sorted by `i`.
    - `unit_shifts`, int32 `(E, 3)`: the image of `j`, in cell vectors. A pair's vector is
      `positions[j] - positions[i] + unit_shifts @ cell`.
    - `edge_ptr`, int64 `(B + 1,)`: each frame's first pair, then the total.

    The pairs are the same on every run and every device. The exact rules are in
    docs/atoms.md#neighbour-lists, and docs/potentials.md shows the transform in use.

    Args:
        cutoff: The distance, in the unit of the positions. A pair at exactly this distance is left
            out.
        max_neighbors: Keep only this many of the nearest for each `i`. By default, all.

    Raises:
        DataError: On a batch in which a frame has a position or periodic cell vector that is not
            finite, a singular cell, or an atom with over 10,000 neighbours. It names the frame.

    Example:
        >>> positions = torch.tensor([[0.0, 0, 0], [1, 0, 0], [5, 0, 0]])
        >>> batch = ff.Neighbors(2.0)({"positions": positions, "atom_ptr": torch.tensor([0, 3])})
        >>> batch["edge_index"].tolist(), batch["edge_ptr"].tolist()
        ([[0, 1], [1, 0]], [0, 2])
    """

    cutoff: float
    _: KW_ONLY
    max_neighbors: int | None = None

    def __post_init__(self) -> None:
        """Check the options, and store them as plain numbers. They may come as 0-d tensors."""
        cutoff: Any = self.cutoff
        cutoff = cutoff.item() if getattr(cutoff, "ndim", None) == 0 else cutoff
        if not isinstance(cutoff, Real):
            raise TypeError(f"cutoff must be a number, not {quoted(cutoff):.80}.")
        if not _LEAST_CUTOFF <= float(cutoff) <= _MOST_CUTOFF:
            raise ValueError(
                f"cutoff must be between {_LEAST_CUTOFF:g} and {_MOST_CUTOFF:g}, not {cutoff}."
            )
        object.__setattr__(self, "cutoff", float(cutoff))
        if self.max_neighbors is not None:
            most = check_int("max_neighbors", self.max_neighbors, 1)
            object.__setattr__(self, "max_neighbors", most)

    def __call__(self, batch: Batch) -> Batch:
        """Return the batch with its pairs, found on the device of its positions."""
        return _search_batch(partial(_search_without_loader, self), self.cutoff, batch)


@dataclass(frozen=True, kw_only=True)
class NeighborsToPad(Neighbors):
    """A loader's search whose lists go straight to `PadGraphs`. A CPU's get their spare edges."""

    cutoff: float
    max_neighbors: int | None
    spare: SpareEdges


def _search_without_loader(neighbors: Neighbors, structures: Structures) -> Edges:
    """Search on the device of the positions, with threads or a stream made for this one call."""
    if structures.positions.is_cuda:
        from framefeed.devices.cuda.device import Device

        device = Device(structures.positions.device.index)
        return _cuda_search(neighbors, device, device.new_stream()).from_current_stream(structures)
    with temporary_workers(default_threads()) as workers:
        return CpuNeighbors(neighbors.cutoff, neighbors.max_neighbors, workers)(structures)


def _cuda_search(neighbors: Neighbors, device: "Device", stream: "SharedStream") -> "CudaNeighbors":
    """Return the search that runs on this stream of a GPU."""
    from framefeed.devices.cuda.neighbors import CudaNeighbors

    return CudaNeighbors(neighbors.cutoff, neighbors.max_neighbors, device, stream)


def _loader_search(neighbors: Neighbors, workers: Workers, gpu: "_Gpu | None") -> Search[Any]:
    """Return the search that runs on a loader's threads, or on its stream."""
    if gpu is None:
        spare = neighbors.spare if isinstance(neighbors, NeighborsToPad) else None
        return CpuNeighbors(neighbors.cutoff, neighbors.max_neighbors, workers, spare)
    return _cuda_search(neighbors, *gpu)


def bind_to_loader(
    neighbors: Neighbors, workers: Workers, gpu: "_Gpu | None"
) -> Callable[[Batch], Batch]:
    """Return the transform as a loader runs it after another. Thread-safe."""
    loader_search = _loader_search(neighbors, workers, gpu)
    loader_device = torch.device("cpu") if gpu is None else gpu[0].torch_device

    def search(structures: Structures) -> Edges:
        if structures.positions.device == loader_device:
            return loader_search(structures)
        # An earlier transform has moved the batch to another device.
        return _search_without_loader(neighbors, structures)

    return partial(_search_batch, search, neighbors.cutoff)


def bind_to_chunks(
    neighbors: Neighbors, workers: Workers, gpu: "_Gpu | None", room: int
) -> Callable[[list[Batch]], list[Callable[[], Batch]]]:
    """Return the transform for chunks as they are loaded, whose batches share searches.

    It turns each batch into a function that gives the batch with its pairs, or raises its error.
    `share_searches` says how to call those, and what the bytes of `room` bound.
    """
    cutoff = neighbors.cutoff
    search = _loader_search(neighbors, workers, gpu)

    def defer_searches(batches: list[Batch]) -> list[Callable[[], Batch]]:
        try:
            with nullcontext() if gpu is None else gpu[0].using(gpu[1]):
                structures = list(map(_batch_structures, batches))
        except (TypeError, ValueError):  # It is raised again, after the earlier batches.
            return [partial(_search_batch, search, cutoff, batch) for batch in batches]
        deferred = zip(share_searches(search, structures, room), batches, strict=True)
        return [partial(_add_edges, get_edges, cutoff, batch) for get_edges, batch in deferred]

    return defer_searches


def _search_batch(search: Callable[[Structures], Edges], cutoff: float, batch: Batch) -> Batch:
    """Return a batch with its pairs, from a search that it shares with no other."""
    return _add_edges(partial(search, prepare_structures(_batch_structures(batch))), cutoff, batch)


def _add_edges(get_edges: Callable[[], Edges], cutoff: float, batch: Batch) -> Batch:
    """Return a batch with the pairs from `get_edges`, or raise an error that names the frame."""
    try:
        edges = get_edges()
    except FrameError as error:
        frame_index = batch.get("frame_index", ())
        if error.frame < len(frame_index):
            frame = f"Frame {int(frame_index[error.frame])} of the dataset"
        else:
            frame = f"Frame {error.frame} of the batch"
        problem = _FAULT_MESSAGES[error.fault].format(cutoff=cutoff, farthest=FARTHEST * cutoff)
        raise DataError(f"{frame} {problem}") from None
    for tensor in edges:
        setattr(tensor, _CUTOFF_ATTRIBUTE, cutoff)
    return {**batch, **edges._asdict()}


def listed_cutoff(batch: Batch) -> float | None:
    """Return the cutoff of a batch's pairs, or None if none of their tensors is from a search."""
    found = (getattr(batch.get(key), _CUTOFF_ATTRIBUTE, None) for key in Edges._fields)
    return next(filter(None, found), None)


def restore_cutoff(batch: object, cutoff: float) -> None:
    """Give a batch's pairs their cutoff again, if a transform has replaced all their tensors."""
    if isinstance(batch, dict) and listed_cutoff(batch) is None:
        if isinstance(offsets := batch.get("edge_ptr"), torch.Tensor):
            setattr(offsets, _CUTOFF_ATTRIBUTE, cutoff)


def implied_pbc(cells: torch.Tensor) -> torch.Tensor:
    """Return the periodic axes of cells that come with no `pbc`: those with a vector."""
    return (cells.reshape(-1, 3, 3) != 0).any(2)


def _batch_structures(batch: Batch) -> Structures:
    """Pick out the tensors that a search needs, and check their shapes.

    No value is looked at, since on a GPU that would be a wait.
    """
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"Neighbors takes a dict of tensors, not a {type(batch).__name__}. Put it before the "
            "transform that makes one."
        )
    schema = find_schema(batch)
    if schema is None:
        raise ValueError(f"Neighbors needs positions or coord, but the batch has {list(batch)}.")
    name, cell_name = schema.positions, schema.cell
    positions = batch[name]
    atom_ptr = batch.get(atom_offsets_key(batch, name))
    if atom_ptr is None or atom_ptr.ndim != 1 or positions.shape[1:] != (3,):
        raise ValueError(
            f"Neighbors needs {name} of shape (atoms, 3) and atom_ptr, but the batch has "
            f'{name} of shape {tuple(positions.shape)}, and {list(batch)}. Use collate="pack".'
        )
    atoms = check_int("The number of atoms", positions.shape[0], 0, _MOST_ATOMS)
    frames = check_int("The number of frames", atom_ptr.shape[0] - 1, 1, _MOST_ATOMS)

    def optional(key: str, *allowed_sizes: int) -> torch.Tensor | None:
        tensor = batch.get(key)
        if tensor is not None and tensor.numel() not in allowed_sizes:
            raise ValueError(
                f"{key} has shape {tuple(tensor.shape)}, which does not fit {frames:,} frames "
                f"with {atoms:,} atoms."
            )
        return tensor

    cells, pbc = optional(cell_name, 9 * frames), optional(schema.pbc, frames, 3 * frames)
    # Either marks virtual atoms beside positions of either name.
    types, is_virtual = optional(DEEPMD.species, atoms), optional(IS_VIRTUAL, atoms)
    return Structures(
        positions=positions,
        atom_ptr=atom_ptr,
        cells=cells,
        pbc=implied_pbc(cells) if pbc is None and cells is not None else pbc,
        types=types if is_virtual is None else -is_virtual.to(torch.int32),
    )
