/* The traversal: a breadth-first search from the roots, which records each block's parent.
 *
 * Roots are added in groups, the most meaningful first, so a block gets its path from the best
 * root that reaches it. Blocks that no root reaches, called orphans, are then classified as lost
 * or as kept by a cycle. */
#include "scan.h"

#include <stdlib.h>
#include <string.h>

enum {
    GROUP = 64,                /* parents are allocated for this many blocks at a time */
    MAX_POINTERS = 255,        /* a block's count of pointers saturates here */
    TABLE_BYTES_PER_BLOCK = 6, /* its parent, and its count of pointers */
    LATE_OBJECT_BYTES = 1024,  /* the most that is searched of a late object of fixed size */
    ROOT_BATCH_WORDS = 512,
};

static void enqueue(struct walk *walk, struct queue *queue, uint32_t id) {
    if (!queue->bits[id / 64])
        PUSH(walk, queue->words, id / 64);
    queue->bits[id / 64] |= 1ULL << id % 64;
}

static bool is_queued(const struct queue *queue, uint32_t id) {
    return queue->bits[id / 64] >> id % 64 & 1;
}

uint32_t parent_of(const struct walk *walk, uint32_t id) {
    uint32_t group = walk->parent_groups[id / GROUP];
    return group ? walk->parents.items[(size_t)(group - 1) * GROUP + id % GROUP] : 0;
}

/* A leaf is on no other block's path, so it needs a parent only if it is wanted itself. */
static bool needs_parent(const struct walk *walk, uint32_t id) {
    return (walk->states.items[id] & (LEAF | WANTED)) != LEAF;
}

void set_parent(struct walk *walk, uint32_t id, uint32_t parent) {
    if (!needs_parent(walk, id))
        return;
    uint32_t *group = &walk->parent_groups[id / GROUP];
    if (!*group) {
        RESERVE(walk, walk->parents, walk->parents.count + GROUP);
        memset(walk->parents.items + walk->parents.count, 0, GROUP * sizeof(uint32_t));
        walk->parents.count += GROUP;
        *group = walk->parents.count / GROUP;
    }
    walk->parents.items[(size_t)(*group - 1) * GROUP + id % GROUP] = parent;
}

static void mark(struct walk *walk, uint32_t id) {
    walk->missing -= !!(walk->states.items[id] & WANTED);
    walk->states.items[id] |= REACHED;
    if (walk->is_weighing)
        walk->weighed[id / 64] |= 1ULL << id % 64;
}

/* Handles a pointer to a block, as the phase requires. Returns whether `from` became its parent. */
static bool link_to(struct walk *walk, uint32_t from, uint32_t id, enum strength strength) {
    if (walk->gates.count && is_deferred(walk, id))
        note_referrer(walk, from, id);
    if (is_reached(walk, id))
        return false;
    if (walk->phase != SPREADING) {
        /* A string's or a list's pointer into its own block keeps nothing. */
        if (from == id && strength == INTERIOR)
            return false;
        if (walk->phase != REFERRING)
            walk->pointers[id] += walk->pointers[id] < MAX_POINTERS;
        else if (!parent_of(walk, id) || parent_of(walk, id) == id)
            set_parent(walk, id, from);
        return false;
    }
    for (int other = NATIVE; other <= (int)strength; other++)
        if (is_queued(&walk->queues[other], id))
            return false;
    set_parent(walk, id, from);
    if (strength == STRONG)
        mark(walk, id);
    if (strength != STRONG || !(walk->states.items[id] & LEAF))
        enqueue(walk, &walk->queues[strength], id);
    return true;
}

/* Returns the id of a static object or of a block allocated after the census, adding it if it is
 * new, or 0. The head of a growing linked list is always such a block, and without it the whole
 * list would seem lost. */
static uint32_t late_block(struct walk *walk, uint64_t address, bool may_be_chunk) {
    uint32_t slot = slot_for(address, 2 * LATE_BLOCKS), id;
    for (; (id = walk->late_slots[slot]); slot = (slot + 1) % (2 * LATE_BLOCKS))
        if (walk->late.items[id - walk->first_late].start == address)
            return id;
    if (walk->late.count == LATE_BLOCKS || walk->phase != SPREADING)
        return 0;
    const struct type *type = type_of(walk, address);
    uint64_t end = may_be_chunk && !type ? live_block_end(walk, address) : 0;
    uint8_t state = !type ? RAW : type->form == FORM_LEAF ? OBJECT | LEAF : OBJECT;
    if (type)
        end = address + (type->item_bytes ? LARGE_BYTES : LATE_OBJECT_BYTES);
    if (!end)
        return 0;
    id = walk->late_slots[slot] = walk->states.count;
    PUSH(walk, walk->late, (struct block){address, end, id});
    PUSH(walk, walk->states, state);
    return id;
}

