/* Finds the blocks of glibc's malloc and of Python's own allocator, from their headers. */
#include "scan.h"

#include <string.h>

enum { PREVIOUS_IN_USE = 1, IS_MAPPED = 2, SIZE_FLAGS = 7 };
/* From glibc 2.43 on, this bit in a mapped chunk's first word marks huge pages. */
enum { HAS_HUGE_PAGES = 1 };

enum {
    HEADER_BYTES = 16,
    LEAST_CHUNK_BYTES = 32,
    /* An arena's heaps are 64 MiB apart, or 8 MiB with `glibc.malloc.hugetlb=2`. */
    LEAST_HEAP_ALIGNMENT = 8 << 20,
    /* glibc 2.43 has no fastbins. The last bin, which lies this far before the end, tells which. */
    ARENA_BYTES_WITH_FASTBINS = 2200,
    ARENA_BYTES_WITHOUT = 2112,
    LAST_BIN_FROM_END = 72,
    CONVINCING_CHUNKS = 8, /* so many headers in a row are no accident */
    STEP_BYTES = 4096,     /* the least size of a page, and of a pool */
    POOL_HEADER_BYTES = 48,
    MAX_POOL_BYTES = 64 << 10,
    MAX_POOLED_BYTES = 512,
    /* A walk reads each block a few times. Far more means that the heap is not what it seems. */
    WORK_PER_BYTE = 16,
    LEAST_WORK_BYTES = 256 << 20,
};

static uint64_t chunk_size(struct walk *walk, uint64_t chunk) {
    uint64_t head = word_at(walk, chunk + 8), size = head & ~(uint64_t)SIZE_FLAGS;
    return head & IS_MAPPED || size % GRAIN || size < LEAST_CHUNK_BYTES || size >> 46 ? 0 : size;
}

/* The next header says whether a chunk is free, and if so repeats its size. */
static int chunk_kind(struct walk *walk, uint64_t chunk, uint64_t size, uint64_t end) {
    if (!size || chunk + size > end)
        return -1;
    if (chunk + size == end)
        return FREE; /* the top of the heap */
    if (word_at(walk, chunk + size + 8) & PREVIOUS_IN_USE)
        return RAW;
    return word_at(walk, chunk + size) == size ? FREE : -1;
}

uint64_t chunk_end(struct walk *walk, uint64_t address) {
    uint64_t chunk = address - HEADER_BYTES, size = address % GRAIN ? 0 : chunk_size(walk, chunk);
    bool is_used = chunk_kind(walk, chunk, size, ~0ULL) == RAW && chunk_size(walk, chunk + size);
    return is_used ? address + size : 0;
}

static bool starts_chain(struct walk *walk, uint64_t chunk, uint64_t end) {
    for (int count = 0; count < CONVINCING_CHUNKS && chunk < end; count++) {
        uint64_t size = chunk_size(walk, chunk);
        if (chunk_kind(walk, chunk, size, end) < 0)
            return false;
        chunk += size;
    }
    return true;
}

static void add_opaque(struct walk *walk, uint64_t start, uint64_t end) {
    for (uint64_t next; start < end; start = next) {
        next = MIN(end, (start | (STEP_BYTES - 1)) + 1);
        add_block(walk, start, next, OPAQUE);
    }
}

/* A block runs from its contents to those of the next, so that blocks leave no gaps. */
static void count_chunks(struct walk *walk, uint64_t chunk, uint64_t end) {
    while (chunk + LEAST_CHUNK_BYTES <= end) {
        uint64_t size = chunk_size(walk, chunk), start = chunk + HEADER_BYTES;
        int kind = chunk_kind(walk, chunk, size, end);
        /* The heap has grown since its end was read. */
        if (kind < 0 && size && chunk + size > end &&
            ((chunk + size) % STEP_BYTES == 0 || chunk_end(walk, start)))
            kind = chunk_end(walk, start) ? RAW : FREE;
        if (kind >= 0) {
            uint64_t stop = MIN(start + size, end);
            add_block(walk, start, stop, kind == RAW ? classify(walk, start, stop - 8) : FREE);
            chunk += size;
            continue;
        }
        /* The job has just changed this header, or took this part of the heap for itself. */
        do
            chunk += GRAIN;
        while (chunk < end && !starts_chain(walk, chunk, end));
        add_opaque(walk, start, MIN(chunk + HEADER_BYTES, end));
    }
}

/* No chunk is large enough for the last bin, so it always points to its own header. */
static uint64_t arena_bytes(struct walk *walk, uint64_t arena) {
    uint64_t bin = arena + ARENA_BYTES_WITH_FASTBINS - LAST_BIN_FROM_END;
    return word_at(walk, bin) == bin - HEADER_BYTES ? ARENA_BYTES_WITH_FASTBINS
                                                    : ARENA_BYTES_WITHOUT;
}

