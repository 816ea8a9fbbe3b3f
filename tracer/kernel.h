/* The tracer's own system calls. They bypass libc, so they leave errno alone, are no cancellation
 * points, and touch none of libc's pages, each of which costs a short command about 1%. */
#ifndef MEMWHY_KERNEL_H
#define MEMWHY_KERNEL_H

#include <fcntl.h>
#include <stdbool.h>
#include <sys/syscall.h>
#include <sys/types.h>

#pragma GCC visibility push(hidden)

/* Returns the result, or minus the error. Only for a call that the job itself asked for, or that
 * the loader has just made too. */
long bare_call(long number, long a, long b, long c, long d, long e, long f);

/* Every other call stands between these two, so that a seccomp filter never meets one. False
 * means that the job has a filter, or is installing one. They nest. */
bool calls_begin(void);
void calls_end(void);
/* As bare_call, but outside those two it makes no call, and fails. */
long own_call(long number, long a, long b, long c, long d, long e, long f);

#pragma GCC visibility pop

#define WITH_SIX(function, number, a, b, c, d, e, f, ...)                                          \
    function(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))
#define BARE(name, ...) WITH_SIX(bare_call, SYS_##name, __VA_ARGS__, 0, 0, 0, 0, 0, 0)
#define CALL(name, ...) WITH_SIX(own_call, SYS_##name, __VA_ARGS__, 0, 0, 0, 0, 0, 0)

static inline pid_t own_pid(void) {
    return (pid_t)CALL(getpid, 0);
}

static inline int open_file(const char *path, int flags) {
    return (int)CALL(openat, AT_FDCWD, path, flags | O_CLOEXEC, 0600);
}

#endif
