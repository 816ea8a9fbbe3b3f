/* Samples device memory by bytes, and keeps each device's totals, its peak and its last refusal.
 *
 * A training step allocates gigabytes, so these samples have an interval of their own. Unified
 * addressing keeps device addresses apart from the host's, so they share the live set. */
#include "gpu/devices.h"

#include <elf.h>

enum {
    FINE_INTERVAL_BYTES = 32 << 10,
    /* A sample with only a Python stack takes one or two microseconds. */
    TARGET_SAMPLES_PER_S = 2000,
    TARGET_LIVE_SAMPLES = 4096,
    TUNE_AFTER_SAMPLES = 256,
    TUNE_AFTER_NS = 200 * 1000 * 1000,
};

static uint64_t interval_bytes(void) {
    uint64_t bytes = LOAD(table->state.device_sampling.interval_bytes);
    return bytes ? bytes : FINE_INTERVAL_BYTES;
}

/* The table must be locked. */
static void tune(const struct device *device) {
    struct device_sampling *sampling = &table->state.device_sampling;
    uint64_t now = monotonic_ns(), elapsed_ns = now - sampling->tuned_ns;
    if (++sampling->samples < TUNE_AFTER_SAMPLES && elapsed_ns < TUNE_AFTER_NS)
        return;
    double rate = (double)sampling->samples * 1e9 / (double)(elapsed_ns + 1);
    uint64_t bytes = (uint64_t)((double)interval_bytes() * rate / TARGET_SAMPLES_PER_S);
    uint64_t uncrowded_bytes = device->sampled_bytes / TARGET_LIVE_SAMPLES;
    bytes = bytes > uncrowded_bytes ? bytes : uncrowded_bytes;
    STORE(sampling->interval_bytes, bytes > FINE_INTERVAL_BYTES ? bytes : FINE_INTERVAL_BYTES);
    sampling->tuned_ns = now;
    sampling->samples = 0;
}

/* CUDA numbers its devices in another order than NVML does. These calls open no context. */
static void identify(struct device *device, int index) {
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (driver) {
        int (*get_device)(int *, int) = dlsym(driver, "cuDeviceGet");
        int (*get_uuid)(void *, int) = dlsym(driver, "cuDeviceGetUuid_v2");
        get_uuid = get_uuid ? get_uuid : dlsym(driver, "cuDeviceGetUuid");
        int handle;
        if (get_device && get_uuid && !get_device(&handle, index))
            get_uuid(device->uuid, handle);
        NEXT(dlclose)(driver);
    }
    dlerror();
}

static COLD struct device *open_device(int index) {
    if (!tracer_enter(true))
        return NULL;
    tracer_leave();
    struct device *device = &table->state.devices[index];
    if (!__atomic_exchange_n(&device->is_open, 1, __ATOMIC_RELAXED)) {
        identify(device, index);
        __atomic_fetch_or(&table->header.device_mask, 1ULL << index, __ATOMIC_RELEASE);
    }
    return device;
}

struct device *device_at(int index) {
    if (index < 0 || index >= MAX_DEVICES)
        return NULL;
    struct table *own = LOAD(table);
    return own && LOAD(own->state.devices[index].is_open) ? &own->state.devices[index]
                                                          : open_device(index);
}

static enum site_kind kind_for(int index, enum device_use use) {
    return SITE_FIRST_DEVICE + DEVICE_USES * index + use;
}

/* As site_lock_current. Beneath a Python line, a tensor's native frames would cost the most and
 * say the least. A thread that works for a waiting one is charged to that one's line. */
static uint16_t site_lock(int index, enum device_use use) {
    enum site_kind kind = kind_for(index, use);
    if (use == USE_DIRECT)
        return site_lock_current(kind);
    uint64_t python_hash = python_stack_hash(0);
    if (python_hash)
        return site_lock_python(kind, python_hash);
    const struct device_sampling *sampling = &table->state.device_sampling;
    const struct device *device = &table->state.devices[index];
    if (LOAD(device->waiting_site) && stack_passes(sampling->worker_start, sampling->worker_end))
        return table_lock() ? (uint16_t)device->waiting_site : 0;
    return site_lock_current(kind);
}

