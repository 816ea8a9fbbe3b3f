/* The layout of the table: a sparse file that a traced process maps and writes, and that memwhy's
 * recorder reads. A process gets a new table after each fork and exec.
 *
 * - A sample is one live block or mapping, with a weight: the bytes that it stands for.
 * - A span is a sample large enough for the recorder to ask the kernel how much of it is resident.
 * - A site is one distinct call stack and kind of memory, with the total weight of its samples.
 * - A refusal is an allocation that failed.
 *
 * Records refer to each other by index, and to strings by offset; 0 means "none". A `next` field
 * links a hash chain or a free list. Times are CLOCK_MONOTONIC.
 *
 * src/memwhy/probes/tracer/table.py and devices.py mirror this layout. They ship in one wheel with
 * the tracer, so it may change freely if they change with it. */
#ifndef MEMWHY_TABLE_H
#define MEMWHY_TABLE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define TABLE_MAGIC 0x31656c626174776dULL /* "mwtable1", little-endian */

enum {
    MAX_SITES = 16384,
    MAX_FRAMES = 65535,
    MAX_STRING_BYTES = 2 << 20,
    MAX_MODULES = 512,
    POOL_SLOTS = 32768, /* in each of two pools of samples: small ones (0) and spans (1) */
    MAX_NATIVE_DEPTH = 96,
    MAX_PYTHON_DEPTH = 160,
    MAX_LAYERS = 64,          /* see struct touches */
    BUCKETS = 8192,           /* in the hash tables of samples, sites and frames */
    RULE_SLOTS = 4096,        /* in the cache of unwind rules */
    FRAME_CACHE_SLOTS = 2048, /* in the cache of frame indices */
    STRING_BUCKETS = 2048,
    FILTER_BITS = 1 << 19, /* in the Bloom filter of sampled addresses */
    MAX_DEVICES = 32,
    DEVICE_USES = 2, /* the members of enum device_use, in gpu/devices.h */
};

/* What a site's totals count. */
enum site_kind {
    SITE_BLOCK,       /* the malloc family */
    SITE_OBJECT,      /* a small block of Python's own allocator */
    SITE_MAPPING,     /* a private anonymous mapping */
    SITE_RESERVATION, /* the same, but made the way allocators reserve address space */
    SITE_SHARED,      /* a shared mapping */
    SITE_PYMALLOC,    /* an arena that SITE_OBJECT blocks are carved from */
    SITE_POOL,        /* a mapping that a replacement malloc carves its blocks from */
    SITE_THREAD,      /* counts threads that still run */
    SITE_SPAWN,       /* counts processes started */
    SITE_SEGMENT,     /* counts shared-memory files created */
    SITE_WINDOW,      /* counts MPI shared windows */
    SITE_REFUSAL,     /* counts requests that failed */
    SITE_TOUCH,       /* the Python line during which a library's pool grew */
    SITE_KINDS,
    SITE_FIRST_DEVICE = 32, /* each device has a kind for each use: see gpu/devices.h */
};

/* Whether the process has no CPython, one whose frames cannot be read, or one whose frames can. */
enum python_state { PYTHON_NONE, PYTHON_UNSUPPORTED, PYTHON_STACKS };

/* FRAME_PYTHON_ENTRY is a Python frame that was called from C. Such frames show where the Python
 * stack interleaves with the native one. */
enum frame_kind { FRAME_UNKNOWN, FRAME_NATIVE, FRAME_PYTHON, FRAME_PYTHON_ENTRY };

/* Facts about the whole process. */
struct header {
    uint64_t magic;                   /* TABLE_MAGIC, written once the table is ready */
    uint64_t own_bytes;               /* resident size of this table */
    uint64_t interval_bytes;          /* mean distance between samples; the latest may be closer */
    uint64_t lost_samples;            /* dropped for lack of space, or of the lock */
    uint64_t lost_stacks;             /* the samples are counted, at a site with no stack */
    uint64_t is_thinned;              /* the samples filled their array, so they are sparser now */
    uint64_t promoted_objects;        /* live Python objects that are sampled */
    uint64_t site_count;              /* slots ever used, including slot 0 */
    uint64_t small_count, span_count; /* the same, for the two pools of samples */
    uint64_t python_state;            /* an enum python_state */
    uint64_t python_version;          /* a string's offset */
    uint64_t python_shut_down;        /* the interpreter freed all that it could before exit */
    uint64_t shutdown_ns;             /* when the interpreter was first seen shutting down */
    uint64_t foreign_malloc;          /* another library replaces libc's malloc */
    uint64_t has_forked;
    uint64_t refused_site;     /* the site of the last refusal that was reported */
    uint64_t high_water_bytes; /* the kernel's peak RSS, as last read */
    uint64_t peak_bytes;       /* the same when this epoch began */
    uint64_t peak_epoch;       /* goes up at each new peak: see table/peak.c */
    uint64_t peak_ns;
    uint64_t has_last_words; /* `last_words` has been filled in */
    uint64_t device_mask;    /* a bit for each device that is in use */
    /* The recorder writes these three. */
    uint64_t watched_address; /* the bytes there are copied to `last_words` at exit */
    uint64_t is_known;        /* the recorder has found this process */
    uint64_t is_filtered;     /* the job has a seccomp filter of its own */
    uint8_t last_words[16];
};

