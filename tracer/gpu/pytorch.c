/* Hooks that see each CUDA tensor. PyTorch's caching allocator reports every allocation, free and
 * failure to its profiler, whether or not one is running, and these hooks intercept those calls.
 *
 * Each hook has the mangled name of one known signature. A release with another signature calls no
 * hook, and memwhy's report says that it has a blind spot there. */
#include "gpu/devices.h"

/* c10::Device is passed in one register. */
struct c10_device {
    int8_t type, index;
};

enum { DEVICE_TYPE_CUDA = 1 };

/* A std::vector, which is returned through a hidden pointer as any struct of this size is. */
struct vector {
    void *begin, *end, *capacity_end;
};

/* The mangled names of torch::autograd::Engine::execute and Engine::thread_main. */
#define ENGINE "_ZN5torch8autograd6Engine"
#define EXECUTE ENGINE "7executeERKSt6vectorINS0_4EdgeESaIS3_EERKS2_IN2at6TensorESaIS9_EEbbbS7_"
#define THREAD_MAIN ENGINE "11thread_mainERKSt10shared_ptrINS0_9GraphTaskEE"

typedef void usage_function(void *, int64_t, size_t, size_t, struct c10_device);
typedef void refusal_function(int64_t, size_t, size_t, struct c10_device);
typedef struct vector execute_function(void *, void *, void *, bool, bool, bool, void *);

/* Return the record for `device_id` with the allocator's `reserved_bytes` stored in it, or NULL if
 * it is not a CUDA device or cannot be traced. */
static struct device *device_with_totals(struct c10_device device_id, size_t reserved_bytes) {
    struct device *device =
        device_id.type == DEVICE_TYPE_CUDA ? device_get_or_open(device_id.index) : NULL;
    if (device) {
        STORE(device->reserved_bytes, reserved_bytes);
        STORE(device->has_totals, 1);
    }
    return device;
}

/* Record a tensor's allocation at `address`, or its free if `change_bytes` is negative, and call
 * `real` unless it is NULL. The other sizes are the device's totals. The allocator's lock is
 * held. */
static inline void note_usage(usage_function *real, void *address, int64_t change_bytes,
                              size_t used_bytes, size_t reserved_bytes,
                              struct c10_device device_id) {
    struct device *device = device_with_totals(device_id, reserved_bytes);
    if (device) {
        if (change_bytes > 0)
            device_note_allocation(device_id.index, USE_TENSOR, address, (size_t)change_bytes);
        else
            device_note_free(address);
        device_note_usage(device, used_bytes);
    }
    if (real)
        real(address, change_bytes, used_bytes, reserved_bytes, device_id);
}

/* Record that a tensor of `size` bytes did not fit, and call `real` unless it is NULL. */
static void note_refusal(refusal_function *real, int64_t size, size_t used_bytes,
                         size_t reserved_bytes, struct c10_device device_id) {
    struct device *device = device_with_totals(device_id, reserved_bytes);
    if (device) {
        device_note_usage(device, used_bytes);
        device_note_refusal(device_id.index, USE_TENSOR, (size_t)size);
    }
    if (real)
        real(size, used_bytes, reserved_bytes, device_id);
}

/* The mangled names of c10::reportMemoryUsageToProfiler and reportOutOfMemoryToProfiler, up to the
 * types of their two totals. */
#define USAGE "_ZN3c1027reportMemoryUsageToProfilerEPvl"
#define REFUSAL "_ZN3c1027reportOutOfMemoryToProfilerEl"

/* Define both hooks. `totals` is the mangling of those two types, and `suffix` names the pair. */
#define HOOKS(suffix, totals)                                                                      \
    EXPORT usage_function usage_##suffix __asm__(USAGE totals "NS_6DeviceE");                      \
    void usage_##suffix(void *address, int64_t change, size_t used, size_t reserved,               \
                        struct c10_device device_id) {                                             \
        const struct lookup_target target = {USAGE totals "NS_6DeviceE", NULL, "c10", NULL};       \
        note_usage(lookup_cached(&target, CALLER).function, address, change, used, reserved,       \
                   device_id);                                                                     \
    }                                                                                              \
    EXPORT refusal_function refusal_##suffix __asm__(REFUSAL totals "NS_6DeviceE");                \
    void refusal_##suffix(int64_t size, size_t used, size_t reserved,                              \
                          struct c10_device device_id) {                                           \
        const struct lookup_target target = {REFUSAL totals "NS_6DeviceE", NULL, "c10", NULL};     \
        note_refusal(lookup_cached(&target, CALLER).function, size, used, reserved, device_id);    \
    }

/* The totals were signed in older releases. */
HOOKS(with_unsigned_totals, "mm")
HOOKS(with_signed_totals, "ll")

/* backward() waits here while a thread for each device, with no Python frames, does its work. */
EXPORT execute_function engine_execute __asm__(EXECUTE);
struct vector engine_execute(void *engine, void *roots, void *inputs, bool keep_graph,
                             bool create_graph, bool accumulate, void *outputs) {
    const struct lookup_target target = {EXECUTE, NULL, "torch", NULL};
    execute_function *real = lookup_cached(&target, CALLER).function;
    devices_note_delegation(real, THREAD_MAIN);
    return real(engine, roots, inputs, keep_graph, create_graph, accumulate, outputs);
}
