"""Neighbour lists on the CPU. devices/neighbors.py explains the method."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from framefeed.base.buffers import Pool, require_memory
from framefeed.base.dtypes import Array
from framefeed.base.threads import Workers
from framefeed.devices.cpu.neighbors.edges import count_to_starts, write_edges
from framefeed.devices.cpu.neighbors.search import Found, search
from framefeed.devices.cpu.neighbors.sorting import Binned, in_bins
from framefeed.devices.neighbors import Edges, FrameError, Structures, rule_of
from framefeed.jit.nearest import new_ranking
from framefeed.jit.records import Records

_INT32 = np.dtype(np.int32)
_EDGE_WORDS = 7  # Two int64 and three int32.
_ATOM_BYTES = 2048  # Searching for an atom takes about as long as copying this much.
_CANDIDATES_PER_ATOM, _PAIRS_PER_CANDIDATE = 32, 4  # Room for condensed matter within 6 Å.
_LEAST_CANDIDATES, _FIRST_CANDIDATES = 4200, 500_000  # Rows 2**n apart would clash in the cache.
_LISTS_KEPT, _PIECES_KEPT = 64, 32


class _Piece(NamedTuple):
    atoms: Records
    found: Found


class CpuNeighbors:
    """Makes lists with the workers' help, in memory that is used again. Thread-safe."""

    def __init__(self, cutoff: float, most: int | None, workers: Workers) -> None:
        self._rule, self._workers = rule_of(cutoff, most), workers
        self._lists, self._pieces = Pool(_LISTS_KEPT), Pool(_PIECES_KEPT)

    def __call__(self, structures: Structures) -> Edges:
        binned, atom_ptr = in_bins(structures, self._rule.cutoff), structures.atom_ptr.numpy()
        starts, edge_ptr = binned.counts, np.empty(len(atom_ptr), np.int64)
        work = len(binned.positions) * _ATOM_BYTES
        shares = self._workers.split(partial(self._search, binned), work)
        pieces = [piece for share in shares for piece in share]
        edges = count_to_starts(starts, atom_ptr, edge_ptr)
        require_memory(4 * _EDGE_WORDS * edges, f"A list of {edges:,} pairs")
        memory, _ = self._lists.take(_EDGE_WORDS * edges, _INT32)
        index = memory[: 4 * edges].view(np.int64).reshape(2, edges)
        shifts = memory[4 * edges :].reshape(edges, 3)

        def write(share: int, shares: int) -> None:
            for atoms, found in pieces[share::shares]:
                write_edges(atoms, *found, starts, index, shifts)

        self._workers.split(write, work if len(pieces) > 1 else 0)
        return Edges(*map(torch.from_numpy, (index, shifts, edge_ptr)))

    def _search(self, binned: Binned, share: int, shares: int) -> list[_Piece]:
        """A share of the bins, in as many pieces as it takes: no one knows the pairs beforehand."""
        bins, pieces, ranking = binned.bins, [], new_ranking()
        first, stop = len(bins) * share // shares, len(bins) * (share + 1) // shares
        room = _CANDIDATES_PER_ATOM * len(binned.placed) // shares
        room, pairs = min(room, _FIRST_CANDIDATES) + _LEAST_CANDIDATES, 0
        while first < stop:
            found, points = self._room_for(room)
            reached, fault = search(binned, (first, stop), found, points, ranking, self._rule)
            if fault:
                raise FrameError(int(bins["frame"][reached]), fault)
            if reached == first:
                room *= 2
                continue
            atoms = binned.placed[bins["first"][first] : bins["stop"][reached - 1]]
            pieces.append(_Piece(atoms, found))
            if (first := reached) < stop:
                pairs += int(binned.counts[atoms["atom"] + 1].sum())
                require_memory(4 * _EDGE_WORDS * pairs, f"A list of over {pairs:,} pairs")
        return pieces

    def _room_for(self, candidates: int) -> tuple[Found, Array]:
        """Each takes four words for its row, three for its point, and one for each pair."""
        memory, _ = self._pieces.take((7 + _PAIRS_PER_CANDIDATE) * candidates, _INT32)
        rows, points = memory[: 4 * candidates], memory[4 * candidates : 7 * candidates]
        found = Found(rows.reshape(-1, 4), memory[7 * candidates :].view(np.uint32))
        return found, points.view(np.float32).reshape(3, -1)
