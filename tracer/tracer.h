/* The internal interface of the tracer, a sampling heap profiler that memwhy loads into the job
 * (the traced program) with LD_PRELOAD. It writes samples to a shared file, the table, which
 * memwhy's recorder process polls. table/table.h defines samples, sites and spans.
 *
 * This code runs inside malloc, in any thread of any program. So code that an allocation hook can
 * reach:
 * - does not allocate, and uses little stack;
 * - takes no lock of libc's or the loader's;
 * - does no work that grows with the heap.
 * Start-up and the hooks on other libraries' calls may use the loader. Everywhere, the tracer keeps
 * no descriptor open, leaves errno as the job's own call set it, and makes system calls only as
 * kernel.h says.
 *
 * All static variables fit in one page, as each further page would cost a short command 1% more.
 * Anything large belongs in the table.
 *
 * Below, "Needs the lock" means that the caller holds table_lock, and "Needs tracer_enter" that the
 * call lies between a successful tracer_enter and tracer_leave. The lock is only ever taken between
 * those two. */
#ifndef MEMWHY_TRACER_H
#define MEMWHY_TRACER_H

#include "kernel.h"
#include "table/table.h"

#include <sys/types.h>

#define EXPORT __attribute__((visibility("default")))
#define NOINLINE __attribute__((noinline))
#define COLD __attribute__((noinline, cold)) /* so that the fast path takes no branch */
#define unlikely(x) __builtin_expect(!!(x), 0)

/* Atomic accesses. PUBLISH also makes this thread's earlier writes visible first. */
#define LOAD(x) __atomic_load_n(&(x), __ATOMIC_RELAXED)
#define STORE(x, value) __atomic_store_n(&(x), (value), __ATOMIC_RELAXED)
#define PUBLISH(x, value) __atomic_store_n(&(x), (value), __ATOMIC_RELEASE)

/* The address that the current function returns to. In a hook, this is in the job's code. */
#define CALLER ((uintptr_t)__builtin_return_address(0))

#pragma GCC visibility push(hidden)

enum { PAGE_BYTES = 4096 }; /* the smallest page of any supported kernel */
enum { MAX_FOLDER_BYTES = 320, MAX_PATH_BYTES = MAX_FOLDER_BYTES + 64 };

/* The linker defines these at the start of the tracer's image and the end of its code. */
extern const char __ehdr_start[] __attribute__((visibility("hidden")));
extern const char __etext[] __attribute__((visibility("hidden")));

static inline bool is_tracer_code(uintptr_t address) {
    return address >= (uintptr_t)__ehdr_start && address < (uintptr_t)__etext;
}

/* Return `hash` combined with `word`. The multiplier is 2^64 divided by the golden ratio. */
static inline uint64_t hash_mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9E3779B97F4A7C15ULL;
    return hash ^ (hash >> 32);
}

/* ---- table/sampler.c: which allocations are sampled, and with what weight ---- */

/* The bytes that remain to be allocated before the next sample. A long distance is counted down in
 * legs, so that the sampler can shorten it if the job goes quiet. */
struct countdown {
    uint64_t left_bytes;       /* in the current leg */
    uint64_t later_legs_bytes; /* the rest of the distance */
    uint64_t interval_bytes;   /* the mean that the distance was drawn with; 0 before any draw */
};

enum { CHARGE_BYTES = 16 }; /* added to each request, so that tiny blocks are sampled too */

/* Charge a request of `size` bytes to `countdown`. Returns true if that exhausts the leg, and the
 * caller must then restart the countdown. */
static inline bool countdown_ends(struct countdown *countdown, size_t size) {
    return __builtin_sub_overflow(countdown->left_bytes, size + CHARGE_BYTES,
                                  &countdown->left_bytes);
}

/* Return the bytes left until the next sample, over all legs. */
static inline uint64_t countdown_distance(const struct countdown *countdown) {
    return countdown->left_bytes + countdown->later_legs_bytes;
}

/* Read MEMWHY_SAMPLE_BYTES, which fixes the sampling interval. An invalid value is ignored. */
void sampler_configure(void);

/* Reset the calling thread's countdown and random seed, at start-up and in a forked child. */
void sampler_init(void);

