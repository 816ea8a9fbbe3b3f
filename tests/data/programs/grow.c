/* Grows by 4 MiB/s in one of several ways. Usage: grow MODE SECONDS */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define KEEP __attribute__((noipa))
enum { STEP = 200 << 10, STEPS_PER_S = 20, PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS };

static KEEP void *touch(void *block, size_t size) { return memset(block, 1, size); }

static KEEP void *leak_on_a_thread(void *unused) {
    for (int i = 0; i < 100; i++)
        touch(malloc(STEP / 100), STEP / 100);
    return unused;
}

/* Each thread stays, and so does the free space that it leaves in its arena. */
static pthread_barrier_t done;

static void *fill_an_arena(void *unused) {
    void *blocks[400];
    for (int i = 0; i < 400; i++)
        blocks[i] = touch(malloc(16 << 10), 16 << 10);
    touch(malloc(2000), 2000);
    for (int i = 0; i < 400; i++)
        free(blocks[i]);
    pthread_barrier_wait(&done);
    pause();
    return unused;
}

static KEEP void map_shared(void) {
    touch(mmap(0, STEP, 3, MAP_SHARED | MAP_ANONYMOUS, -1, 0), STEP);
}

int main(int argc, char **argv) {
    const char *mode = argv[argc - 2];
    pthread_t thread;
    pthread_barrier_init(&done, NULL, 2);
    struct timespec due;
    clock_gettime(CLOCK_MONOTONIC, &due);
    for (int step = 0; step < atof(argv[argc - 1]) * STEPS_PER_S; step++) {
        if (!strcmp(mode, "thread")) {
            pthread_create(&thread, NULL, leak_on_a_thread, NULL);
            pthread_join(thread, NULL);
        } else if (!strcmp(mode, "raw")) {
            touch((void *)syscall(SYS_mmap, 0, STEP, 3, PRIVATE, -1, 0), STEP);
        } else if (!strcmp(mode, "shared")) {
            map_shared();
        } else if (!strcmp(mode, "arenas") && step % 20 == 0) {
            pthread_create(&thread, NULL, fill_an_arena, NULL);
            pthread_barrier_wait(&done);
        }
        due.tv_nsec += 1000000000 / STEPS_PER_S;
        due.tv_sec += due.tv_nsec / 1000000000;
        due.tv_nsec %= 1000000000;
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, NULL);
    }
}
