/* Gives each program that the job starts an LD_PRELOAD with the tracer first.
 *
 * A process that has changed its root folder or its user may no longer see the tracer's file.
 * The loader would complain of that on the job's stderr, so the next program is not told of it.
 * Nor is it under a seccomp filter, where even to look could be fatal.
 * This runs after vfork, so it never calls malloc, and changes nothing of the job's. */
#include "guards/preload.h"
#include "hooks/next.h"

#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <string.h>

enum {
    /* A thread's whole stack may be 16 KiB, so a larger copy of the environment is mapped. */
    MAX_STACK_BYTES = 1536,
    ROOM_FOR_TRACER = sizeof PRELOAD + MAX_TRACER_PATH + sizeof "-new:",
    /* The kernel refuses a word of 128 KiB. */
    MAX_COMMAND_BYTES = 120 << 10,
};

struct variables {
    char *const *given;
    size_t count, preload_place;
    const char *list; /* the value of LD_PRELOAD, or NULL */
    bool has_tables;
    bool lists_libraries; /* the loader will print them, as for ldd, and run nothing */
};

static bool is_loader_with_list_flag(char *const argv[]) {
    if (!argv || !argv[0] || !argv[1] || !after(argv[1], "--list"))
        return false;
    const char *slash = strrchr(argv[0], '/'), *name = slash ? slash + 1 : argv[0];
    return after(name, "ld-") || after(name, "ld.so");
}

static struct variables look_at(char *const argv[], char *const given[]) {
    struct variables found = {.given = given, .lists_libraries = is_loader_with_list_flag(argv)};
    for (; given && given[found.count]; found.count++) {
        const char *entry = given[found.count];
        found.has_tables |= after(entry, "MEMWHY_TABLES=") != NULL;
        found.lists_libraries |= after(entry, "LD_TRACE_LOADED_OBJECTS=") != NULL;
        if (!found.list && (found.list = after(entry, PRELOAD)))
            found.preload_place = found.count;
    }
    if (!found.list)
        found.preload_place = found.count;
    return found;
}

static char *append(char *end, const char *text, size_t most) {
    for (; most && *text; most--)
        *end++ = *text++;
    *end = 0;
    return end;
}

static bool is_readable(const char *path) {
    return !seccomp_has_filter() && !BARE(faccessat, AT_FDCWD, path, R_OK);
}

/* These bring C++ operators that bypass malloc. See hooks/new.c. */
static bool has_own_new(const char *list) {
    return !strstr(list, "libmemwhy") && (strstr(list, "jemalloc") || strstr(list, "tcmalloc") ||
                                          strstr(list, "mimalloc") || strstr(list, "tbbmalloc"));
}

/* Writes the path of the tracer that suits these other preloads, and returns its end. */
static char *choose_tracer(char *path, const char *others) {
    char *end = append(path, own_tracer, MAX_TRACER_PATH);
    if (!others || !has_own_new(others))
        return end;
    char *name = strrchr(path, '/');
    if (name && after(name, "/libmemwhy")) {
        char *other_end = stpcpy(name, "/libmemwhy-new.so");
        if (is_readable(path))
            return other_end;
    }
    return append(path, own_tracer, MAX_TRACER_PATH);
}

/* Writes the LD_PRELOAD entry that the next program is to have, which is empty for none. Returns
 * false if it should have the one that was given. */
static bool write_entry(char *entry, const struct variables *found) {
    char *path = append(entry, PRELOAD, sizeof PRELOAD);
    size_t length = found->list ? tracer_length(found->list) : 0;
    if (length) {
        append(path, found->list, length);
        if (!found->lists_libraries && is_readable(path))
            return false;
        append(path, other_preloads(found->list, length), PATH_MAX);
        *entry = found->list[length] ? *entry : 0;
        return true;
    }
    if (!found->has_tables || found->lists_libraries || !LOAD(own_tracer[0]))
        return false;
    char *end = choose_tracer(path, found->list);
    if (!is_readable(path))
        return false;
    if (found->list)
        append(append(end, ":", 1), found->list, PATH_MAX);
    return true;
}

static size_t entry_bytes(const struct variables *found) {
    return ROOM_FOR_TRACER + (found->list ? strnlen(found->list, PATH_MAX) : 0);
}

static size_t copy_bytes(const struct variables *found) {
    return (found->count + 2) * sizeof(char *) + entry_bytes(found);
}

