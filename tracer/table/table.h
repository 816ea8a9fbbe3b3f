/* The table of live samples: one shared file for each process image.
 *
 * The recorder reads the header and the arrays of sites, stacks, frames, strings and samples
 * (src/memwhy/probes/tracer/table.py). Both ship in one wheel, so this layout may change freely. */
#ifndef MEMWHY_TABLE_H
#define MEMWHY_TABLE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define TABLE_MAGIC 0x31656c626174776dULL

enum {
    MAX_SITES = 16384,
    MAX_FRAMES = 65535,
    MAX_STRING_BYTES = 2 << 20,
    MAX_MODULES = 512,
    POOL_SLOTS = 32768,
    MAX_NATIVE_DEPTH = 96,
    MAX_PYTHON_DEPTH = 160,
    MAX_LAYERS = 64,
    BUCKETS = 8192,
    RULE_SLOTS = 4096,
    MEMO_SLOTS = 2048,
    FILTER_BITS = 1 << 19,
    MAX_DEVICES = 32,
    DEVICE_USES = 2,
};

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

enum python_state { PYTHON_NONE, PYTHON_UNSUPPORTED, PYTHON_STACKS };
enum frame_kind { FRAME_UNKNOWN, FRAME_NATIVE, FRAME_PYTHON, FRAME_PYTHON_ENTRY };

struct header {
    uint64_t magic;
    uint64_t own_bytes;      /* resident size of this table */
    uint64_t interval_bytes; /* mean distance between samples; the latest may be closer */
    uint64_t lost_samples;
    uint64_t lost_stacks; /* the samples are counted, at a site with no stack */
    uint64_t is_thinned;  /* the samples filled their array, so they are sparser now */
    uint64_t promoted_objects;
    uint64_t site_count;
    uint64_t small_count, span_count;
    uint64_t python_state;
    uint64_t python_version;   /* a string */
    uint64_t python_shut_down; /* the interpreter freed all that it could before exit */
    uint64_t shutdown_ns;      /* when the interpreter was first seen shutting down */
    uint64_t foreign_malloc;
    uint64_t has_forked;
    uint64_t refused_site;     /* of the last refusal that was reported */
    uint64_t high_water_bytes; /* the kernel's mark, as last read */
    uint64_t peak_bytes;       /* the same when this epoch began */
    uint64_t peak_epoch;
    uint64_t peak_ns;
    uint64_t has_last_words;
    uint64_t device_mask; /* a bit for each device that is in use */
    /* The recorder writes these three. */
    uint64_t watched_address; /* what lies there at exit is copied to `last_words` */
    uint64_t is_known;        /* it has found this process */
    uint64_t is_filtered;     /* the job has a seccomp filter of its own */
    uint8_t last_words[16];
};

struct site {
    uint64_t hash;
    uint64_t live_bytes;    /* estimate for all samples, touched or not */
    uint64_t span_bytes;    /* the part of it that is listed among the spans */
    uint64_t blocks;        /* estimated number of blocks, or the count for a counting kind */
    uint64_t bytes_at_peak; /* valid if `epoch` is the header's; else it is `live_bytes` */
    uint64_t dropped_bytes; /* given back since that peak, from mappings that remain */
    uint64_t bytes_at_refusal;
    uint32_t epoch;
    uint32_t type_name;
    uint32_t type_seen;
    uint16_t last_sample;
    uint16_t next;
    uint8_t kind;
    uint8_t native_depth;
    uint8_t python_depth;
    uint8_t type_tries;
    uint32_t block_bytes : 31; /* of its latest sample */
    uint32_t recently_used : 1;
};

/* Frame numbers, innermost first: the native ones, then the Python ones. */
struct stack {
    uint16_t frames[MAX_NATIVE_DEPTH + MAX_PYTHON_DEPTH];
};

struct frame {
    /* An address as the ELF file numbers it. Or a line, with its function's first line above it in
     * the high 32 bits. */
    uint64_t place;
    uint32_t file;
    uint32_t name; /* a function, or a build id */
    uint16_t kind;
    uint16_t next;
    uint32_t unused;
};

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
    uint32_t blocks;
    uint16_t site;
    uint16_t next;
};

