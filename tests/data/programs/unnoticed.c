/* Usage: unnoticed PROBE. Does one thing that a careless tracer would change, and prints how it went. */
#include <dlfcn.h>
#include <elf.h>
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

extern char **environ;

/* Go's runtime, for one, looks for the auxiliary vector behind the kernel's own array. */
static long page_size_behind(char **entry) {
    while (*entry)
        entry++;
    for (Elf64_auxv_t *each = (void *)(entry + 1); each->a_type; each++)
        if (each->a_type == AT_PAGESZ)
            return (long)each->a_un.a_val;
    return 0;
}

static void *spawn(void *status) {
    pid_t pid;
    char *words[] = {"true", NULL};
    if (!posix_spawn(&pid, "/bin/true", NULL, NULL, words, environ))
        waitpid(pid, status, 0);
    return NULL;
}

static long spawn_from_a_small_stack(void) {
    pthread_attr_t small;
    pthread_t thread;
    int status = -1;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 16384);
    pthread_create(&thread, &small, spawn, &status);
    pthread_join(thread, NULL);
    return status == 0;
}

static long keeps_dlerror(void) {
    dlopen("no-such-library.so", RTLD_NOW);
    unsetenv("ABSENT");
    return system("true") == 0 && dlerror();
}

int main(int count, char **words) {
    if (!strcmp(words[1], "auxv"))
        printf("%ld\n", page_size_behind(words + count + 1));
    if (!strcmp(words[1], "spawn"))
        printf("%ld\n", spawn_from_a_small_stack());
    if (!strcmp(words[1], "dlerror"))
        printf("%ld\n", keeps_dlerror());
    return 0;
}
