/* What the tracer's files share.
 *
 * This code runs inside malloc, in any thread of any program. So wherever a hook on an allocating
 * call can reach, it does not allocate, takes no lock of libc's or the loader's, does no work that
 * grows with the heap, and uses little stack. Start-up and the hooks on other libraries' calls
 * may use the loader. Everywhere, it keeps no descriptor, leaves errno as the job's own call did,
 * and makes system calls only as kernel.h says.
 *
 * All its variables fit in one page, as each further one would cost a short command 1% more.
 * Anything large belongs in the table. */
#ifndef MEMWHY_TRACER_H
#define MEMWHY_TRACER_H

#include "kernel.h"
#include "table/table.h"

#include <sys/types.h>

#define EXPORT __attribute__((visibility("default")))
#define NOINLINE __attribute__((noinline))
#define COLD __attribute__((noinline, cold)) /* so that the fast path takes no branch */
#define unlikely(x) __builtin_expect(!!(x), 0)
#define LOAD(x) __atomic_load_n(&(x), __ATOMIC_RELAXED)
#define STORE(x, value) __atomic_store_n(&(x), (value), __ATOMIC_RELAXED)
#define PUBLISH(x, value) __atomic_store_n(&(x), (value), __ATOMIC_RELEASE)
#define CALLER ((uintptr_t)__builtin_return_address(0))

#pragma GCC visibility push(hidden)

enum { PAGE_BYTES = 4096 }; /* the smallest page of any supported kernel */
enum { MAX_FOLDER_BYTES = 320, MAX_PATH_BYTES = MAX_FOLDER_BYTES + 64 };

/* The tracer's own code lies between these. */
extern const char __ehdr_start[] __attribute__((visibility("hidden")));
extern const char __etext[] __attribute__((visibility("hidden")));

static inline bool is_tracer_code(uintptr_t address) {
    return address >= (uintptr_t)__ehdr_start && address < (uintptr_t)__etext;
}

static inline uint64_t hash_mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9E3779B97F4A7C15ULL;
    return hash ^ (hash >> 32);
}

/* sampler.c: which allocations are sampled, and what each stands for. */
struct countdown {
    uint64_t left_bytes;
    uint64_t beyond_bytes;   /* the rest of a long distance, which is counted down in legs */
    uint64_t interval_bytes; /* the mean that the distance was drawn with; 0 before any draw */
};

enum { CHARGE_BYTES = 16 }; /* added to each request, so that tiny blocks are sampled too */

static inline bool countdown_ends(struct countdown *countdown, size_t size) {
    return __builtin_sub_overflow(countdown->left_bytes, size + CHARGE_BYTES,
                                  &countdown->left_bytes);
}

static inline uint64_t countdown_distance(const struct countdown *countdown) {
    return countdown->left_bytes + countdown->beyond_bytes;
}

void sampler_configure(void);
void sampler_init(void);
uint64_t sampler_random(void);
uint64_t sampler_first_interval(void);
/* The bytes until the next sample, drawn with this mean. */
uint64_t sampler_distance(uint64_t interval_bytes);
double sampler_chance(uint64_t size, uint64_t interval_bytes);
/* Restarts an ended countdown. Returns the chance that this request had, or 0 to pass it by. */
double sampler_restart(struct countdown *countdown, size_t size);
/* False while the process is too small and brief to be worth a table. */
bool sampler_is_wanted(size_t size, double chance);
void sampler_tune(uint64_t now_ns);

enum { RECENT_RULES = 32 };

struct thread {
    struct countdown countdown, device_countdown;
    uint64_t random;
    uintptr_t stack_low, stack_high; /* known to be readable */
    double object_chance;            /* set while a Python object is on its way to malloc */
    uint32_t object_bytes;
    uint8_t lock_depth, call_depth;
    bool busy, entered_with_calls, is_in_cudart;
    int saved_errno;
    size_t *exec_copy;                   /* see guards/exec.c */
    uint16_t recent_rules[RECENT_RULES]; /* where its last walk found them */
};

extern __thread struct thread self __attribute__((tls_model("initial-exec")));

/* hooks/process.c: start-up, and what the kernel says of the process. */
struct usage {
    uint64_t peak_bytes; /* this survives exec */
    uint64_t faults;     /* of the calling thread */
};

extern bool has_started, is_constructed;
extern struct usage usage_at_start;

