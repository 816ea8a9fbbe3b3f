/* Reads back the chain of parents by which a traversal reached a block. */
#include "scan.h"

/* Of a long path, NEAR_BLOCK steps are kept at the far end. Every LONG_PATH steps get a
 * shortcut. */
enum { NEAR_BLOCK = 16, LONG_PATH = 4096 };

/* `TrailNode` in ../heap.py. */
struct step {
    uint64_t address, size_bytes, kind;
};

static struct step step_for(struct walk *walk, uint32_t id) {
    struct block block = block_by_id(walk, id);
    return (struct step){object_in(walk, block), block.end - block.start,
                         MIN(kind_of(walk, id), OBJECT)};
}

static bool is_block(uint32_t id) {
    return id && !(id & IS_ROOT);
}

/* Writes the path to a block, root first, and returns its length: 0 if the block is free. For a
 * long path only both ends are written, and for one that loops only the cycle. */
EXPORT int64_t walk_path(struct walk *walk, uint64_t address, uint64_t *root,
                         struct step steps[NEAR_ROOT + NEAR_BLOCK]) {
    GUARD(walk);
    struct block block;
    if (!block_at(walk, address, &block) || kind_of(walk, block.id) == FREE ||
        is_free_in_slab(walk, block.start))
        return 0;
    /* Brent's algorithm finds a cycle, if there is one. */
    uint32_t id = block.id, landmark = 0, length = 0, top = 0;
    for (; is_block(id) && id != landmark; id = parent_of(walk, id))
        if (length++, !(length & (length - 1)))
            landmark = id;
    *root = is_block(id) ? ROOT_CYCLE : id ? walk->roots.items[id & ~IS_ROOT] : ROOT_NONE;
    if (is_block(id))
        for (block.id = id, length = 1; (id = parent_of(walk, id)) != block.id;)
            length++;
    uint32_t count = MIN(length, NEAR_ROOT + NEAR_BLOCK), place = count;
    id = block.id;
    for (uint32_t left = length; left; left--, id = parent_of(walk, id)) {
        if (left <= NEAR_ROOT || length - left < NEAR_BLOCK)
            steps[--place] = step_for(walk, id);
        top = left == NEAR_ROOT ? id : top;
    }
    /* Shortcuts spare the next block on the same chain most of this climb. */
    id = block.id;
    for (uint32_t left = length; *root != ROOT_CYCLE && left > LONG_PATH; left--) {
        uint32_t parent = parent_of(walk, id);
        if (left % LONG_PATH == 0)
            set_parent(walk, id, top);
        id = parent;
    }
    return count;
}
