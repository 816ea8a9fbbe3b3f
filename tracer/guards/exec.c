/* Hooks on exec, posix_spawn, system and popen, which give each program that the job starts an
 * LD_PRELOAD with the tracer first. guards/preload.c has hidden it from the job's own environment.
 *
 * A process that has changed its root folder or its user may no longer see the tracer's file. The
 * loader would complain of that on the job's stderr, so the tracer is then left out. It is also
 * left out under a seccomp filter, where even checking for the file could be fatal.
 *
 * The exec hooks may run after vfork, so they never call malloc, and change none of the job's
 * memory. */
#include "guards/preload.h"
#include "hooks/next.h"

#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <string.h>

enum {
    /* A thread's whole stack may be 16 KiB, so a larger copy of the environment is mapped. */
    MAX_STACK_BYTES = 1536,
    TRACER_ENTRY_BYTES = sizeof PRELOAD_PREFIX + MAX_TRACER_PATH + sizeof "-new:",
    /* The kernel refuses a single argument of 128 KiB. */
    MAX_COMMAND_BYTES = 120 << 10,
};

/* The environment that the job wants its next program to have. */
struct environment {
    char *const *entries;
    size_t count, preload_index; /* the index is `count` if there is no LD_PRELOAD */
    const char *list;            /* the value of LD_PRELOAD, or NULL */
    bool has_tables;             /* MEMWHY_TABLES is set, so the next program can be traced */
    bool lists_libraries;        /* the loader will only print the libraries, as for ldd */
};

/* Return whether `argv` is a command such as `ld.so --list PROGRAM`. */
static bool is_loader_with_list_flag(char *const argv[]) {
    if (!argv || !argv[0] || !argv[1] || !skip_prefix(argv[1], "--list"))
        return false;
    const char *slash = strrchr(argv[0], '/'), *name = slash ? slash + 1 : argv[0];
    return skip_prefix(name, "ld-") || skip_prefix(name, "ld.so");
}

/* Describe the environment `entries` of a program with arguments `argv`. Either may be NULL. */
static struct environment scan_environment(char *const argv[], char *const entries[]) {
    struct environment environment = {.entries = entries,
                                      .lists_libraries = is_loader_with_list_flag(argv)};
    for (; entries && entries[environment.count]; environment.count++) {
        const char *entry = entries[environment.count];
        environment.has_tables |= skip_prefix(entry, "MEMWHY_TABLES=") != NULL;
        environment.lists_libraries |= skip_prefix(entry, "LD_TRACE_LOADED_OBJECTS=") != NULL;
        if (!environment.list && (environment.list = skip_prefix(entry, PRELOAD_PREFIX)))
            environment.preload_index = environment.count;
    }
    if (!environment.list)
        environment.preload_index = environment.count;
    return environment;
}

/* Copy up to `max_bytes` of `text` to `end`, and add a NUL. Returns the address of that NUL. */
static char *append(char *end, const char *text, size_t max_bytes) {
    for (; max_bytes && *text; max_bytes--)
        *end++ = *text++;
    *end = 0;
    return end;
}

/* Return whether `path` can be read. Under a seccomp filter it is false, with no system call. */
static bool can_read_file(const char *path) {
    return !seccomp_has_filter() && !RAW_SYSCALL(faccessat, AT_FDCWD, path, R_OK);
}

/* Return whether the preload `list` has an allocator whose C++ operators bypass malloc, and no
 * tracer. Such a job needs the build with hooks/new.c. */
static bool has_own_operator_new(const char *list) {
    return !strstr(list, "libmemwhy") && (strstr(list, "jemalloc") || strstr(list, "tcmalloc") ||
                                          strstr(list, "mimalloc") || strstr(list, "tbbmalloc"));
}

/* Write to `path` the build of the tracer that suits the preloads in `others`, which may be NULL.
 * Returns the end of the path. */
static char *choose_tracer(char *path, const char *others) {
    char *end = append(path, hidden_tracer_path, MAX_TRACER_PATH);
    if (!others || !has_own_operator_new(others))
        return end;
    char *name = strrchr(path, '/');
    if (name && skip_prefix(name, "/libmemwhy")) {
        char *other_end = stpcpy(name, "/libmemwhy-new.so");
        if (can_read_file(path))
            return other_end;
    }
    return append(path, hidden_tracer_path, MAX_TRACER_PATH);
}

