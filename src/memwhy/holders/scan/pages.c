/* Creates and frees a walk, caches the bytes that it reads, and keeps it within its budgets. */
#include "scan.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_LINES_AHEAD = 64, LINES_BEHIND = 64, LEAST_WORK_BYTES = 256 << 20 };
/* Bits of a pagemap entry. */
static const uint64_t PRESENT = 1ULL << 63, SWAPPED = 1ULL << 62, FILE_OR_SHARED = 1ULL << 61,
                      EXCLUSIVE = 1ULL << 56;

enum page_action { ZERO, COPY, ASK_PYTHON };

_Noreturn void fail(struct walk *walk, enum failure failure) {
    walk->failure = failure;
    longjmp(walk->escape, 1);
}

/* Takes a new allocation out of the budget. Fails the walk if `memory` is NULL. */
static void *charge_memory(struct walk *walk, size_t bytes, void *memory) {
    walk->settings.budget_bytes -= bytes;
    if (!memory)
        fail(walk, TOO_LARGE);
    return memory;
}

static bool can_afford(const struct walk *walk, size_t bytes) {
    return (int64_t)bytes <= walk->settings.budget_bytes;
}

void *allocate(struct walk *walk, size_t bytes) {
    return charge_memory(walk, bytes, can_afford(walk, bytes) ? calloc(1, bytes) : NULL);
}

void vector_reserve(struct walk *walk, void **items, size_t *capacity, size_t wanted,
                    size_t item_bytes) {
    size_t count = wanted + wanted / 16 + 1024, more_bytes = (count - *capacity) * item_bytes;
    *items =
        charge_memory(walk, more_bytes,
                      can_afford(walk, more_bytes) ? realloc(*items, count * item_bytes) : NULL);
    *capacity = count;
}

/* Returns the last region that starts at or below this address, or NULL. */
static const struct region *region_below(const struct walk *walk, uint64_t address) {
    size_t low = 0;
    for (size_t high = walk->regions.count; low < high;) {
        size_t middle = (low + high) / 2;
        if (address < walk->regions.items[middle].start)
            high = middle;
        else
            low = middle + 1;
    }
    return low ? &walk->regions.items[low - 1] : NULL;
}

const struct region *region_of(const struct walk *walk, uint64_t address) {
    const struct region *region = region_below(walk, address);
    return region && address < region->end ? region : NULL;
}

bool may_be_new_heap(const struct walk *walk, uint64_t address) {
    const struct region *region = region_below(walk, address);
    return region && address < region->heap_end;
}

/* Zeroes the pointers of closed gates in bytes that were just read, so that they lead nowhere. */
static void hide_closed_gates(const struct walk *walk, uint64_t start, uint64_t end, char *data) {
    for (size_t index = 0; index < walk->gates.count; index++) {
        const struct gate *gate = &walk->gates.items[index];
        uint64_t from = MAX(start, gate->start), to = MIN(end, gate->end);
        if (from < to && !gate->is_open)
            memset(data + (from - start), 0, to - from);
    }
}

/* Returns how to read the page at `address`, which has this pagemap `entry`. A page that is shared
 * across a fork has the same flags as a device's, so its address must be in a known region. */
static enum page_action action_for(const struct walk *walk, uint64_t address, uint64_t entry) {
    if (!(entry & PRESENT))
        return entry & SWAPPED ? ASK_PYTHON : ZERO;
    if (entry & FILE_OR_SHARED)
        return ZERO;
    return entry & EXCLUSIVE || region_of(walk, address) ? COPY : ASK_PYTHON;
}

/* Reads a range as `read_anonymous` in ../sources/process.py does, without a call into Python.
 * Returns false for a page that needs more care, and on any error: that function handles those. */
static bool read_plain_pages(const struct walk *walk, uint64_t start, char *data, uint64_t bytes) {
    uint64_t entries[MAX_LINES_AHEAD], page = walk->page_bytes;
    ssize_t pages = bytes / page;
    if (walk->settings.memory_fd < 0 ||
        pread(walk->settings.pagemap_fd, entries, 8 * pages, start / page * 8) != 8 * pages)
        return false;
    for (ssize_t first = 0, last; first < pages; first = last) {
        enum page_action action = action_for(walk, start + first * page, entries[first]);
        for (last = first + 1;
             last < pages && action_for(walk, start + last * page, entries[last]) == action;)
            last++;
        ssize_t size = (last - first) * page;
        if (action == ZERO)
            memset(data + first * page, 0, size);
        else if (action == ASK_PYTHON || pread(walk->settings.memory_fd, data + first * page, size,
                                               start + first * page) != size)
            return false;
    }
    return true;
}

