"""Neighbour lists on a GPU: the memory and the launches of kernels/neighbors.cu.

That file lists the kernel's steps, and devices/neighbors.py explains the method. A list's length is
not known beforehand, so a search has two parts, with one wait between them:

1. `count` takes one or more batches. It allocates the scratch memory in one piece, runs the steps
   that bin the atoms and count their pairs, and waits for the totals.
2. `write` allocates the lists of some of those batches, and runs the steps that fill them. Where
   only the nearest pairs are kept, all are first written to a *full list* in temporary memory.

Every step takes the same `SEARCH` record, which holds the addresses. Memory may be freed as soon as
the steps that use it are queued, since torch reuses it only in the order of the stream.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from framefeed.base.dtypes import Element
from framefeed.devices.cuda import device as hardware
from framefeed.devices.cuda import known
from framefeed.devices.cuda.first_use import WrongBytesError, require_kernel
from framefeed.devices.cuda.lane import aligned, upload_array
from framefeed.devices.cuda.launch import THREADS, WARP, Launch
from framefeed.devices.cuda.slabs import allocate_shapes
from framefeed.devices.neighbors import (
    EDGE_BYTES,
    Edges,
    FrameError,
    Search,
    Structures,
    pair_rule,
    sorted_pairs,
)
from framefeed.jit.records import (
    BATCH_ATOMS,
    BATCH_EDGES,
    GRID,
    PLACED,
    SEARCH,
    SEARCH_LANES,
    Records,
)
from framefeed.ops.stages import Variant

VARIANT = Variant("neighbors", Element("float64"), "float64", "int64")
_FAULTS, _TOTALS = 2, 2  # The words of `status`: these faults, then these totals for each batch.
_COUNT_STEP, _WRITE_STEP = 0, 7  # The first of the kernel's steps that count, and that write.
_FULL_LIST_BYTES = {"all_index": 16, "all_shifts": 12, "squares": 8}  # For each pair.


class CountedSearch(NamedTuple):
    """A search that has counted the pairs of some batches, and holds what it takes to list them.

    Attributes:
        search: The members of the `SEARCH` record.
        scratch: Owns the memory that those point to.
        pinned: The host's copy of the start of `scratch`: the status, and the tables of batches.
        atom_bounds: Each batch's first atom, then the total.
        frame_bounds: The same for frames.
        edges: The length of each batch's list.
        found: If only the nearest pairs are kept, the length of each one's full list. Else zeros.
    """

    search: dict[str, int]
    scratch: torch.Tensor
    pinned: torch.Tensor
    atom_bounds: list[int]
    frame_bounds: list[int]
    edges: list[int]
    found: list[int]

    def bytes_to_write(self, batch: int) -> int:
        """Return the memory that writing a batch's list takes."""
        frames = self.frame_bounds[batch + 1] - self.frame_bounds[batch]
        list_bytes = EDGE_BYTES * self.edges[batch] + 8 * (frames + 1)
        return list_bytes + sum(_FULL_LIST_BYTES.values()) * self.found[batch]


