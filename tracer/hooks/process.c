/* Follows the life of a process: the tracer's start-up, fork and vfork, exit, and the exit status
 * of children, which it takes from the wait family. guards/exec.c has the hooks on exec. */
#include "guards/preload.h"
#include "hooks/next.h"

#include <errno.h>
#include <string.h>

bool has_started, is_constructed;
struct resource_usage usage_at_start;

/* RUSAGE_THREAD gives the whole process's peak RSS too. RUSAGE_SELF would also add up CPU times in
 * the scheduler, which costs a short command more than all else that the tracer does. */
struct resource_usage own_usage(void) {
    struct rusage usage = {0};
    SYSCALL(getrusage, RUSAGE_THREAD, &usage);
    return (struct resource_usage){(uint64_t)usage.ru_maxrss << 10, (uint64_t)usage.ru_minflt};
}

uint64_t own_limit(int resource) {
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    SYSCALL(prlimit64, 0, resource, NULL, &limit);
    return limit.rlim_cur;
}

/* Return this program's peak RSS, or 0 if it is unknown.
 *
 * getrusage's peak survives exec, so until it has risen it is the previous program's, and VmHWM
 * must be read instead. Below a small inherited peak, such as a shell's, the true figure is not
 * worth 2% of a short command's time. */
static uint64_t own_peak_bytes(void) {
    enum { SMALL_PEAK_BYTES = 6 << 20 };
    uint64_t bytes = own_usage().peak_bytes;
    struct status_field peak_kib = {.key = "\nVmHWM:"};
    if (bytes > usage_at_start.peak_bytes)
        return bytes;
    return bytes > SMALL_PEAK_BYTES && status_read(&peak_kib, 1) ? peak_kib.value << 10 : 0;
}

/* Send the recorder the exit `code` as a wait status, with the peak RSS and the process's name. */
static void report_exit(int code) {
    if (!traced_pid || !syscalls_begin())
        return;
    if (own_pid() == traced_pid) { /* not a vfork child whose exec failed */
        char name[17] = "";
        SYSCALL(prctl, PR_GET_NAME, name);
        event_send(EVENT_EXIT, traced_pid, (code & 0xff) << 8, own_peak_bytes(), name);
    }
    syscalls_end();
}

/* Copy the bytes at the recorder's `watched_address` to `last_words`. A runtime may count the error
 * that ends it, and then exit before the recorder's next poll. */
static void copy_watched_bytes(struct header *header) {
    uintptr_t address = LOAD(header->watched_address);
    if (!is_readable_address(address) ||
        !is_readable_address(address + sizeof header->last_words - 1))
        return;
    memcpy(header->last_words, (void *)address, sizeof header->last_words);
    PUBLISH(header->has_last_words, 1);
}

/* Write the process's final state to its table. `is_orderly` is true for exit, which has run the
 * exit handlers, and false for _exit. */
static void note_exit(bool is_orderly) {
    if (!tracer_enter(false))
        return;
    if (own_pid() != traced_pid) { /* a vfork child whose exec failed */
        tracer_leave();
        return;
    }
    table->header.python_shut_down =
        is_orderly && python_is_finalizing() && !python_threads_remain();
    copy_watched_bytes(&table->header);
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

/* No table is created for this, so that a shell that has sampled nothing stays cheap. */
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
    seccomp_reset_after_fork();
    table_reset_after_fork();
    threads_reset_after_fork();
    python_watch_objects(false);
    sampler_init();
    usage_at_start = (struct resource_usage){0};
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
    if (!syscalls_begin())
        return;
    sampler_configure();
    usage_at_start = own_usage();
    traced_pid = own_pid();
    syscalls_end();
    if (seccomp_is_in_program()) {
        event_send(EVENT_SANDBOXED, 0, 0, 0, "");
        seccomp_note_filter();
    }
}

/* The library's constructor. glibc passes it main's `argc` and `argv`. */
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

/* Count the spawn, and return the real vfork for the assembly below to jump to. vfork returns twice
 * on one stack, so its hook must leave no frame behind. */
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

/* Finish a wait call that returned `pid` and `status`: store the status unless `status_out` is
 * NULL, and report a child that failed or was killed. Returns `pid`. Only the parent learns which
 * signal killed a process. */
static pid_t note_reaped(pid_t pid, int status, int *status_out) {
    if (pid <= 0)
        return pid;
    if (status_out)
        *status_out = status;
    if (status && (WIFEXITED(status) || WIFSIGNALED(status)))
        event_send(EVENT_REAPED, pid, status, 0, "");
    return pid;
}

EXPORT pid_t waitpid(pid_t pid, int *status_out, int options) {
    int status = 0;
    pid = NEXT(waitpid)(pid, &status, options);
    return note_reaped(pid, status, status_out);
}

EXPORT pid_t wait4(pid_t pid, int *status_out, int options, struct rusage *usage) {
    int status = 0;
    pid = NEXT(wait4)(pid, &status, options, usage);
    return note_reaped(pid, status, status_out);
}

EXPORT pid_t wait(int *status_out) {
    return waitpid(-1, status_out, 0);
}

EXPORT pid_t wait3(int *status_out, int options, struct rusage *usage) {
    return wait4(-1, status_out, options, usage);
}

EXPORT int waitid(idtype_t type, id_t id, siginfo_t *info, int options) {
    int result = NEXT(waitid)(type, id, info, options);
    if (result || !info)
        return result;
    if (info->si_code == CLD_EXITED)
        note_reaped(info->si_pid, info->si_status << 8, NULL);
    else if (info->si_code == CLD_KILLED || info->si_code == CLD_DUMPED)
        note_reaped(info->si_pid, info->si_status, NULL);
    return result;
}