/* Returns the next program's variables. `copy` has room for `copy_bytes`, or is NULL. */
static char *const *with_tracer(const struct variables *found, char **copy) {
    if (!copy)
        return found->given;
    char *entry = (char *)(copy + found->count + 2);
    if (entry_bytes(found) == ROOM_FOR_TRACER + PATH_MAX || !write_entry(entry, found))
        return found->given;
    char **end = copy;
    for (size_t index = 0; index <= found->count; index++) {
        if (index == found->preload_place && *entry)
            *end++ = entry;
        else if (index != found->preload_place && index < found->count)
            *end++ = found->given[index];
    }
    *end = NULL;
    return copy;
}

void exec_unmap_copy(void) {
    size_t *mapping = self.exec_copy;
    self.exec_copy = NULL;
    if (mapping)
        BARE(munmap, mapping, *mapping);
}

/* A vfork child whose exec succeeds cannot unmap this. It shares `self` with the thread that
 * started it, which does so when it next needs a copy, or ends. The mapping starts with its size.
 */
static char **map_copy(size_t bytes) {
    exec_unmap_copy();
    bytes += sizeof(size_t);
    long address = BARE(mmap, NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    if (address < 0)
        return NULL;
    self.exec_copy = (size_t *)address;
    *self.exec_copy = bytes;
    return (char **)(self.exec_copy + 1);
}

/* Returns the result of `call`, in which `variables` stands for `given` with the tracer added. */
#define WITH_TRACER(argv, given, call)                                                             \
    struct variables found = look_at(argv, given);                                                 \
    size_t bytes = copy_bytes(&found);                                                             \
    bool is_large = bytes > MAX_STACK_BYTES;                                                       \
    char *on_stack[is_large ? 1 : bytes / sizeof(char *) + 1];                                     \
    char *const *variables = with_tracer(&found, is_large ? map_copy(bytes) : on_stack);           \
    int result = call;                                                                             \
    if (is_large)                                                                                  \
        exec_unmap_copy();                                                                         \
    return result

typedef int starter(const char *, char *const[], char *const[]);

static NOINLINE int start(starter *real, const char *file, char *const argv[], char *const envp[]) {
    WITH_TRACER(argv, envp, real(file, argv, variables));
}

EXPORT int execve(const char *path, char *const argv[], char *const envp[]) {
    return start(NEXT(execve), path, argv, envp);
}

EXPORT int execv(const char *path, char *const argv[]) {
    return start(NEXT(execve), path, argv, environ);
}

EXPORT int execvpe(const char *file, char *const argv[], char *const envp[]) {
    return start(NEXT(execvpe), file, argv, envp);
}

EXPORT int execvp(const char *file, char *const argv[]) {
    return start(NEXT(execvpe), file, argv, environ);
}

EXPORT int fexecve(int fd, char *const argv[], char *const envp[]) {
    WITH_TRACER(argv, envp, NEXT(fexecve)(fd, argv, variables));
}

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
        return start(NEXT(with_array), file, argv, envp);                                          \
    }

EXEC_LIST(execl, execve, false)
EXEC_LIST(execle, execve, true)
EXEC_LIST(execlp, execvpe, false)

#define SPAWN(name)                                                                                \
    EXPORT int name(pid_t *pid, const char *file, const posix_spawn_file_actions_t *actions,       \
                    const posix_spawnattr_t *attributes, char *const argv[], char *const envp[]) { \
        note_spawn();                                                                              \
        WITH_TRACER(argv, envp, next.name(pid, file, actions, attributes, argv, variables));       \
    }

SPAWN(posix_spawn)
SPAWN(posix_spawnp)

static char *append_quoted(char *end, const char *text) {
    for (*end++ = '\''; *text; text++)
        end = *text == '\'' ? stpcpy(end, "'\\''") : append(end, text, 1);
    return stpcpy(end, "'");
}

/* libc starts the shell of `system` and `popen` past every hook, so that shell is told to become
 * a traced one. Returns a command to free, or NULL to leave it as it is. */
static char *traced_command(const char *command) {
    struct variables found = look_at(NULL, environ);
    size_t room = entry_bytes(&found);
    char entry[room];
    if (!command || room == ROOM_FOR_TRACER + PATH_MAX || !write_entry(entry, &found) || !*entry)
        return NULL;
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

#define THROUGH_SHELL(name, ...)                                                                   \
    char *traced = traced_command(command);                                                        \
    __auto_type result = NEXT(name)(traced ? traced : command, ##__VA_ARGS__);                     \
    int cause = errno;                                                                             \
    if (traced)                                                                                    \
        next.free(traced);                                                                         \
    errno = cause;                                                                                 \
    return result

EXPORT int system(const char *command) {
    THROUGH_SHELL(system);
}

EXPORT FILE *popen(const char *command, const char *mode) {
    THROUGH_SHELL(popen, mode);
}
