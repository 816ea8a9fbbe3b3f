/* Asks glibc how much of its heap is free, which is the evidence for fragmentation.
 *
 * The answer walks every free chunk with the arena locked. So it is fetched only when the
 * recorder sees heap that no sample explains, and never for more than a sliver of the time. */
#include "hooks/next.h"

enum { REST_FACTOR = 200 };

/* struct mallinfo2, which came with glibc 2.33, and its older form with int fields. */
struct wide_counts {
    size_t arena, other[7], free_bytes, top_bytes;
};

struct narrow_counts {
    unsigned arena, other[7], free_bytes, top_bytes;
};

static struct wide_counts (*wide_mallinfo)(void);
static struct narrow_counts (*narrow_mallinfo)(void);
static uintptr_t allocator_start, allocator_end;

void free_heap_init(void) {
    const struct module *module = module_find((uintptr_t)NEXT(free));
    if (!module)
        return;
    if (module_symbol(module, "gnu_get_libc_version")) {
        wide_mallinfo = module_symbol(module, "mallinfo2");
        narrow_mallinfo = module_symbol(module, "mallinfo");
    } else {
        allocator_start = module->start;
        allocator_end = module->end;
        table->header.foreign_malloc = 1;
    }
}

bool malloc_holds(uintptr_t pc) {
    return pc >= allocator_start && pc < allocator_end;
}

void free_heap_measure(void) {
    struct header *header = &table->header;
    if (!LOAD(header->free_heap_wanted) || !narrow_mallinfo || self.in_signal_handler)
        return;
    uint64_t start = monotonic_ns();
    if (start < LOAD(table->state.free_heap_due_ns) ||
        !__atomic_exchange_n(&header->free_heap_wanted, 0, __ATOMIC_ACQ_REL))
        return;
    /* The old form wraps at 4 GiB, which can only make the evidence weaker. */
    header->free_heap_bytes =
        wide_mallinfo ? wide_mallinfo().free_bytes : narrow_mallinfo().free_bytes;
    PUBLISH(header->free_heap_readings, header->free_heap_readings + 1);
    uint64_t end = monotonic_ns();
    STORE(table->state.free_heap_due_ns, end + (end - start) * REST_FACTOR);
}