/* Other libraries' constructors may need the tracer before its own has run. */
void tracer_start(void);
struct usage own_usage(void);
uint64_t own_limit(int resource);

/* status.c */
struct field {
    const char *key; /* with the newline before it */
    unsigned matched;
    uint64_t value; /* 0 if there is no such line */
};

bool status_read(struct field *fields, int count);

/* table.c: the way in, and the lock. */
extern struct table *table;
extern char table_folder[MAX_FOLDER_BYTES];
extern pid_t traced_pid; /* 0 if this process is not traced */

void table_leave_parent(void);
void table_note_arguments(int argc, char **argv);
/* Brackets all work on the table. False in a nested call, with no table of its own, or
 * under a seccomp filter. */
bool tracer_enter(bool create_table);
/* The same, but true under a filter too: a sample must never outlive its memory. */
bool tracer_enter_to_release(void);
void tracer_leave(void);
bool table_lock(void);
void table_unlock(void);
uint32_t table_string(const void *text, size_t bytes, unsigned char_bytes);
bool readable(uintptr_t address);
char *append_number(char *end, uint64_t number);
/* Also steps over the character that ends the number. */
uint64_t parse_number(char **text, unsigned base);

/* file.c: the table's file. But for its creation, the table must be locked. */
extern bool table_has_holes; /* another's mapping may lie inside its range */

struct table *table_create(bool *may_retry);
/* Backs an array's first `bytes` with pages. False if it is full or the disk is. */
bool table_reserve(enum array array, size_t bytes);
void table_unmap_holes(void);
void table_map_holes(void);

/* NULL for a site of host memory. */
static inline struct device *device_of(const struct site *site) {
    int place = site->kind - SITE_FIRST_DEVICE;
    return place < 0 ? NULL : &table->state.devices[place / DEVICE_USES];
}

/* samples.c: the live set. */
/* Neighbouring blocks get neighbouring bits, which keeps the filter's hot part in cache. */
static inline size_t filter_bit(uintptr_t address) {
    return ((address >> 4) ^ (address >> 23)) & (FILTER_BITS - 1);
}

static inline bool maybe_sampled(const void *block) {
    const struct table *own = LOAD(table);
    size_t bit = filter_bit((uintptr_t)block);
    return !unlikely(!own) && LOAD(own->state.filter[bit / 64]) >> (bit % 64) & 1;
}

/* `size` is what the block takes, and `chance` how likely it was to be sampled. */
void samples_add(enum site_kind kind, const void *address, size_t size, double chance);
/* The table must be locked. */
void samples_add_on_device(uint16_t site, const void *address, size_t size, double chance);
void samples_remove_block(const void *block);
/* Removes the sampled mapping that starts here, whatever its size. */
void samples_remove_mapping(const void *address);
/* Returns the kind of a sampled mapping that was in the range, or SITE_BLOCK if none was. */
enum site_kind samples_remove_range(const void *address, size_t size);
/* The range stays mapped, but its pages are given back. */
void samples_note_drop(const void *address, size_t size);

/* peak.c: resident bytes at the peak. The table must be locked. */
struct resident {
    uint64_t all_bytes, shared_bytes; /* files' pages count as shared; 0 if unknown */
};

struct resident peak_read_resident(void);
/* Comes before anything is released. */
void peak_look(size_t released_bytes);
/* Whether it held enough of the peak, on the host or on its device, to be kept when idle. */
bool peak_needs(const struct site *site);
/* Comes before a site's total changes. */
void peak_save(struct site *site);
void peak_note_release(const struct sample *span, uintptr_t start, uintptr_t end);
void peak_note_drop(const struct sample *span, size_t bytes);
void peak_note_exit(void);

/* sites.c: distinct stacks, and their totals. */
/* The site of the calling stack. Unless it returns 0, the table is left locked. */
uint16_t site_lock_current(enum site_kind kind);
/* The same, of the Python frames alone, given their python_stack_hash. */
uint16_t site_lock_python(enum site_kind kind, uint64_t python_hash);
/* Whether one of the calling thread's native frames is in this range of code. */
bool stack_passes(uintptr_t start, uintptr_t end);
void site_adjust(uint16_t index, int64_t bytes, int64_t blocks, bool span);
uint16_t site_count_current(enum site_kind kind);
/* Keeps the calling stack, and what every site holds now. */
void sites_note_refusal(void);
/* Keeps what each site on this device holds now, or with NULL each on the host. The table must be
 * locked. */