/* Return 64 pseudo-random bits from the calling thread's generator. */
uint64_t sampler_random(void);

/* Return the mean bytes between samples to use until the interval has been tuned. */
uint64_t sampler_first_interval(void);

/* Draw the bytes until the next sample, from an exponential distribution with this mean. */
uint64_t sampler_distance(uint64_t interval_bytes);

/* Return the probability that a request of `size` bytes is sampled at this mean interval. */
double sampler_chance(uint64_t size, uint64_t interval_bytes);

/* Restart a `countdown` that a request of `size` bytes has just ended. Returns the probability that
 * the request had of being sampled, or 0 if it is not a sample after all. */
double sampler_restart(struct countdown *countdown, size_t size);

/* Return whether to record a sample of `size` bytes, taken with probability `chance`. False while
 * the process has no table, and has allocated too little to be worth the cost of one. */
bool sampler_should_record(size_t size, double chance);

/* Adapt the interval to the job's allocation rate. Call it for each sample, with the sample's
 * monotonic time. Needs the lock. */
void sampler_tune(uint64_t now_ns);

enum { RECENT_RULES = 32 }; /* unwind rules that are prefetched before a stack walk */

/* The tracer's state for one thread. */
struct thread_locals {
    struct countdown countdown, device_countdown; /* for host and for GPU memory */
    uint64_t random;                              /* the generator's state; 0 until it is seeded */
    uintptr_t stack_low, stack_high; /* the part of the stack that is known to be readable */
    /* The probability and size of a sampled Python object, while python/objects.c diverts it to
     * malloc. `object_bytes` is 0 at other times. */
    double object_chance;
    uint32_t object_bytes;
    uint8_t lock_depth, syscall_depth;   /* nesting of table_lock and of syscalls_begin */
    bool busy;                           /* between tracer_enter and tracer_leave */
    bool entered_with_syscalls;          /* tracer_leave must call syscalls_end */
    bool is_in_cudart;                   /* inside a hooked CUDA call */
    int saved_errno;                     /* the job's errno, which tracer_leave restores */
    size_t *exec_copy;                   /* a mapped copy of the environment: see guards/exec.c */
    uint16_t recent_rules[RECENT_RULES]; /* the cache slots that the last stack walk used */
};

extern __thread struct thread_locals self __attribute__((tls_model("initial-exec")));

/* ---- hooks/process.c: start-up and resource usage ---- */

struct resource_usage {
    uint64_t peak_bytes; /* peak RSS, which survives exec */
    uint64_t faults;     /* minor page faults of the calling thread */
};

/* Whether tracer_start has begun, and whether the library's constructor has run. */
extern bool has_started, is_constructed;
extern struct resource_usage usage_at_start; /* inherited through exec; zero in a forked child */

/* Read the settings and decide whether this process is traced. It acts only once, and not before
 * libc has set `environ`. Hooks call it too, as other libraries' constructors may run first. */
void tracer_start(void);

/* Return getrusage's figures, or zeros if system calls are not allowed. */
struct resource_usage own_usage(void);

/* Return the soft limit on `resource`, an RLIMIT_ constant, or RLIM_INFINITY if it is unknown. */
uint64_t own_limit(int resource);

/* ---- status.c ---- */

/* One number to read from /proc/self/status. Set `key`, and zero the rest. */
struct status_field {
    const char *key;  /* with the newline before it, as in "\nVmHWM:" */
    unsigned matched; /* characters of the key that have matched so far */
    uint64_t value;   /* 0 if there is no such line */
};

/* Fill in the values of `count` fields. Returns false if the file cannot be read. It bypasses the
 * seccomp gate, and makes only calls that the loader makes too. */
bool status_read(struct status_field *fields, int count);

/* ---- table/table.c: entering the tracer, the lock, and strings ---- */

extern struct table *table;                 /* NULL until the first sample */
extern char table_folder[MAX_FOLDER_BYTES]; /* from MEMWHY_TABLES; empty if that is unusable */
extern pid_t traced_pid;                    /* 0 if this process is not traced */

/* In a forked child, let go of the parent's table. The child creates its own when it needs one. */
void table_reset_after_fork(void);

/* Keep a copy of the program's arguments for the table. If they do not all fit, none is kept. */
void table_note_arguments(int argc, char **argv);

