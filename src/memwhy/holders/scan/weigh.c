/* Measures a holder's retained size: the blocks that only it leads to.
 *
 * A second traversal starts with a gate closed at each holder, and reaches everything else. Then
 * each gate is opened by itself, the newly reached blocks are added up, and their marks are
 * removed again. So blocks that two holders share count for both. A gate is either a block whose
 * pointers are deferred, or a range of pointers that reads as zeros. */
#include "scan.h"

#include <string.h>

enum { MAX_REFERRERS = 4096 };

static void empty(struct queue *queue) {
    for (size_t index = 0; index < queue->words.count; index++)
        queue->bits[queue->words.items[index]] = 0;
    queue->words.count = 0;
}

static size_t bitmap_bytes(const struct walk *walk) {
    return ((walk->first_late + LATE_BLOCKS) / 64 + 1) * 8;
}

/* Forgets the first traversal. The next one goes on until nothing is left to reach. */
EXPORT int64_t walk_restart(struct walk *walk) {
    GUARD(walk);
    for (size_t id = 0; id < walk->states.count; id++)
        walk->states.items[id] &= ~(REACHED | EXPLAINED);
    for (int strength = 0; strength < STRENGTHS; strength++)
        empty(&walk->queues[strength]);
    memset(walk->visited, 0, sizeof walk->visited);
    memset(walk->deferred, 0, bitmap_bytes(walk));
    memset(walk->parents.items, 0, walk->parents.count * sizeof *walk->parents.items);
    release_counts(walk);
    walk->weighed = allocate(walk, bitmap_bytes(walk));
    walk->set_aside.bits = allocate(walk, bitmap_bytes(walk));
    walk->rescan_count = walk->rescan_bytes = walk->work_bytes = 0;
    walk->is_exhaustive = true;
    forget_pages(walk);
    return 0;
}

/* Closes a gate, and returns its number. The gate is the range of `bytes` at the address or, if
 * that is 0, the block there. */
EXPORT int64_t walk_close_gate(struct walk *walk, uint64_t address, uint64_t bytes) {
    GUARD(walk);
    uint32_t id = bytes ? 0 : block_for(walk, address);
    if (id)
        set_deferred(walk, id, true);
    PUSH(walk, walk->gates, (struct gate){address, address + bytes, id, false});
    forget_pages(walk);
    return walk->gates.count - 1;
}

void note_referrer(struct walk *walk, uint32_t from, uint32_t id) {
    if (from & IS_ROOT || walk->referrers.count == MAX_REFERRERS)
        return;
    for (size_t index = 0; index < walk->gates.count; index++)
        if (walk->gates.items[index].id == id)
            PUSH(walk, walk->referrers, (struct referrer){index, from});
}

/* Writes the objects that were seen to point to a gate's block, each with its own parent or 0. */
EXPORT int64_t walk_referrers(struct walk *walk, uint64_t gate, uint64_t (*pairs)[2],
                              size_t capacity) {
    size_t count = 0;
    for (size_t index = 0; index < walk->referrers.count && count < capacity; index++) {
        uint32_t id = walk->referrers.items[index].from, parent = parent_of(walk, id);
        if (walk->referrers.items[index].gate != gate || kind_of(walk, id) < OBJECT)
            continue;
        bool has_parent = parent && !(parent & IS_ROOT) && kind_of(walk, parent) >= OBJECT;
        pairs[count][0] = object_in(walk, block_by_id(walk, id));
        pairs[count++][1] = has_parent ? object_in(walk, block_by_id(walk, parent)) : 0;
    }
    return count;
}

/* Returns a block's size. A late block has no known size, so retained sizes are as of the
 * census. */
static uint64_t bytes_of(struct walk *walk, uint32_t id) {
    return id < walk->first_late ? block_bytes(walk, block_by_id(walk, id)) : 0;
}

static bool is_weighed(const struct walk *walk, uint32_t id) {
    return walk->weighed[id / 64] >> id % 64 & 1;
}

static void swap_interior_queue(struct walk *walk) {
    struct queue queue = walk->queues[INTERIOR];
    walk->queues[INTERIOR] = walk->set_aside;
    walk->set_aside = queue;
}

/* The traversal may have stopped short of interior pointers. Those that it left in the queue have
 * nothing to do with this gate, so they are set aside meanwhile. */
static void open_gate(struct walk *walk, struct gate *gate) {
    swap_interior_queue(walk);
    gate->is_open = true;
    if (gate->id) {
        set_deferred(walk, gate->id, false);
        expand(walk, gate->id);
    } else {
        forget_pages(walk);
        add_roots(walk, gate->start, gate->end, false);
    }
    spread(walk, INTERIOR);
    swap_interior_queue(walk);
    gate->is_open = false;
    if (gate->id)
        set_deferred(walk, gate->id, true);
    else
        forget_pages(walk);
}

/* Returns the bytes that a gate retains, and sets `is_retained` for each of the addresses. The
 * traversal with all gates closed must have finished. */
EXPORT int64_t walk_weigh(struct walk *walk, uint64_t number, const uint64_t *addresses,
                          bool *is_retained, size_t count) {
    GUARD(walk);
    struct gate *gate = &walk->gates.items[number];
    walk->is_weighing = true;
    walk->work_bytes = 0;
    open_gate(walk, gate);
    walk->is_weighing = false;
    struct block block;
    for (size_t index = 0; index < count; index++)
        is_retained[index] = block_at(walk, addresses[index], &block) &&
                             (is_weighed(walk, block.id) || block.id == gate->id);
    uint64_t bytes = gate->id && !is_weighed(walk, gate->id) ? bytes_of(walk, gate->id) : 0;
    for (size_t word = 0; word * 64 < walk->states.count; word++)
        for (uint64_t *bits = &walk->weighed[word]; *bits; *bits &= *bits - 1) {
            uint32_t id = word * 64 + __builtin_ctzll(*bits);
            bytes += bytes_of(walk, id);
            walk->states.items[id] &= ~REACHED;
        }
    return bytes;
}
