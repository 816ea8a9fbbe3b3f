/* Does the things that tracers get wrong, all at once. Usage: storm PLUGIN ROUNDS */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "%s\n", #condition), _exit(1)))

static const char *plugin;
static int rounds;
/* glibc's malloc is not reentrant, so a handler may call it only where the thread is outside it. */
static _Thread_local volatile sig_atomic_t may_allocate;

static __attribute__((noipa)) void churn(void) {
    for (size_t size = 100; size < 4 << 20; size *= 3) {
        errno = 77;
        char *volatile block = malloc(size);
        CHECK(block && errno == 77);
        block[size - 1] = 1;
        free(realloc(block, size + 50));
    }
}

static void *forks(void *use_vfork) {
    for (int i = 0; i < rounds; i++) {
        pid_t child = use_vfork ? vfork() : fork();
        if (!child) {
            if (!use_vfork)
                churn();
            _exit(7);
        }
        int status;
        CHECK(waitpid(child, &status, 0) == child && status == 7 << 8);
    }
    return NULL;
}

static void *loads(void *unused) {
    for (int i = 0; i < rounds; i++) {
        void *library = dlopen(plugin, RTLD_NOW);
        CHECK(library);
        free(((void *(*)(size_t))dlsym(library, "entry"))(3 << 20));
        CHECK(!dlclose(library));
    }
    return unused;
}

static void *allocates(void *unused) {
    for (int i = 0; i < 20 * rounds; i++)
        churn();
    pthread_exit(unused);
}

static void *switches_stacks(void *unused) {
    for (int i = 0; i < rounds; i++) {
        ucontext_t inner, outer;
        getcontext(&inner);
        inner.uc_stack.ss_size = 32 << 10;
        inner.uc_stack.ss_sp = mmap(0, 32 << 10, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        inner.uc_link = &outer;
        makecontext(&inner, churn, 0);
        swapcontext(&outer, &inner);
        may_allocate = 1;
        munmap(inner.uc_stack.ss_sp, 32 << 10);
        raise(SIGALRM);
        may_allocate = 0;
    }
    return unused;
}

static void on_alarm(int number) {
    int saved_errno = errno + number - SIGALRM;
    munmap(mmap(0, 2 << 20, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 2 << 20);
    if (may_allocate) {
        void *volatile block = malloc(600 << 10);
        free(block);
    }
    errno = saved_errno;
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    plugin = argv[1];
    rounds = atoi(argv[2]);
    for (int fd = 3; fd < 1024; fd++)
        close(fd);
    clearenv();
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_alarm, .sa_flags = SA_RESTART}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL);
    pthread_attr_t tiny;
    pthread_attr_init(&tiny);
    pthread_attr_setstacksize(&tiny, PTHREAD_STACK_MIN + (16 << 10)); /* room for a signal */
    pthread_t threads[6];
    CHECK(!pthread_create(&threads[0], NULL, forks, NULL));
    CHECK(!pthread_create(&threads[1], NULL, forks, argv));
    CHECK(!pthread_create(&threads[2], NULL, loads, NULL));
    CHECK(!pthread_create(&threads[3], NULL, allocates, NULL));
    CHECK(!pthread_create(&threads[4], &tiny, allocates, NULL));
    CHECK(!pthread_create(&threads[5], NULL, switches_stacks, NULL));
    for (int i = 0; i < 6; i++)
        pthread_join(threads[i], NULL);
    CHECK(dup(0) == 3); /* the tracer keeps no descriptor */
    puts("survived");
}
