// Add up windows of pixels: `Bins` in ops/stages.py. A thread adds one window, in the CPU's order:
// down each column, and then the columns from left to right.
//
// Of a job it uses `source`, a whole frame, and `target`, which gets `count` sums or means.
//
// Neighbouring threads take neighbouring windows, so the first column's loads bring whole rows into
// the cache for the others.
#include "common.cuh"

constexpr int IN_FLIGHT = 4;  // Rows that are loaded before any of them is used.

// Returns a sum in the type that the mean and the later steps are computed in.
template <class T> INLINE T as_real(T sum) { return sum; }
INLINE float as_real(int32 sum) { return float(sum); }
INLINE float as_real(int64 sum) { return float(sum); }

template <class T> INLINE T divided(T sum, int64 count) { return sum / T(count); }
template <class T> INLINE Complex<T> divided(Complex<T> sum, int64 count) {
    return {sum.re / T(count), sum.im / T(count)};
}

struct Window { int64 first, pixel; };  // Its corner, in the source and in the steps' operands.

// Returns the window of an output, which is counted through all planes.
INLINE Window window_of(const Bins& p, int64 output) {
    const int64 line = output / p.out_width, plane = line / p.out_height;
    const int64 y = (line - plane * p.out_height) * p.down, x = (output - line * p.out_width) * p.across;
    return {plane * p.plane_size + p.origin + y * p.step_y + x * p.step_x, line * p.down * p.width + x};
}

// Returns `sum`, plus the pixels of the window's column `x` that are in flight from its row `y` on.
template <bool ALIGNED>
INLINE Work add_rows(Work sum, const Bins& p, const Job& job, const Window& window, int y, int x) {
    forget_loads();
    // Past the window's end the last row is read again, so that there is no branch.
    const int last = int(p.down) - 1 - y;
    const int64 first = window.first + y * p.step_y + x * p.step_x;
    Source stored[IN_FLIGHT];
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; ++k)
        stored[k] = load(job.source, first + at_most(k, last) * p.step_y, ALIGNED);
    Work values[IN_FLIGHT];
    to_values(job, stored, values);
#pragma unroll 1
    for (int s = 0; s < int(p.step_count); ++s) {
        forget_loads();
        const int width = p.steps[s].per_pixel ? int(p.width) : 0;
        apply(p.steps[s], values, width ? window.pixel + int64(y) * width + x : 0,
              [&](int k) { return int64(at_most(k, last)) * width; });
    }
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; ++k)
        if (k <= last) sum = sum + values[k];
    return sum;
}

// Returns the sum of a window's pixels, after the steps.
template <bool ALIGNED> INLINE Work window_sum(const Bins& p, const Job& job, const Window& window) {
    Work sum = {};
#pragma unroll 1
    for (int x = 0; x < int(p.across); ++x) {
        Work column = {};
#pragma unroll 1
        for (uint32 y = 0; y < uint32(p.down); y += IN_FLIGHT) column = add_rows<ALIGNED>(column, p, job, window, y, x);
        sum = sum + column;
    }
    return sum;
}

// Returns output `i`: its sum, after the mean and the later steps.
INLINE Target finish(const Bins& p, Work sum, int64 i) {
    if (!p.mean && !p.later_count) return convert<Target>(sum);
    decltype(as_real(sum)) value[1] = {as_real(sum)};
    if (p.mean) value[0] = divided(value[0], p.down * p.across);
#pragma unroll 1
    for (int s = 0; s < int(p.later_count); ++s)
        apply(p.later[s], value, p.later[s].per_pixel ? i : 0, [](int) { return 0; });
    return convert<Target>(value[0]);
}

// Writes one lane's share of a job's outputs.
INLINE bool bins(const Bins* params, const Job& job, int64 lane, int64 lanes) {
    const Bins& p = *params;
    for (int64 i = lane; i < job.count; i += lanes) {
        forget_loads();
        const Window window = window_of(p, i);
        const bool aligned = is_aligned(job.source, alignof(Source));
        job.target[i] = finish(p, aligned ? window_sum<true>(p, job, window) : window_sum<false>(p, job, window), i);
    }
    return true;
}

// Four blocks leave a thread 64 registers, three 80 and two 128.
KERNEL(Bins, bins, is_complex<Work> || is_complex<Target> ? 2 : sizeof(Work) > 4 || sizeof(Source) > 4 ? 3 : 4)
