/* The inner loops of a walk over another process's heap, which ../scanner.py calls. They know no
 * layout: the bytes come from ../sources/, and the offsets from ../allocators/ and ../objects/.
 *
 * A census first lists every block, and numbers them in address order. A traversal then goes
 * from the roots to the blocks that are wanted, and records each block's parent. A late block is
 * one that the traversal meets and the census did not list.
 *
 * The heap changes while it is read, and may hold anything. So no value from it is used as an
 * index or a length without a bound, and all work and memory is counted: past either budget, the
 * call in progress jumps out and returns a failure. The heap is streamed through a small cache.
 * What stays is a byte for each block, four more for each that points to others, and a bitmap of
 * where the blocks start. */
#ifndef MEMWHY_SCAN_H
#define MEMWHY_SCAN_H

#include <setjmp.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
/* Begins each exported call that can fail. `fail` jumps back here, and later calls fail too. */
#define GUARD(walk)                                                                                \
    if ((walk)->failure || setjmp((walk)->escape))                                                 \
    return -(walk)->failure
#define RESERVE(walk, vector, wanted)                                                              \
    ((wanted) <= (vector).capacity                                                                 \
         ? (void)0                                                                                 \
         : vector_reserve(walk, (void **)&(vector).items, &(vector).capacity, wanted,              \
                          sizeof *(vector).items))
#define PUSH(walk, vector, ...)                                                                    \
    (RESERVE(walk, vector, (vector).count + 1), (vector).items[(vector).count++] = (__VA_ARGS__))
#define VECTOR(type)                                                                               \
    struct {                                                                                       \
        type *items;                                                                               \
        size_t count, capacity;                                                                    \
    }

#define IS_ROOT 0x80000000U      /* marks a parent that is an index into `roots` */
#define RESCAN_ROOT (1ULL << 63) /* marks a root's address among the ids of blocks */

enum failure { TOO_LARGE = 1, TOO_SLOW, GONE };

enum {
    GRAIN = 16,              /* every block starts at a multiple of this */
    LARGE_BYTES = 32 << 10,  /* a block this large needs no bitmap, and may be partly resident */
    LEAST_PAGE_BYTES = 4096, /* a line, the unit in which the heap is read and cached, is a page */
    MAX_LINES = 16384,
    RESIDENCY_PAGES = 512,
    EXTENT_HINTS = 1 << 14,
    EXTENT_HINT_BYTES = 16 << 10,
    TYPE_SLOTS = 1 << 15,
    NON_TYPE_SLOTS = 1 << 12,
    VISITED_SLOTS = 1 << 10,
    LATE_BLOCKS = 1 << 18, /* the most late blocks that a traversal can add */
    MAX_RESCANS = 512,
    SLAB_LISTS = 3,
    NEAR_ROOT = 48, /* how many steps after the root of a long path are kept */
};

/* Stand-ins for the root of a lost block, and of one that only a cycle keeps. */
enum { ROOT_NONE, ROOT_CYCLE };

struct walk;

struct region {
    uint64_t start, end;
    uint64_t heap_end; /* up to here, blocks may have been made since the census. 0 for no heap */
};

/* The functions that recognise one allocator's blocks. See ../allocators/interface.py. */
struct finder {
    /* Adds the blocks that begin at the start of a page. Returns the bytes that they span, or 0. */
    uint64_t (*claim)(struct walk *, const void *layout, uint64_t start, uint64_t end);
    /* The end of the block in use that starts here now, or 0. It may be NULL. */
    uint64_t (*block_end)(struct walk *, const void *layout, uint64_t address);
    const void *layout;
};

/* `ChunkLayout` in ../allocators/glibc.py. */
struct chunk_layout {
    uint64_t header_bytes, size_offset, least_bytes, flag_bits;
    uint64_t previous_in_use, is_mapped, has_huge_pages, link_shift;
};