class CudaNeighbors(Search[CountedSearch]):
    """Makes lists on one stream, with one wait for each search, to learn their lengths.

    All but `from_current_stream` belongs inside `using` that stream, where the results are then
    valid.

    Args:
        cutoff: The distance that pairs are shorter than.
        most: How many of each atom's nearest neighbours to keep, or None for all.
        device: The GPU.
        stream: The stream that it queues its work on.
        self_test: Whether the kernel is tried on a known frame before its first use.
    """

    def __init__(
        self,
        cutoff: float,
        most: int | None,
        device: hardware.Device,
        stream: hardware.SharedStream,
        *,
        self_test: bool = True,
    ) -> None:
        self._device, self._stream = device, stream
        rule = pair_rule(cutoff, most)
        cutoff_bits, limit_bits = np.array([rule.cutoff, rule.limit]).view(np.int64).tolist()
        self._common_members = dict.fromkeys(SEARCH.names or (), 0)
        """The members of the record, in its order, with the values that all searches share."""
        self._common_members.update(cutoff_bits=cutoff_bits, limit_bits=limit_bits, most=rule.most)
        with device.using(stream):
            self._kernel = device.load(VARIANT)
        if self_test:
            require_kernel(VARIANT, device.index, lambda: verify_search(device))

    def bytes_to_count(self, structures: Structures) -> int:
        atoms, frames = len(structures.positions), len(structures.atom_ptr) - 1
        return sum(_scratch_sizes(batches=1, atoms=atoms, frames=frames).values())

    def count(self, batches: Sequence[Structures]) -> CountedSearch:
        """Count the pairs of these batches in one search, and wait for the totals."""
        atom_bounds = [0, *accumulate(len(batch.positions) for batch in batches)]
        frame_bounds = [0, *accumulate(len(batch.atom_ptr) - 1 for batch in batches)]
        atoms, frames = atom_bounds[-1], frame_bounds[-1]
        search = self._common_members | {"batches": len(batches), "atoms": atoms, "frames": frames}
        sizes = _scratch_sizes(batches=len(batches), atoms=atoms, frames=frames)
        scratch = self._allocate_parts(search, sizes)
        pinned = self._device.pinned(search["positions"] - search["status"])
        inputs = _input_table(batches, atom_bounds, frame_bounds)
        self._upload(inputs, search["inputs"], scratch, pinned)
        threads = (
            max(frames, 2 * atoms, _FAULTS + _TOTALS * len(batches)),  # clear_and_gather
            max(atoms, frames),  # link_atom
            atoms,  # rank_atom
            atoms,  # place_atom
            _search_threads(atoms),  # count_lane
            atoms,  # sum_atom
            atoms + 1 + len(batches),  # find_start
        )
        self._launch(search | {"stop_atom": atoms}, _COUNT_STEP, threads)
        edges, found = self._wait_for_totals(scratch[: sizes["status"]], pinned[: sizes["status"]])
        return CountedSearch(
            search=search,
            scratch=scratch,
            pinned=pinned,
            atom_bounds=atom_bounds,
            frame_bounds=frame_bounds,
            edges=edges,
            found=found,
        )

    def write(self, counted: CountedSearch, first: int, stop: int) -> list[Edges]:
        """Queue the lists of the batches from `first` to `stop`. Each may be written once."""
        edges, found = counted.edges[first:stop], counted.found[first:stop]
        frames = np.diff(counted.frame_bounds[first : stop + 1]).tolist()
        empty = self._device.empty
        index = allocate_shapes([(2, count) for count in edges], torch.int64, empty)
        shifts = allocate_shapes([(count, 3) for count in edges], torch.int32, empty)
        bounds = allocate_shapes([(count + 1,) for count in frames], torch.int64, empty)
        outputs = np.empty(stop - first, BATCH_EDGES)
        outputs["edges"], outputs["first_found"] = edges, np.cumsum(found) - found
        outputs["edge_index"], outputs["unit_shifts"] = index.addresses, shifts.addresses
        outputs["edge_ptr"] = bounds.addresses
        address = counted.search["outputs"] + first * BATCH_EDGES.itemsize
        self._upload(outputs, address, counted.scratch, counted.pinned)
        search = counted.search | {
            "first_atom": counted.atom_bounds[first],
            "stop_atom": counted.atom_bounds[stop],
            "first_frame": counted.frame_bounds[first],
            "stop_frame": counted.frame_bounds[stop],
            "all_edges": sum(found),
        }
        owners = []  # Keeps the full list alive until the steps that use it are queued.
        # The pairs are ranked even if all are kept, or their order would depend on other frames.
        if any(found):
            sizes = {name: nbytes * sum(found) for name, nbytes in _FULL_LIST_BYTES.items()}
            owners.append(self._allocate_parts(search, sizes))
        atoms = search["stop_atom"] - search["first_atom"]
        threads = (
            max(_search_threads(atoms), sum(frames)),  # write_lane
            sum(found),  # keep_if_near
        )
        self._launch(search, _WRITE_STEP, threads)
        return list(map(Edges, index.tensors, shifts.tensors, bounds.tensors))

    def from_current_stream(self, structures: Structures) -> Edges:
        """Return the list for a caller outside a loader, whose tensors are valid on its stream."""
        self._device.wait_for_current(self._stream)
        with self._device.using(self._stream):
            edges = self(structures)
        self._device.make_current_wait(self._stream)
        self._device.record_stream(edges, self._device.current_stream())
        return edges

    def _allocate_parts(self, search: dict[str, int], sizes: dict[str, int]) -> torch.Tensor:
        """Make one allocation for all these parts, and note the address of each in `search`."""
        sizes = {name: aligned(nbytes) for name, nbytes in sizes.items()}
        memory = self._device.empty((sum(sizes.values()),), torch.uint8)
        address = memory.data_ptr()
        for name, nbytes in sizes.items():
            search[name] = address
            address += nbytes
        return memory

    def _upload(
        self, table: Records, address: int, scratch: torch.Tensor, pinned: torch.Tensor
    ) -> None:
        """Queue a copy of a table to an address in `scratch`, by way of its place in `pinned`."""
        start = address - scratch.data_ptr()
        place = slice(start, start + table.nbytes)
        pinned.numpy()[place] = table.view(np.uint8)
        self._device.copy(scratch[place], pinned[place])

    def _launch(self, search: dict[str, int], first: int, counts: tuple[int, ...]) -> None:
        """Queue the kernel's steps from `first` on, each with its count of threads."""
        # CuPy passes an array of one record by value, which saves an upload.
        record = np.array(list(search.values()), np.int64).view(SEARCH)
        for step, count in enumerate(counts, first):
            if count:
                arguments = record, np.int64(step), np.int64(count)
                launch = Launch(math.ceil(count / THREADS), arguments)
                self._device.launch(self._kernel, launch, self._stream)

    def _wait_for_totals(
        self, status: torch.Tensor, pinned: torch.Tensor
    ) -> tuple[list[int], list[int]]:
        """Wait for the counts, and return the `edges` and the `found` of a `CountedSearch`."""
        self._device.copy(pinned, status)
        self._device.wait(self._stream)
        words = pinned.numpy().view(np.int64).tolist()
        for word in words[:_FAULTS]:
            if word >= 0:  # It has all bits set if there is no fault.
                raise FrameError(frame=word >> 3, fault=word & 7)
        return words[_FAULTS::_TOTALS], words[_FAULTS + 1 :: _TOTALS]