static bool is_cached(const struct walk *walk, uint64_t number) {
    return walk->line_tags[number & (walk->settings.line_count - 1)] == number + 1;
}

/* Returns how many lines to read from line `number` on, which is not cached. The more of those
 * just before it have been read, the more are read ahead, even if they had gaps: a traversal goes
 * through several of pymalloc's interleaved pools at once. */
static size_t lines_to_read(const struct walk *walk, uint64_t number) {
    size_t behind = 0, count = 1;
    for (uint64_t back = 1; back <= LINES_BEHIND; back++)
        behind += is_cached(walk, number - back);
    size_t most = MAX_LINES_AHEAD * behind * behind / (LINES_BEHIND * LINES_BEHIND);
    while (count < most && !is_cached(walk, number + count))
        count++;
    return count;
}

/* Handles a cache miss. */
static __attribute__((noinline)) void fill_lines(struct walk *walk, uint64_t number, size_t slot) {
    if (!walk->lines)
        walk->lines = allocate(walk, walk->settings.line_count * walk->page_bytes);
    size_t count = MIN(lines_to_read(walk, number), walk->settings.line_count - slot);
    uint64_t start = number * walk->page_bytes, bytes = count * walk->page_bytes;
    char *data = walk->lines + slot * walk->page_bytes;
    if ((walk->unpaced_bytes += bytes) >= walk->settings.pace_bytes) {
        walk->unpaced_bytes = 0;
        if (walk->settings.pace() < 0)
            fail(walk, GONE);
    }
    bool is_done = start >> 56 || read_plain_pages(walk, start, data, bytes);
    int64_t swapped_pages = is_done ? 0 : walk->settings.read(start, data, bytes);
    if (swapped_pages < 0)
        fail(walk, GONE);
    if (start >> 56)
        memset(data, 0, bytes);
    hide_closed_gates(walk, start, start + bytes, data);
    walk->totals.swapped_pages += swapped_pages;
    for (size_t index = 0; index < count; index++) {
        if (!walk->line_tags[slot + index])
            walk->filled_slots[walk->filled_count++] = slot + index;
        walk->line_tags[slot + index] = number + index + 1;
    }
}

/* Returns the cached copy of an address, which is valid up to the end of its line. */
static inline const char *cached(struct walk *walk, uint64_t address) {
    uint64_t number = address >> walk->line_shift;
    size_t slot = number & (walk->settings.line_count - 1);
    if (walk->line_tags[slot] != number + 1)
        fill_lines(walk, number, slot);
    return walk->lines + (slot << walk->line_shift) + (address & (walk->page_bytes - 1));
}

static void charge_work(struct walk *walk, uint64_t bytes) {
    if ((walk->work_bytes += bytes) > walk->work_budget_bytes)
        fail(walk, TOO_SLOW);
}

static __attribute__((noinline)) void fetch_across_lines(struct walk *walk, uint64_t address,
                                                         void *into, size_t bytes) {
    for (size_t done = 0, part; done < bytes; done += part) {
        part = MIN(bytes - done, walk->page_bytes - ((address + done) & (walk->page_bytes - 1)));
        memcpy((char *)into + done, cached(walk, address + done), part);
    }
}

/* Inlined, a small read of a known size needs no call to memcpy. */
inline void fetch(struct walk *walk, uint64_t address, void *into, size_t bytes) {
    charge_work(walk, bytes);
    if (bytes && (address & (walk->page_bytes - 1)) + bytes <= walk->page_bytes)
        memcpy(into, cached(walk, address), bytes);
    else
        fetch_across_lines(walk, address, into, bytes);
}

inline uint64_t word_at(struct walk *walk, uint64_t address) {
    uint64_t word;
    memcpy(&word, cached(walk, address & ~7ULL), sizeof word);
    return word;
}

void forget_pages(struct walk *walk) {
    while (walk->filled_count)
        walk->line_tags[walk->filled_slots[--walk->filled_count]] = 0;
    walk->residency_tag = 0;
}

void widen_cache(struct walk *walk, int64_t needed_bytes) {
    uint64_t *count = &walk->settings.line_count;
    walk->settings.budget_bytes += walk->lines ? *count * walk->page_bytes : 0;
    free(walk->lines);
    walk->lines = NULL;
    while (*count < MAX_LINES &&
           (int64_t)(4 * *count * walk->page_bytes) < walk->settings.budget_bytes - needed_bytes)
        *count *= 2;
    forget_pages(walk);
}