/* Whether a chunk of the census has since been freed, and a new one cut from it here. */
static bool is_in_former_chunk(struct walk *walk, struct block block, uint64_t pointer) {
    return pointer % GRAIN == 0 && walk->phase == SPREADING && !slab_at(walk, pointer) &&
           live_block_end(walk, pointer) && live_block_end(walk, block.start) != block.end;
}

/* Returns the id of the block that a pointer keeps, or 0, and sets the pointer's strength. */
static uint32_t target_of(struct walk *walk, uint64_t pointer, bool is_from_object,
                          enum strength *strength) {
    struct block block;
    int kind = block_at(walk, pointer, &block) ? kind_of(walk, block.id) : -1;
    *strength = STRONG;
    if (kind >= OBJECT && pointer == object_in(walk, block))
        return is_from_object || !(walk->states.items[block.id] & EXPLAINED) ? block.id : 0;
    if (kind == RAW && pointer == block.start) {
        *strength = is_from_object ? NATIVE : STRONG;
        return block.id;
    }
    bool is_aligned = pointer % 8 == 0;
    if (kind == RAW && is_in_former_chunk(walk, block, pointer))
        kind = FREE;
    /* A block that was on one of Python's free lists may hold a new object by now. */
    bool is_reused = kind == RAW && walk->states.items[block.id] & LEAF && is_from_object;
    if (kind == RAW && !is_reused) {
        /* A chunk's last grain is the next one's header. An unaligned low address is likely an
         * integer. */
        bool is_inside = pointer < block.end - GRAIN || slab_at(walk, pointer);
        *strength = INTERIOR;
        return is_inside && (is_aligned || pointer >> 32) ? block.id : 0;
    }
    bool is_in_heap = kind == FREE || (kind < 0 && is_aligned &&
                                       (may_be_new_heap(walk, pointer) || slab_at(walk, pointer)));
    /* realloc moves a large array to a mapping of its own, which may be younger than the census. */
    is_in_heap |= kind <= OPAQUE && pointer % LEAST_PAGE_BYTES == GRAIN;
    if (kind >= OBJECT || !is_aligned || !(is_in_heap || is_from_object))
        return 0;
    uint32_t id = late_block(walk, pointer, is_in_heap || !region_of(walk, pointer));
    *strength = id && is_from_object && kind_of(walk, id) == RAW ? NATIVE : STRONG;
    return id;
}

/* Whether a pointer leads to heap memory that the census did not find in use. */
static bool is_newer_than_census(struct walk *walk, uint32_t id, uint64_t pointer) {
    if ((id && id < walk->first_late) || pointer % GRAIN)
        return false;
    struct block block;
    if (block_at(walk, pointer, &block))
        return id || kind_of(walk, block.id) == FREE || walk->states.items[block.id] & LEAF;
    return may_be_new_heap(walk, pointer) || (id && !region_of(walk, pointer));
}

void follow(struct walk *walk, uint32_t from, uint64_t pointer, bool is_from_object) {
    /* Most objects point to the same few types and interned strings, which need no second visit. */
    uint64_t *visited = &walk->visited[slot_for(pointer, VISITED_SLOTS)];
    bool can_skip =
        is_from_object && walk->phase == SPREADING && !walk->is_rereading && !walk->gates.count;
    if (can_skip && *visited == pointer)
        return;
    enum strength strength;
    uint32_t id = target_of(walk, pointer, is_from_object, &strength);
    if (can_skip && id && is_reached(walk, id) && !is_newer_than_census(walk, id, pointer))
        *visited = pointer;
    walk->pointers_met += id != 0;
    /* In a slab, nothing proves that a late block starts at this address, and a pointer from an
     * older block may be stale. */
    if (id >= walk->first_late && from < walk->first_late && kind_of(walk, id) == RAW &&
        slab_at(walk, pointer))
        strength = INTERIOR;
    if (id && !(walk->is_rereading && reread(walk, from, id, pointer)))
        link_to(walk, from, id, strength);
    if (from < walk->first_late && (id || is_from_object) &&
        is_newer_than_census(walk, id, pointer))
        queue_rescan(walk, from, id);
}

