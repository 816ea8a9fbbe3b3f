/* The life of a process: its start, the children that it starts, and how each of them ends. */
#include "guards/preload.h"
#include "hooks/next.h"

#include <errno.h>
#include <string.h>

bool has_started, is_constructed;
struct usage usage_at_start;

/* A thread's peak is its process's. Asking for the process's times as well would bring in the
 * scheduler, and with it cost a short command more than all else that the tracer does. */
struct usage own_usage(void) {
    struct rusage usage = {0};
    CALL(getrusage, RUSAGE_THREAD, &usage);
    return (struct usage){(uint64_t)usage.ru_maxrss << 10, (uint64_t)usage.ru_minflt};
}

uint64_t own_limit(int resource) {
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    CALL(prlimit64, 0, resource, NULL, &limit);
    return limit.rlim_cur;
}

/* Up to the figure that it started with, getrusage's peak is another program's. Below a small one,
 * such as a shell's, the true figure is not worth 2% of a short command's time. 0 is unknown. */
static uint64_t own_peak_bytes(void) {
    enum { SMALL_BYTES = 6 << 20 };
    uint64_t bytes = own_usage().peak_bytes;
    struct field kib = {.key = "\nVmHWM:"};
    if (bytes > usage_at_start.peak_bytes)
        return bytes;
    return bytes > SMALL_BYTES && status_read(&kib, 1) ? kib.value << 10 : 0;
}

static void report_exit(int code) {
    if (!traced_pid || !calls_begin())
        return;
    if (own_pid() == traced_pid) { /* not a vfork child whose exec failed */
        char name[17] = "";
        CALL(prctl, PR_GET_NAME, name);
        event_send(EVENT_EXIT, traced_pid, (code & 0xff) << 8, own_peak_bytes(), name);
    }
    calls_end();
}

/* A runtime may count what ends it, and then exit before the recorder can look. */
static void keep_last_words(struct header *header) {
    uintptr_t address = LOAD(header->watched_address);
    if (!readable(address) || !readable(address + sizeof header->last_words - 1))
        return;
    memcpy(header->last_words, (void *)address, sizeof header->last_words);
    PUBLISH(header->has_last_words, 1);
}

static void note_exit(bool is_orderly) {
    if (!tracer_enter(false))
        return;
    if (own_pid() != traced_pid) { /* a vfork child whose exec failed */
        tracer_leave();
        return;
    }
    table->header.python_shut_down =
        is_orderly && python_is_shut_down() && !python_threads_remain();
    keep_last_words(&table->header);
    if (table_lock()) {
        peak_note_exit();
        table_unlock();
    }
    tracer_leave();
}

static void at_exit(int code, void *unused) {
    (void)unused;
    note_exit(true);
    report_exit(code);
}

EXPORT void _exit(int code) {
    note_exit(false);
    report_exit(code);
    NEXT(_exit)(code);
    __builtin_unreachable();
}

/* A shell that has sampled nothing is not made to create a table for this. */
__attribute__((used)) void note_spawn(void) {
    next_resolve();
    if (tracer_enter(false)) {
        site_count_current(SITE_SPAWN);
        tracer_leave();
    }
}

static void before_fork(void) {
    if (table)
        STORE(table->header.has_forked, 1);
    note_spawn();
}

static void in_forked_child(void) {
    seccomp_leave_parent();
    table_leave_parent();
    threads_leave_parent();
    python_watch_objects(false);
    sampler_init();
    usage_at_start = (struct usage){0};
}

void tracer_start(void) {
    /* libc has no environment while a sanitizer or an allocator starts ahead of it. */
    if (!environ || __atomic_exchange_n(&has_started, true, __ATOMIC_RELAXED))
        return;
    const char *folder = secure_getenv("MEMWHY_TABLES");
    if (!on_exit || !folder || strlen(folder) >= sizeof table_folder)
        return;
    strcpy(table_folder, folder);
    if (seccomp_was_inherited())
        seccomp_note_filter();
    if (!calls_begin())
        return;
    sampler_configure();
    usage_at_start = own_usage();
    traced_pid = own_pid();
    calls_end();
    if (seccomp_is_in_program()) {
        event_send(EVENT_SANDBOXED, 0, 0, 0, "");
        seccomp_note_filter();
    }
}

static void construct(int argc, char **argv) {
    int saved_errno = errno;
    next_resolve();
    if (on_exit) { /* musl has none, and passes no arguments to a constructor */
        hide_tracer(argv + argc + 1);
        table_note_arguments(argc, argv);
    }
    if (operators_resolve)
        operators_resolve();
    is_constructed = true;
    if (!has_started)
        sampler_init();
    tracer_start();
    if (traced_pid) {
        __register_atfork(before_fork, NULL, in_forked_child, NULL);
        on_exit(at_exit, NULL);
    }
    errno = saved_errno;
}

/* The constructor is listed by hand. Link-time optimisation merges functions that have the
 * `constructor` attribute into one, which does not pass the loader's arguments on. */
__attribute__((section(".init_array"), used)) static __typeof__(construct) *constructor = construct;

/* vfork returns twice on one stack, so its hook must leave no frame behind: it has to jump. */
__attribute__((used)) void *prepare_vfork(void) {
    note_spawn();
    return next.vfork;
}

__asm__(".text\n.globl vfork\n.type vfork, %function\nvfork:\n.cfi_startproc\n"
#ifdef __x86_64__
        "endbr64\nsub $8, %rsp\n.cfi_adjust_cfa_offset 8\n"
        "call prepare_vfork\n"
        "add $8, %rsp\n.cfi_adjust_cfa_offset -8\njmp *%rax\n"
#else
        "hint 34\nstp x29, x30, [sp, -16]!\n"
        ".cfi_def_cfa_offset 16\n.cfi_offset 29, -16\n.cfi_offset 30, -8\n"
        "bl prepare_vfork\nmov x16, x0\n"
        "ldp x29, x30, [sp], 16\n.cfi_def_cfa_offset 0\nbr x16\n"
#endif
        ".cfi_endproc\n.size vfork, . - vfork\n");

/* Only its parent learns of the signal that killed a process. */
static pid_t reaped(pid_t pid, int status, int *wanted) {
    if (pid <= 0)
        return pid;
    if (wanted)
        *wanted = status;
    if (status && (WIFEXITED(status) || WIFSIGNALED(status)))
        event_send(EVENT_REAPED, pid, status, 0, "");
    return pid;
}

EXPORT pid_t waitpid(pid_t pid, int *wanted, int options) {
    int status = 0;
    pid = NEXT(waitpid)(pid, &status, options);
    return reaped(pid, status, wanted);
}

EXPORT pid_t wait4(pid_t pid, int *wanted, int options, struct rusage *usage) {
    int status = 0;
    pid = NEXT(wait4)(pid, &status, options, usage);
    return reaped(pid, status, wanted);
}

EXPORT pid_t wait(int *wanted) {
    return waitpid(-1, wanted, 0);
}

EXPORT pid_t wait3(int *wanted, int options, struct rusage *usage) {
    return wait4(-1, wanted, options, usage);
}

EXPORT int waitid(idtype_t type, id_t id, siginfo_t *info, int options) {
    int result = NEXT(waitid)(type, id, info, options);
    if (result || !info)
        return result;
    if (info->si_code == CLD_EXITED)
        reaped(info->si_pid, info->si_status << 8, NULL);
    else if (info->si_code == CLD_KILLED || info->si_code == CLD_DUMPED)
        reaped(info->si_pid, info->si_status, NULL);
    return result;
}
