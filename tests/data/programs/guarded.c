/* Rightful programs that a careless tracer would harm. Usage: guarded MODE [WHEN | COMMAND...] */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define KEEP __attribute__((noipa))
#define CHECK(condition) ((condition) ? (void)0 : _exit(3))
#define IF_CALL(name, action) \
    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##name, 0, 1), BPF_STMT(BPF_RET | BPF_K, action)
#define ALLOW(name) IF_CALL(name, SECCOMP_RET_ALLOW)
#define KILL(name) IF_CALL(name, SECCOMP_RET_KILL_PROCESS)
#define LOAD_NUMBER BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr))
#define PROGRAM(rules) (struct sock_fprog){sizeof rules / sizeof *rules, rules}

enum { MIB = 1 << 20 };

static void *volatile latest;
static volatile int is_over;

/* What malloc, printing and waiting for input need, and no more. */
static struct sock_filter NARROW[] = {
    LOAD_NUMBER, ALLOW(brk), ALLOW(mmap), ALLOW(munmap), ALLOW(mprotect), ALLOW(madvise),
    ALLOW(futex), ALLOW(read), ALLOW(write), ALLOW(exit_group),
    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
};

/* A program can still be loaded under this one. */
static struct sock_filter WIDE[] = {
    LOAD_NUMBER, KILL(getpid), KILL(getuid), KILL(getrusage), KILL(fallocate), KILL(prctl),
    KILL(faccessat), KILL(writev), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
};

/* Like a container's, it refuses only what no ordinary program does. */
static struct sock_filter CONTAINER[] = {
    LOAD_NUMBER, KILL(reboot), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
};

static KEEP void *held_before(void) { return memset(malloc(24 * MIB), 1, 24 * MIB); }
static KEEP void *freed_after(void) { return memset(malloc(40 * MIB), 1, 40 * MIB); }
static KEEP void *held_after(void) { return memset(malloc(3 * MIB), 1, 3 * MIB); }

static void churn(void) {
    for (int n = 0; n < 4000; n++)
        free(latest = malloc(20000));
}

static void *churns(void *unused) {
    while (!is_over)
        churn();
    for (;;)
        latest = unused;
}

#ifdef RAW
static long raw_call(long number, long a, long b, long c) {
#ifdef __x86_64__
    register long r10 __asm__("r10") = 0, r8 __asm__("r8") = 0;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8)
                     : "rcx", "r11", "memory");
    return number;
#else
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b;
    register long x2 __asm__("x2") = c;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
    return x0;
#endif
}
#endif

static void with_libseccomp(void) {
    void *library = dlopen("libseccomp.so.2", RTLD_NOW);
    CHECK(library);
    void *(*begin)(unsigned) = dlsym(library, "seccomp_init");
    int (*add)(void *, unsigned, int, unsigned, ...) = dlsym(library, "seccomp_rule_add");
    int (*load)(void *) = dlsym(library, "seccomp_load");
    void *filter = begin(SECCOMP_RET_KILL_PROCESS);
    for (size_t i = 1; i + 1 < sizeof NARROW / sizeof *NARROW; i += 2)
        CHECK(!add(filter, SECCOMP_RET_ALLOW, NARROW[i].k, 0));
    CHECK(!load(filter));
}

static void install(const char *way, struct sock_fprog program) {
    CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    if (!strcmp(way, "prctl")) {
        CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program));
    } else if (!strcmp(way, "syscall")) {
        CHECK(!syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program));
    } else if (!strcmp(way, "dlsym")) { /* as ctypes and JNA do */
        int (*own)(int, ...) = dlsym(dlopen("libc.so.6", RTLD_NOW), "prctl");
        CHECK(!own(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program));
    } else if (!strcmp(way, "libseccomp")) {
        with_libseccomp();
    } else {
#ifdef RAW
        CHECK(!raw_call(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, (long)&program));
#else
        _exit(3);
#endif
    }
}

static void sandboxed(const char *way, const char *when) {
    void *early = NULL;
    pthread_t thread;
    if (strcmp(when, "at-once")) {
        latest = held_before();
        early = freed_after();
    }
    for (int n = 0; n < 3 && !strcmp(when, "among-threads"); n++)
        CHECK(!pthread_create(&thread, NULL, churns, NULL));
    if (!strcmp(when, "among-threads"))
        usleep(200 * 1000); /* each thread makes calls of its own as it starts */
    install(way, PROGRAM(NARROW));
    free(early);
    churn();
    latest = held_after();
    is_over = 1;
}

static void locked(const char *when) {
    if (strcmp(when, "at-once"))
        churn();
    CHECK(!mlockall(MCL_CURRENT | MCL_FUTURE));
    churn();
    latest = held_after();
}

int main(int argc, char **argv) {
    const char *mode = argv[1], *when = argc > 2 ? argv[2] : "";
    latest = malloc(1);
    if (!strcmp(mode, "exec") || !strcmp(mode, "container")) {
        install("prctl", *mode == 'e' ? PROGRAM(WIDE) : PROGRAM(CONTAINER));
        execv(argv[2], argv + 2);
        return 3;
    } else if (!strcmp(mode, "probe")) { /* a filter that the kernel refuses changes nothing */
        CHECK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, NULL) < 0);
        CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){0}) < 0);
        latest = held_before();
    } else if (!strcmp(mode, "plain")) {
        churn();
        latest = held_before();
    } else if (!strcmp(mode, "locked")) {
        locked(when);
    } else {
        sandboxed(mode, when);
    }
    char end;
    return write(1, "done\n", 5) != 5 || read(0, &end, 1);
}
