// Orient, crop, scale, clip, mask, pad and resample in one pass: `Image` in ops/stages.py.
//
// Of a job it uses `source`, a whole frame of which it reads only the window, and `target`. An output
// pixel comes from up to four pixels of the canvas, each of which is the fill, or a pixel of the
// window after the steps. The canvas is never stored.
//
// A thread writes a tile of ROWS x COLUMNS pixels. Going down the tile it keeps the last two
// resampled lines in registers, so enlarging reads each source pixel about once.
//
// To fit in 64 registers, sides are narrowed to 32 bits, and parameters are read where they are
// used: every thread reads the same ones, so they come from the first-level cache.
#include "common.cuh"

constexpr int ROWS = 8, COLUMNS = 4;  // cuda/launch.py counts tiles of this size.

struct Line { Work values[COLUMNS]; };
struct Columns { int x[COLUMNS]; };  // Ascending, and counted from the window's left edge.
struct Tile { int64 plane; int y, x; };  // Its first pixel in the output.

INLINE bool within(int position, int length) { return uint32(position) < uint32(length); }
INLINE int clamped(int x, int last) { return x < 0 ? 0 : at_most(x, last); }

// Returns row `y` of the window, after the steps. A column outside it reads the nearest one, so that
// there is no branch and all loads are issued before any value is used.
template <bool ALIGNED>
INLINE Line window(const Image& p, const Job& job, int64 plane, int y, const Columns& columns) {
    const int64 first = plane * p.plane_size + p.origin + y * p.step_y;
    Source stored[COLUMNS];
#pragma unroll
    for (int k = 0; k < COLUMNS; ++k) {
        const int64 at = first + clamped(columns.x[k], int(p.width) - 1) * p.step_x;
        stored[k] = load(job.source, at, ALIGNED);
    }
    Line line;
    to_values(job, stored, line.values);
#pragma unroll 1
    for (int s = 0; s < int(p.step_count); ++s) {
        forget_loads();
        const bool per_pixel = int(p.steps[s].per_pixel);
        apply(p.steps[s], line.values, per_pixel ? (plane * int(p.height) + y) * int(p.width) : 0,
              [&](int k) { return uint32(clamped(columns.x[k], per_pixel ? int(p.width) - 1 : 0)); });
    }
    return line;
}

// Returns one row of the canvas: the window, with the fill around it.
template <bool ALIGNED>
INLINE Line canvas(const Image& p, const Job& job, int64 plane, int row, const Columns& columns) {
    forget_loads();
    const int y = row - int(p.top), width = within(y, int(p.height)) ? int(p.width) : 0;
    const int leftmost = columns.x[0], rightmost = columns.x[COLUMNS - 1];
    Line line = {};
    if (width && leftmost < width && rightmost >= 0) line = window<ALIGNED>(p, job, plane, y, columns);
    if (leftmost < 0 || rightmost >= width) {
        const Work* fill = p.fill + plane * p.fill_plane + int64(row) * int(p.fill_row) + int(p.left);
#pragma unroll
        for (int k = 0; k < COLUMNS; ++k)
            if (!within(columns.x[k], width)) line.values[k] = fill[columns.x[k]];
    }
    return line;
}