struct module {
    uintptr_t start, end; /* its executable mapping */
    uintptr_t image;      /* its ELF header; 0 for code that a JIT made */
    uintptr_t bias;
    uintptr_t eh_frame_hdr;
    uintptr_t dynamic;
    uintptr_t data_start, data_end; /* its initialised variables that stay writable */
    uint64_t fingerprint;
    uint32_t path;
    uint32_t build_id;
};

struct cached_rule {
    uint64_t check; /* pc ^ rule, so that a torn entry never matches */
    uint64_t rule;
};

enum array { SITES, STACKS, FRAMES, STRINGS, SMALL, SPANS, MODULES, MAPPINGS, ARRAYS };

/* See python/touches.c. The sizes are those at its last look. */
struct touches {
    int64_t anonymous_bytes, heap_bytes;
    uint64_t looked_ns, refilled_ns;
    unsigned count;
    struct layer {
        int64_t bytes;
        uint16_t site;
    } layers[MAX_LAYERS]; /* the one that rose last comes last */
};

/* One CUDA device, under the number that this process knows it by. */
struct device {
    uint64_t is_open;
    uint64_t has_totals; /* the next two are an allocator's own figures, and no estimates */
    uint64_t used_bytes, reserved_bytes;
    uint64_t least_bytes, most_bytes; /* in use since the recorder last reset these */
    uint64_t sampled_bytes;
    uint64_t peak_bytes, peak_epoch;
    uint64_t waiting_site; /* of the latest call that left its work to other threads */
    struct {
        uint64_t count, time_ns, size_bytes, used_bytes, reserved_bytes, site;
    } refusal;        /* the latest */
    uint8_t uuid[16]; /* zeros if the driver did not give it */
};

struct device_sampling {
    uint64_t interval_bytes; /* 0 until it is first tuned */
    uint64_t tuned_ns, samples;
    uintptr_t worker_start, worker_end; /* the function in which such other threads work */
};

/* What only the tracer reads, but for the first three fields. It lives in the file so that its cost
 * is known exactly. */
struct state {
    /* Each ends with a NUL. The tracer keeps a copy, and with a
     * larger one its variables would take a second page in every process. */
    char arguments[576];
    struct device devices[MAX_DEVICES];
    struct device_sampling device_sampling;
    char path[512];
    _Alignas(8) char scratch[8192];
    uint64_t backed_bytes[ARRAYS], room_bytes[ARRAYS];
    uint64_t live_bytes, live_bytes_at_peak, small_bytes, faults_at_reading;
    uint64_t tuned_ns, tuned_samples, least_interval_bytes, limits_read_ns;
    uint64_t drawn_interval_bytes, quiet_interval_bytes; /* 0 until they are first tuned */
    /* What the process had when it last grew, and the samples since. */
    uint64_t grown_live_bytes, grown_high_water_bytes, level_samples, false_levels;
    int64_t heap_bytes, heap_bytes_at_peak; /* malloc's blocks and Python's arenas */
    struct touches touches;
    uint32_t frame_count, string_bytes, module_count, mapping_count, clock_hand, unloads;
    uint32_t pool_count[2], pool_live[2];
    uint16_t pool_free[2], unfinished_site;
    bool lacked_room; /* for a frame or a string of the stack that is being stored */
    uint32_t lock, stuck;
    _Alignas(64) uint32_t chain_version;
    _Alignas(64) uint64_t filter[FILTER_BITS / 64]; /* addresses that may be sampled blocks */
    uint16_t sample_buckets[BUCKETS];
    uint16_t site_buckets[BUCKETS];
    uint16_t frame_buckets[BUCKETS];
    uint32_t string_buckets[MEMO_SLOTS];
    uint64_t frame_memo[MEMO_SLOTS];
    struct cached_rule rules[RULE_SLOTS];
};

/* Slot 0 of each array means "none". Samples from POOL_SLOTS up are spans: blocks and mappings
 * large enough for the recorder to ask the kernel how much of each is resident. */
struct table {
    struct header header;
    struct state state;
    char padding[(1 << 18) - 256 - sizeof(struct state)];
    struct site sites[MAX_SITES];
    struct stack stacks[MAX_SITES];
    struct frame frames[MAX_FRAMES + 1];
    char strings[MAX_STRING_BYTES];
    struct sample samples[2 * POOL_SLOTS];
    uint16_t mappings[POOL_SLOTS]; /* spans that are mappings, highest address first */
    struct module modules[MAX_MODULES];
};

#endif