def _search_threads(atoms: int) -> int:
    """Return the threads that search for the neighbours of this many atoms, in whole warps."""
    return math.ceil(atoms / WARP) * WARP * SEARCH_LANES


def _input_table(
    batches: Sequence[Structures], atom_bounds: list[int], frame_bounds: list[int]
) -> Records:
    """Return the `BATCH_ATOMS` records, which point to the batches' tensors."""
    rows = []
    for batch, first_atom, first_frame in zip(batches, atom_bounds, frame_bounds, strict=False):
        frames = len(batch.atom_ptr) - 1
        row = {name: 0 if t is None else t.data_ptr() for name, t in batch._asdict().items()}
        row |= {
            "first_atom": first_atom,
            "first_frame": first_frame,
            "atoms": len(batch.positions),
            "frames": frames,
            "position_size": batch.positions.element_size(),
            "cell_size": 0 if batch.cells is None else batch.cells.element_size(),
            "pbc_axes": 1 if batch.pbc is None or batch.pbc.numel() == frames else 3,
        }
        rows.append(tuple(row[name] for name in BATCH_ATOMS.names or ()))
    return np.array(rows, BATCH_ATOMS)


def _scratch_sizes(batches: int, atoms: int, frames: int) -> dict[str, int]:
    """Return the bytes of each part of a search's scratch memory, in order."""
    return {
        # The host reads or writes those before `positions`.
        "status": 8 * (_FAULTS + _TOTALS * batches),
        "inputs": BATCH_ATOMS.itemsize * batches,
        "outputs": BATCH_EDGES.itemsize * batches,
        "positions": 24 * atoms,
        "atom_ptr": 8 * (frames + 1),
        "grids": GRID.itemsize * frames,
        "filled": 8 * frames,
        "heads": 4 * 2 * atoms,  # An atom brings two slots.
        "spans": 8 * 2 * atoms,
        **dict.fromkeys(("owners", "links", "ranks", "homes"), 4 * atoms),
        **dict.fromkeys(("unsorted", "placed"), PLACED.itemsize * atoms),
        "counts": 4 * SEARCH_LANES * atoms,
        **dict.fromkeys(("sums", "starts", "found"), 8 * (atoms + 1)),
    }


def verify_search(device: hardware.Device) -> None:
    """Raise unless a known frame gets the right list, as each of two batches of a search."""
    frame = known.crystal()
    stream = device.new_stream()
    find = CudaNeighbors(frame.cutoff, frame.most, device, stream, self_test=False)
    with device.using(stream):
        on_gpu = {
            name: upload_array(device, tensor.numpy()).view(tensor.dtype).view(tensor.shape)
            for name, tensor in frame.structures._asdict().items()
            if tensor is not None
        }
        try:
            lists = find.write(find.count([Structures(**on_gpu)] * 2), 0, 2)
        except FrameError as error:
            raise WrongBytesError(f"a sound frame was refused as {error.fault.name}") from None
        device.wait(stream)
        if not all(np.array_equal(sorted_pairs(edges), frame.pairs) for edges in lists):
            raise WrongBytesError("the pairs of a known frame came out wrong")