/* Write to `entry`, which has room for entry_bytes, the LD_PRELOAD entry that the next program is
 * to have, or an empty string for none. Returns false if the environment should stay as it is. */
static bool write_preload_entry(char *entry, const struct environment *environment) {
    char *path = append(entry, PRELOAD_PREFIX, sizeof PRELOAD_PREFIX);
    size_t length = environment->list ? tracer_path_length(environment->list) : 0;
    if (length) {
        append(path, environment->list, length);
        if (!environment->lists_libraries && can_read_file(path))
            return false;
        append(path, other_preloads(environment->list, length), PATH_MAX);
        *entry = environment->list[length] ? *entry : 0;
        return true;
    }
    if (!environment->has_tables || environment->lists_libraries || !LOAD(hidden_tracer_path[0]))
        return false;
    char *end = choose_tracer(path, environment->list);
    if (!can_read_file(path))
        return false;
    if (environment->list)
        append(append(end, ":", 1), environment->list, PATH_MAX);
    return true;
}

/* Return the room that the new LD_PRELOAD entry needs. TRACER_ENTRY_BYTES + PATH_MAX means that the
 * job's list is too long to be rewritten. */
static size_t entry_bytes(const struct environment *environment) {
    return TRACER_ENTRY_BYTES + (environment->list ? strnlen(environment->list, PATH_MAX) : 0);
}

/* Return the room for a copy of the array, with one more pointer and a NULL, and the new entry. */
static size_t copy_bytes(const struct environment *environment) {
    return (environment->count + 2) * sizeof(char *) + entry_bytes(environment);
}

/* Return the next program's environment: `copy`, filled in, or the original if no change is needed
 * or possible. `copy` has room for copy_bytes, or is NULL. */
static char *const *environment_with_tracer(const struct environment *environment, char **copy) {
    if (!copy)
        return environment->entries;
    char *entry = (char *)(copy + environment->count + 2);
    if (entry_bytes(environment) == TRACER_ENTRY_BYTES + PATH_MAX ||
        !write_preload_entry(entry, environment))
        return environment->entries;
    char **end = copy;
    for (size_t index = 0; index <= environment->count; index++) {
        if (index == environment->preload_index && *entry)
            *end++ = entry;
        else if (index != environment->preload_index && index < environment->count)
            *end++ = environment->entries[index];
    }
    *end = NULL;
    return copy;
}

void exec_unmap_copy(void) {
    size_t *mapping = self.exec_copy;
    self.exec_copy = NULL;
    if (mapping)
        RAW_SYSCALL(munmap, mapping, *mapping);
}

/* Map `bytes` for a copy of the environment, and return them or NULL. The mapping starts with its
 * own size.
 *
 * A vfork child whose exec succeeds cannot unmap it. But that child shares `self` with the thread
 * that started it, which unmaps it when it next needs a copy, or ends. */
