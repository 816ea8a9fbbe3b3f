/* Reads the process without changing it, and keeps the walk within its budgets. */
#include "scan.h"

#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PRESENT = 63, SWAPPED = 62, FILE_OR_SHARED = 61, GUARD_PAGE = 58, EXCLUSIVE = 56 };
enum { OWN_MAPPING_BYTES = 128 << 10 };
enum { PAGEMAP_BATCH = 512, LEAST_PAGE_BYTES = 4096, MOST_HEAP_GROWTH_BYTES = 1 << 30 };

_Noreturn void fail(struct walk *walk, enum failure failure) {
    walk->failure = failure;
    longjmp(walk->escape, 1);
}

static void *paid_for(struct walk *walk, size_t bytes, void *memory) {
    walk->given.budget_bytes -= bytes;
    if (!memory)
        fail(walk, TOO_LARGE);
    return memory;
}

static bool can_afford(const struct walk *walk, size_t bytes) {
    return (int64_t)bytes <= walk->given.budget_bytes;
}

void *allocate(struct walk *walk, size_t bytes) {
    return paid_for(walk, bytes, can_afford(walk, bytes) ? calloc(1, bytes) : NULL);
}

void vector_reserve(struct walk *walk, void **at, size_t *room, size_t wanted, size_t item_bytes) {
    if (wanted <= *room)
        return;
    size_t count = wanted + wanted / 16 + 1024, more_bytes = (count - *room) * item_bytes;
    *at = paid_for(walk, more_bytes,
                   can_afford(walk, more_bytes) ? realloc(*at, count * item_bytes) : NULL);
    *room = count;
}

/* The last region that starts at or below this address. */
static const struct region *region_below(const struct walk *walk, uint64_t address) {
    size_t low = 0;
    for (size_t high = walk->regions.count; low < high;) {
        size_t middle = (low + high) / 2;
        if (address < walk->regions.at[middle].start)
            high = middle;
        else
            low = middle + 1;
    }
    return low ? &walk->regions.at[low - 1] : NULL;
}

const struct region *region_of(const struct walk *walk, uint64_t address) {
    const struct region *region = region_below(walk, address);
    return region && address < region->end ? region : NULL;
}

bool may_be_new_heap(const struct walk *walk, uint64_t address) {
    const struct region *region = region_below(walk, address);
    if (region && region->kind == REGION_HEAP)
        return address < region->end + MOST_HEAP_GROWTH_BYTES;
    return region && region->kind == REGION_ANONYMOUS &&
           address / ARENA_HEAP_BYTES <= (region->end - 1) / ARENA_HEAP_BYTES;
}

static void read_pagemap(struct walk *walk, uint64_t address, uint64_t *entries, size_t count) {
    memset(entries, 0, count * 8);
    /* Only an address that no process can have gives nothing, while the process lives. */
    if (pread(walk->given.pagemap_fd, entries, count * 8, address / walk->page_bytes * 8) <= 0 &&
        region_of(walk, address))
        fail(walk, GONE);
}

static bool is_resident(uint64_t entry) {
    return entry >> PRESENT & 1 && !(entry >> FILE_OR_SHARED & 1);
}

/* Reading any other page would fault it in, or touch a device. In a mapping that is newer than our
 * list of them, a page that is anonymous and the process's alone is ordinary memory too. */
static bool is_readable(const struct walk *walk, uint64_t address, uint64_t entry) {
    return is_resident(entry) && (entry >> EXCLUSIVE & 1 || region_of(walk, address));
}

static void fill_line(struct walk *walk, uint64_t start, char *line) {
    uint64_t entries[LINE_BYTES / LEAST_PAGE_BYTES], step = MIN(walk->page_bytes, LINE_BYTES);
    size_t count = LINE_BYTES / step;
    read_pagemap(walk, start, entries, count);
    for (size_t page = 0, last; page < count; page = MAX(last, page + 1)) {
        for (last = page; last < count && is_readable(walk, start + last * step, entries[last]);)
            last++;
        size_t bytes = (last - page) * step, offset = page * step;
        ssize_t got =
            bytes ? pread(walk->given.memory_fd, line + offset, bytes, start + offset) : 0;
        if (bytes && !got)
            fail(walk, GONE);
        got = MAX(got, 0);
        memset(line + offset + got, 0, MAX(bytes, step) - got);
        walk->totals.swapped_pages += entries[page] >> SWAPPED & ~(entries[page] >> GUARD_PAGE) & 1;
    }
}