/* Begin work on the table: block re-entry, save errno and allow system calls. A missing table is
 * created if `create_table` is true.
 *
 * Returns true if the caller may go on, and must then call tracer_leave. Returns false in a nested
 * call, if the process has no table of its own, or under a seccomp filter. */
bool tracer_enter(bool create_table);

/* As tracer_enter(false), but it succeeds under a seccomp filter too, with system calls disabled.
 * This is for removing samples, which must never outlive their memory. */
bool tracer_enter_to_release(void);

/* End what tracer_enter began, and restore errno. */
void tracer_leave(void);

/* Take the table's lock, which is recursive. Returns false, and counts a lost sample, if another
 * thread keeps it for about half a second or more. Needs tracer_enter. */
bool table_lock(void);

/* Undo one successful table_lock. */
void table_unlock(void);

/* Store `bytes` bytes of `text` once, cut to a page. `char_bytes` is as in struct string. Returns
 * the string's offset, or 0 with `ran_out_of_space` set. Needs the lock. */
uint32_t table_intern_string(const void *text, size_t bytes, unsigned char_bytes);

/* Return whether the aligned word at `address` can be read, without risk of a fault. It costs a
 * system call, and is always false where those are not allowed. */
bool is_readable_address(uintptr_t address);

/* Write `number` in decimal at `end`, with a NUL after it. Returns the address of that NUL. */
char *append_number(char *end, uint64_t number);

/* Return the number at `*text`, in base 10 or lower-case base 16. Advances `*text` past the number
 * and the one character that ends it. */
uint64_t parse_number(char **text, unsigned base);

/* ---- table/file.c: the table's file ---- */

/* True if parts of the table are unmapped, so that a mapping of the job's may lie in its range. */
extern bool table_has_holes;

/* Create and map this process's table. Returns NULL on failure. `*may_retry` says whether a later
 * attempt may succeed; any other failure is reported to the recorder. */
struct table *table_create(bool *may_retry);

/* Allocate pages for the first `bytes` of `array`. Call it before any write there. Returns false if
 * the array or the disk is full, or the file cannot be opened. Needs the lock. */
bool table_reserve(enum array array, size_t bytes);

/* Unmap the unused tail of each array, ahead of mlockall. The lock must be held until
 * table_map_holes has returned. */
void table_unmap_holes(void);

/* Map those tails again, and munlock the table. Needs the lock. */
void table_map_holes(void);

/* Return the GPU whose memory `site` counts, or NULL for a site of host memory. */
static inline struct device *site_device(const struct site *site) {
    int offset = site->kind - SITE_FIRST_DEVICE;
    return offset < 0 ? NULL : &table->state.devices[offset / DEVICE_USES];
}

/* ---- table/samples.c: the set of live samples ---- */

/* Return the bit for `address` in the Bloom filter of sampled blocks. Neighbouring blocks get
 * neighbouring bits, which keeps the filter's hot part in cache. */
static inline size_t filter_bit(uintptr_t address) {
    return ((address >> 4) ^ (address >> 23)) & (FILTER_BITS - 1);
}

/* Return whether `block` may have a sample. There are false positives, but no false negatives. This
 * takes no lock, and is all that most calls of free cost. */
static inline bool maybe_sampled(const void *block) {
    const struct table *own = LOAD(table);
    size_t bit = filter_bit((uintptr_t)block);
    return !unlikely(!own) && LOAD(own->state.filter[bit / 64]) >> (bit % 64) & 1;
}

/* Record a sample of the block or mapping at `address`, charged to the calling stack. `size` is the
 * memory that it occupies, and `chance` the probability that it had of being sampled. Needs
 * tracer_enter. */
void samples_add(enum site_kind kind, const void *address, size_t size, double chance);

/* As samples_add, for a block of GPU memory and a `site` that is already known. Needs the lock. */
void samples_add_on_device(uint16_t site, const void *address, size_t size, double chance);

/* Remove the sample of `block`, if it has one. Call it before the block is freed. This function and
 * the next three enter the tracer and take the lock themselves. */
void samples_remove_block(const void *block);

/* Remove the sampled mapping that starts at `address`, whatever its size. */
void samples_remove_mapping(const void *address);