static char **map_copy(size_t bytes) {
    exec_unmap_copy();
    bytes += sizeof(size_t);
    long address =
        RAW_SYSCALL(mmap, NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    if (address < 0)
        return NULL;
    self.exec_copy = (size_t *)address;
    *self.exec_copy = bytes;
    return (char **)(self.exec_copy + 1);
}

/* Return the result of `call`, in which `variables` stands for `entries` with the tracer added. */
#define RETURN_CALL_WITH_TRACER(argv, entries, call)                                               \
    struct environment environment = scan_environment(argv, entries);                              \
    size_t bytes = copy_bytes(&environment);                                                       \
    bool is_large = bytes > MAX_STACK_BYTES;                                                       \
    char *on_stack[is_large ? 1 : bytes / sizeof(char *) + 1];                                     \
    char *const *variables =                                                                       \
        environment_with_tracer(&environment, is_large ? map_copy(bytes) : on_stack);              \
    int result = call;                                                                             \
    if (is_large)                                                                                  \
        exec_unmap_copy();                                                                         \
    return result

typedef int exec_function(const char *, char *const[], char *const[]);

/* Call `real`, which is execve or execvpe, with the tracer added to `envp`. */
static NOINLINE int exec_with_tracer(exec_function *real, const char *file, char *const argv[],
                                     char *const envp[]) {
    RETURN_CALL_WITH_TRACER(argv, envp, real(file, argv, variables));
}

EXPORT int execve(const char *path, char *const argv[], char *const envp[]) {
    return exec_with_tracer(NEXT(execve), path, argv, envp);
}

EXPORT int execv(const char *path, char *const argv[]) {
    return exec_with_tracer(NEXT(execve), path, argv, environ);
}

EXPORT int execvpe(const char *file, char *const argv[], char *const envp[]) {
    return exec_with_tracer(NEXT(execvpe), file, argv, envp);
}

EXPORT int execvp(const char *file, char *const argv[]) {
    return exec_with_tracer(NEXT(execvpe), file, argv, environ);
}

EXPORT int fexecve(int fd, char *const argv[], char *const envp[]) {
    RETURN_CALL_WITH_TRACER(argv, envp, NEXT(fexecve)(fd, argv, variables));
}

/* Define a hook of the execl family, which gathers its arguments and calls `with_array`.
 * `has_variables` says whether an environment follows the arguments. */
#define EXEC_LIST(name, with_array, has_variables)                                                 \
    EXPORT int name(const char *file, const char *first, ...) {                                    \
        va_list words;                                                                             \
        size_t count = 1;                                                                          \
        va_start(words, first);                                                                    \
        while (va_arg(words, char *))                                                              \
            count++;                                                                               \
        char **envp = has_variables ? va_arg(words, char **) : environ;                            \
        va_end(words);                                                                             \
        char *argv[count + 1];                                                                     \
        argv[0] = (char *)first;                                                                   \
        va_start(words, first);                                                                    \
        for (size_t index = 1; index <= count; index++)                                            \
            argv[index] = va_arg(words, char *);                                                   \
        va_end(words);                                                                             \
        return exec_with_tracer(NEXT(with_array), file, argv, envp);                               \
    }

EXEC_LIST(execl, execve, false)
EXEC_LIST(execle, execve, true)
EXEC_LIST(execlp, execvpe, false)

/* Define the hook on posix_spawn or posix_spawnp. note_spawn has resolved `next` before its use. */
#define SPAWN(name)                                                                                \
    EXPORT int name(pid_t *pid, const char *file, const posix_spawn_file_actions_t *actions,       \
                    const posix_spawnattr_t *attributes, char *const argv[], char *const envp[]) { \
        note_spawn();                                                                              \
        RETURN_CALL_WITH_TRACER(argv, envp,                                                        \
                                next.name(pid, file, actions, attributes, argv, variables));       \
    }

SPAWN(posix_spawn)
SPAWN(posix_spawnp)

/* Write `text` at `end` as one single-quoted shell word. Returns the address of the final NUL. */
static char *append_quoted(char *end, const char *text) {
    for (*end++ = '\''; *text; text++)
        end = *text == '\'' ? stpcpy(end, "'\\''") : append(end, text, 1);
    return stpcpy(end, "'");
}

/* Return a shell command that sets LD_PRELOAD and runs `command` in a new shell, or NULL if
 * `command` should run as it is. The caller frees the result with next.free.
 *
 * libc starts the shell of system and popen past every hook, so that shell has to exec a traced
 * one. */
static char *traced_command(const char *command) {
    struct environment environment = scan_environment(NULL, environ);
    size_t room = entry_bytes(&environment);
    char entry[room];
    if (!command || room == TRACER_ENTRY_BYTES + PATH_MAX ||
        !write_preload_entry(entry, &environment) || !*entry)
        return NULL;
    /* Quoting turns one character into at most four. */
    char *text = NEXT(malloc)(4 * (room + strlen(command)));
    if (!text)
        return NULL;
    char *end = append_quoted(stpcpy(text, "export "), entry);
    end = stpcpy(append_quoted(stpcpy(end, "; exec /bin/sh -c -- "), command), " sh");
    if (end - text < MAX_COMMAND_BYTES)
        return text;
    next.free(text);
    return NULL;
}

/* Return the result of the real function `name`, called with the traced form of `command`. */
#define RETURN_SHELL_CALL(name, ...)                                                               \
    char *traced = traced_command(command);                                                        \
    __auto_type result = NEXT(name)(traced ? traced : command, ##__VA_ARGS__);                     \
    int saved_errno = errno;                                                                       \
    if (traced)                                                                                    \
        next.free(traced);                                                                         \
    errno = saved_errno;                                                                           \
    return result

EXPORT int system(const char *command) {
    RETURN_SHELL_CALL(system);
}

EXPORT FILE *popen(const char *command, const char *mode) {
    RETURN_SHELL_CALL(popen, mode);
}
