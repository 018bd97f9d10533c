"""Neighbour lists on the CPU. devices/neighbors.py explains the method and its words.

A search goes through these files:

1. joining.py joins its batches, grids.py makes each frame's grid, and sorting.py sorts the atoms
   into bins, on one thread.
2. search.py finds the pairs, with a range of bins for each thread. It tries candidates with
   sifting.py, and picks the nearest with nearest.py. Nobody knows the number of pairs beforehand,
   so it notes them in a compact form, in as many *pieces* of memory as it takes.
3. edges.py adds up the atoms' counts, and writes each piece to its places in the lists.

The compiled functions allocate nothing and check no index. They work on arrays that are made here,
in joining.py and in sorting.py, and that the calling Python code holds.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from framefeed.base.dtypes import Array, Ints
from framefeed.base.memory import BufferPool, require_memory
from framefeed.base.threads import Workers
from framefeed.devices.cpu.neighbors.edges import (
    Lists,
    counts_to_starts,
    write_edges,
    write_spare_edges,
)
from framefeed.devices.cpu.neighbors.joining import join_batches
from framefeed.devices.cpu.neighbors.nearest import new_ranking
from framefeed.devices.cpu.neighbors.search import FoundPairs, search_bins
from framefeed.devices.cpu.neighbors.sorting import BinnedAtoms, sort_into_bins
from framefeed.devices.neighbors import EDGE_BYTES, Edges, FrameError, Search, Structures, pair_rule
from framefeed.jit.records import Records

REAL_EDGES = "real_edges"
_WORD = np.dtype(np.int32)  # Lists and pieces are cut from arrays of these.
_ATOM_BYTES = 2048  # About an atom's scratch memory. Its search takes as long as copying that.
_CANDIDATES_PER_ATOM, _PAIRS_PER_CANDIDATE = 32, 4  # Room for condensed matter within 6 Å.
_MOST_FIRST_CANDIDATES = 500_000
_EXTRA_CANDIDATES = 4200  # No power of two: rows that far apart would clash in the cache.
_LISTS_KEPT, _PIECES_KEPT = 64, 32


class SpareEdges(NamedTuple):
    """What a search fills its lists up with, so that padding need not copy them.

    The `edge_index` of such a list has the number of real pairs as its attribute `REAL_EDGES`.

    Attributes:
        total: The length of a list, unless it has more pairs.
        atom: Both ends of each spare edge.
    """

    total: int
    atom: int


class _SearchedPiece(NamedTuple):
    """The `PLACED` records of some consecutive bins, and the pairs of those atoms."""

    atoms: Records
    found: FoundPairs


class _CountedPairs(NamedTuple):
    """The pairs that a search has found, in their compact form.

    Attributes:
        pieces: They hold the pairs.
        starts: Each atom's first pair, then the total.
        frame_starts: The same for frames.
        frame_bounds: Each batch's first frame, then the total.
        atom_bounds: The same for atoms.
        place_bounds: The same for the places in the lists, with any spare ones.
    """

    pieces: list[_SearchedPiece]
    starts: Ints
    frame_starts: Ints
    frame_bounds: list[int]
    atom_bounds: Ints
    place_bounds: Ints

    def bytes_to_write(self, batch: int) -> int:
        """Return the memory that a batch's list takes."""
        return EDGE_BYTES * int(self.place_bounds[batch + 1] - self.place_bounds[batch])


