/* Reads again the parts of a heap that changed during the traversal.
 *
 * A variable that is rebound again and again, as by `rows = rows + [row]`, may point to a dead
 * container by the time that the traversal follows it. All its entries would then seem lost. So
 * the blocks around such a change are queued, and each is read again together with its target. */
#include "scan.h"

#include <string.h>

enum {
    LEAST_ENTRIES = 64,        /* a shorter container is not worth reading again */
    MAX_VARIABLES = 4096,      /* a larger dict is data, and not a namespace */
    MAX_OF_ONE_OWNER = 4,      /* an owner of more new blocks is a container, not a variable */
    MAX_WORK_BYTES = 64 << 20, /* for all rescans of one traversal */
    NEW_HEAP_BYTES = 16 << 20, /* how far past a heap's old end strays are looked for */
    /* Enough to get from a tensor's Python object to its autograd graph. */
    RENEWED_DEPTH = 3,
    RENEWED_BYTES = 512,
};

static void add_to_queue(struct walk *walk, uint64_t place) {
    for (size_t index = 0; index < walk->rescan_count; index++)
        if (walk->rescan_queue[index] == place)
            return;
    if (walk->rescan_count < MAX_RESCANS)
        walk->rescan_queue[walk->rescan_count++] = place;
}

void queue_rescan(struct walk *walk, uint64_t owner, uint32_t id) {
    if (walk->phase != SPREADING || walk->rescan_count == MAX_RESCANS)
        return;
    walk->rescan_run = owner == walk->rescan_owner ? walk->rescan_run + 1 : 0;
    walk->rescan_owner = owner;
    if (owner && !walk->rescan_run)
        add_to_queue(walk, owner);
    /* An object is read again through its owner, as its address may be another's by then. */
    if (id && kind_of(walk, id) == RAW && walk->rescan_run < MAX_OF_ONE_OWNER)
        add_to_queue(walk, id);
}

/* Expands an object again, with the small native blocks up to `depth` behind it.
 *
 * `total = total + loss` makes a new object and new native blocks at each step. They may reuse
 * the addresses of dead ones that the traversal has already passed. */
static void renew(struct walk *walk, uint32_t id, int depth) {
    struct block block = block_by_id(walk, id), child;
    expand(walk, id);
    for (uint64_t at = block.start; depth && at < MIN(block.end, block.start + RENEWED_BYTES);
         at += 8) {
        uint64_t pointer = word_at(walk, at);
        if (block_at(walk, pointer, &child) && child.start == pointer &&
            kind_of(walk, child.id) == RAW && child.end - child.start <= RENEWED_BYTES &&
            is_reached(walk, child.id))
            renew(walk, child.id, depth - 1);
    }
}

/* New lists and dicts reuse the addresses of dead ones, so a block that was reached before may
 * hold another container now. If that has a refcount of 1, its only owner is the variable that
 * was just read, so it is adopted and expanded again. */
bool reread(struct walk *walk, uint32_t owner, uint32_t id, uint64_t pointer) {
    if (kind_of(walk, id) < OBJECT || walk->states.items[id] & LEAF)
        return false;
    const struct type *type = type_of(walk, pointer);
    if (!type && !(owner & IS_ROOT))
        queue_rescan(walk, owner, 0);
    if (type && type->form == FORM_PLAIN && walk->is_renewing && is_reached(walk, id)) {
        bool is_own = references_of(walk, pointer) == 1 && adopt(walk, owner, id);
        walk->is_rereading = false;
        renew(walk, id, RENEWED_DEPTH);
        walk->is_rereading = true;
        return is_own;
    }
    if (!type || type->form < FORM_LIST || type->form > FORM_SET ||
        references_of(walk, pointer) != 1)
        return false;
    if (!(owner & IS_ROOT) && parent_of(walk, id) != owner)
        queue_rescan(walk, owner, 0);
    if (word_at(walk, pointer + walk->python.object_size) < LEAST_ENTRIES ||
        !adopt(walk, owner, id))
        return false;
    walk->is_rereading = false;
    expand(walk, id);
    walk->is_rereading = true;
    return true;
}

/* Whether a block is an instance or a small dict, whose fields may have been rebound. */
static bool has_variables(struct walk *walk, uint32_t id) {
    if (kind_of(walk, id) < OBJECT || walk->states.items[id] & LEAF)
        return false;
    uint64_t object = object_in(walk, block_by_id(walk, id));
    const struct type *type = type_of(walk, object);
    return type && (type->form == FORM_PLAIN ||
                    (type->form == FORM_DICT &&
                     word_at(walk, object + walk->python.object_size) <= MAX_VARIABLES));
}