bool adopt(struct walk *walk, uint32_t owner, uint32_t id) {
    uint32_t above = owner;
    for (int step = 0; above && !(above & IS_ROOT); above = parent_of(walk, above))
        if (above == id || step++ == NEAR_ROOT)
            return false;
    set_parent(walk, id, owner);
    if (!is_reached(walk, id))
        mark(walk, id);
    return true;
}

void note_changed(struct walk *walk, uint32_t id) {
    uint32_t parent = parent_of(walk, id);
    queue_rescan(walk, parent & IS_ROOT ? 0 : parent, id);
}

uint64_t claim(struct walk *walk, uint32_t owner, uint64_t pointer) {
    struct block block;
    if (!block_at(walk, pointer, &block) || kind_of(walk, block.id) <= OPAQUE)
        return 0;
    /* An array of references can look like an object, but no object starts where the array does. */
    bool is_contents = kind_of(walk, block.id) == RAW || pointer == block.start;
    if (is_contents && block.id != owner && walk->phase != EXPLAINING &&
        !is_reached(walk, block.id)) {
        /* The entries have the owner as their parent, so no other path goes through this block. */
        if (walk->states.items[block.id] & WANTED)
            set_parent(walk, block.id, owner);
        mark(walk, block.id);
    }
    return block.end;
}

void follow_at_once(struct walk *walk, uint32_t owner, uint64_t pointer) {
    enum strength strength;
    uint32_t id = target_of(walk, pointer, true, &strength);
    if (!id)
        return;
    const struct type *type = type_of(walk, pointer);
    if (walk->phase != SPREADING || is_reached(walk, id) || strength != STRONG || !type ||
        type->form != FORM_DICT || type->dict_offset) {
        link_to(walk, owner, id, strength);
        return;
    }
    set_parent(walk, id, owner);
    mark(walk, id);
    expand(walk, id);
}

static int by_value(const void *a, const void *b) {
    uint32_t first = *(const uint32_t *)a, second = *(const uint32_t *)b;
    return (first > second) - (first < second);
}

static bool is_class(struct walk *walk, uint32_t id) {
    uint64_t object = object_in(walk, block_by_id(walk, id));
    const struct type *type = type_of(walk, object);
    return type && type->form == FORM_CLASS;
}

/* Takes every block in one queue. Strong ones are expanded, and weaker ones are marked and moved
 * to the strong queue. With `only_classes`, blocks other than classes stay queued. */
static void expand_level(struct walk *walk, enum strength strength, bool only_classes) {
    struct queue level = walk->queues[strength];
    walk->queues[strength] = walk->level;
    walk->level = level;
    qsort(level.words.items, level.words.count, sizeof(uint32_t), by_value);
    for (size_t index = 0; index < level.words.count; index++) {
        uint32_t word = level.words.items[index];
        for (; level.bits[word]; level.bits[word] &= level.bits[word] - 1) {
            uint32_t id = word * 64 + __builtin_ctzll(level.bits[word]);
            if (strength != STRONG && is_reached(walk, id))
                continue;
            if (strength != STRONG)
                mark(walk, id);
            if (strength != STRONG || (only_classes && !is_class(walk, id)))
                enqueue(walk, &walk->queues[STRONG], id);
            else if (has_work_left(walk))
                expand(walk, id);
        }
    }
    walk->level.words.count = 0;
}

void spread(struct walk *walk, int weakest) {
    for (int strength = STRONG; strength <= weakest && has_work_left(walk);) {
        if (walk->queues[strength].words.count) {
            expand_level(walk, strength, false);
            strength = STRONG;
        } else {
            strength++;
        }
    }
}

/* Sets the blocks to find paths to, and allocates the traversal's tables. Call it once, before
 * any roots are added. Returns how many of the blocks are in use. */
EXPORT int64_t walk_want(struct walk *walk, const uint64_t *addresses, size_t count) {
    GUARD(walk);
    size_t ids = walk->first_late + LATE_BLOCKS;
    for (int strength = 0; strength < STRENGTHS; strength++)
        walk->queues[strength].bits = allocate(walk, (ids / 64 + 1) * 8);
    walk->level.bits = allocate(walk, (ids / 64 + 1) * 8);
    walk->deferred = allocate(walk, (ids / 64 + 1) * 8);
    walk->parent_groups = allocate(walk, (ids / GROUP + 1) * sizeof(uint32_t));
    walk->late_slots = allocate(walk, 2 * LATE_BLOCKS * sizeof(uint32_t));
    PUSH(walk, walk->roots, ROOT_NONE);
    widen_cache(walk, TABLE_BYTES_PER_BLOCK * ids); /* a traversal reads pages many times over */
    struct block block;
    for (size_t index = 0; index < count; index++)
        if (block_at(walk, addresses[index], &block) && kind_of(walk, block.id) > OPAQUE) {
            walk->missing += !(walk->states.items[block.id] & WANTED);
            walk->states.items[block.id] |= WANTED;
        }
    return walk->missing;
}

