/* A library whose one allocating function is static, so that stripping leaves it nameless. */
#include <stdlib.h>
#include <string.h>

int a_neighbour(void) { return 1; }

static __attribute__((noipa)) void *hidden(size_t size) {
    char *block = malloc(size);
    memset(block, 1, size);
    return block + 1;
}

void *ENTRY(size_t size) { return (char *)hidden(size) - 1; }