/* Cut `size` bytes at `address` out of all sampled mappings, before the range is unmapped. Returns
 * the kind of a sampled mapping that overlapped it, or SITE_BLOCK if none did. */
enum site_kind samples_remove_range(const void *address, size_t size);

/* Note that madvise is about to discard the pages of this range, which stays mapped. */
void samples_note_drop(const void *address, size_t size);

/* ---- table/peak.c: each site's bytes at the peak RSS. Call these with the lock held. ---- */

struct resident_size {
    uint64_t all_bytes, shared_bytes; /* files' pages count as shared; 0 if unknown */
};

/* Return the process's current RSS, from /proc/self/statm. */
struct resident_size read_resident_size(void);

/* Check for a new peak RSS, and begin a new epoch if there is one. Call it before memory is
 * released. A large `released_bytes` forces a reading that might otherwise be skipped. */
void peak_update(size_t released_bytes);

/* Return whether `site` held so much of the peak, on the host or on its GPU, that its slot must not
 * be recycled even when it has no live samples. */
bool peak_needs_site(const struct site *site);

/* Save the total of `site` as its bytes at the peak, once in each epoch. Call it before that total
 * changes. */
void peak_save_site(struct site *site);

/* Take the non-resident pages in [start, end) of `span` off its site's bytes at the peak. Call it
 * while that range is still mapped. */
void peak_note_release(const struct sample *span, uintptr_t start, uintptr_t end);

/* Note that `bytes` of `span` are being discarded, and so may have been resident at the peak. */
void peak_note_drop(const struct sample *span, size_t bytes);

/* Check the peak a last time, and measure how much of the large spans is resident, since the
 * recorder cannot do so after the process has gone. */
void peak_note_exit(void);

/* ---- table/sites.c: distinct stacks, and their totals ---- */

/* Find or create the site of this `kind` for the calling stack. Returns its index and leaves the
 * table locked, or returns 0 without taking the lock. Needs tracer_enter. */
uint16_t site_lock_current(enum site_kind kind);

/* As site_lock_current, for the Python frames alone. `python_hash` is python_stack_hash(0). */
uint16_t site_lock_python(enum site_kind kind, uint64_t python_hash);

/* Return whether one of the calling thread's native frames is in the code from `start` to `end`.
 * Needs tracer_enter. */
bool stack_has_frame_in(uintptr_t start, uintptr_t end);

/* Add `bytes` and `blocks`, which may be negative, to site `index` and to the process's totals.
 * `span` says whether the bytes belong to a span. Needs the lock. */
void site_adjust(uint16_t index, int64_t bytes, int64_t blocks, bool span);

/* Count one event of this `kind`, such as a new thread, at the calling stack. Returns the site's
 * index, or 0 on failure. Needs tracer_enter. */
uint16_t site_count_current(enum site_kind kind);

/* Record the calling stack as the latest failed allocation, with every host site's current total.
 * Needs tracer_enter. */
void sites_note_refusal(void);

/* Copy `live_bytes` to `bytes_at_refusal` for each site on `device`, or on the host if that is
 * NULL. Needs the lock. */
void sites_save_at_refusal(const struct device *device);

/* Return the index of the frame with these fields (see struct frame), adding it if it is new.
 * Returns 0 if `file` is 0, or with `ran_out_of_space` set if there is no room. Needs the lock. */
uint16_t frame_intern(enum frame_kind kind, uint32_t file, uint32_t name, uint64_t place);

/* ---- unwind/modules.c: loaded ELF files. Call these with the lock held. ---- */

/* Return the module whose code contains `pc`, or NULL. The module must stay loaded while it is
 * used, as it does if `pc` is on the caller's own stack. A later call may reuse the record. */
const struct module *module_find(uintptr_t pc);

/* Return the address of the dynamic symbol `name` that `module` defines, or NULL. */
void *module_symbol(const struct module *module, const char *name);

/* As module_symbol, but return the symbol's Elf64_Sym. Only DT_GNU_HASH tables are searched. */
void *module_symbol_entry(const struct module *module, const char *name);

/* After dlclose, forget the modules that have gone, and invalidate what was cached by address. */
void modules_note_unload(void);

/* Return whether `address` lies in a MAP_PRIVATE mapping. False if that cannot be told. */
bool mapping_is_private(uintptr_t address);

