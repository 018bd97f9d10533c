// What g++ needs to build a kernel file, and to run its grid one thread after another.
#include <math.h>
#include <string.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)

struct Dimension { unsigned x; };
static thread_local Dimension blockIdx, threadIdx, blockDim, gridDim;

// One thread runs at a time, so plain operations are atomic.
template <class T> static T atomicExch(T* at, T value) { const T old = *at; *at = value; return old; }
template <class T> static T atomicAdd(T* at, T value) { return atomicExch(at, T(*at + value)); }
template <class T> static T atomicMin(T* at, T value) { return atomicExch(at, value < *at ? value : *at); }

#include KERNEL_FILE

static inline void run_with(void (*kernel)(Search, int64, int64), const uint64* a) {
    const uint64* rest = a + sizeof(Search) / sizeof(uint64);
    kernel(*(const Search*)a, int64(rest[0]), int64(rest[1]));
}

template <class Params>
static void run_with(void (*kernel)(const Params*, const Job*, int64, int64, int64*), const uint64* a) {
    kernel((const Params*)a[0], (const Job*)a[1], int64(a[2]), int64(a[3]), (int64*)a[4]);
}

// Runs the blocks `first` to `stop` of a grid, backwards: threads may not count on any order.
extern "C" void launch(unsigned blocks, unsigned threads, const uint64* arguments, unsigned first, unsigned stop) {
    gridDim.x = blocks;
    blockDim.x = threads;
    for (unsigned block = stop; block-- > first;) {
        blockIdx.x = block;
        for (unsigned thread = threads; thread-- > 0;) {
            threadIdx.x = thread;
            run_with(run, arguments);
        }
    }
}