/* `Slab` in ../allocators/slabs.py. */
struct slab {
    uint64_t start, end, first, block_bytes, count, free_bitmap, free_lists[SLAB_LISTS];
};

struct slab_search {
    /* Asks Python for slabs at an unexplained address, given its first bytes. Returns their
     * number. */
    int64_t (*slabs_behind)(uint64_t address, const void *head, const struct slab **found);
};

/* A block's state is a kind and some flags. RAW is a block in use that holds no Python object.
 * OBJECT, OBJECT + 1 and OBJECT + 2 hold one at 0, 16 and 32 bytes from their start. */
enum {
    FREE,
    OPAQUE, /* a page of an allocator whose blocks cannot be told apart */
    RAW,
    OBJECT,
    KIND_MASK = 7,
    LEAF = 8, /* it holds no pointer */
    REACHED = 16,
    WANTED = 32,
    EXPLAINED = 64, /* other objects hold all its references, so a native pointer to it is stale */
    NO_POINTERS = 128, /* it has been read, and pointed to no block */
};

/* How a Python object keeps its references. `Form` in ../objects/python/types.py. */
enum form {
    FORM_PLAIN,
    FORM_LEAF,
    FORM_TEXT,
    FORM_LIST,
    FORM_DICT,
    FORM_SET,
    FORM_DEQUE,
    FORM_WEAK,
    FORM_BUFFER,
    FORM_NDARRAY,
    FORM_CLASS,
};

/* The census lists code objects, some other Python objects, and some C++ objects. */
enum listing { NO_LIST, CODE_LIST, OBJECT_LIST, INSTANCE_LIST, LISTS };

/* What the instances of one Python type look like. An offset of 0 stands for none. */
struct type {
    uint64_t address, shared_keys;
    int64_t form, prefix_bytes, basic_bytes, item_bytes;
    int64_t weak_offset, dict_offset, values_offset, inline_offset, buffer_offset;
    int64_t is_open_ended; /* its fields may fill its block, whatever its sizes say */
    int64_t list;          /* the `enum listing` in which the census notes its instances */
    int64_t length_offset; /* of a container, whose length the census notes */
    uint64_t count, bytes;
};

/* Where CPython keeps its fields. ../objects/python/ fills these in by name. */
/* clang-format off */
#define PYTHON_FIELDS(X) \
    X(is_free_threaded) X(type_type) X(object_type) X(object_size) X(type_flags) X(type_base) X(is_heap_type) \
    X(is_metatype) X(static_type_bytes) X(managed_dict_offset) X(text_state) X(is_compact) \
    X(is_ascii) X(list_items) X(list_bytes) X(dict_keys) X(dict_values) X(dict_bytes) \
    X(keys_sizes) X(keys_count) X(keys_index) X(has_typed_keys) X(has_values_header) X(set_mask) \
    X(set_table) X(set_bytes) X(deque_left) X(deque_left_index) X(deque_block_items) \
    X(weak_callback) X(weak_bytes) X(ndarray_data) X(ndarray_base) X(ndarray_dtype) X(dtype_kind)
/* clang-format on */
#define AS_MEMBER(name) uint64_t name;

struct python {
    PYTHON_FIELDS(AS_MEMBER)
};

/* The callbacks are `read_anonymous`, `residency` and `pace` of ../sources/memory.py. Each returns
 * -1 for a failure. */
struct settings {
    int64_t (*read)(uint64_t address, void *into, uint64_t bytes);
    int64_t (*residency)(uint64_t address, void *into, uint64_t pages);
    int64_t (*pace)(void);
    uint64_t pace_bytes; /* `pace` is called each time that this much has been read */
    int64_t budget_bytes;
    uint64_t line_count;           /* of the cache at first; a power of two */
    int64_t memory_fd, pagemap_fd; /* of a live process, or -1 */
};

/* `HeapTotals` in ../heap.py. */
struct totals {
    uint64_t blocks, live_bytes, free_bytes, opaque_bytes, swapped_pages;
    uint64_t unsure_bytes; /* of the live bytes, those that may not be resident */
};

