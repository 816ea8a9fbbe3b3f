/* The tracer's own system calls.
 *
 * They bypass libc, so they leave errno alone, are not cancellation points, and fault in none of
 * libc's pages, each of which costs a short command about 1%. Most go through a gate that closes
 * once the job (the traced program) has a seccomp filter, since a filter may kill it for a call
 * that it would not have made itself. guards/seccomp.c implements the gate. */
#ifndef MEMWHY_KERNEL_H
#define MEMWHY_KERNEL_H

#include <fcntl.h>
#include <stdbool.h>
#include <sys/syscall.h>
#include <sys/types.h>

#pragma GCC visibility push(hidden)

/* Make system call `number` with arguments `a` to `f`, bypassing the gate. Returns the result, or
 * -errno. Use it only for a call that the job itself asked for, or that the loader has just made
 * too. */
long raw_syscall(long number, long a, long b, long c, long d, long e, long f);

/* Open a section in which this thread may use SYSCALL. Returns false, and opens nothing, if the
 * process is not traced, or has or is installing a seccomp filter. A thread that installs a filter
 * waits for open sections to end. Sections nest. */
bool syscalls_begin(void);

/* Close the section that a successful syscalls_begin opened. */
void syscalls_end(void);

/* As raw_syscall inside an open section. Outside one, or once a filter's installer has stopped
 * waiting, it makes no call and returns -ENOSYS. */
long guarded_syscall(long number, long a, long b, long c, long d, long e, long f);

#pragma GCC visibility pop

/* SYSCALL(close, fd) is guarded_syscall(SYS_close, fd, 0, ...), and RAW_SYSCALL likewise. Both need
 * at least one argument after the name. */
#define WITH_SIX_ARGUMENTS(function, number, a, b, c, d, e, f, ...)                                \
    function(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))
#define RAW_SYSCALL(name, ...)                                                                     \
    WITH_SIX_ARGUMENTS(raw_syscall, SYS_##name, __VA_ARGS__, 0, 0, 0, 0, 0, 0)
#define SYSCALL(name, ...)                                                                         \
    WITH_SIX_ARGUMENTS(guarded_syscall, SYS_##name, __VA_ARGS__, 0, 0, 0, 0, 0, 0)

/* Return the caller's pid, or -ENOSYS outside syscalls_begin and syscalls_end. */
static inline pid_t own_pid(void) {
    return (pid_t)SYSCALL(getpid, 0);
}

/* Open `path` close-on-exec, with mode 0600 if it is created. Returns a descriptor, or -errno. */
static inline int open_file(const char *path, int flags) {
    return (int)SYSCALL(openat, AT_FDCWD, path, flags | O_CLOEXEC, 0600);
}

#endif
