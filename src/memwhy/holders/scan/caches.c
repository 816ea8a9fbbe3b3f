/* Finds the freed chunks that wait in glibc's fastbins and in its threads' caches (tcache). Their
 * headers still say that they are in use, so only the lists that they are on show them to be free.
 */
#include "scan.h"

enum {
    HEADER_BYTES = 16,
    LEAST_CHUNK_BYTES = 32,
    FASTBINS = 10,
    TCACHE_SMALL_BINS = 64, /* each for one size of chunk. Any others are for ranges of sizes */
    MOST_TCACHE_BINS = 76,
    /* The job may take a list's first chunks while they are read, which breaks the chain. */
    MOST_TRIES = 4,
};

/* A thread's cache is itself a chunk: a count for each bin, and then each bin's first entry. */
static const struct tcache_layout {
    uint64_t chunk_bytes, bins, count_bytes;
    bool counts_room; /* a count is of the entries that may still be added */
} TCACHE_LAYOUTS[] = {
    {0x250, 64, 1, false}, /* up to glibc 2.29 */
    {0x290, 64, 2, false}, /* up to 2.41 */
    {0x300, MOST_TCACHE_BINS, 2, true},
};

/* One bin. A fastbin's links point to chunks' headers, and a tcache's to their contents. */
struct list {
    uint64_t head; /* the address of the pointer to its first entry */
    uint64_t link_offset;
    uint64_t chunk_bytes; /* 0 if any size may be on it */
};

static bool is_entry(struct walk *walk, const struct list *list, uint64_t link,
                     struct block *block) {
    uint64_t contents = link + list->link_offset;
    return block_at(walk, contents, block) && block->start == contents &&
           (kind_of(walk, block->id) == RAW || kind_of(walk, block->id) == FREE) &&
           (!list->chunk_bytes || block->end - block->start == list->chunk_bytes);
}

/* Returns how many entries the list has, or -1 if it leads to something that is none. */
static int64_t follow_list(struct walk *walk, const struct list *list, bool marks_free) {
    struct block block;
    int64_t count = 0;
    for (uint64_t link = word_at(walk, list->head); link; count++) {
        if (count == (int64_t)walk->first_late || !is_entry(walk, list, link, &block))
            return -1;
        if (marks_free)
            mark_free(walk, block);
        /* From glibc 2.32 on, a link is XORed with its own address, shifted right by 12. */
        uint64_t plain = word_at(walk, block.start), revealed = plain ^ (block.start >> 12);
        link = !revealed || is_entry(walk, list, revealed, &block) ? revealed : plain;
    }
    return count;
}

static void free_list(struct walk *walk, const struct list *list) {
    for (int try = 0; try < MOST_TRIES && follow_list(walk, list, true) < 0; try++)
        forget_pages(walk);
}

static struct list tcache_bin(uint64_t cache, const struct tcache_layout *layout, uint64_t bin) {
    uint64_t chunk_bytes = bin < TCACHE_SMALL_BINS ? LEAST_CHUNK_BYTES + GRAIN * bin : 0;
    return (struct list){cache + layout->bins * layout->count_bytes + 8 * bin, 0, chunk_bytes};
}

/* Any block may have a cache's size. In a true one, the counts agree with the lists. One bin may
 * disagree, as its thread is at work, if more of them agree. */
static bool is_tcache(struct walk *walk, uint64_t cache, const struct tcache_layout *layout) {
    uint64_t counts[TCACHE_SMALL_BINS], most = 0;
    for (uint64_t bin = 0; bin < TCACHE_SMALL_BINS; bin++) {
        counts[bin] = 0;
        fetch(walk, cache + bin * layout->count_bytes, &counts[bin], layout->count_bytes);
        most = MAX(most, counts[bin]);
    }
    int agreeing = 0, disagreeing = 0;
    for (uint64_t bin = 0; bin < TCACHE_SMALL_BINS && disagreeing <= 1; bin++) {
        struct list list = tcache_bin(cache, layout, bin);
        int64_t expected = (int64_t)(layout->counts_room ? most - counts[bin] : counts[bin]);
        bool is_empty = !word_at(walk, list.head);
        bool agrees = expected ? follow_list(walk, &list, false) == expected : is_empty;
        agreeing += agrees && expected;
        disagreeing += !agrees;
    }
    return most && disagreeing <= 1 && agreeing > disagreeing;
}

static void free_tcache(struct walk *walk, struct block block) {
    for (size_t index = 0; index < sizeof TCACHE_LAYOUTS / sizeof *TCACHE_LAYOUTS; index++) {
        const struct tcache_layout *layout = &TCACHE_LAYOUTS[index];
        if (block.end - block.start != layout->chunk_bytes || !is_tcache(walk, block.start, layout))
            continue;
        for (uint64_t bin = 0; bin < layout->bins; bin++) {
            struct list list = tcache_bin(block.start, layout, bin);
            free_list(walk, &list);
        }
    }
}

/* Follows the census. `fastbins` has the address of each arena's array of them. */
EXPORT int walk_free_cached(struct walk *walk, const uint64_t *fastbins, size_t count) {
    GUARD(walk);
    forget_pages(walk);
    for (size_t arena = 0; arena < count; arena++)
        for (uint64_t bin = 0; bin < FASTBINS; bin++)
            free_list(walk, &(struct list){fastbins[arena] + 8 * bin, HEADER_BYTES,
                                           LEAST_CHUNK_BYTES + GRAIN * bin});
    struct block block = {0};
    for (size_t index = 0; next_block(walk, &block, &index);)
        if (kind_of(walk, block.id) == RAW)
            free_tcache(walk, block);
    return 0;
}
