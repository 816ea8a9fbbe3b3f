/* Jobs for budgets.py.
 *
 *   stress maps GIB ROUNDS                hold GIB; per line of input, map and unmap ROUNDS times
 *   stress heap THREADS BLOCKS STACKS     keep BLOCKS alive from STACKS distinct stacks
 *   stress busy                           hold 30 MiB, and allocate a little until input ends
 *   stress spawn MIB COUNT                per line of input, run `stress short MIB` COUNT times
 *   stress short MIB                      allocate and free MIB in all
 *   stress longest BLOCKS                 print the longest malloc, in a heap of BLOCKS / 2 holes
 *   stress clock                          print the time
 *
 * `maps`, `heap` and `spawn` print the seconds that their work took, and the KiB of shared memory they hold,
 * which is the tracer's table. */
#define _GNU_SOURCE
#include <poll.h>
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define KEEP __attribute__((noipa))
enum { MIB = 1 << 20, BLOCK_BYTES = 1024, TURNS = 20, PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS };

static long blocks_each, stacks;

static double now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static KEEP void *touch(void *block, size_t size) { return memset(block, 1, size); }

/* Each number takes a path of its own to malloc. */
static KEEP void *along(long path) {
    void *volatile block;
    if (path < 2)
        block = malloc(BLOCK_BYTES);
    else if (path % 2)
        block = touch(along(path / 2), 8);
    else
        block = along(path / 2);
    return block;
}

static void *churn(void *unused) {
    void **blocks = calloc((size_t)blocks_each, sizeof *blocks);
    for (long i = 0; i < TURNS * blocks_each; i++) {
        free(blocks[i % blocks_each]);
        blocks[i % blocks_each] = touch(along(stacks + i % stacks), BLOCK_BYTES);
    }
    return unused;
}

static void report(double seconds) {
    char line[256];
    long kib = 0;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status))
        sscanf(line, "RssShmem: %ld", &kib);
    fclose(status);
    printf("%f %ld\n", seconds, kib);
    fflush(stdout);
}

static void spawn(char *self, char *mib, int count) {
    while (getchar() == '\n') {
        double start = now(CLOCK_MONOTONIC);
        for (int i = 0; i < count; i++) {
            pid_t child;
            if (posix_spawn(&child, self, NULL, NULL, (char *[]){self, "short", mib, NULL}, environ))
                exit(1);
            waitpid(child, NULL, 0);
        }
        report(now(CLOCK_MONOTONIC) - start);
    }
}

/* In seconds of the thread's own time, while the heap goes on growing for a few seconds. */
static double longest_malloc(long count) {
    enum { HOLE_BYTES = 200, LARGE_BYTES = 30000 };
    void **blocks = malloc((size_t)count * sizeof *blocks);
    for (long i = 0; i < count; i++)
        blocks[i] = touch(malloc(HOLE_BYTES), HOLE_BYTES);
    for (long i = 0; i < count; i += 2)
        free(blocks[i]);
    for (long i = 0; i < count / 5000; i++) /* glibc sorts 10,000 of its holes in each call */
        touch(malloc(LARGE_BYTES), 1);
    double longest = 0;
    for (int i = 0; i < 3000; i++) {
        double start = now(CLOCK_THREAD_CPUTIME_ID);
        void *volatile block = malloc(LARGE_BYTES);
        double took = now(CLOCK_THREAD_CPUTIME_ID) - start;
        longest = took > longest ? took : longest;
        touch(block, LARGE_BYTES);
        usleep(1000);
    }
    return longest;
}

int main(int argc, char **argv) {
    if (argc == 4 && !strcmp(argv[1], "maps")) {
        static void *volatile held;
        touch(held = malloc((size_t)atoi(argv[2]) << 30), (size_t)atoi(argv[2]) << 30);
        while (getchar() == '\n') {
            double start = now(CLOCK_MONOTONIC);
            for (int i = 0; i < atoi(argv[3]); i++)
                munmap(touch(mmap(0, MIB / 4, 3, PRIVATE, -1, 0), 16 << 10), MIB / 4);
            report(now(CLOCK_MONOTONIC) - start);
        }
    } else if (argc == 5 && !strcmp(argv[1], "heap")) {
        int count = atoi(argv[2]);
        pthread_t threads[count];
        blocks_each = atol(argv[3]) / count;
        stacks = atol(argv[4]);
        for (int i = 0; i < count; i++)
            pthread_create(&threads[i], NULL, churn, NULL);
        for (int i = 0; i < count; i++)
            pthread_join(threads[i], NULL);
        report(now(CLOCK_PROCESS_CPUTIME_ID));
    } else if (argc == 4 && !strcmp(argv[1], "spawn")) {
        spawn(argv[0], argv[2], atoi(argv[3]));
    } else if (argc == 3 && !strcmp(argv[1], "short")) {
        for (long i = 0; i < atol(argv[2]) * MIB / 4096; i++)
            free(touch(malloc(4096), 64));
    } else if (argc == 3 && !strcmp(argv[1], "longest")) {
        printf("%f\n", longest_malloc(atol(argv[2])));
    } else if (argc == 2 && !strcmp(argv[1], "clock")) {
        printf("%f\n", now(CLOCK_MONOTONIC));
    } else {
        static void *blocks[300];
        for (long i = 0; i < 300 || !poll(&(struct pollfd){0, POLLIN, 0}, 1, 200); i++) {
            free(blocks[i % 300]);
            blocks[i % 300] = touch(malloc(100 << 10), 100 << 10);
            munmap(touch(mmap(0, 4096, 3, PRIVATE, -1, 0), 1), 4096);
        }
    }
}