static void expand_again(struct walk *walk, uint32_t id) {
    walk->states.items[id] &= ~NO_POINTERS;
    walk->is_rereading = has_variables(walk, id);
    expand(walk, id);
    walk->is_rereading = false;
}

/* Reads the variables of every reached object again, which can cost as much as a traversal.
 * Returns how many wanted blocks are still missing. */
EXPORT int64_t walk_rescan_all(struct walk *walk) {
    GUARD(walk);
    forget_pages(walk);
    for (uint32_t id = 1; id < walk->first_late && walk->missing; id++) {
        if (walk->work_bytes > walk->work_budget_bytes / 2)
            break;
        if (is_reached(walk, id) && has_variables(walk, id)) {
            expand_again(walk, id);
            spread(walk, STRONG);
        }
    }
    return walk->missing;
}

/* As walk_add_roots, for a frame's variables that were added before. */
EXPORT int64_t walk_add_roots_again(struct walk *walk, uint64_t start, uint64_t end) {
    GUARD(walk);
    forget_pages(walk);
    walk->is_rereading = true;
    add_roots(walk, start, end, true);
    walk->is_rereading = false;
    return 0;
}

/* Reads a frame's variables again, with the native blocks behind them. If `end` is 0, `start` is
 * a dict of variables. */
EXPORT int64_t walk_renew(struct walk *walk, uint64_t start, uint64_t end) {
    GUARD(walk);
    forget_pages(walk);
    uint32_t id = end ? 0 : block_for(walk, start);
    walk->is_renewing = walk->is_rereading = true;
    if (id)
        expand(walk, id);
    else
        add_roots(walk, start, end, true);
    walk->is_renewing = walk->is_rereading = false;
    spread(walk, NATIVE);
    return 0;
}

/* Reads each queued block and root again. Returns how many wanted blocks are still missing. */
EXPORT int64_t walk_rescan_changed(struct walk *walk, uint64_t weakest) {
    GUARD(walk);
    for (size_t index = 0; index < walk->rescan_count && walk->missing; index++) {
        uint64_t place = walk->rescan_queue[index], before_bytes = walk->work_bytes;
        if (walk->rescan_bytes > MAX_WORK_BYTES)
            break;
        forget_pages(walk);
        if (place & RESCAN_ROOT)
            add_roots(walk, place & ~RESCAN_ROOT, (place & ~RESCAN_ROOT) + 8, false);
        else
            expand_again(walk, place);
        walk->rescan_bytes += walk->work_bytes - before_bytes;
        spread(walk, weakest);
    }
    return walk->missing;
}

/* Marks each missing block that a word in this range points to, and returns how many were new. */
static int mark_strays(struct walk *walk, uint64_t start, uint64_t end, uint64_t *bits) {
    int count = 0;
    for (uint64_t next; (start = next_resident(walk, start, end)) < end; start = next) {
        next = MIN(end, (start | (LEAST_PAGE_BYTES - 1)) + 1);
        for (uint64_t at = start; at < next; at += 8) {
            struct block block;
            uint64_t pointer = word_at(walk, at);
            if (!pointer || pointer % GRAIN || !block_at(walk, pointer, &block) ||
                (walk->states.items[block.id] & (WANTED | REACHED)) != WANTED ||
                pointer != object_in(walk, block))
                continue;
            count += !(bits[block.id / 64] >> block.id % 64 & 1);
            bits[block.id / 64] |= 1ULL << block.id % 64;
        }
    }
    return count;
}

/* Counts the missing blocks that have a pointer in freed or newly grown heap memory. If most do,
 * their container was rebuilt faster than it could be read, and left old copies there. */
EXPORT int64_t walk_count_strays(struct walk *walk) {
    GUARD(walk);
    forget_pages(walk);
    uint64_t *bits = walk->level.bits; /* this queue is empty between two levels */
    int count = 0;
    struct block block = {0};
    for (size_t index = 0; next_block(walk, &block, &index);)
        if (kind_of(walk, block.id) == FREE && block.end - block.start > 8 * LEAST_ENTRIES &&
            !is_in_records(walk, block.start))
            count += mark_strays(walk, block.start, block.end, bits);
    for (size_t index = 0; index < walk->regions.count; index++) {
        const struct region *at = &walk->regions.items[index];
        uint64_t end = MIN(at->heap_end, at->end + NEW_HEAP_BYTES);
        end = index + 1 < walk->regions.count ? MIN(end, at[1].start) : end;
        count += mark_strays(walk, at->end, end, bits);
    }
    if (count)
        memset(bits, 0, (walk->first_late / 64 + 1) * 8);
    return count;
}
