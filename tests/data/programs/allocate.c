/* Holds 32 MiB from each kind of call, gives back what the `released_` functions take, and then
 * waits for its input to end. */
#define _GNU_SOURCE
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define KEEP __attribute__((noipa))
enum { MIB = 1 << 20, TOTAL = 32 * MIB };

static KEEP void *touch(void *block, size_t size) { return memset(block, 1, size); }
#define map(size) mmap(0, size, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)

static inline __attribute__((always_inline)) void *inlined_helper(size_t size) {
    return malloc(size);
}

static KEEP void by_small_malloc(void) {
    for (int i = 0; i < TOTAL / 1024; i++)
        touch(inlined_helper(1016), 1016);
}

static KEEP void by_calloc(void) { touch(calloc(32, MIB), TOTAL); }
static KEEP void by_memalign(void) { touch(memalign(4096, TOTAL), TOTAL); }
static KEEP void by_aligned_alloc(void) { touch(aligned_alloc(64, TOTAL), TOTAL); }

static KEEP void by_posix_memalign(void) {
    void *block;
    if (!posix_memalign(&block, 256, TOTAL))
        touch(block, TOTAL);
}

static KEEP void by_realloc(void) {
    void *block = NULL;
    for (size_t size = MIB; size <= TOTAL; size += MIB)
        block = touch(realloc(block, size), size);
}

static KEEP void by_mremap(void) { touch(mremap(map(8 * MIB), 8 * MIB, TOTAL, MREMAP_MAYMOVE), TOTAL); }

static KEEP void by_mmap_with_a_hole(void) {
    char *pages = touch(map(2 * TOTAL), 2 * TOTAL);
    munmap(pages + 8 * MIB, TOTAL);
}

static KEEP void by_partly_touched(void) { touch(malloc(1024 * MIB), TOTAL); }

static KEEP void released_blocks(void) {
    static void *blocks[TOTAL / 4096];
    for (size_t i = 0; i < TOTAL / 4096; i++)
        blocks[i] = touch(malloc(4096), 4096);
    for (size_t i = 0; i < TOTAL / 4096; i++)
        free(blocks[i]);
}

static KEEP void released_mapping(void) { munmap(touch(map(TOTAL), TOTAL), TOTAL); }

int main(void) {
    released_blocks();
    released_mapping();
    by_mmap_with_a_hole();
    by_small_malloc();
    by_calloc();
    by_memalign();
    by_aligned_alloc();
    by_posix_memalign();
    by_realloc();
    by_mremap();
    by_partly_touched();
    puts("ready");
    fflush(stdout);
    return getchar() != EOF;
}
