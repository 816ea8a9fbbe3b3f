/* The inner loops of a walk over another process's heap. ../heap.py is the only caller.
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
/* Opens each exported call that can fail. */
#define GUARD(walk)                                                                                \
    if ((walk)->failure || setjmp((walk)->escape))                                                 \
    return -(walk)->failure
#define RESERVE(walk, vector, wanted)                                                              \
    vector_reserve(walk, (void **)&(vector).at, &(vector).room, wanted, sizeof *(vector).at)
#define PUSH(walk, vector, ...)                                                                    \
    (RESERVE(walk, vector, (vector).count + 1), (vector).at[(vector).count++] = (__VA_ARGS__))
#define VECTOR(type)                                                                               \
    struct {                                                                                       \
        type *at;                                                                                  \
        size_t count, room;                                                                        \
    }

#define IS_ROOT 0x80000000U        /* marks a parent that is an index into `roots` */
#define RESTLESS_ROOT (1ULL << 63) /* marks a root's address among the ids of blocks */

enum failure { TOO_LARGE = 1, TOO_SLOW, GONE };

enum {
    GRAIN = 16,             /* every block starts at a multiple of this */
    LARGE_BYTES = 32 << 10, /* such a block needs no bitmap, and may be partly resident */
    LINE_BYTES = 16 << 10,
    LINES = 256,
    ARENA_HEAP_BYTES = 64 << 20,
    TYPE_SLOTS = 1 << 15,
    STRANGER_SLOTS = 1 << 12,
    LATE_BLOCKS = 1 << 18,
    RESTLESS = 512,
    NEAR_ROOT = 48, /* steps of a long path that are kept */
};

/* The first two roots stand for no address. */
enum { ROOT_NONE, ROOT_CYCLE };

enum region_kind { REGION_HEAP, REGION_ANONYMOUS, REGION_STACK, REGION_DATA };

struct region {
    uint64_t start, end, kind;
};

/* A block's state. An object stands 0, 16 or 32 bytes into its block. */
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
    BARREN = 128,   /* it has been read, and pointed to no block */
};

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

/* What the instances of one Python type look like. An offset of 0 stands for none. */
struct type {
    uint64_t address, shared_keys;
    int64_t form, prefix_bytes, basic_bytes, item_bytes;
    int64_t weak_offset, dict_offset, values_offset, inline_offset, buffer_offset;
    int64_t is_open_ended; /* its fields may fill its block, whatever its sizes say */
    int64_t is_listed;     /* the census notes where its instances are */
    uint64_t count, bytes;
};

struct settings {
    int64_t memory_fd, pagemap_fd, budget_bytes;
    uint64_t type_type; /* the address of Python's `type`, or 0 */
    int64_t minor;      /* of the Python version */
    void (*describe)(struct type *);
};

struct totals {
    uint64_t blocks, live_bytes, free_bytes, opaque_bytes, swapped_pages;
};

/* One large block, or small ones that follow each other. */
struct extent {
    uint64_t start, end;
    uint64_t resident_bytes; /* of a large block */
    uint32_t first;          /* block */
    uint32_t first_word;     /* of the bitmap; 0 for a large block */
};

struct block {
    uint64_t start, end;
    uint32_t id;
};

struct sample {
    uint64_t address, size_bytes, weight_bytes;
};

/* Blocks that wait their turn, taken in the order of their addresses so that the cache hits. */
struct queue {
    uint64_t *bits;
    VECTOR(uint32_t) words;
};

/* How good a pointer is as evidence. Weaker ones are followed only when the stronger run out. */
enum strength { STRONG, NATIVE, INTERIOR, STRENGTHS };
enum phase { SPREADING, EXPLAINING, COUNTING, REFERRING };

struct walk {
    struct settings given;
    struct totals totals;
    jmp_buf escape;
    int failure;
    uint64_t page_bytes, work_bytes, work_budget_bytes;
    VECTOR(struct region) regions;
    uint64_t line_tags[LINES];
    char (*lines)[LINE_BYTES];

    VECTOR(struct extent) extents;
    VECTOR(uint64_t) starts; /* a bit for each grain */
    VECTOR(uint32_t) ranks;  /* for each word of `starts`, the id of the next block to start */
    VECTOR(uint8_t) states;  /* by id; 0 is none */
    size_t latest_extent;
    uint32_t first_late; /* blocks from here on were found after the census */
    VECTOR(struct block) late;
    uint32_t *late_slots;