/* ---- unwind/unwind.c: native stacks. Call these inside tracer_enter. ---- */

/* The registers of one frame, and how many frames have been walked to reach it. */
struct unwind_cursor {
    uintptr_t pc, sp, fp;
    unsigned steps;
};

/* Point `cursor` at the caller's frame. The cursor is valid until the caller returns. */
void unwind_begin(struct unwind_cursor *cursor);

/* Move `cursor` to the calling frame. Returns false at the end of the stack, or at a frame that
 * cannot be unwound. It never faults. */
bool unwind_step(struct unwind_cursor *cursor);

/* ---- python/stack.c: the interpreter and its frames ---- */

/* Check whether a newly found `module` is CPython, and if so learn its functions and layout. Only
 * one interpreter library is followed at a time. Needs the lock. */
void python_inspect_module(const struct module *module);

/* After dlclose, forget the interpreter if it has been unmapped. Needs syscalls_begin. */
void python_note_unload(void);

/* Return whether `pc` lies in the interpreter's code. */
bool is_python_code(uintptr_t pc);

/* Return whether a supported interpreter has begun, or finished, shutting down. */
bool python_is_finalizing(void);

/* Record when Python's shutdown begins. Call it when a block that may be sampled is freed. It acts
 * only if `caller`, the return address of free, is in the interpreter. */
void python_note_free(uintptr_t caller);

/* Return whether the `bytes` bytes at `text` may be the characters of a str object. False means
 * that they certainly are not. Needs tracer_enter. */
bool python_may_be_str(const char *text, size_t bytes);

/* Return `hash` combined with the calling thread's Python frames, or unchanged if it has none.
 * Needs tracer_enter. */
uint64_t python_stack_hash(uint64_t hash);

/* Write the indices of those frames to `frames`, innermost first, and return their number, which is
 * at most MAX_PYTHON_DEPTH. Needs the lock. */
unsigned python_stack_store(uint16_t *frames);

/* ---- python/objects.c: pymalloc ---- */

/* Look up the allocator API in `module`, an interpreter with a GIL. Nothing is wrapped yet. */
void python_objects_init(const struct module *module);

/* Return whether an arena-sized mapping, made by the code at `caller`, is a pymalloc arena whose
 * objects are sampled. Python's first such mapping installs the allocator's wrapper. */
bool python_is_arena(uintptr_t caller);

/* Set whether each unsampled object allocation calls touches_note_object. Returns true if this call
 * switched that on. */
bool python_watch_objects(bool is_wanted);

/* Put the wrapper on Python's object allocator, or take it off. Returns false, and changes nothing,
 * if another tool such as tracemalloc has replaced the allocator. Needs the GIL. */
bool python_set_object_wrapper(bool is_on);

/* ---- python/free_threaded.c: mimalloc ---- */

/* Look up the allocator API in `module`, a free-threaded interpreter. Nothing is wrapped yet. */
void python_heaps_init(const struct module *module);

/* Return whether a private mapping of `size` bytes, made by the code at `caller`, is a mimalloc
 * segment whose objects are sampled. Python's first such mapping installs the wrappers. */
bool python_is_heap(uintptr_t caller, size_t size);

/* ---- python/type_names.c ---- */

/* Try to set the `type_name` of `site` from its previous sample. Call it before `last_sample` is
 * updated. Needs the lock. */
void python_name_type(struct site *site);

/* ---- python/malloc_stats.c ---- */

/* Patch sys._debugmallocstats in the module `python`, so that it still prints pymalloc's statistics
 * once the allocator is wrapped. Needs tracer_enter. */
void python_keep_malloc_stats(const struct module *python);

/* ---- python/touches.c: which Python line made a library's pool grow ---- */

/* Note one object allocation, and measure the RSS if it follows a pause. Needs the GIL. */
void touches_note_object(void);

/* Note a new sample of this `kind` and `size`, taken at `now_ns`. The first large reservation
 * starts the watch on objects, and later samples of objects renew it. Needs the lock. */
void touches_note_sample(enum site_kind kind, size_t size, uint64_t now_ns);

/* ---- glibc/libc.c ---- */