/* The totals of one stack and kind. Its frames are in `stacks`, at the same index. */
struct site {
    uint64_t hash;             /* of the stack and kind; 0 while the slot is being filled */
    uint64_t live_bytes;       /* the weight of all its samples, resident or not */
    uint64_t span_bytes;       /* the part of `live_bytes` that is in spans */
    uint64_t blocks;           /* estimated number of blocks, or the count for a counting kind */
    uint64_t bytes_at_peak;    /* valid if `epoch` is the header's; else it is `live_bytes` */
    uint64_t dropped_bytes;    /* given back since that peak, from mappings that remain */
    uint64_t bytes_at_refusal; /* `live_bytes` at the last refusal */
    uint32_t epoch;            /* the peak epoch in which `bytes_at_peak` was saved */
    uint32_t type_name;        /* a string: the Python type of its objects, and that type's bases */
    uint32_t type_candidate;   /* the last sample's type, until a second sample confirms it */
    uint16_t last_sample;      /* its latest block, which is inspected for `type_name` */
    uint16_t next;
    uint8_t kind; /* an enum site_kind */
    uint8_t native_depth;
    uint8_t python_depth;
    uint8_t type_tries;         /* samples that were inspected for `type_name` */
    uint32_t block_bytes : 31;  /* the size of its latest sample */
    uint32_t recently_used : 1; /* the reference bit of the clock algorithm that recycles sites */
};

/* Frame numbers, innermost first: the native ones, then the Python ones. */
struct stack {
    uint16_t frames[MAX_NATIVE_DEPTH + MAX_PYTHON_DEPTH];
};

struct frame {
    /* Native: an address as the ELF file numbers it. Python: the line, with the function's first
     * line in the high 32 bits. */
    uint64_t place;
    uint32_t file; /* a string: the path of the ELF file or the source file */
    uint32_t name; /* a string: the build id, or the Python function's name */
    uint16_t kind; /* an enum frame_kind */
    uint16_t next;
    uint32_t unused;
};

/* An interned string, with no NUL at its end. */
struct string {
    uint16_t bytes;
    uint16_t char_bytes; /* 0: bytes from the file system; 1, 2 or 4: Latin-1, UCS-2, UCS-4 */
    uint32_t next;
    char text[];
};

struct sample {
    uint64_t address; /* 0 while the slot is free */
    uint64_t size;
    uint64_t weight; /* bytes that this sample stands for */
    uint64_t born_ns;
    uint64_t resident_at_exit; /* in bytes, of a span; 0 if it was not measured */
    uint32_t blocks;           /* blocks that this sample stands for */
    uint16_t site;
    uint16_t next;
};

/* A loaded ELF file, or a range of code with no file behind it. */
struct module {
    uintptr_t start, end;           /* its executable mapping */
    uintptr_t image;                /* its ELF header; 0 for code that a JIT made */
    uintptr_t bias;                 /* the load address minus the address in the ELF file */
    uintptr_t eh_frame_hdr;         /* the index of its unwind tables, or 0 */
    uintptr_t dynamic;              /* its dynamic section, or 0 */
    uintptr_t data_start, data_end; /* its initialised variables that stay writable */
    uint64_t fingerprint;           /* a hash of its first bytes, to detect unloading */
    uint32_t path;                  /* a string */
    uint32_t build_id;              /* a string */
};

/* A union unwind_rule for one return address. It is read without the lock. */
struct cached_rule {
    uint64_t check; /* pc ^ rule, so that a torn entry never matches */
    uint64_t rule;
};

/* The arrays of struct table, which get pages only as they fill. */
enum array { SITES, STACKS, FRAMES, STRINGS, SMALL_SAMPLES, SPANS, MODULES, MAPPINGS, ARRAY_COUNT };

/* The growth of libraries' private pools, as a stack of layers, each charged to the Python line
 * that caused it. See python/touches.c. */
struct touches {
    int64_t anonymous_bytes, heap_bytes; /* RSS and malloc's heap at the last measurement */
    uint64_t measured_ns, refilled_ns;   /* that measurement; the last refill of the budget */
    unsigned count;                      /* layers in use */
    struct layer {
        int64_t bytes;
        uint16_t site;
    } layers[MAX_LAYERS]; /* the one that grew last comes last */
};