    VECTOR(struct type) types;
    uint32_t type_slots[TYPE_SLOTS];
    uint64_t strangers[STRANGER_SLOTS]; /* addresses that proved not to be types */
    VECTOR(uint64_t) listed;

    enum phase phase;
    uint64_t pointers_met;
    struct queue queues[STRENGTHS], turn;
    uint64_t *put_off; /* a bit for each block whose pointers wait for walk_take_up */
    uint32_t *parent_groups;
    VECTOR(uint32_t) parents;
    VECTOR(uint64_t) roots;
    uint8_t *pointers; /* how many were found to each block that no root reaches */
    int64_t missing;   /* wanted blocks that are not reached yet */

    uint64_t restless[RESTLESS];
    size_t restless_count;
    bool is_rereading; /* the pointers that are followed now are a variable's, read once more */
    uint64_t restless_owner, restless_run, restless_bytes;
};

/* pages.c */
_Noreturn void fail(struct walk *, enum failure);
void *allocate(struct walk *, size_t bytes);
void vector_reserve(struct walk *, void **at, size_t *room, size_t wanted, size_t item_bytes);
const struct region *region_of(const struct walk *, uint64_t address);
/* Whether one of malloc's heaps may have grown over this address since the census. */
bool may_be_new_heap(const struct walk *, uint64_t address);
/* What is not resident, or is not safe to read, reads as zeros. */
void fetch(struct walk *, uint64_t address, void *into, size_t bytes);
uint64_t word_at(struct walk *, uint64_t address);
void forget_pages(struct walk *);
/* The first resident address from `start` on, or `end`. */
uint64_t next_resident(struct walk *, uint64_t start, uint64_t end);
uint64_t resident_bytes(struct walk *, uint64_t start, uint64_t end);

/* blocks.c */
void add_block(struct walk *, uint64_t start, uint64_t end, uint8_t state);
void mark_free(struct walk *, struct block);
bool block_at(struct walk *, uint64_t address, struct block *);
struct block block_by_id(const struct walk *, uint32_t id);
/* Steps through the census in order. Begin with a block of zeros. */
bool next_block(const struct walk *, struct block *, size_t *extent);

/* census.c */
/* The end of the chunk in use whose contents start here, or 0. */
uint64_t chunk_end(struct walk *, uint64_t address);

/* objects.c */
/* The type of the living object that starts with these two words, if they are such a start. */
struct type *type_of(struct walk *, uint64_t references, uint64_t type);
uint8_t classify(struct walk *, uint64_t start, uint64_t end);
/* Follows every pointer in a block. */
void expand(struct walk *, uint32_t id);

/* reach.c */
void follow(struct walk *, uint32_t from, uint64_t pointer, bool is_from_object);
/* Gives an object the block that it keeps its contents in. Returns that block's end, or 0. */
uint64_t claim(struct walk *, uint32_t owner, uint64_t pointer);
/* Follows a pointer to an object's own dict without a step of distance. */
void follow_at_once(struct walk *, uint32_t owner, uint64_t pointer);
/* Notes that a block has died or moved its contents since it was reached. */
void note_changed(struct walk *, uint32_t id);
uint32_t parent_of(const struct walk *, uint32_t id);
void set_parent(struct walk *, uint32_t id, uint32_t parent);
/* Makes this owner the parent of a block that was reached before, unless that closes a loop. */
bool adopt(struct walk *, uint32_t owner, uint32_t id);
void add_roots(struct walk *, uint64_t start, uint64_t end, bool are_objects);
void spread(struct walk *, int weakest);

/* restless.c */
/* The owner is a block or a root. Either may be 0. */
void note_restless(struct walk *, uint64_t owner, uint32_t id);
/* Returns whether the owner, whose pointer this is, has become the block's parent. */
bool reread(struct walk *, uint32_t owner, uint32_t id, uint64_t pointer);

static inline bool is_reached(const struct walk *walk, uint32_t id) {
    return walk->states.at[id] & REACHED;
}

static inline bool is_put_off(const struct walk *walk, uint32_t id) {
    return walk->put_off[id / 64] >> id % 64 & 1;
}

static inline int kind_of(const struct walk *walk, uint32_t id) {
    return walk->states.at[id] & KIND_MASK;
}

static inline uint64_t object_in(const struct walk *walk, struct block block) {
    return block.start + GRAIN * MAX(kind_of(walk, block.id) - OBJECT, 0);
}

static inline uint32_t slot_for(uint64_t address, uint32_t slots) {
    return (uint32_t)(address * 0x9e3779b97f4a7c15ULL >> 40) % slots;
}

#endif
