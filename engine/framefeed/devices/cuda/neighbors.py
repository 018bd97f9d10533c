"""Neighbour lists on a GPU: the memory and the launches of kernels/neighbors.cu."""

import struct
from typing import Any

import numpy as np
import torch

from framefeed.base.dtypes import Element
from framefeed.devices.cuda import device as hardware
from framefeed.devices.cuda import known
from framefeed.devices.cuda.first_use import WrongBytesError, require_kernel
from framefeed.devices.cuda.lane import uploaded
from framefeed.devices.cuda.launch import THREADS, Launch
from framefeed.devices.neighbors import Edges, FrameError, Structures, in_order, rule_of
from framefeed.jit.records import ALIGNMENT, GRID, PLACED, SEARCH, SEARCH_LANES
from framefeed.ops.stages import Variant

VARIANT = Variant("neighbors", Element("float64"), "float64", "int64")
_STATUS_WORDS = 5
_WARP = 32


class CudaNeighbors:
    """Queues lists on one stream, and waits once for each, to learn its length. Thread-safe."""

    def __init__(
        self,
        cutoff: float,
        most: int | None,
        device: hardware.Device,
        stream: hardware.Stream,
        *,
        checked: bool = True,
    ) -> None:
        self._device, self._stream = device, stream
        rule = rule_of(cutoff, most)
        cutoff_bits, limit_bits = np.array([rule.cutoff, rule.limit]).view(np.int64).tolist()
        self._fixed = dict.fromkeys(SEARCH.names or (), 0)
        self._fixed.update(cutoff_bits=cutoff_bits, limit_bits=limit_bits, most=rule.most)
        with device.using(stream):
            self._kernel = device.load(VARIANT)
        if checked:
            require_kernel(VARIANT, device.index, lambda: verify(device))

    def __call__(self, structures: Structures) -> Edges:
        """Belongs inside `using` its stream, where the result is then valid."""
        atoms, frames = len(structures.positions), len(structures.atom_ptr) - 1
        edge_ptr = self._device.empty((frames + 1,), torch.int64)
        search = self._fixed | _described(structures) | {"edge_ptr": edge_ptr.data_ptr()}
        held = [self._carve(search, _scratch_bytes(atoms, frames, search["slots"]))]
        lanes = -(-atoms // _WARP) * _WARP * SEARCH_LANES
        cleared = max(frames, search["slots"], _STATUS_WORDS)
        counts = cleared, max(atoms, frames), atoms, atoms, lanes, atoms, atoms + frames + 2
        self._launch(search, 0, counts)
        edges, found = self._totals(held[0][: 8 * _STATUS_WORDS])
        index = self._device.empty((2, edges), torch.int64)
        shifts = self._device.empty((edges, 3), torch.int32)
        search |= {"edge_index": index.data_ptr(), "unit_shifts": shifts.data_ptr()}
        if found > edges:
            sizes = {"all_index": 16 * found, "all_shifts": 12 * found, "squares": 8 * found}
            held.append(self._carve(search, sizes))
            self._launch(search | {"edges": found}, len(counts), (lanes, found))
        elif edges:
            search |= {"all_index": index.data_ptr(), "all_shifts": shifts.data_ptr()}
            self._launch(
                search | {"edges": edges, "found": search["starts"]}, len(counts), (lanes,)
            )
        return Edges(index, shifts, edge_ptr)

    def from_current_stream(self, structures: Structures) -> Edges:
        """For a caller outside a loader, whose tensors are valid on its own stream."""
        self._device.lead(self._stream)
        with self._device.using(self._stream):
            edges = self(structures)
        self._device.follow(self._stream)
        self._device.record_stream(edges, self._device.current_stream())
        return edges

    def _carve(self, search: dict[str, int], sizes: dict[str, int]) -> torch.Tensor:
        """One allocation, with the address of each part noted in `search`."""
        sizes = {name: nbytes + -nbytes % ALIGNMENT for name, nbytes in sizes.items()}
        memory = self._device.empty((sum(sizes.values()),), torch.uint8)
        address = memory.data_ptr()
        for name, nbytes in sizes.items():
            search[name], address = address, address + nbytes
        return memory

    def _launch(self, search: dict[str, int], first: int, counts: tuple[int, ...]) -> None:
        # CuPy passes an array of one record by value, which saves an upload.
        record: Any = np.array(list(search.values()), np.int64).view(SEARCH)
        for step, count in enumerate(counts, first):
            if count:
                launch = Launch(-(-count // THREADS), (record, np.int64(step), np.int64(count)))
                self._device.launch(self._kernel, launch, self._stream)

    def _totals(self, status: torch.Tensor) -> tuple[int, int]:
        """The pairs to keep, and those found if only the nearest are kept."""
        pinned = self._device.pinned(len(status))
        self._device.copy(pinned, status)
        self._device.wait(self._stream)
        *faults, edges, found = struct.unpack_from("4q", pinned.numpy().data)
        for fault in faults:
            if fault >= 0:
                raise FrameError(*divmod(fault, 8))
        return edges, found


def _described(structures: Structures) -> dict[str, int]:
    positions, atom_ptr, cells, pbc, _ = structures
    atoms, frames = len(positions), len(atom_ptr) - 1
    given = {name: t.data_ptr() for name, t in structures._asdict().items() if t is not None}
    return given | {
        "atoms": atoms,
        "frames": frames,
        "slots": 2 * atoms,
        "position_size": positions.element_size(),
        "cell_size": 0 if cells is None else cells.element_size(),
        "pbc_axes": 1 if pbc is None or pbc.numel() == frames else 3,
    }


def _scratch_bytes(atoms: int, frames: int, slots: int) -> dict[str, int]:
    return {
        "status": 8 * _STATUS_WORDS,  # First, which is where it is read from.
        "grids": GRID.itemsize * frames,
        "heads": 4 * slots,
        "spans": 8 * slots,
        **dict.fromkeys(("links", "ranks", "homes"), 4 * atoms),
        **dict.fromkeys(("unsorted", "placed"), PLACED.itemsize * atoms),
        "counts": 4 * SEARCH_LANES * atoms,
        **dict.fromkeys(("sums", "starts", "found"), 8 * (atoms + 1)),
    }


def verify(device: hardware.Device) -> None:
    """Raise unless a known frame gets the right list."""
    frame, stream = known.crystal(), device.new_stream()
    find = CudaNeighbors(frame.cutoff, frame.most, device, stream, checked=False)
    with device.using(stream):
        given = [uploaded(device, t.numpy()).view(t.dtype).view(t.shape) for t in frame.structures]
        try:
            edges = find(Structures(*given))
        except FrameError as error:
            raise WrongBytesError(f"a sound frame was refused as {error.fault.name}") from None
        device.wait(stream)
        if not np.array_equal(in_order(edges), frame.pairs):
            raise WrongBytesError("the pairs of a known frame came out wrong")
