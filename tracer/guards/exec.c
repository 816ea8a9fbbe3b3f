/* Gives each program that the job starts an LD_PRELOAD with the tracer first.
 *
 * A process that has changed its root folder or its user may no longer see the tracer's file.
 * The loader would complain of that on the job's stderr, so the next program is not told of it.
 * Nor is it under a seccomp filter, where even to look could be fatal.
 * This runs after vfork, so it allocates nothing and changes nothing. */
#include "guards/preload.h"
#include "hooks/next.h"

#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <string.h>

enum {
    MAX_VARIABLES = 2048,
    ROOM_FOR_TRACER = sizeof PRELOAD + MAX_TRACER_PATH + sizeof "-new:",
    /* The kernel refuses a word of 128 KiB. */
    MAX_COMMAND_BYTES = 120 << 10,
};

struct variables {
    char *const *given;
    size_t count, preload_place;
    const char *list; /* the value of LD_PRELOAD, or NULL */
    bool has_tables;
};

static struct variables look_at(char *const given[]) {
    struct variables found = {.given = given};
    for (; given && given[found.count]; found.count++) {
        const char *entry = given[found.count];
        found.has_tables |= after(entry, "MEMWHY_TABLES=") != NULL;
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
        if (is_readable(path))
            return false;
        append(path, other_preloads(found->list, length), PATH_MAX);
        *entry = found->list[length] ? *entry : 0;
        return true;
    }
    if (!found->has_tables || !LOAD(own_tracer[0]))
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

static char *const *with_tracer(const struct variables *found, char **copy, char *entry) {
    bool is_huge = found->count > MAX_VARIABLES || entry_bytes(found) == ROOM_FOR_TRACER + PATH_MAX;
    if (is_huge || !write_entry(entry, found))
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

/* Declares `variables`, which lasts until the calling function returns. */
#define PREPARE(given)                                                                             \
    struct variables found = look_at(given);                                                       \
    char *copy[found.count > MAX_VARIABLES ? 1 : found.count + 2], entry[entry_bytes(&found)];     \
    char *const *variables = with_tracer(&found, copy, entry)

typedef int starter(const char *, char *const[], char *const[]);

static NOINLINE int start(starter *real, const char *file, char *const argv[], char *const envp[]) {
    PREPARE(envp);
    return real(file, argv, variables);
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
    PREPARE(envp);
    return ((__typeof__(fexecve) *)dlsym(RTLD_NEXT, "fexecve"))(fd, argv, variables);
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
        PREPARE(envp);                                                                             \
        return next.name(pid, file, actions, attributes, argv, variables);                         \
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
    struct variables found = look_at(environ);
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
    __auto_type result =                                                                           \
        ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))(traced ? traced : command, ##__VA_ARGS__);   \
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
