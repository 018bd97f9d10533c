// Gather a box from an array on the device: `BoxCopy` in ops/stages.py.
//
// A job's `source` is the box's first row, and its `index_map` is a Pattern, which says where the
// others are. `target` gets the box's `count` elements in C order, bit for bit.
//
// A job's lanes take turns along it, so that neighbouring threads touch neighbouring memory.
#include "common.cuh"

// Returns the bytes from a box's first row to another.
INLINE int64 row_offset(const Pattern* pattern, int axis_count, int64 row) {
    const PatternAxis* axes = reinterpret_cast<const PatternAxis*>(pattern + 1);
    int64 offset = 0;
#pragma unroll 1
    for (int at = axis_count - 1; at >= 0; --at) {
        const int64 count = axes[at].count, table = axes[at].table;
        const int64 earlier = row / count, index = row - earlier * count;
        if (table) offset += reinterpret_cast<const int64*>(reinterpret_cast<const uint8*>(pattern) + table)[index];
        else offset += index * axes[at].step;
        row = earlier;
    }
    return offset;
}

// Does one lane's share of a job.
INLINE bool box_copy(const int64*, const Job job, int64 lane, int64 lanes) {
    const Pattern* pattern = reinterpret_cast<const Pattern*>(job.index_map);
    const int axis_count = int(pattern->axis_count);
    const int64 width = pattern->row_bytes / int64(sizeof(Source));
    const bool aligned = is_aligned(job.source, alignof(Source));
    for (int64 i = lane; i < job.count; i += lanes) {
        const int64 row = i / width;
        job.target[i] = load(job.source + row_offset(pattern, axis_count, row), i - row * width, aligned);
    }
    return true;
}

KERNEL(int64, box_copy, 4)
