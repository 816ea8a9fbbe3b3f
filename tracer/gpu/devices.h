/* Accounting for GPU memory, for each CUDA device. The hooks in cudart.c and pytorch.c call these
 * functions, which enter the tracer and take the table's lock themselves when they need to. An
 * `index` is a device's CUDA ordinal in this process. */
#ifndef MEMWHY_DEVICES_H
#define MEMWHY_DEVICES_H

#include "hooks/lookup.h"

/* Who asked for a block: a framework's allocator, or any other caller of the CUDA runtime. */
enum device_use { USE_DIRECT, USE_TENSOR };

#pragma GCC visibility push(hidden)

/* Return the record of device `index`. Its first use creates the table, and calls the loader.
 * Returns NULL if the index is out of range or the process cannot be traced. */
struct device *device_get_or_open(int index);

/* Charge a new block of `size` bytes at `address` to this thread's GPU countdown, and sample it if
 * that ends. device_get_or_open(index) must have succeeded. */
void device_note_allocation(int index, enum device_use use, const void *address, size_t size);

/* Remove the sample of the block at `address`, if it has one. */
void device_note_free(const void *address);

/* Record that `used_bytes` are now in use on `device`, and update its range and its peak. Call it
 * after each allocation and free. */
void device_note_usage(struct device *device, uint64_t used_bytes);

/* Record that a request for `size` bytes failed, with its stack and what each site then held. */
void device_note_refusal(int index, enum device_use use, size_t size);

/* Note that the calling thread is about to wait while other threads allocate for it, so that their
 * tensors are charged to its Python stack. They work inside `worker_function`, an exported function
 * of the library that contains the address `in_library`. */
void devices_note_delegation(const void *in_library, const char *worker_function);

#pragma GCC visibility pop

#endif
