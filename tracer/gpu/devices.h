/* Device memory, which is sampled apart from the host's and counted for each CUDA device. */
#ifndef MEMWHY_DEVICES_H
#define MEMWHY_DEVICES_H

#include "hooks/lookup.h"

/* Who asked for a block: a framework's allocator, or any other caller of the CUDA runtime. */
enum device_use { USE_DIRECT, USE_TENSOR };

#pragma GCC visibility push(hidden)

/* NULL if the process is not traced, or the index is out of range. */
struct device *device_at(int index);
void device_note_allocation(int index, enum device_use use, const void *address, size_t size);
void device_note_free(const void *address);
/* Follows each allocation and free, with the bytes that are in use on the device now. */
void device_note_level(struct device *device, uint64_t used_bytes);
void device_note_refusal(int index, enum device_use use, size_t size);
/* The calling thread is about to wait while `worker_function`, on other threads, allocates for it.
 * That is an exported function of the library that has the address `in_library`. */
void devices_note_delegation(const void *in_library, const char *worker_function);

#pragma GCC visibility pop

#endif
