// The steps of a neighbour list, one for each launch. devices/neighbors.py explains the method.
//
// Atomic operations decide only where scratch data lies, and add whole numbers, so that the list is
// the same on every run.
#include "common.cuh"
#include "grid.cuh"

// The words of `status`. A fault is `frame << 3 | fault`, so the least is that of the first frame.
enum { UNPLACED, UNCOUNTED, EDGES, FOUND, PLACED };
constexpr uint64 NO_FAULT = ~0ull;
constexpr int WARP = 32;
constexpr int MOST_TRIED = 1 << 19;  // So many in a lane's bins crowd some atom.

INLINE uint64 coded(int64 frame, int64 fault) { return uint64(frame << 3 | fault); }

INLINE uint32 slot_of(const Search& s, int64 frame, uint64 x, uint64 y, uint64 z) {
    uint64 mixed = x * 0x2545F4914F6CDD1D + y * 0x5851F42D4C957F2D + z * 0x14057B7EF767814F;
    mixed = ((mixed ^ mixed >> 29) + frame) * 0x9E3779B97F4A7C15;
    return uint32((mixed >> 32) * s.slots >> 32);
}

// Bins in reach that have the same image differ in their tags. Others are too far to matter.
INLINE int32 tag_of(int64 x, int64 y, int64 z) { return int32((x & 255) | (y & 255) << 8 | (z & 255) << 16); }

INLINE Vector position_of(const Search& s, int64 atom) { return stored_row(s.positions, s.position_size, atom); }

INLINE void clear_and_make_grid(const Search& s, int64 t) {
    if (t <= PLACED) s.status[t] = t <= UNCOUNTED ? NO_FAULT : 0;
    if (t < s.slots) s.heads[t] = -1, s.spans[2 * t] = s.spans[2 * t + 1] = 0;
    if (t < s.atoms) s.sums[t] = 0;
    if (t >= s.frames) return;
    const int64 first = s.atom_ptr[t], stop = s.atom_ptr[t + 1];
    const bool is_bad = first < 0 || stop < first || (t == 0 && first) || (t == s.frames - 1 && stop != s.atoms);
    s.grids[t].fault = is_bad ? BAD_BOUNDS : stop > first ? make_grid(s.grids[t], s, t, stop - first) : NONE;
}

// Puts an atom at the head of its slot's linked list.
INLINE void link_atom(const Search& s, int64 t) {
    if (t < s.frames && s.grids[t].fault) atomicMin(s.status + UNPLACED, coded(t, s.grids[t].fault));
    if (t >= s.atoms) return;
    s.homes[t] = -1;
    int64 frame = 0;
    for (int64 stop = s.frames; frame + 1 < stop;) {
        const int64 middle = (frame + stop) / 2;
        if (s.atom_ptr[middle] <= t) frame = middle;
        else stop = middle;
    }
    const Grid& grid = s.grids[frame];
    if (grid.fault || s.atom_ptr[frame + 1] <= t || s.atom_ptr[frame] > t || (s.types && s.types[t] < 0)) return;
    const Vector position = position_of(s, t);
    if (is_within(position, FARTHEST * bits_as<double>(s.cutoff_bits))) {
        const Spot a = locate(grid, 0, position), b = locate(grid, 1, position), c = locate(grid, 2, position);
        const Vector wrap = times({a.image, b.image, c.image}, grid.basis);
        if (fabs(wrap.x) + fabs(wrap.y) + fabs(wrap.z) <= MOST_WRAP) {
            Placed& atom = s.unsorted[t];
            set_row(atom.position, position - times(wrap, grid.cell));
            set_row(atom.wrap, wrap);
            atom.atom = int32(t), atom.frame = int32(frame), atom.tag = tag_of(a.bin, b.bin, c.bin);
            const uint32 slot = slot_of(s, frame, a.bin, b.bin, c.bin);
            s.homes[t] = slot, s.links[t] = atomicExch(s.heads + slot, int32(t));
            return;
        }
    }
    atomicMin(s.status + UNPLACED, coded(frame, BAD_POSITION));
}

// Finds an atom's rank in its slot. The first there reserves the slot's span of `placed`.
INLINE void rank_atom(const Search& s, int64 t) {
    const int64 slot = s.homes[t];
    if (slot < 0) return;
    int32 size = 0, rank = 0;
    for (int32 other = s.heads[slot]; other >= 0; other = s.links[other]) {
        rank += other < t;
        if (++size > MOST_TRIED) return void(atomicMin(s.status + UNPLACED, coded(s.unsorted[t].frame, CROWDED)));
    }
    s.ranks[t] = rank;
    if (rank) return;
    const int32 first = int32(atomicAdd(s.status + PLACED, uint64(size)));
    s.spans[2 * slot] = first, s.spans[2 * slot + 1] = first + size;
}

