/* Records the lengths of Python containers at a census, and finds those that grew since an
 * earlier one. */
#include "scan.h"

/* Past this many, a container is listed with a probability proportional to its length. The
 * random draw is a hash of its address, so the same ones are listed at the next census. */
enum { MAX_CONTAINERS = 1 << 17, DRAWS = 1 << 24 };

/* `LengthChange` in ../heap.py. */
struct change {
    uint64_t address;
    int64_t then, now;
};

static bool is_drawn(const struct walk *walk, struct container container) {
    return (slot_for(container.address, DRAWS) & walk->container_mask) <= container.length;
}

/* Lists a container. When the list is full, the sampling rate is halved until there is room. */
void note_container(struct walk *walk, uint64_t address, uint64_t length) {
    struct container container = {address, length};
    while (walk->containers.count == MAX_CONTAINERS && walk->container_mask < DRAWS) {
        walk->container_mask = 2 * walk->container_mask + 1;
        size_t kept = 0;
        for (size_t index = 0; index < walk->containers.count; index++)
            if (is_drawn(walk, walk->containers.items[index]))
                walk->containers.items[kept++] = walk->containers.items[index];
        walk->containers.count = kept;
    }
    if (walk->containers.count < MAX_CONTAINERS && is_drawn(walk, container))
        PUSH(walk, walk->containers, container);
}

/* Inserts a change into an array that is sorted by gain, dropping the smallest if it is full. */
static void keep_largest(struct change *changes, size_t capacity, size_t *count,
                         struct change change) {
    size_t at = *count < capacity ? (*count)++ : capacity;
    for (; at && changes[at - 1].now - changes[at - 1].then < change.now - change.then; at--)
        if (at < capacity)
            changes[at] = changes[at - 1];
    if (at < capacity)
        changes[at] = change;
}

/* Returns a container's length at this census plus one, or 0 if it was not listed. */
EXPORT int64_t walk_container_length(const struct walk *walk, uint64_t address) {
    const struct container *found = walk->containers.items;
    for (size_t count = walk->containers.count; count > 1; count -= count / 2)
        found += found[count / 2].address <= address ? count / 2 : 0;
    return walk->containers.count && found->address == address ? found->length + 1 : 0;
}

/* Writes the containers that have gained the most since an earlier census, and returns their
 * number. Both censuses list their containers in address order. */
EXPORT int64_t walk_grown_containers(const struct walk *walk, const struct walk *earlier,
                                     struct change *changes, size_t capacity) {
    const struct container *olds = earlier->containers.items;
    size_t count = 0, old = 0;
    for (size_t index = 0; index < walk->containers.count; index++) {
        struct container now = walk->containers.items[index];
        while (old < earlier->containers.count && olds[old].address < now.address)
            old++;
        if (old < earlier->containers.count && olds[old].address == now.address &&
            olds[old].length < now.length)
            keep_largest(changes, capacity, &count,
                         (struct change){now.address, olds[old].length, now.length});
    }
    return count;
}
