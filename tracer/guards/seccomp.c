/* A seccomp filter may kill the job for any call that it does not list. So from the moment that
 * the job has one of its own, the tracer makes no system call, and therefore takes no new samples.
 *
 * It learns of a filter here, as libc installs it; in guards/seccomp_start.c, before the program
 * runs; or from the recorder, which sees every filter from outside, but late. */
#include "hooks/next.h"

#include <errno.h>
#include <linux/seccomp.h>
#include <stdarg.h>
#include <time.h>

/* A thread that a signal handler has parked inside the tracer must not hang the job. */
enum { NAP_NS = 100 * 1000, MAX_NAPS = 5000 };

static int filters;    /* installed, or about to be */
static int callers;    /* threads between calls_begin and calls_end */
static bool is_sealed; /* even those may make no call */

long bare_call(long number, long a, long b, long c, long d, long e, long f) {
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

NOINLINE long own_call(long number, long a, long b, long c, long d, long e, long f) {
    return self.call_depth && !LOAD(is_sealed) ? bare_call(number, a, b, c, d, e, f) : -ENOSYS;
}

void seccomp_note_filter(void) {
    __atomic_fetch_add(&filters, 1, __ATOMIC_SEQ_CST);
}

bool seccomp_has_filter(void) {
    const struct table *own = LOAD(table);
    if (unlikely(own && LOAD(own->header.is_filtered)) && !LOAD(filters))
        seccomp_note_filter();
    return __atomic_load_n(&filters, __ATOMIC_SEQ_CST);
}

bool calls_begin(void) {
    if (unlikely(!has_started))
        tracer_start();
    if (!table_folder[0])
        return false; /* not traced, so an inherited filter was not looked for */
    __atomic_fetch_add(&callers, 1, __ATOMIC_SEQ_CST);
    self.call_depth++;
    if (!seccomp_has_filter())
        return true;
    calls_end();
    return false;
}

void calls_end(void) {
    self.call_depth--;
    __atomic_fetch_sub(&callers, 1, __ATOMIC_RELEASE);
}

void seccomp_leave_parent(void) {
    callers = self.call_depth;
}

/* One filter can cover all threads, so those that are inside the tracer leave it first. Returns
 * the table to mark, which a child of vfork or of a raw clone does not have. */
static struct table *fall_silent(void) {
    if (!calls_begin()) {
        seccomp_note_filter();
        return NULL;
    }
    bool is_traced = own_pid() == traced_pid;
    if (is_traced && !table)
        event_send(EVENT_SANDBOXED, 0, 0, 0, "");
    seccomp_note_filter();
    for (int naps = 0; is_traced && naps < MAX_NAPS && LOAD(callers) > self.call_depth; naps++)
        CALL(nanosleep, &(struct timespec){.tv_nsec = NAP_NS});
    STORE(is_sealed, true);
    python_watch_objects(false); /* strict mode forbids reading the processor's counter */
    calls_end();
    return is_traced ? table : NULL;
}

/* Programs ask what the kernel supports with arguments that it must refuse. */
static bool may_install(long number, long first, long second, long third) {
    if (number == SYS_prctl && (int)first == PR_SET_TSC) /* no filter, but it makes clocks fatal */
        return second == PR_TSC_SIGSEGV;
    if (number == SYS_prctl)
        return (int)first == PR_SET_SECCOMP &&
               (second == SECCOMP_MODE_STRICT || (second == SECCOMP_MODE_FILTER && third));
    return ((int)first == SECCOMP_SET_MODE_STRICT && !(int)second) ||
           ((int)first == SECCOMP_SET_MODE_FILTER && third);
}

static long note_outcome(struct table *own, long result) {
    if (result >= 0 && own)
        STORE(own->header.is_filtered, 1);
    if (result < 0 && !__atomic_sub_fetch(&filters, 1, __ATOMIC_SEQ_CST))
        STORE(is_sealed, false);
    return result;
}

long as_libc_result(long result) {
    if (result >= 0 || result < -4095)
        return result;
    errno = (int)-result;
    return -1;
}

static NOINLINE long rare_syscall(long number, long a, long b, long c, long d, long e, long f) {
    /* An allocator may make calls while dlsym is still looking for the real function. */
    if (next.resolving)
        return as_libc_result(bare_call(number, a, b, c, d, e, f));
    next_resolve();
    if (number == SYS_mlockall)
        return mlockall((int)a);
    if ((number != SYS_seccomp && number != SYS_prctl) || !may_install(number, a, b, c))
        return next.syscall(number, a, b, c, d, e, f);
    struct table *own = fall_silent();
    return note_outcome(own, next.syscall(number, a, b, c, d, e, f));
}

/* libseccomp comes through here. All seven words are passed on, as libc itself does. The call
 * may be a vfork or a clone, so this ends in a jump, and leaves no frame. */
EXPORT long hook_syscall(long number, long a, long b, long c, long d, long e,
                         long f) __asm__("syscall");

long hook_syscall(long number, long a, long b, long c, long d, long e, long f) {
    if (unlikely(!next.resolved || number == SYS_seccomp || number == SYS_prctl ||
                 number == SYS_mlockall))
        return rare_syscall(number, a, b, c, d, e, f);
    return next.syscall(number, a, b, c, d, e, f);
}

EXPORT int prctl(int option, ...) {
    va_list words;
    va_start(words, option);
    long b = va_arg(words, long), c = va_arg(words, long);
    long d = va_arg(words, long), e = va_arg(words, long);
    va_end(words);
    if (unlikely(next.resolving))
        return (int)as_libc_result(BARE(prctl, option, b, c, d, e));
    next_resolve();
    if (!may_install(SYS_prctl, option, b, c))
        return next.prctl(option, b, c, d, e);
    struct table *own = fall_silent();
    return (int)note_outcome(own, next.prctl(option, b, c, d, e));
}
