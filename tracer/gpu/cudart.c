/* Hooks on the allocating calls of a shared CUDA runtime (libcudart), for device memory and pinned
 * host memory.
 *
 * Each hook is exported only under a release's own symbol version (see versions.map), and never as
 * the default version. So only a library that was linked to that runtime binds to it. A program
 * that probes for CUDA with dlsym or a weak symbol does not find it. */
#include "gpu/devices.h"

/* Values of cudaError_t. */
enum { CUDA_SUCCESS, CUDA_OUT_OF_MEMORY = 2, CUDA_NOT_INITIALIZED };

enum cuda_call {
    GET_DEVICE,
    MALLOC,
    MALLOC_ASYNC,
    FREE,
    FREE_ASYNC,
    HOST_ALLOC,
    MALLOC_HOST,
    FREE_HOST
};

/* Indexed by enum cuda_call. */
static const char CALL_NAMES[][16] = {
    "cudaGetDevice", "cudaMalloc",    "cudaMallocAsync", "cudaFree",
    "cudaFreeAsync", "cudaHostAlloc", "cudaMallocHost",  "cudaFreeHost",
};

/* Every call takes at most three word-sized arguments, and passing extra ones is harmless. */
typedef int cuda_function(void *, size_t, uintptr_t);

/* Return the real `call` in the runtime with this symbol `version`, and whether `caller` is in
 * PyTorch's allocator. */
static struct lookup_result find_cuda_function(enum cuda_call call, const char *version,
                                               uintptr_t caller) {
    return lookup_cached(
        &(struct lookup_target){CALL_NAMES[call], version, "cudart", "libc10_cuda"}, caller);
}

/* Return the index of the calling thread's current device, or -1. */
static int current_device(const char *version, uintptr_t caller) {
    cuda_function *get_device = find_cuda_function(GET_DEVICE, version, caller).function;
    int index;
    return get_device && get_device(&index, 0, 0) == CUDA_SUCCESS ? index : -1;
}

/* Use the weight of the samples as the usage of `device`, unless an allocator gives exact
 * totals. */
static void note_estimated_usage(struct device *device) {
    if (!LOAD(device->has_totals))
        device_note_usage(device, LOAD(device->sampled_bytes));
}

/* Record the outcome of a request for `size` bytes on device `index`. `error` is the call's result,
 * and `address` its output parameter. */
static void note_device_request(int index, enum device_use use, int error, void **address,
                                size_t size) {
    struct device *device = device_get_or_open(index);
    if (device && error == CUDA_OUT_OF_MEMORY)
        device_note_refusal(index, use, size);
    if (device && error == CUDA_SUCCESS && *address) {
        device_note_allocation(index, use, *address, size);
        note_estimated_usage(device);
    }
}

/* Remove the sample at `address`, if any. Its device is not known, so all are updated. */
static void note_device_free(void *address) {
    if (!maybe_sampled(address))
        return;
    device_note_free(address);
    for (uint64_t mask = LOAD(table->header.device_mask); mask; mask &= mask - 1)
        note_estimated_usage(&table->state.devices[__builtin_ctzll(mask)]);
}

/* Count `size` bytes of pinned host memory at `address`. The driver carves it from shared mappings
 * of its own, which may have samples already, so those are removed first. */
static void note_pinned(void *address, size_t size) {
    samples_remove_range(address, size);
    double chance =
        countdown_ends(&self.countdown, size) ? sampler_restart(&self.countdown, size) : 0;
    if (chance && tracer_enter(true)) {
        samples_add(SITE_SHARED, address, size, chance);
        tracer_leave();
    }
}

/* The body of every hook: make the real `call` for `caller`, record its effect, and return its
 * result. `first` is the output parameter of an allocation, or the address to free. */
static int forward_call(enum cuda_call call, const char *version, uintptr_t caller, void *first,
                        size_t size, uintptr_t third) {
    struct lookup_result real = find_cuda_function(call, version, caller);
    if (!real.function)
        return CUDA_NOT_INITIALIZED;
    if (self.is_in_cudart) /* a nested call by the runtime itself, which must not count twice */
        return ((cuda_function *)real.function)(first, size, third);
    if (call == FREE || call == FREE_ASYNC)
        note_device_free(first);
    else if (call == FREE_HOST)
        samples_remove_mapping(first);
    self.is_in_cudart = true;
    int error = ((cuda_function *)real.function)(first, size, third);
    self.is_in_cudart = false;
    if (!traced_pid)
        return error;
    /* PyTorch's own cudaMalloc is skipped. It refills PyTorch's cache, for whichever line happens
     * to find that empty, and pytorch.c counts the tensors instead. */
    if (call == MALLOC_ASYNC || (call == MALLOC && !real.is_from_caller_library))
        note_device_request(current_device(version, caller),
                            real.is_from_caller_library ? USE_TENSOR : USE_DIRECT, error, first,
                            size);
    else if ((call == HOST_ALLOC || call == MALLOC_HOST) && error == CUDA_SUCCESS)
        note_pinned(*(void **)first, size);
    return error;
}

/* Define the hook for `name`, and export it as name@version. `tag` makes its C name unique. */
#define HOOK(name, call, tag, version)                                                             \
    EXPORT __attribute__((used)) int cudart_##tag##_##name(void *first, size_t size,               \
                                                           uintptr_t third) {                      \
        return forward_call(call, version, CALLER, first, size, third);                            \
    }                                                                                              \
    __asm__(".symver cudart_" #tag "_" #name "," #name "@" version);

#define HOOKS(tag, version)                                                                        \
    HOOK(cudaMalloc, MALLOC, tag, version)                                                         \
    HOOK(cudaMallocAsync, MALLOC_ASYNC, tag, version)                                              \
    HOOK(cudaFree, FREE, tag, version)                                                             \
    HOOK(cudaFreeAsync, FREE_ASYNC, tag, version)                                                  \
    HOOK(cudaHostAlloc, HOST_ALLOC, tag, version)                                                  \
    HOOK(cudaMallocHost, MALLOC_HOST, tag, version)                                                \
    HOOK(cudaFreeHost, FREE_HOST, tag, version)

HOOKS(11, "libcudart.so.11.0")
HOOKS(12, "libcudart.so.12")
HOOKS(13, "libcudart.so.13")
