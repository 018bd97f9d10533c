// Translate or count atom types: `Types` in stages.py.
#include "common.cuh"

constexpr int32 VIRTUAL = -1, BAD = -2;

// A stored value is checked before it is used as an index.
INLINE int32 translate(const Job& job, int64 atom) {
    const double value = convert<double>(load(job.source, atom, is_aligned(job.source, alignof(Source))));
    if (!(value >= -1 && value < job.index_map[0] && value == double(int32(value)))) return BAD;
    return value < 0 ? VIRTUAL : job.index_map[1 + int32(value)];
}

INLINE bool types(const Types* params, const Job job, int64 lane, int64 lanes) {
    bool good = true;
    for (int64 i = lane; i < job.count; i += lanes) {
        int32 result = 0;
        if (!params->tally) {
            result = translate(job, i);
            good &= result != BAD;
        } else {
            for (int64 atom = 0; atom < job.aux; ++atom) {
                const int32 type = translate(job, atom);
                good &= type != BAD;
                result += i < 2 || type == i - 2;
            }
        }
        job.target[i] = result;
    }
    return good;
}

KERNEL(Types, types, 3)