/* One large block, or a run of adjacent small ones. */
struct extent {
    uint64_t start, end;
    uint64_t resident_bytes; /* of a large block */
    uint32_t first;          /* the id of its first block */
    uint32_t first_word;     /* its first word in `starts`; 0 for a large block */
};

struct block {
    uint64_t start, end;
    uint32_t id;
};

struct sample {
    uint64_t address, size_bytes, weight_bytes;
};

struct container {
    uint64_t address, length;
};

/* A holder whose retained size is measured: a block, or a range of pointers. See weigh.c. */
struct gate {
    uint64_t start, end; /* empty if it is a block */
    uint32_t id;
    bool is_open;
};

/* A block that points to a gate. */
struct referrer {
    uint32_t gate, from;
};

/* A set of blocks to expand. They are taken in address order, so that the cache hits. */
struct queue {
    uint64_t *bits;         /* a bit for each id */
    VECTOR(uint32_t) words; /* the indexes of the words in `bits` that are not zero */
};

/* How surely a pointer is a reference. NATIVE leads from a Python object to a raw block, and
 * INTERIOR into the middle of a block. Weaker ones are followed only when the stronger run out. */
enum strength { STRONG, NATIVE, INTERIOR, STRENGTHS };
/* What following a pointer does. SPREADING marks its target as reached. The others run over
 * unreached blocks: EXPLAINING and COUNTING count the pointers to each, and REFERRING sets
 * parents. */
enum phase { SPREADING, EXPLAINING, COUNTING, REFERRING };

/* All the state of one census and its traversals. */
struct walk {
    struct settings settings;
    struct totals totals;
    jmp_buf escape;
    int failure;
    uint64_t page_bytes, work_bytes, work_budget_bytes;
    VECTOR(struct region) regions;
    VECTOR(struct finder) finders;
    VECTOR(struct slab) slabs, slab_space;
    bool are_slabs_sorted;
    /* The cache of the heap's bytes (pages.c). */
    uint64_t line_tags[MAX_LINES], line_shift, unpaced_bytes;
    char *lines;
    uint16_t filled_slots[MAX_LINES]; /* those with a tag */
    size_t filled_count;
    uint64_t residency_tag;
    uint8_t residency[RESIDENCY_PAGES];
    bool has_unsure_pages;

    /* The census (blocks.c). */
    VECTOR(struct extent) extents;
    VECTOR(uint64_t) starts; /* a bit for each grain */
    VECTOR(uint32_t) ranks;  /* for each word of `starts`, the id of the next block to start */
    VECTOR(uint8_t) states;  /* by id; 0 is none */
    uint32_t extent_hints[EXTENT_HINTS]; /* by address, the extent that was last found there */
    size_t cursor_extent, cursor_word;   /* where block_by_id last found a block */
    uint32_t first_late;                 /* blocks from here on were found after the census */
    VECTOR(struct block) late;
    uint32_t *late_slots;

    /* Python's types, and what the census notes about objects (objects.c, containers.c). */
    struct python python; /* all zeros if the process has none */
    int64_t (*describe)(struct type *);
    VECTOR(struct type) types;
    uint32_t type_slots[TYPE_SLOTS];
    uint64_t non_types[NON_TYPE_SLOTS]; /* addresses that proved not to be types */
    VECTOR(uint64_t) lists[LISTS];
    VECTOR(uint64_t) vtables; /* of the C++ classes that are listed */
    VECTOR(struct container) containers;
    uint64_t container_mask;

