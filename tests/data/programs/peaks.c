/* Peaks that are over, or fatal, before any reading. Usage: peaks MODE */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define KEEP __attribute__((noipa))
enum { MIB = 1 << 20, PAGE = 4096 };

static char *volatile latest;

static KEEP char *touch(char *block, size_t mib) { return memset(block, 1, mib * MIB); }
static KEEP char *usual(void) { return touch(latest = malloc(20 * MIB), 20); }
static KEEP char *untouched(void) { return latest = malloc(900 * MIB); }
static KEEP char *half_touched(void) { return touch(latest = malloc(80 * MIB), 40); }
static KEEP char *filled(void) { return touch(latest = malloc(60 * MIB), 60); }
static KEEP char *refused(void) { return latest = malloc(4000UL * MIB); }
static KEEP char *handler(void) { return latest = malloc(3000UL * MIB); }

static KEEP char *only_read(void) {
    volatile char *block = latest = calloc(100, MIB);
    for (size_t at = 0; at < 100 * MIB; at += PAGE)
        block[at];
    return latest;
}

int main(int argc, char **argv) {
    const char *mode = argv[argc - 1];
    usual();
    puts("ready");
    fflush(stdout);
    getchar();
    if (!strcmp(mode, "refused")) {
        filled();
        refused();
        handler();
        half_touched();
        return 1;
    }
    if (!strcmp(mode, "killed")) {
        filled();
        half_touched();
        raise(SIGKILL);
    }
    char *blocks[] = {untouched(), only_read(), half_touched(), filled()};
    for (int n = 0; n < 4 && !strcmp(mode, "freed"); n++)
        free(blocks[n]);
}