/* Adds modules as roots. A global that several modules share goes to the earliest, and a class
 * in a module counts as being as near as the module itself. */
EXPORT int64_t walk_add_modules(struct walk *walk, const uint64_t *modules, size_t count) {
    GUARD(walk);
    enum strength strength;
    for (int is_opening = 0; is_opening < 2; is_opening++)
        for (size_t index = 0; index < count; index++) {
            uint32_t id = target_of(walk, modules[index], true, &strength);
            if (id && is_opening) {
                expand(walk, id);
            } else if (id && !is_reached(walk, id)) {
                set_parent(walk, id, IS_ROOT | walk->roots.count);
                PUSH(walk, walk->roots, modules[index]);
                mark(walk, id);
            }
        }
    expand_level(walk, STRONG, true);
    return 0;
}

/* Takes a block out of the walk, so that its pointers keep nothing. */
EXPORT int64_t walk_ignore(struct walk *walk, uint64_t address) {
    struct block block;
    if (block_at(walk, address, &block) && !is_reached(walk, block.id))
        mark(walk, block.id);
    return 0;
}

uint32_t block_for(struct walk *walk, uint64_t address) {
    enum strength strength;
    return target_of(walk, address, true, &strength);
}

/* Whether the traversal has reached the object at this address. */
EXPORT int64_t walk_has_reached(struct walk *walk, uint64_t address) {
    GUARD(walk);
    uint32_t id = block_for(walk, address);
    return id && is_reached(walk, id);
}

EXPORT int64_t walk_has_reached_block(struct walk *walk, uint64_t address) {
    struct block block;
    return block_at(walk, address, &block) && is_reached(walk, block.id);
}

/* Leaves a block's pointers unfollowed until walk_resume. The block itself can still be reached. */
EXPORT int64_t walk_defer(struct walk *walk, uint64_t address) {
    struct block block;
    if (block_at(walk, address, &block))
        set_deferred(walk, block.id, true);
    return 0;
}

EXPORT int64_t walk_resume(struct walk *walk, uint64_t address) {
    GUARD(walk);
    struct block block;
    if (!block_at(walk, address, &block))
        return 0;
    set_deferred(walk, block.id, false);
    if (is_reached(walk, block.id))
        enqueue(walk, &walk->queues[STRONG], block.id);
    return 0;
}

void add_roots(struct walk *walk, uint64_t start, uint64_t end, bool are_objects) {
    uint64_t words[ROOT_BATCH_WORDS];
    for (uint64_t at = start, count; at + 8 <= end; at += count * 8) {
        count = MIN((end - at) / 8, ROOT_BATCH_WORDS);
        fetch(walk, at, words, count * 8);
        for (size_t index = 0; index < count; index++) {
            enum strength strength;
            uint32_t id = words[index] ? target_of(walk, words[index], are_objects, &strength) : 0;
            uint32_t root = IS_ROOT | walk->roots.count;
            bool is_taken = id && walk->is_rereading && reread(walk, root, id, words[index]);
            if (is_taken || (id && link_to(walk, root, id, strength) && needs_parent(walk, id)))
                PUSH(walk, walk->roots, at + 8 * index);
            if (id && !are_objects && is_newer_than_census(walk, id, words[index]))
                queue_rescan(walk, RESCAN_ROOT | (at + 8 * index), id);
        }
    }
}

/* Adds the resident pages of a range as roots. Pages of heap blocks are left out, since the
 * kernel may have merged their mapping with a stack's. */
static __attribute__((noinline)) void add_native_roots(struct walk *walk, uint64_t start,
                                                       uint64_t end) {
    struct block block;
    for (uint64_t next; (start = next_resident(walk, start, end)) < end; start = next) {
        next = MIN(end, (start | (walk->page_bytes - 1)) + 1);
        if (!block_at(walk, next - 1, &block) || kind_of(walk, block.id) == OPAQUE)
            add_roots(walk, start, next, false);
    }
}