class CpuNeighbors(Search[_CountedPairs]):
    """Makes neighbour lists, in memory that is used again once they are dropped.

    Args:
        cutoff: The distance that pairs are shorter than.
        most: How many of each atom's nearest neighbours to keep, or None for all.
        workers: The threads that share a large search.
        spare: What to fill the lists up with, if anything.
    """

    def __init__(
        self, cutoff: float, most: int | None, workers: Workers, spare: SpareEdges | None = None
    ) -> None:
        self._spare = spare
        self._rule, self._workers = pair_rule(cutoff, most), workers
        self._list_pool, self._piece_pool = BufferPool(_LISTS_KEPT), BufferPool(_PIECES_KEPT)

    def bytes_to_count(self, structures: Structures) -> int:
        return _ATOM_BYTES * structures.positions.shape[0]

    def count(self, batches: Sequence[Structures]) -> _CountedPairs:
        joined = join_batches(batches)
        binned = sort_into_bins(joined, self._rule.cutoff)
        effort = len(binned.positions) * _ATOM_BYTES
        pieces_by_share = self._workers.split(partial(self._search_share, binned), effort)
        counts_to_starts(binned.counts)
        frame_starts = binned.counts[joined.atom_ptr]
        place_bounds = frame_starts[joined.frame_bounds]
        if self._spare is not None:
            place_bounds[1:] = np.maximum(np.diff(place_bounds), self._spare.total).cumsum()
        return _CountedPairs(
            pieces=[piece for share in pieces_by_share for piece in share],
            starts=binned.counts,
            frame_starts=frame_starts,
            frame_bounds=joined.frame_bounds,
            atom_bounds=joined.atom_ptr[joined.frame_bounds],
            place_bounds=place_bounds,
        )

    def write(self, counted: _CountedPairs, first: int, stop: int) -> list[Edges]:
        pieces = counted.pieces
        place_bounds = counted.place_bounds[first : stop + 1] - counted.place_bounds[first]
        places = place_bounds.tolist()
        edges = places[-1]
        require_memory(EDGE_BYTES * edges, f"A list of {edges:,} pairs")
        words, _ = self._list_pool.take(EDGE_BYTES // _WORD.itemsize * edges, _WORD)
        index, shifts = words[: 4 * edges].view(np.int64), words[4 * edges :].reshape(edges, 3)
        lists = Lists(index, shifts, counted.atom_bounds[first : stop + 1], place_bounds)
        if self._spare is not None:
            write_spare_edges(counted.starts, lists, self._spare.atom)

        def write_share(share: int, shares: int) -> None:
            for atoms, found in pieces[share::shares]:
                write_edges(atoms, found.candidates, found.pairs, counted.starts, lists)

        def edges_of(batch: int) -> Edges:
            first_frame, stop_frame = counted.frame_bounds[batch : batch + 2]
            start, end = places[batch - first : batch - first + 2]
            first_edge = counted.frame_starts[first_frame]
            edge_ptr = counted.frame_starts[first_frame : stop_frame + 1] - first_edge
            arrays = index[2 * start : 2 * end].reshape(2, end - start), shifts[start:end], edge_ptr
            result = Edges(*map(torch.from_numpy, arrays))
            if self._spare is not None:
                setattr(result.edge_index, REAL_EDGES, int(edge_ptr[-1]))
            return result

        self._workers.split(write_share, EDGE_BYTES * edges if len(pieces) > 1 else 0)
        return list(map(edges_of, range(first, stop)))

    def _search_share(self, binned: BinnedAtoms, share: int, shares: int) -> list[_SearchedPiece]:
        """Search one share of the bins, and start a new piece whenever one is full."""
        bins, ranking = binned.bins, new_ranking()
        first, stop = len(bins) * share // shares, len(bins) * (share + 1) // shares
        expected = _CANDIDATES_PER_ATOM * len(binned.placed) // shares
        room = min(expected, _MOST_FIRST_CANDIDATES) + _EXTRA_CANDIDATES
        pieces, pairs = [], 0
        while first < stop:
            found, points = self._allocate_piece(room)
            reached, fault = search_bins(binned, (first, stop), found, points, ranking, self._rule)
            if fault:
                raise FrameError(int(bins["frame"][reached]), fault)
            if reached == first:  # Not even one bin fits.
                room *= 2
                continue
            atoms = binned.placed[bins["first"][first] : bins["stop"][reached - 1]]
            pieces.append(_SearchedPiece(atoms, found))
            first = reached
            if first < stop:  # Refuse a list that will not fit before its pieces fill the memory.
                pairs += int(binned.counts[atoms["atom"] + 1].sum())
                require_memory(EDGE_BYTES * pairs, f"A list of over {pairs:,} pairs")
        return pieces

    def _allocate_piece(self, candidates: int) -> tuple[FoundPairs, Array]:
        """Return the `found` and the `points` of `search_bins`, with room for so many candidates.

        Each takes four words for its row, three for its point, and one for each of its pairs.
        """
        words, _ = self._piece_pool.take((7 + _PAIRS_PER_CANDIDATE) * candidates, _WORD)
        rows = words[: 4 * candidates].reshape(-1, 4)
        points = words[4 * candidates : 7 * candidates].view(np.float32).reshape(3, -1)
        pairs = words[7 * candidates :].view(np.uint32)
        return FoundPairs(rows, pairs), points