INLINE void place_atom(const Search& s, int64 t) {
    if (s.homes[t] >= 0) s.placed[s.spans[2 * int64(s.homes[t])] + s.ranks[t]] = s.unsorted[t];
}

INLINE Vector shift_of(Vector image, const Placed& me, const Placed& other) {
    return image + row(me.wrap) - row(other.wrap);
}

// The formula that defines a pair.
INLINE double square_of(const Search& s, const Placed& me, const Placed& other, Vector image) {
    const Vector moved = times(shift_of(image, me, other), s.grids[me.frame].cell);
    const Vector between = position_of(s, other.atom) - position_of(s, me.atom) + moved;
    return dot(between, between);
}

// Calls `visit(other, image)` for the neighbours in one lane's bins. Gives their number, or more
// than `MOST_NEIGHBORS` if it gave up.
template <class Visit> INLINE int32 each_neighbor(const Search& s, const Placed& me, int lane, Visit visit) {
    const int32 frame = me.frame, atom = me.atom;
    const Grid& grid = s.grids[frame];
    const Vector given = position_of(s, atom);
    const int64 x = locate(grid, 0, given).bin, y = locate(grid, 1, given).bin, z = locate(grid, 2, given).bin;
    const int reach_x = int(grid.reach[0]), reach_y = int(grid.reach[1]), reach_z = int(grid.reach[2]);
    const int span_y = 2 * reach_y + 1, span_z = 2 * reach_z + 1, bins = (2 * reach_x + 1) * span_y * span_z;
    const double limit = bits_as<double>(s.limit_bits);
    int32 found = 0, tried = 0;
    for (int bin = lane; bin < bins; bin += SEARCH_LANES) {
        const Spot a = beside(grid, 0, x, bin / span_z / span_y - reach_x);
        const Spot b = beside(grid, 1, y, bin / span_z % span_y - reach_y);
        const Spot c = beside(grid, 2, z, bin % span_z - reach_z);
        const int32 *span = s.spans + 2 * int64(slot_of(s, frame, a.bin, b.bin, c.bin));
        const int32 tag = tag_of(a.bin, b.bin, c.bin), first = span[0], stop = span[1];
        if ((tried += stop - first) > MOST_TRIED) return MOST_NEIGHBORS + 1;
        const Vector image = times({a.image, b.image, c.image}, grid.basis);
        const Vector centre = row(me.position) - times(image, grid.cell);
        for (int32 n = first; n < stop; ++n) {
            const Placed& other = s.placed[n];
            const Vector between = row(other.position) - centre;
            const double estimate = dot(between, between);
            if (estimate >= limit * (1 + 2 * SLACK) || other.tag != tag || other.frame != frame) continue;
            if (other.atom == atom && bin == bins / 2) continue;
            if (estimate > limit * (1 - 2 * SLACK) && square_of(s, me, other, image) >= limit) continue;
            visit(other, image);
            if (++found > MOST_NEIGHBORS) return found;
        }
    }
    return found;
}

// A warp takes one lane of neighbouring atoms, so that its threads read the same candidates.
INLINE int lane_of(int64 t) { return int(t / WARP % SEARCH_LANES); }
INLINE const Placed* atom_of(const Search& s, int64 t) {
    const uint64 n = t / (WARP * SEARCH_LANES) * WARP + t % WARP;
    return n < s.status[PLACED] ? s.placed + n : nullptr;
}

INLINE void count_lane(const Search& s, int64 t) {
    const Placed* me = atom_of(s, t);
    if (!me) return;
    const uint64 crowded = coded(me->frame, CROWDED);
    int32 found = 0;
    if (*static_cast<volatile uint64*>(s.status + UNCOUNTED) > crowded)
        found = each_neighbor(s, *me, lane_of(t), [](const Placed&, Vector) {});
    if (found > MOST_NEIGHBORS) atomicMin(s.status + UNCOUNTED, crowded);
    s.counts[int64(me->atom) * SEARCH_LANES + lane_of(t)] = found;
}

// From here on, a count takes in those of the atom's earlier lanes.
INLINE int32 found_for(const Search& s, int64 atom) { return s.counts[(atom + 1) * SEARCH_LANES - 1]; }
INLINE int32 kept_for(const Search& s, int64 atom) { return at_most(found_for(s, atom), int(s.most)); }

