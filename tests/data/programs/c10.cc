// Stands in for PyTorch's two libraries, with the declarations in its c10/core/Allocator.h: built
// with -DCORE as libc10.so, and as libc10_cuda.so above it. No memory is behind the addresses.
#include <cstddef>
#include <cstdint>

#ifndef TOTAL
#define TOTAL size_t
#endif

namespace c10 {
struct Device {
    int8_t type, index;
};
void reportMemoryUsageToProfiler(void *, int64_t, TOTAL, TOTAL, Device);
void reportOutOfMemoryToProfiler(int64_t, TOTAL, TOTAL, Device);
} // namespace c10

#ifdef CORE
static int64_t reported_bytes, refusals;

void c10::reportMemoryUsageToProfiler(void *, int64_t bytes, TOTAL, TOTAL, Device) {
    reported_bytes += bytes;
}
void c10::reportOutOfMemoryToProfiler(int64_t, TOTAL, TOTAL, Device) { refusals++; }

extern "C" int64_t profiled_bytes() { return reported_bytes; }
extern "C" int64_t profiled_refusals() { return refusals; }
#else
static int64_t used[2], reserved[2], next_address = 0x7000ll << 32;

extern "C" int64_t allocate(int64_t bytes, int device) {
    used[device] += bytes, next_address += bytes;
    reserved[device] = used[device] > reserved[device] ? used[device] : reserved[device];
    c10::reportMemoryUsageToProfiler((void *)next_address, bytes, used[device], reserved[device],
                                     {1, (int8_t)device});
    return next_address;
}

extern "C" void release(int64_t address, int64_t bytes, int device) {
    used[device] -= bytes;
    c10::reportMemoryUsageToProfiler((void *)address, -bytes, used[device], reserved[device],
                                     {1, (int8_t)device});
}

extern "C" void refuse(int64_t bytes) {
    c10::reportOutOfMemoryToProfiler(bytes, used[0], reserved[0], {1, 0});
}
#endif
