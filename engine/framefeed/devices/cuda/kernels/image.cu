// Orient, crop, scale, clip, pad and resample in one pass: `Image` in stages.py.
//
// A thread writes a tile of ROWS x COLUMNS pixels. Going down the tile it keeps the last two
// resampled lines in registers, so enlarging reads each source pixel about once.
#include "common.cuh"

constexpr int ROWS = 8, COLUMNS = 4;  // cuda/launch.py counts tiles of this size.

// Sides, and steps along them, fit in 32 bits: narrowing them where they are used keeps the kernel
// within its registers.
struct Line { Work values[COLUMNS]; };

template <class T> INLINE T apply(const Step& step, T value, int64 pixel) {
    if constexpr (is_float<T> || is_complex<T>) {
        const int64 at = step.per_pixel ? pixel : 0;
        if (step.kind != CLAMP) return value * step.a[at] + step.b[at];
    }
    if constexpr (is_float<T> || is_integer<T>) {
        if (value < *step.a) value = *step.a;
        if (value > *step.b) value = *step.b;
    }
    return value;
}

// The canvas at some columns of one row. All loads are issued before any value is used.
template <bool ALIGNED>
INLINE Line canvas(const Image& p, const Step* steps, const uint8* source, int64 plane, int row,
                   const int (&columns)[COLUMNS]) {
    const int y = row - int(p.top);
    const bool row_inside = uint32(y) < uint32(p.height);
    const int64 first = plane * p.plane_size + p.origin + int64(y) * int(p.step_y);
    const int64 first_fill = plane * p.fill_plane + int64(row) * int(p.fill_row);
    Line line;
#pragma unroll
    for (int k = 0; k < COLUMNS; ++k) {
        const int x = columns[k] - int(p.left);
        if (row_inside && uint32(x) < uint32(p.width))
            line.values[k] = convert<Work>(load(source, first + int64(x) * int(p.step_x), ALIGNED));
        else
            line.values[k] = p.fill[first_fill + columns[k]];
    }
#pragma unroll 1
    for (int s = 0; row_inside && s < int(p.step_count); ++s) {
        const Step step = steps[s];
#pragma unroll
        for (int k = 0; k < COLUMNS; ++k) {
            const int x = columns[k] - int(p.left);
            if (uint32(x) < uint32(p.width))
                line.values[k] = apply(step, line.values[k], (plane * int(p.height) + y) * int(p.width) + x);
        }
    }
    return line;
}

INLINE void store(Target* out, const Line& line, int count) {
    constexpr int WIDE = sizeof(Target) * COLUMNS > 16 ? 16 / sizeof(Target) : COLUMNS;
    if (count == COLUMNS && is_aligned(out, sizeof(Pack<Target, WIDE>))) {
#pragma unroll
        for (int first = 0; first < COLUMNS; first += WIDE) {
            Pack<Target, WIDE> pack;
#pragma unroll
            for (int k = 0; k < WIDE; ++k) pack.values[k] = convert<Target>(line.values[first + k]);
            *reinterpret_cast<Pack<Target, WIDE>*>(out + first) = pack;
        }
    } else {
#pragma unroll
        for (int k = 0; k < COLUMNS; ++k)
            if (k < count) out[k] = convert<Target>(line.values[k]);
    }
}

struct Tile {
    int64 plane;
    int y, x, rows, columns;
    Target* out;
};

INLINE int at_most(int64 value, int64 limit) { return int(value < limit ? value : limit); }

template <bool ALIGNED>
INLINE void copy_tile(const Image& p, const Step* steps, const uint8* source, const Tile& tile) {
    int columns[COLUMNS];
#pragma unroll
    for (int k = 0; k < COLUMNS; ++k) columns[k] = tile.x + at_most(k, tile.columns - 1);
#pragma unroll 1
    for (int r = 0; r < tile.rows; ++r) {
        const Line line = canvas<ALIGNED>(p, steps, source, tile.plane, tile.y + r, columns);
        store(tile.out + int64(r) * int(p.out_width), line, tile.columns);
    }
}

// `T` is Work. As a parameter it lets the compiler drop this for types with no arithmetic.
template <bool ALIGNED, class T>
INLINE void resample_tile(const Image& p, const Step* steps, const uint8* source, const Tile& tile) {
    if constexpr (is_float<T> || is_complex<T>) {
        const int64 taps_x = (p.out_width + TAP_LANES - 1) & -TAP_LANES;
        const int64 taps_y = (p.out_height + TAP_LANES - 1) & -TAP_LANES;
        int near[COLUMNS], far[COLUMNS];
        T near_weight[COLUMNS], far_weight[COLUMNS], above[COLUMNS] = {}, below[COLUMNS] = {};
#pragma unroll
        for (int k = 0; k < COLUMNS; ++k) {
            near[k] = p.x_index[tile.x + k];
            far[k] = at_most(near[k] + p.x_next, p.canvas_width - 1);
            near_weight[k] = p.x_weights[tile.x + k];
            far_weight[k] = p.x_weights[taps_x + tile.x + k];
        }
        int newest = -1;  // The canvas row in `below`; `above` holds the one before it, if needed.
#pragma unroll 1
        for (int r = 0; r < tile.rows; ++r) {
            const int upper = p.y_index[tile.y + r];
            const int lower = at_most(upper + p.y_next, p.canvas_height - 1);
#pragma unroll 1
            for (int row = newest < upper ? upper : newest + 1; row <= lower; ++row) {
                const Line a = canvas<ALIGNED>(p, steps, source, tile.plane, row, near);
                const Line b = canvas<ALIGNED>(p, steps, source, tile.plane, row, far);
#pragma unroll
                for (int k = 0; k < COLUMNS; ++k) {
                    above[k] = below[k];
                    below[k] = a.values[k] * near_weight[k] + b.values[k] * far_weight[k];
                }
            }
            newest = lower;
            const T w0 = p.y_weights[tile.y + r], w1 = p.y_weights[taps_y + tile.y + r];
            Line line;
#pragma unroll
            for (int k = 0; k < COLUMNS; ++k)
                line.values[k] = (upper == lower ? below[k] : above[k]) * w0 + below[k] * w1;
            store(tile.out + int64(r) * int(p.out_width), line, tile.columns);
        }
    }
}

INLINE bool image(const Image* params, const Job job, int64 lane, int64 lanes) {
    const Image& p = *params;
    const Step* steps = p.steps;
    const int64 across = (p.out_width + COLUMNS - 1) / COLUMNS, down = (p.out_height + ROWS - 1) / ROWS;
    const bool aligned = is_aligned(job.source, alignof(Source));
    for (int64 i = lane; i < p.planes * down * across; i += lanes) {
        const int64 strip = i / across;
        Tile tile;
        tile.plane = strip / down;
        tile.y = int(strip - tile.plane * down) * ROWS;
        tile.x = int(i - strip * across) * COLUMNS;
        tile.rows = at_most(ROWS, p.out_height - tile.y);
        tile.columns = at_most(COLUMNS, p.out_width - tile.x);
        tile.out = job.target + (tile.plane * p.out_height + tile.y) * p.out_width + tile.x;
        if (p.y_index && aligned) resample_tile<true, Work>(p, steps, job.source, tile);
        else if (p.y_index) resample_tile<false, Work>(p, steps, job.source, tile);
        else if (aligned) copy_tile<true>(p, steps, job.source, tile);
        else copy_tile<false>(p, steps, job.source, tile);
    }
    return true;
}

KERNEL(Image, image, sizeof(Work) > 4 || sizeof(Target) > 4 ? 1 : 2)
