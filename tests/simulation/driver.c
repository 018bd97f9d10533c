// A libcuda.so.1 with just enough for kvikio to read. Memory from `stand_in_allocate` cannot be
// touched by the host, and a copy lands only when its stream is synchronised.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef struct Copy { void *to; const void *from; size_t size; struct Copy *next; } Copy;
typedef struct { Copy *first; } Stream;

static char *device, *shadow;
static size_t device_size;
static __thread int depth;
static int context;
long default_stream_waits;

void *stand_in_allocate(size_t size) {
    device_size = size;
    shadow = mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return device = mmap(0, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static int is_ours(const char *p) { return p >= device && p < device + device_size; }

// Where the bytes of a device address are. Other addresses belong to the simulated GPU.
void *stand_in_bytes(char *p) { return is_ours(p) ? shadow + (p - device) : p; }

enum { CONTEXT = 1, MEMORY_TYPE = 2, DEVICE_POINTER = 3, ORDINAL = 9, ON_DEVICE = 2, NO_CONTEXT = 201 };

int cuPointerGetAttribute(void *out, int which, void *p) {
    if (which == CONTEXT) *(void **)out = &context;
    else if (which == DEVICE_POINTER) *(void **)out = p;
    else if (which == MEMORY_TYPE || which == ORDINAL) *(int *)out = which == ORDINAL ? 0 : ON_DEVICE;
    else return 1;
    return 0;
}

int cuPointerGetAttributes(unsigned count, int *which, void **out, void *p) {
    int failed = 0;
    while (count--) failed |= cuPointerGetAttribute(out[count], which[count], p);
    return failed;
}

int cuMemGetAddressRange_v2(char **base, size_t *size, char *p) {
    *base = is_ours(p) ? device : p;
    *size = is_ours(p) ? device_size : SIZE_MAX / 4;
    return 0;
}

// From 12.8 kvikio wants batched copies.
int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
int cuCtxPushCurrent_v2(void *c) { ++depth; return 0; }
int cuCtxPopCurrent_v2(void **c) { --depth; if (c) *c = &context; return 0; }
int cuCtxGetCurrent(void **c) { *c = depth ? &context : 0; return 0; }
int cuMemHostAlloc(void **p, size_t size, unsigned flags) { return posix_memalign(p, 4096, size); }
int cuMemFreeHost(void *p) { free(p); return 0; }
int cuStreamCreate(Stream **s, unsigned flags) { *s = calloc(1, sizeof **s); return 0; }
int cuGetErrorName(int code, const char **text) { *text = "stand-in error"; return 0; }
int cuGetErrorString(int code, const char **text) { return cuGetErrorName(code, text); }

int cuMemcpyAsync(void *to, const void *from, size_t size, Stream *stream) {
    if (!depth) return NO_CONTEXT;
    Copy **end = &stream->first;
    while (*end) end = &(*end)->next;
    *end = malloc(sizeof(Copy));
    **end = (Copy){stand_in_bytes(to), from, size, 0};
    return 0;
}

int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t size, Stream *stream) {
    return cuMemcpyAsync(to, from, size, stream);
}

int cuStreamSynchronize(Stream *stream) {
    if (!stream) __sync_fetch_and_add(&default_stream_waits, 1);
    while (stream && stream->first) {
        Copy *copy = stream->first;
        memcpy(copy->to, copy->from, copy->size);
        stream->first = copy->next;
        free(copy);
    }
    return 0;
}

#define SUCCEEDS(name) int name(void) { return 0; }
#define UNUSED(name) int name(void) { return 801; }
SUCCEEDS(cuInit) SUCCEEDS(cuStreamDestroy_v2) SUCCEEDS(cuMemHostRegister_v2) SUCCEEDS(cuMemHostUnregister)
UNUSED(cuMemcpyDtoHAsync_v2) UNUSED(cuCtxCreate_v2) UNUSED(cuCtxCreate_v4) UNUSED(cuCtxDestroy_v2)
UNUSED(cuCtxGetDevice) UNUSED(cuDeviceGet) UNUSED(cuDeviceGetCount) UNUSED(cuDeviceGetAttribute)
UNUSED(cuDevicePrimaryCtxRetain) UNUSED(cuDevicePrimaryCtxRelease_v2) UNUSED(cuEventCreate)
UNUSED(cuEventDestroy_v2) UNUSED(cuEventRecord) UNUSED(cuEventQuery) UNUSED(cuEventSynchronize)
UNUSED(cuLaunchHostFunc)
