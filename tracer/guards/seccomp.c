/* Keeps the tracer's system calls away from the job's seccomp filter. kernel.h has the contracts.
 *
 * A filter may kill the job for any call that it does not list. So from the moment that the job has
 * one of its own, the tracer makes no system call, and therefore takes no new samples.
 *
 * The tracer learns of a filter from the hooks on prctl and syscall here; from
 * guards/seccomp_start.c, before the program runs; or from the recorder, which sees every filter
 * from outside, but late. */
#include "hooks/next.h"

#include <errno.h>
#include <linux/seccomp.h>
#include <stdarg.h>
#include <time.h>

/* The wait for other threads is bounded: one that a signal handler has parked inside the tracer
 * must not hang the job. */
enum { SLEEP_NS = 100 * 1000, MAX_SLEEPS = 5000 };

enum { MAX_ERRNO = 4095 }; /* the kernel returns an error as -1 to -MAX_ERRNO */

static int filter_count;  /* installed, or about to be */
static int open_sections; /* syscalls_begin calls not yet ended, in all threads */
static bool is_sealed;    /* even an open section may make no call */

long raw_syscall(long number, long a, long b, long c, long d, long e, long f) {
#ifdef __x86_64__
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
#else
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b;
    register long x2 __asm__("x2") = c, x3 __asm__("x3") = d, x4 __asm__("x4") = e;
    register long x5 __asm__("x5") = f;
    __asm__ volatile("svc 0"
                     : "+r"(x0)
                     : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5)
                     : "memory");
    return x0;
#endif
}

NOINLINE long guarded_syscall(long number, long a, long b, long c, long d, long e, long f) {
    return self.syscall_depth && !LOAD(is_sealed) ? raw_syscall(number, a, b, c, d, e, f) : -ENOSYS;
}

void seccomp_note_filter(void) {
    __atomic_fetch_add(&filter_count, 1, __ATOMIC_SEQ_CST);
}

bool seccomp_has_filter(void) {
    const struct table *own_table = LOAD(table);
    if (unlikely(own_table && LOAD(own_table->header.is_filtered)) && !LOAD(filter_count))
        seccomp_note_filter();
    return __atomic_load_n(&filter_count, __ATOMIC_SEQ_CST);
}

bool syscalls_begin(void) {
    if (unlikely(!has_started))
        tracer_start();
    if (!table_folder[0])
        return false; /* not traced, so an inherited filter was not looked for */
    __atomic_fetch_add(&open_sections, 1, __ATOMIC_SEQ_CST);
    self.syscall_depth++;
    if (!seccomp_has_filter())
        return true;
    syscalls_end();
    return false;
}

void syscalls_end(void) {
    self.syscall_depth--;
    __atomic_fetch_sub(&open_sections, 1, __ATOMIC_RELEASE);
}

void seccomp_reset_after_fork(void) {
    open_sections = self.syscall_depth;
}

/* Stop the tracer's system calls, before the job installs a filter. One filter can cover all
 * threads, so this waits for those that are inside the tracer to leave it. Returns the table to
 * mark as filtered, or NULL: a child of vfork or of a raw clone has none of its own. */
static struct table *stop_syscalls(void) {
    if (!syscalls_begin()) {
        seccomp_note_filter();
        return NULL;
    }
    bool is_traced = own_pid() == traced_pid;
    if (is_traced && !table)
        event_send(EVENT_SANDBOXED, 0, 0, 0, "");
    seccomp_note_filter();
    for (int sleeps = 0;
         is_traced && sleeps < MAX_SLEEPS && LOAD(open_sections) > self.syscall_depth; sleeps++)
        SYSCALL(nanosleep, &(struct timespec){.tv_nsec = SLEEP_NS});
    STORE(is_sealed, true);
    python_watch_objects(false); /* strict mode forbids reading the processor's counter */
    syscalls_end();
    return is_traced ? table : NULL;
}

/* Return whether system call `number`, prctl or seccomp, could install a filter with these
 * arguments. Programs probe the kernel's support with arguments that it must refuse, and those
 * calls do not count. */
static bool may_install_filter(long number, long first, long second, long third) {
    if (number == SYS_prctl && (int)first == PR_SET_TSC) /* makes reading a clock fatal */
        return second == PR_TSC_SIGSEGV;
    if (number == SYS_prctl)
        return (int)first == PR_SET_SECCOMP &&
               (second == SECCOMP_MODE_STRICT || (second == SECCOMP_MODE_FILTER && third));
    return ((int)first == SECCOMP_SET_MODE_STRICT && !(int)second) ||
           ((int)first == SECCOMP_SET_MODE_FILTER && third);
}

/* Finish what stop_syscalls began, given the install's `result`: mark `own_table` if it succeeded,
 * and allow system calls again if it failed and no other filter exists. Returns `result`. */
static long note_install_result(struct table *own_table, long result) {
    if (result >= 0 && own_table)
        STORE(own_table->header.is_filtered, 1);
    if (result < 0 && !__atomic_sub_fetch(&filter_count, 1, __ATOMIC_SEQ_CST))
        STORE(is_sealed, false);
    return result;
}

long as_libc_result(long result) {
    if (result >= 0 || result < -MAX_ERRNO)
        return result;
    errno = (int)-result;
    return -1;
}

/* Handle a call of syscall that comes before start-up, or is for seccomp, prctl or mlockall. */
static NOINLINE long syscall_slow_path(long number, long a, long b, long c, long d, long e,
                                       long f) {
    /* An allocator may make calls while dlsym is still looking for the real function. */
    if (next.resolving)
        return as_libc_result(raw_syscall(number, a, b, c, d, e, f));
    next_resolve();
    if (number == SYS_mlockall)
        return mlockall((int)a);
    if ((number != SYS_seccomp && number != SYS_prctl) || !may_install_filter(number, a, b, c))
        return next.syscall(number, a, b, c, d, e, f);
    struct table *own_table = stop_syscalls();
    return note_install_result(own_table, next.syscall(number, a, b, c, d, e, f));
}

/* The hook on syscall, which libseccomp uses. All seven words are passed on, as libc itself does.
 * The call may be a vfork or a clone, so the hook ends in a tail call, and leaves no frame. */
EXPORT long hook_syscall(long number, long a, long b, long c, long d, long e,
                         long f) __asm__("syscall");

long hook_syscall(long number, long a, long b, long c, long d, long e, long f) {
    if (unlikely(!next.resolved || number == SYS_seccomp || number == SYS_prctl ||
                 number == SYS_mlockall))
        return syscall_slow_path(number, a, b, c, d, e, f);
    return next.syscall(number, a, b, c, d, e, f);
}

EXPORT int prctl(int option, ...) {
    va_list arguments;
    va_start(arguments, option);
    long b = va_arg(arguments, long), c = va_arg(arguments, long);
    long d = va_arg(arguments, long), e = va_arg(arguments, long);
    va_end(arguments);
    if (unlikely(next.resolving))
        return (int)as_libc_result(RAW_SYSCALL(prctl, option, b, c, d, e));
    next_resolve();
    if (!may_install_filter(SYS_prctl, option, b, c))
        return next.prctl(option, b, c, d, e);
    struct table *own_table = stop_syscalls();
    return (int)note_install_result(own_table, next.prctl(option, b, c, d, e));
}