static const char *cached(struct walk *walk, uint64_t address) {
    uint64_t number = address / LINE_BYTES;
    size_t slot = slot_for(number, LINES);
    if (walk->line_tags[slot] != number + 1) {
        fill_line(walk, number * LINE_BYTES, walk->lines[slot]);
        walk->line_tags[slot] = number + 1;
    }
    return walk->lines[slot] + address % LINE_BYTES;
}

static void charge(struct walk *walk, uint64_t bytes) {
    if ((walk->work_bytes += bytes) > walk->work_budget_bytes)
        fail(walk, TOO_SLOW);
}

void fetch(struct walk *walk, uint64_t address, void *into, size_t bytes) {
    charge(walk, bytes);
    for (size_t done = 0, part; done < bytes; done += part) {
        part = MIN(bytes - done, LINE_BYTES - (address + done) % LINE_BYTES);
        memcpy((char *)into + done, cached(walk, address + done), part);
    }
}

uint64_t word_at(struct walk *walk, uint64_t address) {
    uint64_t word;
    memcpy(&word, cached(walk, address & ~7ULL), sizeof word);
    return word;
}

void forget_pages(struct walk *walk) {
    memset(walk->line_tags, 0, sizeof walk->line_tags);
}

/* Adds up the resident bytes, or stops at the first of them and returns its address. */
static uint64_t search_pagemap(struct walk *walk, uint64_t start, uint64_t end, uint64_t *total) {
    uint64_t entries[PAGEMAP_BATCH], page_bytes = walk->page_bytes;
    for (uint64_t page = start - start % page_bytes; page < end;) {
        size_t count = MIN(PAGEMAP_BATCH, (end - page + page_bytes - 1) / page_bytes);
        charge(walk, count * 8);
        read_pagemap(walk, page, entries, count);
        for (size_t index = 0; index < count; index++, page += page_bytes) {
            uint64_t entry = entries[index];
            if (!is_resident(entry) && !(entry >> SWAPPED & 1))
                continue;
            if (!total)
                return MAX(page, start);
            *total += MIN(page + page_bytes, end) - MAX(page, start);
        }
    }
    return end;
}

uint64_t next_resident(struct walk *walk, uint64_t start, uint64_t end) {
    uint64_t near = MIN(end, start + LINE_BYTES), found = search_pagemap(walk, start, near, NULL);
    return found < near ? found : search_pagemap(walk, near, end, NULL);
}

uint64_t resident_bytes(struct walk *walk, uint64_t start, uint64_t end) {
    uint64_t total = 0;
    search_pagemap(walk, start, end, &total);
    return total;
}

EXPORT struct walk *walk_open(const struct settings *given) {
    /* Large tables then grow in place, and go back to the kernel when they are freed. */
    mallopt(M_MMAP_THRESHOLD, OWN_MAPPING_BYTES);
    struct walk *walk = calloc(1, sizeof *walk);
    if (walk) {
        walk->given = *given;
        walk->page_bytes = sysconf(_SC_PAGESIZE);
    }
    return walk;
}

EXPORT const struct totals *walk_totals(const struct walk *walk) {
    return &walk->totals;
}

static void release(void *pointer) {
    free(*(void **)pointer);
    *(void **)pointer = NULL;
}

/* Frees all but the census, which a later walk compares its own with. */
EXPORT void walk_rest(struct walk *walk) {
    for (int strength = 0; strength <= STRENGTHS; strength++) {
        struct queue *queue = strength < STRENGTHS ? &walk->queues[strength] : &walk->turn;
        release(&queue->bits);
        release(&queue->words.at);
    }
    void *rest[] = {&walk->lines,     &walk->late.at,       &walk->late_slots, &walk->types.at,
                    &walk->listed.at, &walk->parent_groups, &walk->parents.at, &walk->roots.at,
                    &walk->pointers,  &walk->put_off};
    for (size_t index = 0; index < sizeof rest / sizeof *rest; index++)
        release(rest[index]);
    walk->failure = GONE;
}

EXPORT void walk_close(struct walk *walk) {
    walk_rest(walk);
    free(walk->regions.at);
    free(walk->extents.at);
    free(walk->starts.at);
    free(walk->ranks.at);
    free(walk->states.at);
    free(walk);
}
