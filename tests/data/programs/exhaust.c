/* Takes memory until it is refused, and then aborts. Usage: exhaust blocks|mappings */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static __attribute__((noipa)) void *take_block(void) {
    void *block = malloc(1000);
    return block ? memset(block, 1, 1000) : NULL;
}

/* Neighbours that differ in protection cannot be merged. */
static __attribute__((noipa)) int take_mapping(int count) {
    int protection = count % 2 ? PROT_READ : PROT_NONE;
    return mmap(0, 4096, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED;
}

int main(int argc, char **argv) {
    for (int count = 0; *argv[argc - 1] == 'b' ? !!take_block() : take_mapping(count); count++)
        if (count % 2000 == 0)
            usleep(10000);
    abort();
}