static COLD void sample(int index, enum device_use use, const void *address, size_t size) {
    struct countdown *countdown = &self.device_countdown;
    uint64_t drawn_with_bytes = countdown->interval_bytes;
    countdown->interval_bytes = interval_bytes();
    countdown->left_bytes = sampler_distance(countdown->interval_bytes);
    if (!drawn_with_bytes) { /* this thread's first request had no distance to go by */
        if (countdown_ends(countdown, size))
            sample(index, use, address, size);
        return;
    }
    if (!tracer_enter(false))
        return;
    uint16_t site = site_lock(index, use);
    if (site) {
        double chance = sampler_chance(size + CHARGE_BYTES, drawn_with_bytes);
        samples_add_on_device(site, address, size, chance);
        tune(&table->state.devices[index]);
        table_unlock();
    }
    tracer_leave();
}

void device_note_allocation(int index, enum device_use use, const void *address, size_t size) {
    if (unlikely(countdown_ends(&self.device_countdown, size)))
        sample(index, use, address, size);
}

void device_note_free(const void *address) {
    if (unlikely(maybe_sampled(address)))
        samples_remove_block(address);
}

void device_note_level(struct device *device, uint64_t used_bytes) {
    STORE(device->used_bytes, used_bytes);
    if (used_bytes < LOAD(device->least_bytes))
        STORE(device->least_bytes, used_bytes);
    if (used_bytes > LOAD(device->most_bytes))
        STORE(device->most_bytes, used_bytes);
    if (used_bytes > LOAD(device->peak_bytes)) { /* see table/peak.c for the epochs */
        STORE(device->peak_bytes, used_bytes);
        PUBLISH(device->peak_epoch, LOAD(device->peak_epoch) + 1);
    }
}

/* A site that counts a block is not recycled. The table must be locked. */
static void pin(uint64_t *pinned, uint16_t site) {
    table->sites[site].blocks++;
    if (*pinned)
        table->sites[*pinned].blocks--;
    STORE(*pinned, site);
}

void device_note_refusal(int index, enum device_use use, size_t size) {
    struct device *device = device_at(index);
    if (!device || !tracer_enter(false))
        return;
    uint16_t site = site_lock(index, use);
    if (site) {
        sites_save_at_refusal(device);
        pin(&device->refusal.site, site);
        device->refusal.time_ns = monotonic_ns();
        device->refusal.size_bytes = size;
        device->refusal.used_bytes = device->used_bytes;
        device->refusal.reserved_bytes = device->reserved_bytes;
        PUBLISH(device->refusal.count, device->refusal.count + 1);
        table_unlock();
    }
    tracer_leave();
}

static void find_worker(const void *in_library, const char *function) {
    struct device_sampling *sampling = &table->state.device_sampling;
    if (LOAD(sampling->worker_end) || !table_lock())
        return;
    const struct module *module = module_find((uintptr_t)in_library);
    const Elf64_Sym *symbol = module ? module_symbol_entry(module, function) : NULL;
    sampling->worker_start = symbol ? module->bias + symbol->st_value : 1;
    PUBLISH(sampling->worker_end, symbol ? sampling->worker_start + symbol->st_size : 1);
    table_unlock();
}

void devices_note_delegation(const void *in_library, const char *worker_function) {
    uint64_t mask = table ? LOAD(table->header.device_mask) : 0;
    if (!mask || !tracer_enter(false))
        return;
    find_worker(in_library, worker_function);
    uint64_t python_hash = python_stack_hash(0);
    for (; python_hash && mask; mask &= mask - 1) {
        int index = __builtin_ctzll(mask);
        uint16_t site = site_lock_python(kind_for(index, USE_TENSOR), python_hash);
        if (site) {
            pin(&table->state.devices[index].waiting_site, site);
            table_unlock();
        }
    }
    tracer_leave();
}
