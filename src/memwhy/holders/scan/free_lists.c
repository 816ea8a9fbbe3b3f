/* Marks as free the chunks in glibc's fastbins and tcaches. Those are singly linked lists of
 * freed chunks, whose headers still say that they are in use. */
#include "scan.h"

enum {
    NO_LINK = 1,
    MAX_EXACT_BINS = 64,
    /* The job may take a list's first chunks while they are read, which breaks the chain. */
    MAX_TRIES = 4,
};

/* `TcacheLayout` in ../allocators/glibc.py. */
struct tcache_layout {
    uint64_t chunk_bytes, bins;
    uint64_t exact_bins; /* each for one size of chunk. Any others are for ranges of sizes */
    uint64_t count_bytes;
    uint64_t counts_room; /* if set, a count is of the entries that may still be added */
};

/* One fastbin, or one bin of a tcache. */
struct list {
    const struct chunk_layout *layout;
    uint64_t head;        /* the address of the pointer to its first entry */
    uint64_t link_offset; /* added to a link, gives the contents of the entry */
    uint64_t chunk_bytes; /* 0 if any size may be on it */
};

static bool fits(struct walk *walk, const struct list *list, uint64_t contents) {
    uint64_t size = chunk_size(walk, list->layout, contents - list->layout->header_bytes);
    return size && (!list->chunk_bytes || size == list->chunk_bytes);
}

/* Returns the contents of the next entry, 0 at the list's end, or NO_LINK. From glibc 2.32 on a
 * link is masked with its own address, so both forms are tried. */
static uint64_t next_entry(struct walk *walk, const struct list *list, uint64_t contents) {
    uint64_t stored = word_at(walk, contents);
    uint64_t links[] = {stored ^ contents >> list->layout->link_shift, stored};
    for (int index = 0; index < 2; index++)
        if (!links[index] || fits(walk, list, links[index] + list->link_offset))
            return links[index] ? links[index] + list->link_offset : 0;
    return NO_LINK;
}

/* Returns the length of a list, or -1 if it leads to something that cannot be an entry. */
static int64_t follow_list(struct walk *walk, const struct list *list, bool marks_free) {
    struct block block;
    int64_t count = 0;
    uint64_t first = word_at(walk, list->head);
    for (uint64_t at = first ? first + list->link_offset : 0; at; count++) {
        if (count == (int64_t)walk->first_late || !block_at(walk, at, &block) ||
            block.start != at || !fits(walk, list, at) ||
            (kind_of(walk, block.id) != RAW && kind_of(walk, block.id) != FREE))
            return -1;
        if (marks_free)
            mark_free(walk, block);
        at = next_entry(walk, list, at);
    }
    return count;
}

static void free_list(struct walk *walk, const struct list *list) {
    for (int try = 0; try < MAX_TRIES && follow_list(walk, list, true) < 0; try++)
        forget_pages(walk);
}

static struct list tcache_bin(const struct chunk_layout *chunks, const struct tcache_layout *layout,
                              uint64_t cache, uint64_t bin) {
    uint64_t chunk_bytes = bin < layout->exact_bins ? chunks->least_bytes + GRAIN * bin : 0;
    uint64_t head = cache + layout->bins * layout->count_bytes + 8 * bin;
    return (struct list){chunks, head, 0, chunk_bytes};
}

/* Whether a block of the right size really is a tcache, in which the counts agree with the
 * lists. One bin may disagree, since its thread is running, if more of them agree. */
static bool is_tcache(struct walk *walk, const struct chunk_layout *chunks,
                      const struct tcache_layout *layout, uint64_t cache) {
    uint64_t counts[MAX_EXACT_BINS] = {0}, most = 0, bins = MIN(layout->exact_bins, MAX_EXACT_BINS);
    for (uint64_t bin = 0; bin < bins; bin++) {
        fetch(walk, cache + bin * layout->count_bytes, &counts[bin], layout->count_bytes);
        most = MAX(most, counts[bin]);
    }
    int agreeing = 0, disagreeing = 0;
    for (uint64_t bin = 0; bin < bins && disagreeing <= 1; bin++) {
        struct list list = tcache_bin(chunks, layout, cache, bin);
        int64_t expected = (int64_t)(layout->counts_room ? most - counts[bin] : counts[bin]);
        bool is_empty = !word_at(walk, list.head);
        bool agrees = expected ? follow_list(walk, &list, false) == expected : is_empty;
        agreeing += agrees && expected;
        disagreeing += !agrees;
    }
    return most && disagreeing <= 1 && agreeing > disagreeing;
}

/* Frees the chunks in an arena's fastbins: one list for each size, whose links point to headers. */
EXPORT int64_t walk_free_bins(struct walk *walk, const struct chunk_layout *chunks, uint64_t heads,
                              uint64_t count) {
    GUARD(walk);
    for (uint64_t bin = 0; bin < count; bin++)
        free_list(walk, &(struct list){chunks, heads + 8 * bin, chunks->header_bytes,
                                       chunks->least_bytes + GRAIN * bin});
    return 0;
}

static void free_tcache(struct walk *walk, const struct chunk_layout *chunks,
                        const struct tcache_layout *layout, uint64_t cache) {
    if (!is_tcache(walk, chunks, layout, cache))
        return;
    for (uint64_t bin = 0; bin < layout->bins; bin++) {
        struct list list = tcache_bin(chunks, layout, cache, bin);
        free_list(walk, &list);
    }
}

/* Finds the threads' caches among the blocks of one heap, and frees the chunks in them. */
EXPORT int64_t walk_free_tcaches(struct walk *walk, const struct chunk_layout *chunks,
                                 const struct tcache_layout *layouts, size_t count, uint64_t first,
                                 uint64_t top) {
    GUARD(walk);
    struct block block;
    for (uint64_t at = first + chunks->header_bytes; at < top && block_at(walk, at, &block);
         at = block.end)
        for (size_t index = 0; index < count && kind_of(walk, block.id) == RAW; index++)
            if (block.end - block.start == layouts[index].chunk_bytes)
                free_tcache(walk, chunks, &layouts[index], block.start);
    return 0;
}

EXPORT int64_t walk_next_entry(struct walk *walk, const struct chunk_layout *chunks,
                               uint64_t contents, uint64_t link_offset, uint64_t chunk_bytes) {
    GUARD(walk);
    return next_entry(walk, &(struct list){chunks, 0, link_offset, chunk_bytes}, contents);
}