/* Adds each word in a range as a root, which is known by the word's address. */
EXPORT int64_t walk_add_roots(struct walk *walk, uint64_t start, uint64_t end,
                              uint64_t are_objects) {
    GUARD(walk);
    forget_pages(walk); /* a root that is read now may point to what was written just now */
    if (are_objects)
        add_roots(walk, start, end, true);
    else
        add_native_roots(walk, start, end);
    return 0;
}

EXPORT int64_t walk_add_opaque_roots(struct walk *walk) {
    GUARD(walk);
    struct block block = {0};
    for (size_t index = 0; next_block(walk, &block, &index);)
        if (kind_of(walk, block.id) == OPAQUE)
            add_roots(walk, block.start, block.end, false);
    return 0;
}

/* Follows pointers down to this strength. Returns how many wanted blocks are still missing. */
EXPORT int64_t walk_spread(struct walk *walk, uint64_t weakest) {
    GUARD(walk);
    spread(walk, weakest);
    return MAX(walk->missing, 0);
}

static bool is_orphan(const struct walk *walk, uint32_t id, bool is_object) {
    int kind = kind_of(walk, id);
    return !is_reached(walk, id) && (is_object ? kind >= OBJECT : kind == RAW);
}

/* Follows the pointers of every orphan in one of the counting phases. Objects go first, so that
 * they claim the blocks of their contents. */
static void expand_orphans(struct walk *walk, enum phase phase) {
    walk->phase = phase;
    for (int is_object = 1; is_object >= (phase == EXPLAINING); is_object--)
        for (uint32_t id = 1; id < walk->first_late; id++)
            if (is_orphan(walk, id, is_object) ||
                (is_object && is_deferred(walk, id) && is_reached(walk, id)))
                expand(walk, id);
    walk->phase = SPREADING;
}

/* True if the refcount exceeds the pointers found (a missing Py_DECREF). */
static bool has_lost_reference(struct walk *walk, uint32_t id) {
    uint8_t found = walk->pointers[id];
    return !found || (found < MAX_POINTERS &&
                      references_of(walk, object_in(walk, block_by_id(walk, id))) > found);
}

/* Allocates `pointers`. Only orphans' counts are written, and untouched pages cost nothing, so
 * only the pages with an orphan are charged to the budget. */
static void allocate_counts(struct walk *walk) {
    size_t bytes = 0, ids = walk->first_late + LATE_BLOCKS;
    for (size_t id = 0; id < walk->states.count; id++)
        if (kind_of(walk, id) != FREE && !is_reached(walk, id))
            bytes += walk->page_bytes, id |= walk->page_bytes - 1;
    walk->settings.budget_bytes += ids - MIN(ids, bytes);
    walk->pointers = allocate(walk, ids);
    walk->pointers_bytes = MIN(ids, bytes);
}

void release_counts(struct walk *walk) {
    free(walk->pointers);
    walk->pointers = NULL;
    walk->settings.budget_bytes += walk->pointers_bytes;
    walk->pointers_bytes = 0;
}

/* Marks as EXPLAINED each unreached object whose refcount is covered by pointers from other
 * unreached objects or from deferred blocks. Call it before adding native roots, which have many
 * stale pointers. */
EXPORT int64_t walk_explain_objects(struct walk *walk) {
    GUARD(walk);
    allocate_counts(walk);
    expand_orphans(walk, EXPLAINING);
    for (uint32_t id = 1; id < walk->first_late; id++)
        if (is_orphan(walk, id, true) && walk->pointers[id] < MAX_POINTERS &&
            !has_lost_reference(walk, id))
            walk->states.items[id] |= EXPLAINED;
    release_counts(walk);
    return 0;
}

EXPORT int64_t walk_is_explained(struct walk *walk, uint64_t address) {
    struct block block;
    return block_at(walk, address, &block) && walk->states.items[block.id] & EXPLAINED;
}

/* Gives every orphan a parent. One with no pointer to it, or with a leaked reference, is lost,
 * with all that it points to. Each of the rest has a pointer from another, so a cycle keeps it. */
EXPORT int64_t walk_classify_orphans(struct walk *walk) {
    GUARD(walk);
    allocate_counts(walk);
    expand_orphans(walk, COUNTING);
    for (int is_object = 1; is_object >= 0; is_object--) {
        for (uint32_t id = 1; id < walk->first_late; id++)
            if (is_orphan(walk, id, is_object) &&
                (is_object ? has_lost_reference(walk, id) : !walk->pointers[id]))
                link_to(walk, IS_ROOT | ROOT_NONE, id, STRONG);
        spread(walk, INTERIOR);
    }
    expand_orphans(walk, REFERRING);
    return 0;
}
