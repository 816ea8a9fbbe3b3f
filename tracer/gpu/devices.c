/* Samples GPU memory by bytes, and keeps each device's totals, its peak and its last failed
 * allocation. devices.h has the contracts.
 *
 * A training step allocates gigabytes, so these samples have an interval of their own. CUDA's
 * unified addressing keeps device addresses apart from the host's, so both share one set of
 * samples. */
#include "gpu/devices.h"

#include <elf.h>

enum {
    /* The first and the smallest mean distance between samples. */
    FINE_INTERVAL_BYTES = 32 << 10,
    /* A sample with only a Python stack takes one or two microseconds. */
    TARGET_SAMPLES_PER_S = 2000,
    /* The interval grows with a device's usage, so that about this many samples stay alive at
     * most. */
    TARGET_LIVE_SAMPLES = 4096,
    /* The interval is tuned again after this many samples or this long, whichever comes first. */
    TUNE_AFTER_SAMPLES = 256,
    TUNE_AFTER_NS = 200 * 1000 * 1000,
};

static uint64_t interval_bytes(void) {
    uint64_t bytes = LOAD(table->state.device_sampling.interval_bytes);
    return bytes ? bytes : FINE_INTERVAL_BYTES;
}

/* Count a sample on `device`, and adapt the interval to the two targets above. Needs the lock. */
static void tune_interval(const struct device *device) {
    struct device_sampling *sampling = &table->state.device_sampling;
    uint64_t now_ns = monotonic_ns(), elapsed_ns = now_ns - sampling->tuned_ns;
    if (++sampling->samples < TUNE_AFTER_SAMPLES && elapsed_ns < TUNE_AFTER_NS)
        return;
    double samples_per_s = (double)sampling->samples * 1e9 / (double)(elapsed_ns + 1);
    uint64_t bytes = (uint64_t)((double)interval_bytes() * samples_per_s / TARGET_SAMPLES_PER_S);
    uint64_t uncrowded_bytes = device->sampled_bytes / TARGET_LIVE_SAMPLES;
    bytes = bytes > uncrowded_bytes ? bytes : uncrowded_bytes;
    STORE(sampling->interval_bytes, bytes > FINE_INTERVAL_BYTES ? bytes : FINE_INTERVAL_BYTES);
    sampling->tuned_ns = now_ns;
    sampling->samples = 0;
}

/* Fill in the UUID of `device` if the driver is loaded. The recorder needs it because CUDA and NVML
 * number devices in different orders. These calls create no CUDA context. */
static void read_device_uuid(struct device *device, int index) {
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

/* The slow path of device_get_or_open: create the table, and announce the device to the
 * recorder. */
static COLD struct device *open_device(int index) {
    if (!tracer_enter(true))
        return NULL;
    tracer_leave();
    struct device *device = &table->state.devices[index];
    if (!__atomic_exchange_n(&device->is_open, 1, __ATOMIC_RELAXED)) {
        read_device_uuid(device, index);
        __atomic_fetch_or(&table->header.device_mask, 1ULL << index, __ATOMIC_RELEASE);
    }
    return device;
}

struct device *device_get_or_open(int index) {
    if (index < 0 || index >= MAX_DEVICES)
        return NULL;
    struct table *own = LOAD(table);
    return own && LOAD(own->state.devices[index].is_open) ? &own->state.devices[index]
                                                          : open_device(index);
}

static enum site_kind device_site_kind(int index, enum device_use use) {
    return SITE_FIRST_DEVICE + DEVICE_USES * index + use;
}

/* Return the site to charge for a request on device `index`, with the table locked, or 0 without
 * the lock.
 *
 * A tensor gets only its Python frames if it has any, since the native frames beneath them would
 * cost the most and say the least. A worker thread's tensor is charged to the thread that waits for
 * it. */
static uint16_t lock_device_site(int index, enum device_use use) {
    enum site_kind kind = device_site_kind(index, use);
    if (use == USE_DIRECT)
        return site_lock_current(kind);
    uint64_t python_hash = python_stack_hash(0);
    if (python_hash)
        return site_lock_python(kind, python_hash);
    const struct device_sampling *sampling = &table->state.device_sampling;
    const struct device *device = &table->state.devices[index];
    if (LOAD(device->waiting_site) &&
        stack_has_frame_in(sampling->worker_start, sampling->worker_end))
        return table_lock() ? (uint16_t)device->waiting_site : 0;
    return site_lock_current(kind);
}

/* Handle a request that ended this thread's GPU countdown: restart that, and record a sample. */
static COLD void sample_device_block(int index, enum device_use use, const void *address,
                                     size_t size) {
    struct countdown *countdown = &self.device_countdown;
    uint64_t drawn_with_bytes = countdown->interval_bytes;
    countdown->interval_bytes = interval_bytes();
    countdown->left_bytes = sampler_distance(countdown->interval_bytes);
    if (!drawn_with_bytes) { /* no distance had been drawn before this thread's first request */
        if (countdown_ends(countdown, size))
            sample_device_block(index, use, address, size);
        return;
    }
    if (!tracer_enter(false))
        return;
    uint16_t site = lock_device_site(index, use);
    if (site) {
        double chance = sampler_chance(size + CHARGE_BYTES, drawn_with_bytes);
        samples_add_on_device(site, address, size, chance);
        tune_interval(&table->state.devices[index]);
        table_unlock();
    }
    tracer_leave();
}

void device_note_allocation(int index, enum device_use use, const void *address, size_t size) {
    if (unlikely(countdown_ends(&self.device_countdown, size)))
        sample_device_block(index, use, address, size);
}

void device_note_free(const void *address) {
    if (unlikely(maybe_sampled(address)))
        samples_remove_block(address);
}

void device_note_usage(struct device *device, uint64_t used_bytes) {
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

/* Make `*pinned` refer to `site`, and release the site that it referred to. The reference counts as
 * a block, which keeps the site from being recycled. Needs the lock. */
static void pin_site(uint64_t *pinned, uint16_t site) {
    table->sites[site].blocks++;
    if (*pinned)
        table->sites[*pinned].blocks--;
    STORE(*pinned, site);
}

void device_note_refusal(int index, enum device_use use, size_t size) {
    struct device *device = device_get_or_open(index);
    if (!device || !tracer_enter(false))
        return;
    uint16_t site = lock_device_site(index, use);
    if (site) {
        sites_save_at_refusal(device);
        pin_site(&device->refusal.site, site);
        device->refusal.time_ns = monotonic_ns();
        device->refusal.size_bytes = size;
        device->refusal.used_bytes = device->used_bytes;
        device->refusal.reserved_bytes = device->reserved_bytes;
        PUBLISH(device->refusal.count, device->refusal.count + 1);
        table_unlock();
    }
    tracer_leave();
}

/* Store the address range of `function`, from the library that contains `in_library`. This is tried
 * once: on failure the range is empty, but not zero. */
static void locate_worker_function(const void *in_library, const char *function) {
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
    locate_worker_function(in_library, worker_function);
    uint64_t python_hash = python_stack_hash(0);
    for (; python_hash && mask; mask &= mask - 1) {
        int index = __builtin_ctzll(mask);
        uint16_t site = site_lock_python(device_site_kind(index, USE_TENSOR), python_hash);
        if (site) {
            pin_site(&table->state.devices[index].waiting_site, site);
            table_unlock();
        }
    }
    tracer_leave();
}