/* Each of these returns how many bytes it recognised at the start of a page, or 0. */
static uint64_t count_arena_heap(struct walk *walk, uint64_t start, uint64_t end) {
    struct {
        uint64_t arena, previous, size, usable_size;
    } info;
    if (start % LEAST_HEAP_ALIGNMENT)
        return 0;
    fetch(walk, start, &info, sizeof info);
    uint64_t info_bytes =
        info.arena % LEAST_HEAP_ALIGNMENT; /* the arena follows its first heap's */
    if ((info_bytes != 32 && info_bytes != 48) || info.previous % LEAST_HEAP_ALIGNMENT ||
        !info.size || info.size % STEP_BYTES || info.size > info.usable_size ||
        info.usable_size > ARENA_HEAP_BYTES)
        return 0;
    uint64_t first = start + info_bytes + (info.previous ? 0 : arena_bytes(walk, info.arena));
    count_chunks(walk, (first + GRAIN - 1) & -GRAIN, MIN(start + info.size, end));
    return info.usable_size;
}

static uint64_t count_mapped_chunk(struct walk *walk, uint64_t start, uint64_t end) {
    uint64_t size = word_at(walk, start + 8) ^ IS_MAPPED, lead = 0;
    /* From glibc 2.43 on, a chunk's size leaves out the last 16 bytes of its mapping. */
    uint64_t tail = size % walk->page_bytes ? HEADER_BYTES : 0;
    size += tail;
    if (word_at(walk, start) > HAS_HUGE_PAGES || !size || size % walk->page_bytes ||
        size > end - start)
        return 0;
    /* memalign puts a second header before the aligned address. */
    for (uint64_t before = 16; before < MIN(size, 2 << 20) && !lead; before = 2 * before + 16)
        if ((word_at(walk, start + before) & ~(uint64_t)HAS_HUGE_PAGES) == before &&
            word_at(walk, start + before + 8) == ((size - before - tail) | IS_MAPPED))
            lead = before;
    uint64_t contents = start + lead + HEADER_BYTES;
    add_block(walk, contents, start + size, classify(walk, contents, start + size));
    return size;
}

static uint64_t count_pool(struct walk *walk, uint64_t start, uint64_t end) {
    struct {
        uint32_t used, padding;
        uint64_t first_free, next, previous;
        uint32_t arena, size_class, fresh_offset, last_offset;
    } pool;
    fetch(walk, start, &pool, sizeof pool);
    uint64_t size = (pool.size_class + 1ULL) * GRAIN, bytes = pool.last_offset + size;
    if (size > MAX_POOLED_BYTES || bytes < STEP_BYTES || bytes > MAX_POOL_BYTES ||
        bytes & (bytes - 1) || start % bytes || bytes > end - start || pool.fresh_offset > bytes ||
        pool.fresh_offset <= POOL_HEADER_BYTES || (pool.fresh_offset - POOL_HEADER_BYTES) % size)
        return 0;
    bool is_free[MAX_POOL_BYTES / GRAIN];
    memset(is_free, 0, bytes / GRAIN);
    for (uint64_t link = pool.first_free;
         pool.used && link - start < bytes && !is_free[(link - start) / GRAIN];
         link = word_at(walk, link))
        is_free[(link - start) / GRAIN] = true;
    uint64_t fresh = start + (pool.used ? pool.fresh_offset : POOL_HEADER_BYTES);
    add_block(walk, start, start + POOL_HEADER_BYTES, FREE);
    for (uint64_t at = start + POOL_HEADER_BYTES; at < fresh; at += size)
        add_block(walk, at, at + size,
                  is_free[(at - start) / GRAIN] ? FREE : classify(walk, at, at + size));
    add_block(walk, fresh, start + bytes, FREE);
    return bytes;
}

static void count_pages(struct walk *walk, struct region region) {
    uint64_t end = region.end, bytes;
    for (uint64_t at = region.start; (at = next_resident(walk, at, end)) < end; at += bytes) {
        if (at % STEP_BYTES ||
            !((bytes = count_arena_heap(walk, at, end)) ||
              (bytes = count_mapped_chunk(walk, at, end)) || (bytes = count_pool(walk, at, end)))) {
            bytes = MIN(STEP_BYTES - at % STEP_BYTES, end - at);
            if (region.kind == REGION_ANONYMOUS)
                add_block(walk, at, at + bytes, OPAQUE);
        }
    }
}

/* The regions are in order, and start at multiples of the grain. */
EXPORT int walk_count(struct walk *walk, const struct region *regions, size_t count) {
    GUARD(walk);
    walk->lines = allocate(walk, LINES * LINE_BYTES);
    PUSH(walk, walk->states, FREE);
    PUSH(walk, walk->starts, 0);
    PUSH(walk, walk->ranks, 0);
    walk->work_budget_bytes = LEAST_WORK_BYTES;
    for (size_t index = 0; index < count; index++) {
        PUSH(walk, walk->regions, regions[index]);
        walk->work_budget_bytes += WORK_PER_BYTE * (regions[index].end - regions[index].start);
    }
    for (size_t index = 0; index < count; index++) {
        if (regions[index].kind == REGION_HEAP)
            count_chunks(walk, regions[index].start, regions[index].end);
        else if (regions[index].kind != REGION_DATA)
            count_pages(walk, regions[index]);
    }
    walk->first_late = walk->states.count;
    return 0;
}