    /* The traversal (reach.c). */
    enum phase phase;
    uint64_t pointers_met;
    uint64_t visited[VISITED_SLOTS];       /* a cache of pointers whose targets are reached */
    struct queue queues[STRENGTHS], level; /* `level` is being expanded */
    uint64_t *deferred;      /* a bit for each block whose pointers wait for walk_resume */
    uint32_t *parent_groups; /* for each 64 ids, their group in `parents` plus one, or 0 */
    VECTOR(uint32_t) parents;
    VECTOR(uint64_t) roots;
    uint8_t *pointers; /* for each unreached block, how many pointers to it were found */
    size_t pointers_bytes;
    int64_t missing; /* wanted blocks that are not reached yet */

    /* Retained sizes (weigh.c). */
    bool is_exhaustive; /* the traversal goes on after it has reached the wanted blocks */
    bool is_weighing;
    uint64_t *weighed;      /* a bit for each block that the open gate has led to */
    struct queue set_aside; /* takes the place of the INTERIOR queue while a gate is open */
    VECTOR(struct gate) gates;
    VECTOR(struct referrer) referrers;

    /* Blocks to read again (rescan.c). */
    uint64_t rescan_queue[MAX_RESCANS];
    size_t rescan_count;
    bool is_renewing;  /* the native blocks behind a variable's object are read again too */
    bool is_rereading; /* the pointers being followed are variables, read a second time */
    uint64_t rescan_owner, rescan_run, rescan_bytes;
};

/* pages.c */
_Noreturn void fail(struct walk *, enum failure);
void *allocate(struct walk *, size_t bytes);
void vector_reserve(struct walk *, void **items, size_t *capacity, size_t wanted,
                    size_t item_bytes);
const struct region *region_of(const struct walk *, uint64_t address);
/* Whether an allocator's heap may have grown over this address since the census. */
bool may_be_new_heap(const struct walk *, uint64_t address);
/* Copies bytes of the heap. Memory that is not resident, or not safe to read, reads as zeros. */
void fetch(struct walk *, uint64_t address, void *into, size_t bytes);
uint64_t word_at(struct walk *, uint64_t address);
/* Empties the cache, so that later reads see the current heap. */
void forget_pages(struct walk *);
/* Grows the cache, to at most half of the budget that would be left after `needed_bytes`. */
void widen_cache(struct walk *, int64_t needed_bytes);
/* Returns the first resident address from `start` on, or `end`. */
uint64_t next_resident(struct walk *, uint64_t start, uint64_t end);
uint64_t resident_bytes(struct walk *, uint64_t start, uint64_t end);
/* Returns the bytes in a core file's pages of zeros, which may never have been touched. */
uint64_t unsure_bytes(struct walk *, uint64_t start, uint64_t end);

/* Appends a block to the census. One that is empty or out of address order is ignored. */
void add_block(struct walk *, uint64_t start, uint64_t end, uint8_t state);
void mark_free(struct walk *, struct block);
/* Finds the census's block that spans an address. Returns false if there is none. */
bool block_at(struct walk *, uint64_t address, struct block *);
struct block block_by_id(struct walk *, uint32_t id);
/* Returns a block's size. For a large block, only resident bytes count. */
uint64_t block_bytes(struct walk *, struct block);
/* Steps through the census in order. Begin with a zeroed block and an `extent` of 0. */
bool next_block(const struct walk *, struct block *, size_t *extent);

/* Adds a range that no allocator explains, one page to a block. */
void add_opaque(struct walk *, uint64_t start, uint64_t end);
/* Returns the end of the block in use that starts here now, whatever the census found, or 0. */
uint64_t live_block_end(struct walk *, uint64_t address);

/* chunks.c */
/* Returns the size in a heap chunk's header, or 0 if the header is not valid. */
uint64_t chunk_size(struct walk *, const struct chunk_layout *, uint64_t chunk);

/* Returns the slab that spans an address, or else the range of free space that does, or NULL. */
const struct slab *slab_at(struct walk *, uint64_t address);
/* Whether an allocator keeps its own records at this address. */
bool is_in_records(struct walk *, uint64_t address);
/* Whether the block at this address is free in its slab now, whatever the census found. */
bool is_free_in_slab(struct walk *, uint64_t address);
/* As live_block_end, for an address in a slab or in the free space around slabs. */
uint64_t slab_block_end(struct walk *, const struct slab *, uint64_t address);

