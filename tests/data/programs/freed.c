/* Frees half a million small blocks, which wait in a fastbin, and keeps 20 MB in a second thread's
 * arena and 30 MB in blocks above the mmap threshold. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void *freed[500000], **small, *large[30];

static void *fill(void *unused) {
    small = calloc(20000, sizeof *small);
    for (int n = 0; n < 20000; n++)
        small[n] = memset(malloc(1000), 1, 1000);
    return unused;
}

int main(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, fill, NULL);
    pthread_join(thread, NULL);
    for (int n = 0; n < 30; n++)
        large[n] = memset(malloc(1000000), 1, 1000000);
    puts(""), fflush(stdout);
    getchar();
    for (int n = 0; n < 500000; n++)
        freed[n] = calloc(1, 100);
    for (int n = 0; n < 500000; n++)
        free(freed[n]), freed[n] = NULL;
    puts(""), fflush(stdout);
    return getchar();
}