/* Detect a replacement malloc, find libc's own clock, and make dlsym on libc return the guards'
 * hooks. Call it when the table has been created. Needs the lock. */
void libc_examine(void);

/* Return whether `pc` lies in a library that replaces libc's malloc, such as jemalloc. */
bool is_foreign_malloc_code(uintptr_t pc);

/* Return CLOCK_MONOTONIC, or 0 outside syscalls_begin and syscalls_end. */
uint64_t monotonic_ns(void);

/* ---- guards/: keeping the tracer from changing the job's behaviour ---- */

extern bool locks_new_mappings; /* the job has called mlockall with MCL_FUTURE */

/* Return whether the job is known to have, or to be installing, a seccomp filter of its own. This
 * makes no system call. */
bool seccomp_has_filter(void);

/* Return whether the process may have started under a filter other than memwhy's own. */
bool seccomp_was_inherited(void);

/* Return whether the main program's code appears to install a filter without going through libc.
 * Only small programs are searched. */
bool seccomp_is_in_program(void);

/* Record that the job has a filter, so that syscalls_begin fails from now on. */
void seccomp_note_filter(void);

/* In a forked child, forget the sections that the parent's other threads had open. */
void seccomp_reset_after_fork(void);

/* Unmap the copy of the environment that this thread made for an exec, if there is one. */
void exec_unmap_copy(void);

/* Convert a raw system call's `result` to libc's convention: -1 with errno set on failure. */
long as_libc_result(long result);

/* ---- table/events.c: rare events, sent to the recorder through a FIFO ---- */

/* The comments give an event's `value`, `extra` and text, where it has them. These numbers and
 * struct event are mirrored in src/memwhy/probes/tracer/events.py. */
enum event_kind {
    EVENT_EXIT,           /* this process exits: wait status, peak RSS in bytes, process name */
    EVENT_REAPED,         /* a child failed or was killed: wait status */
    EVENT_NO_TABLE,       /* the table could not be created: errno */
    EVENT_SEGMENT,        /* a file was created in /dev/shm: 0, site hash, path */
    EVENT_REFUSED,        /* an allocation failed: size, count of mappings, ulimit in bytes */
    EVENT_WINDOW,         /* an MPI shared window: size, site hash, MPI's version */
    EVENT_PRIVATE_WINDOW, /* the same, for one that turned out not to be shared */
    EVENT_SANDBOXED,      /* a seccomp filter stops tracing before there is a table */
};

struct event {
    uint32_t kind;
    int32_t pid;
    uint64_t time_ns;
    int64_t value;       /* a wait status, an errno or a size */
    uint64_t extra;      /* a peak in bytes, a site's hash or a count of mappings */
    uint32_t text_bytes; /* the length of the text that follows, with no NUL */
    uint32_t unused;
};

/* Send an event about process `pid`, or about this process if that is 0. `text` may be empty but
 * not NULL. It never blocks: the event is dropped if the FIFO is full or cannot be opened, or if
 * system calls are not allowed. */
void event_send(enum event_kind kind, pid_t pid, int64_t value, uint64_t extra, const char *text);

/* ---- hooks/refusals.c: failed allocations ---- */

/* Report that a request for `size` bytes failed, with 0 for an unknown size. Reports are
 * rate-limited. */
void refusal_note(size_t size);

/* Start checking every result of malloc and calloc for failure, if `ulimit -v` or `-d` is set.
 * Needs the lock. */
void refusals_hook_if_limited(void);

/* ---- hooks/malloc.c ---- */

/* Handle a request for `size` bytes that ended this thread's countdown: restart that, and record a
 * sample of `block`, or a refusal if it is NULL. Returns `block`. */
void *sample_block(void *block, size_t size);

/* Charge a new `block` of `size` bytes to this thread's countdown, and sample it if that ends.
 * Returns `block`. */
static inline void *count_block(void *block, size_t size) {
    return unlikely(countdown_ends(&self.countdown, size)) ? sample_block(block, size) : block;
}

/* ---- hooks/threads.c ---- */

/* In a forked child, forget the parent's threads. */
void threads_reset_after_fork(void);

/* Return whether a thread that Python started still runs, or still ran when shutdown began. */
bool python_threads_remain(void);

#pragma GCC visibility pop

#endif