/* One CUDA device, under the number that this process knows it by. */
struct device {
    uint64_t is_open;    /* the process has used this device */
    uint64_t has_totals; /* the next two are an allocator's exact figures, not estimates */
    uint64_t used_bytes, reserved_bytes;
    uint64_t least_bytes, most_bytes; /* in use since the recorder last reset these */
    uint64_t sampled_bytes;           /* the weight of its live samples */
    uint64_t peak_bytes, peak_epoch;
    uint64_t waiting_site; /* the latest call that delegated its work, such as backward() */
    struct {
        uint64_t count, time_ns, size_bytes, used_bytes, reserved_bytes, site;
    } refusal;        /* the latest */
    uint8_t uuid[16]; /* zeros if the driver did not give it */
};

/* The sampler's state for GPU memory, shared by all devices. */
struct device_sampling {
    uint64_t interval_bytes;            /* 0 until it is first tuned */
    uint64_t tuned_ns, samples;         /* the last tuning, and the samples since */
    uintptr_t worker_start, worker_end; /* the function in which threads do delegated work */
};

/* The tracer's working state, of which the recorder reads only the first three fields. It lives in
 * the file so that its cost is known exactly. */
struct tracer_state {
    /* The program's arguments, each ending with a NUL. The tracer keeps a static copy, and a larger
     * one would push its variables onto a second page in every process. */
    char arguments[576];
    struct device devices[MAX_DEVICES];
    struct device_sampling device_sampling;
    char path[512];                 /* of this file, which is reopened to grow an array */
    _Alignas(8) char scratch[8192]; /* a buffer for the lock's holder, to spare the job's stack */
    uint64_t backed_bytes[ARRAY_COUNT];   /* how much of each array has pages */
    uint64_t capacity_bytes[ARRAY_COUNT]; /* how far each array may grow */
    /* The weight of malloc's blocks and Python's objects, now and at the peak; the weight of the
     * host's small samples; and the count of page faults when the RSS was last read. */
    uint64_t live_bytes, live_bytes_at_peak, small_bytes, faults_at_reading;
    /* The last tuning of the interval, and the samples since; the floor that thinning has put on
     * the interval; and the last check of the rlimits. */
    uint64_t tuned_ns, tuned_samples, min_interval_bytes, limits_read_ns;
    /* The mean for new countdowns, and the finer one for a quiet job. 0 until first tuned. */
    uint64_t drawn_interval_bytes, quiet_interval_bytes;
    /* The process's size when it last grew, the samples since, and how often growth has resumed
     * after a plateau. */
    uint64_t grown_live_bytes, grown_high_water_bytes, plateau_samples, false_plateaus;
    int64_t heap_bytes, heap_bytes_at_peak; /* malloc's blocks and Python's arenas */
    struct touches touches;
    /* How much of each array is in use; the next site to consider for recycling; and how often a
     * library has been unloaded, which is part of each hash of addresses. */
    uint32_t frame_count, string_bytes, module_count, mapping_count, clock_hand, unloads;
    uint32_t pool_count[2], pool_live[2]; /* for each pool: slots ever used, and live samples */
    uint16_t pool_free[2];                /* the head of each pool's free list */
    uint16_t unfinished_site;             /* a slot whose stack did not fit, to be used next */
    bool ran_out_of_space;        /* for a frame or a string of the stack that is being stored */
    uint32_t lock, is_lock_stuck; /* once a wait has timed out, no thread waits until an unlock */
    _Alignas(64) uint32_t chain_version; /* a seqlock: odd while a sample is being unlinked */
    _Alignas(64) uint64_t filter[FILTER_BITS / 64]; /* addresses that may be sampled blocks */
    uint16_t sample_buckets[BUCKETS];
    uint16_t site_buckets[BUCKETS];
    uint16_t frame_buckets[BUCKETS];
    uint32_t string_buckets[STRING_BUCKETS];
    uint64_t frame_cache[FRAME_CACHE_SLOTS]; /* a key's high 48 bits, then a frame's index */
    struct cached_rule rules[RULE_SLOTS];
};

/* The whole file. Samples from POOL_SLOTS up are the spans. */
struct table {
    struct header header;
    struct tracer_state state;
    char padding[(1 << 18) - 256 - sizeof(struct tracer_state)]; /* the arrays start at 256 KiB */
    struct site sites[MAX_SITES];
    struct stack stacks[MAX_SITES];
    struct frame frames[MAX_FRAMES + 1];
    char strings[MAX_STRING_BYTES];
    struct sample samples[2 * POOL_SLOTS];
    uint16_t mappings[POOL_SLOTS]; /* spans that are mappings, highest address first */
    struct module modules[MAX_MODULES];
};

#endif