/* As in ../sources/memory.py. */
enum residency { ABSENT, RESIDENT, MAYBE_RESIDENT };

static enum residency residency_of(struct walk *walk, uint64_t page) {
    uint64_t number = page / walk->page_bytes, window = number / RESIDENCY_PAGES;
    if (walk->residency_tag != window + 1) {
        charge_work(walk, RESIDENCY_PAGES * 8);
        uint64_t start = window * RESIDENCY_PAGES * walk->page_bytes;
        if (start >> 56)
            return ABSENT;
        if (walk->settings.residency(start, walk->residency, RESIDENCY_PAGES) < 0)
            fail(walk, GONE);
        walk->residency_tag = window + 1;
        walk->has_unsure_pages |= !!memchr(walk->residency, MAYBE_RESIDENT, RESIDENCY_PAGES);
    }
    return walk->residency[number % RESIDENCY_PAGES];
}

uint64_t next_resident(struct walk *walk, uint64_t start, uint64_t end) {
    for (uint64_t page = start & -walk->page_bytes; page < end; page += walk->page_bytes)
        if (residency_of(walk, page) != ABSENT)
            return MAX(page, start);
    return end;
}

static uint64_t bytes_with_residency(struct walk *walk, uint64_t start, uint64_t end,
                                     enum residency least) {
    uint64_t total = 0;
    for (uint64_t page = start & -walk->page_bytes; page < end; page += walk->page_bytes)
        if (residency_of(walk, page) >= least)
            total += MIN(page + walk->page_bytes, end) - MAX(page, start);
    return total;
}

uint64_t resident_bytes(struct walk *walk, uint64_t start, uint64_t end) {
    return bytes_with_residency(walk, start, end, RESIDENT);
}

uint64_t unsure_bytes(struct walk *walk, uint64_t start, uint64_t end) {
    return walk->has_unsure_pages ? bytes_with_residency(walk, start, end, MAYBE_RESIDENT) : 0;
}

EXPORT struct walk *walk_open(const struct settings *settings) {
    struct walk *walk = calloc(1, sizeof *walk);
    if (walk) {
        walk->settings = *settings;
        walk->settings.line_count = MIN(settings->line_count, MAX_LINES);
        walk->page_bytes = sysconf(_SC_PAGESIZE);
        walk->line_shift = __builtin_ctzll(walk->page_bytes);
        walk->work_budget_bytes = LEAST_WORK_BYTES;
    }
    return walk;
}

EXPORT int64_t walk_totals(const struct walk *walk, struct totals *totals) {
    *totals = walk->totals;
    return 0;
}

static void release(void *pointer) {
    free(*(void **)pointer);
    *(void **)pointer = NULL;
}

/* Frees every table except the census, which a later census is compared with. */
EXPORT int64_t walk_release_tables(struct walk *walk) {
    for (int strength = 0; strength <= STRENGTHS; strength++) {
        struct queue *queue = strength < STRENGTHS ? &walk->queues[strength] : &walk->level;
        release(&queue->bits);
        release(&queue->words.items);
    }
    for (int list = 0; list < LISTS; list++)
        release(&walk->lists[list].items);
    void *tables[] = {&walk->lines,
                      &walk->late.items,
                      &walk->late_slots,
                      &walk->types.items,
                      &walk->parent_groups,
                      &walk->parents.items,
                      &walk->roots.items,
                      &walk->pointers,
                      &walk->deferred,
                      &walk->weighed,
                      &walk->gates.items,
                      &walk->finders.items,
                      &walk->regions.items,
                      &walk->referrers.items,
                      &walk->vtables.items,
                      &walk->slabs.items,
                      &walk->slab_space.items,
                      &walk->set_aside.bits,
                      &walk->set_aside.words.items};
    for (size_t index = 0; index < sizeof tables / sizeof *tables; index++)
        release(tables[index]);
    walk->failure = GONE;
    return 0;
}

/* After walk_release_tables, also frees the list of blocks. The lengths of containers stay. */
EXPORT int64_t walk_forget_blocks(struct walk *walk) {
    release(&walk->extents.items);
    release(&walk->starts.items);
    release(&walk->ranks.items);
    release(&walk->states.items);
    walk->extents.count = 0;
    return 0;
}

EXPORT void walk_close(struct walk *walk) {
    walk_release_tables(walk);
    walk_forget_blocks(walk);
    free(walk->containers.items);
    free(walk);
}