void sites_save_at_refusal(const struct device *device);
uint16_t frame_intern(enum frame_kind kind, uint32_t file, uint32_t name, uint64_t place);

/* modules.c: loaded ELF files. The table must be locked. */
const struct module *module_find(uintptr_t pc);
void *module_symbol(const struct module *module, const char *name);
void *module_symbol_entry(const struct module *module, const char *name);
void modules_note_unload(void);
bool mapping_is_private(uintptr_t address);

/* unwind.c: native stacks. */
struct cursor {
    uintptr_t pc, sp, fp;
    unsigned steps;
};

void unwind_begin(struct cursor *cursor);
bool unwind_step(struct cursor *cursor);

/* python/stack.c and python/objects.c. */
void python_consider(const struct module *module);
void python_note_unload(void);
bool python_holds(uintptr_t pc);
bool python_is_shut_down(void);
/* Looks for the start of Python's shutdown, if the caller of free is the interpreter. */
void python_note_free(uintptr_t caller);
/* Whether these bytes may be the characters of a str. False means that they surely are not. */
bool python_may_be_str(const char *text, size_t bytes);
uint64_t python_stack_hash(uint64_t hash);
unsigned python_stack_store(uint16_t *frames);
void python_objects_init(const struct module *module);
bool python_is_arena(uintptr_t caller);
/* Whether each small object calls touches_note_object. True if this switched that on. */
bool python_watch_objects(bool is_wanted);
/* Takes the wrapper off Python's object allocator, or puts it back. False if another tool, such as
 * tracemalloc, has replaced what was there. */
bool python_set_wrapper(bool is_on);

/* python/free_threaded.c */
void python_heaps_init(const struct module *module);
/* Asked of each large private mapping. Whether it is for blocks that are sampled as objects. */
bool python_is_heap(uintptr_t caller, size_t size);

/* python/type_names.c. The table must be locked. */
void python_name_type(struct site *site);

/* python/malloc_stats.c */
void python_keep_malloc_stats(const struct module *python);

/* python/touches.c. For a sample, the table is locked. */
void touches_note_object(void);
void touches_note_sample(enum site_kind kind, size_t size, uint64_t now_ns);

/* glibc/libc.c. The first needs the table locked. */
void libc_examine(void);
/* Whether this code is a malloc that replaces libc's. */
bool malloc_holds(uintptr_t pc);
uint64_t monotonic_ns(void);

/* guards/: what keeps the job from noticing the tracer. */
extern bool locks_new_mappings;

bool seccomp_has_filter(void);
bool seccomp_was_inherited(void);
bool seccomp_is_in_program(void);
void seccomp_note_filter(void);
void seccomp_leave_parent(void);
void exec_unmap_copy(void);
/* Turns the kernel's result into libc's, with errno. */
long as_libc_result(long result);

/* events.c: rare facts, sent to the recorder through a FIFO. */
enum event_kind {
    EVENT_EXIT,
    EVENT_REAPED,
    EVENT_NO_TABLE,
    EVENT_SEGMENT,
    EVENT_REFUSED,
    EVENT_WINDOW,
    EVENT_PRIVATE_WINDOW,
    EVENT_SANDBOXED,
};

struct event {
    uint32_t kind;
    int32_t pid;
    uint64_t time_ns;
    int64_t value;  /* a wait status, an errno or a size */
    uint64_t extra; /* a peak in bytes, a site's hash or a count of mappings */
    uint32_t text_bytes;
    uint32_t unused;
};

/* A `pid` of 0 means this process. */
void event_send(enum event_kind kind, pid_t pid, int64_t value, uint64_t extra, const char *text);

/* refusals.c */
void refusal_note(size_t size);
void refusals_watch_small(void);

/* hooks/malloc.c: takes note of a request that ended this thread's countdown. */
void *block_sampled(void *block, size_t size);

static inline void *block_counted(void *block, size_t size) {
    return unlikely(countdown_ends(&self.countdown, size)) ? block_sampled(block, size) : block;
}

/* hooks/threads.c */
void threads_leave_parent(void);
bool python_threads_remain(void);

#pragma GCC visibility pop

#endif