// `sums` has the edges of each `SUM_SPAN` atoms, then of each `SUM_SPAN` of those, and so on.
INLINE void sum_atom(const Search& s, int64 t) {
    int32 *counts = s.counts + t * SEARCH_LANES, found = 0;
    const bool is_real = s.homes[t] >= 0;
    for (int lane = 0; lane < SEARCH_LANES; ++lane) counts[lane] = found += is_real ? counts[lane] : 0;
    if (found > MOST_NEIGHBORS) atomicMin(s.status + UNCOUNTED, coded(s.unsorted[t].frame, CROWDED));
    if (s.most < MOST_NEIGHBORS) s.found[t] = atomicAdd(s.status + FOUND, uint64(found));
    uint64* level = s.sums;
    for (int64 group = t / SUM_SPAN, last = s.atoms / SUM_SPAN; last; group /= SUM_SPAN, last /= SUM_SPAN) {
        atomicAdd(level + group, uint64(at_most(found, int(s.most))));
        level += last + 1;
    }
}

INLINE int64 edges_before(const Search& s, int64 atom) {
    int64 edges = 0;
    for (int64 n = atom - atom % SUM_SPAN; n < atom; ++n) edges += kept_for(s, n);
    const uint64* level = s.sums;
    for (int64 group = atom / SUM_SPAN, last = s.atoms / SUM_SPAN; last; group /= SUM_SPAN, last /= SUM_SPAN) {
        for (int64 n = group - group % SUM_SPAN; n < group; ++n) edges += level[n];
        level += last + 1;
    }
    return edges;
}

INLINE void find_start(const Search& s, int64 t) {
    if (t <= s.atoms) s.starts[t] = edges_before(s, t);
    if (t == s.atoms) s.status[EDGES] = s.starts[t];
    if (t > s.atoms) s.edge_ptr[t - s.atoms - 1] = edges_before(s, s.atom_ptr[t - s.atoms - 1]);
}

INLINE void write_lane(const Search& s, int64 t) {
    const Placed* me = atom_of(s, t);
    if (!me) return;
    const int lane = lane_of(t);
    const int64 i = me->atom;
    int64 edge = s.found[i] + (lane ? s.counts[i * SEARCH_LANES + lane - 1] : 0);
    each_neighbor(s, *me, lane, [&](const Placed& other, Vector image) {
        s.all_index[edge] = i, s.all_index[s.edges + edge] = other.atom;
        set_row(s.all_shifts + 3 * edge, shift_of(image, *me, other));
        if (s.squares) s.squares[edge] = square_of(s, *me, other, image);
        ++edge;
    });
}

INLINE bool wins_tie(const Search& s, int64 edge, int64 rival) {
    const int64* j = s.all_index + s.edges;
    if (j[edge] != j[rival]) return j[edge] < j[rival];
    const int32 *a = s.all_shifts + 3 * edge, *b = s.all_shifts + 3 * rival;
    return a[0] != b[0] ? a[0] < b[0] : a[1] != b[1] ? a[1] < b[1] : a[2] < b[2];
}

INLINE void keep_if_near(const Search& s, int64 edge) {
    const int64 i = s.all_index[edge], first = s.found[i], stop = first + found_for(s, i);
    const double square = s.squares[edge];
    int64 rank = 0;
    for (int64 n = first; n < stop && rank < s.most; ++n)
        rank += s.squares[n] < square || (s.squares[n] == square && n != edge && wins_tie(s, n, edge));
    if (rank == s.most) return;
    const int64 kept = s.starts[i] + rank;
    s.edge_index[kept] = i, s.edge_index[s.starts[s.atoms] + kept] = s.all_index[s.edges + edge];
    for (int k = 0; k < 3; ++k) s.unit_shifts[3 * kept + k] = s.all_shifts[3 * edge + k];
}

// neighbors.py launches the steps in this order, each with a thread for each of `count` items.
extern "C" __global__ void __launch_bounds__(256, 3) run(const Search s, int64 step, int64 count) {
    const int64 t = int64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (t >= count) return;
    if (step == 0) return clear_and_make_grid(s, t);
    if (step == 1) return link_atom(s, t);
    if (step == 2) return rank_atom(s, t);
    if (s.status[UNPLACED] != NO_FAULT) return;
    if (step == 3) return place_atom(s, t);
    if (step == 4) return count_lane(s, t);
    if (step == 5) return sum_atom(s, t);
    if (step == 6) return find_start(s, t);
    if (step == 7) return write_lane(s, t);
    keep_if_near(s, t);
}