// Converts and writes row `y` of a tile, without what overhangs the output's right edge.
INLINE void store(const Image& p, const Job& job, const Tile& tile, int y, const Line& line) {
    constexpr int WIDE = sizeof(Target) * COLUMNS > 16 ? 16 / sizeof(Target) : COLUMNS;
    Target* out = job.target + (tile.plane * int(p.out_height) + y) * int(p.out_width) + tile.x;
    const int count = int(p.out_width) - tile.x;
    if (count >= COLUMNS && is_aligned(out, sizeof(Pack<Target, WIDE>))) {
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

// Returns whether output row `y` is in the same tile as the row before it.
INLINE bool tile_continues(const Image& p, int y) { return y % ROWS && y < int(p.out_height); }

// Writes a tile of an image that is not resampled.
template <bool ALIGNED> INLINE void copy_tile(const Image& p, const Job& job, const Tile& tile) {
    Columns columns;
#pragma unroll
    for (int k = 0; k < COLUMNS; ++k) columns.x[k] = at_most(tile.x + k, int(p.out_width) - 1) - int(p.left);
    int y = tile.y;
#pragma unroll 1
    do store(p, job, tile, y, canvas<ALIGNED>(p, job, tile.plane, y, columns));
    while (tile_continues(p, ++y));
}

// Returns the weights of tap 0 or 1 along an axis of `outputs` pixels.
INLINE const Work* weights_of(const Work* weights, int64 outputs, int tap) {
    return weights + tap * ((outputs + TAP_LANES - 1) & -TAP_LANES);
}

// Returns one tap's part of a canvas row that is resampled along x.
template <bool ALIGNED, class T>
INLINE Line weighted(const Image& p, const Job& job, const Tile& tile, int row, int tap) {
    forget_loads();
    Columns columns;
#pragma unroll
    for (int k = 0; k < COLUMNS; ++k)
        columns.x[k] = at_most(p.x_index[tile.x + k] + tap * int(p.x_next), int(p.canvas_width) - 1) - int(p.left);
    Line line = canvas<ALIGNED>(p, job, tile.plane, row, columns);
    const T* weights = weights_of(p.x_weights, p.out_width, tap) + tile.x;
#pragma unroll
    for (int k = 0; k < COLUMNS; ++k) line.values[k] = line.values[k] * weights[k];
    return line;
}

// Writes a tile of a resampled image.
// `T` is Work. As a parameter it lets the compiler drop this for types with no arithmetic.
template <bool ALIGNED, class T> INLINE void resample_tile(const Image& p, const Job& job, const Tile& tile) {
    if constexpr (is_float<T> || is_complex<T>) {
        T above[COLUMNS] = {}, below[COLUMNS] = {};
        int newest = -1;  // The canvas row in `below`; `above` holds the one before it, if needed.
        // Each turn takes in a line or writes a row. With nested loops, ptxas spills.
#pragma unroll 1
        for (int y = tile.y;;) {
            const int upper = p.y_index[y], lower = at_most(upper + int(p.y_next), int(p.canvas_height) - 1);
            if (newest < lower) {
                newest = newest < upper ? upper : newest + 1;
                const auto near = weighted<ALIGNED, T>(p, job, tile, newest, 0);
                const auto far = weighted<ALIGNED, T>(p, job, tile, newest, 1);
#pragma unroll
                for (int k = 0; k < COLUMNS; ++k) {
                    above[k] = below[k];
                    below[k] = near.values[k] + far.values[k];
                }
                continue;
            }
            const T w0 = p.y_weights[y], w1 = weights_of(p.y_weights, p.out_height, 1)[y];
            Line line;
#pragma unroll
            for (int k = 0; k < COLUMNS; ++k)
                line.values[k] = (upper == lower ? below[k] : above[k]) * w0 + below[k] * w1;
            store(p, job, tile, y, line);
            if (!tile_continues(p, ++y)) return;
        }
    }
}

// Writes one lane's share of a job's tiles.
INLINE bool image(const Image* params, const Job& job, int64 lane, int64 lanes) {
    const Image& p = *params;
    for (int64 i = lane;; i += lanes) {
        forget_loads();
        const int64 across = (p.out_width + COLUMNS - 1) / COLUMNS, down = (p.out_height + ROWS - 1) / ROWS;
        if (i >= p.planes * down * across) return true;
        const int64 strip = i / across, plane = strip / down;
        const Tile tile = {plane, int(strip - plane * down) * ROWS, int(i - strip * across) * COLUMNS};
        const bool aligned = is_aligned(job.source, alignof(Source));
        if (p.y_index && aligned) resample_tile<true, Work>(p, job, tile);
        else if (p.y_index) resample_tile<false, Work>(p, job, tile);
        else if (aligned) copy_tile<true>(p, job, tile);
        else copy_tile<false>(p, job, tile);
    }
}

// Four blocks leave a thread 64 registers, three 80 and two 128. A resampling thread holds sixteen
// values, and at 8 or 16 bytes each they leave too few of 64 for addresses: ptxas spills.
KERNEL(Image, image, is_complex<Work> ? 2 : sizeof(Work) > 4 || sizeof(Source) > 4 ? 3 : 4)