/* containers.c */
void note_container(struct walk *, uint64_t address, uint64_t length);

/* weigh.c */
void note_referrer(struct walk *, uint32_t from, uint32_t id);

/* objects.c */
/* Returns the type of the live object at this address, or NULL. */
struct type *type_of(struct walk *, uint64_t object);
/* Returns an object's refcount, or -1 if these bytes cannot be one. */
int64_t references_of(struct walk *, uint64_t object);
/* Returns the state of a block in use, and counts it if it holds a Python object. */
uint8_t classify(struct walk *, uint64_t start, uint64_t end);
/* Follows every pointer in a block. */
void expand(struct walk *, uint32_t id);

/* Follows one pointer in the block `from`. */
void follow(struct walk *, uint32_t from, uint64_t pointer, bool is_from_object);
/* Marks as reached the block in which an object keeps its contents. Returns its end, or 0. */
uint64_t claim(struct walk *, uint32_t owner, uint64_t pointer);
/* Follows a pointer to an object's `__dict__`, and expands that at once, so that the dict adds
 * no distance from the root. */
void follow_at_once(struct walk *, uint32_t owner, uint64_t pointer);
/* Notes that a block has died or moved its contents since it was reached. */
void note_changed(struct walk *, uint32_t id);
uint32_t parent_of(const struct walk *, uint32_t id);
void set_parent(struct walk *, uint32_t id, uint32_t parent);
/* Makes `owner` the parent of a block, even one reached before, unless that would form a loop. */
bool adopt(struct walk *, uint32_t owner, uint32_t id);
/* Follows each word in a range as a root. `are_objects` says that they are `PyObject *`. */
void add_roots(struct walk *, uint64_t start, uint64_t end, bool are_objects);
/* Expands queued blocks until none is left of this strength or better, or none is missing. */
void spread(struct walk *, int weakest);
/* Returns the id of the block that a pointer in an object would keep, or 0. */
uint32_t block_for(struct walk *, uint64_t address);
/* Frees `pointers`. */
void release_counts(struct walk *);

/* rescan.c */
/* Notes a pointer whose target has changed since the census. `owner` is the block that has it,
 * or its address with RESCAN_ROOT. Either `owner` or `id` may be 0. */
void queue_rescan(struct walk *, uint64_t owner, uint32_t id);
/* Handles a variable that is read again. Returns whether its owner became the block's parent. */
bool reread(struct walk *, uint32_t owner, uint32_t id, uint64_t pointer);

static inline bool is_reached(const struct walk *walk, uint32_t id) {
    return walk->states.items[id] & REACHED;
}

static inline bool is_deferred(const struct walk *walk, uint32_t id) {
    return walk->deferred[id / 64] >> id % 64 & 1;
}

static inline void set_deferred(struct walk *walk, uint32_t id, bool is_deferred) {
    walk->deferred[id / 64] &= ~(1ULL << id % 64);
    walk->deferred[id / 64] |= (uint64_t)is_deferred << id % 64;
}

static inline bool has_work_left(const struct walk *walk) {
    return walk->missing || walk->pointers || walk->is_exhaustive;
}

static inline int kind_of(const struct walk *walk, uint32_t id) {
    return walk->states.items[id] & KIND_MASK;
}

/* Returns the address of the Python object in a block, or else the block's start. */
static inline uint64_t object_in(const struct walk *walk, struct block block) {
    return block.start + GRAIN * MAX(kind_of(walk, block.id) - OBJECT, 0);
}

/* Hashes an address to one of `slots`. */
static inline uint32_t slot_for(uint64_t address, uint32_t slots) {
    return (uint32_t)(address * 0x9e3779b97f4a7c15ULL >> 40) % slots;
}

#endif
