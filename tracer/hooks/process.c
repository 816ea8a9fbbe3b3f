/* The life of a process: its start, the children that it starts, and how each of them ends. */
#include "hooks/next.h"

#include <errno.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static long inherited_peak_kib;

/* A thread's peak is its process's. Asking for the process's times as well would bring in the
 * scheduler, and with it cost a short command more than all else that the tracer does. */
static long peak_kib(void) {
    struct rusage usage = {0};
    bare_call(SYS_getrusage, RUSAGE_THREAD, (long)&usage, 0);
    return usage.ru_maxrss;
}

static void report_exit(int code) {
    if (!traced_pid)
        return;
    pid_t pid = own_pid();
    if (pid != traced_pid) /* a vfork child whose exec failed */
        return;
    char name[17] = "";
    syscall(SYS_prctl, PR_GET_NAME, name, 0, 0, 0);
    /* The kernel's peak survives exec, so up to the inherited figure it is another program's. */
    long peak = peak_kib();
    event_send(EVENT_EXIT, pid, (code & 0xff) << 8,
               peak > inherited_peak_kib ? (uint64_t)peak << 10 : 0, name);
}

static void at_exit(int code, void *unused) {
    (void)unused;
    if (tracer_enter(false)) {
        table->header.python_shut_down = python_is_shut_down() && !python_threads_remain();
        tracer_leave();
    }
    report_exit(code);
}

EXPORT void _exit(int code) {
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

static void in_forked_child(void) {
    table_leave_parent();
    threads_leave_parent();
    sampler_init();
    inherited_peak_kib = 0;
}

__attribute__((constructor)) static void tracer_init(void) {
    int saved_errno = errno;
    next_resolve();
    if (!traced_pid)
        sampler_init();
    table_init();
    if (traced_pid) {
        inherited_peak_kib = peak_kib();
        __register_atfork(note_spawn, NULL, in_forked_child, NULL);
        on_exit(at_exit, NULL);
    }
    errno = saved_errno;
}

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

#define SPAWN(name)                                                                                \
    EXPORT int name(pid_t *pid, const char *file, const posix_spawn_file_actions_t *actions,       \
                    const posix_spawnattr_t *attributes, char *const argv[], char *const envp[]) { \
        note_spawn();                                                                              \
        return next.name(pid, file, actions, attributes, argv, envp);                              \
    }

SPAWN(posix_spawn)
SPAWN(posix_spawnp)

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
