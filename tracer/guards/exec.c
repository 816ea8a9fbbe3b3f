/* A process that has changed its root folder or its user may no longer see the tracer's file.
 * The loader would complain of that on the job's stderr, so the next program is not told of it.
 * Nor is it under a seccomp filter, where even to look could be fatal.
 * This runs after vfork, so it allocates nothing and changes nothing. */
#include "guards/preload.h"
#include "hooks/next.h"

#include <limits.h>
#include <stdarg.h>
#include <string.h>

enum { MAX_VARIABLES = 2048, MAX_TRACER_PATH = 1024 };

/* The rest of this LD_PRELOAD, if it starts with a tracer that cannot be read. */
static const char *after_hidden_tracer(const char *list) {
    size_t length = tracer_length(list);
    if (!length || length >= MAX_TRACER_PATH)
        return NULL;
    char path[length + 1];
    for (size_t i = 0; i <= length; i++)
        path[i] = i < length ? list[i] : 0;
    bool is_hidden = seccomp_has_filter() || BARE(faccessat, AT_FDCWD, path, R_OK);
    return is_hidden ? other_preloads(list, length) : NULL;
}

typedef int starter(const char *, char *const[], char *const[]);

static int start(starter *real, const char *file, char *const argv[], char *const envp[]) {
    size_t count = 0, place = 0;
    const char *rest = NULL;
    for (; envp && envp[count]; count++)
        if (!rest && after(envp[count], PRELOAD))
            rest = after_hidden_tracer(envp[place = count] + sizeof PRELOAD - 1);
    if (!rest || count > MAX_VARIABLES || strlen(rest) > PATH_MAX)
        return real(file, argv, envp);
    char *copy[count + 1], others[sizeof PRELOAD + strlen(rest)];
    memcpy(copy, envp, sizeof copy);
    strcpy(stpcpy(others, PRELOAD), rest);
    copy[place] = *rest ? others : copy[count - 1];
    copy[count - !*rest] = NULL;
    return real(file, argv, copy);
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

#define EXEC_LIST(name, with_array)                                                                \
    EXPORT int name(const char *file, const char *first, ...) {                                    \
        va_list words;                                                                             \
        size_t count = 1;                                                                          \
        va_start(words, first);                                                                    \
        while (va_arg(words, char *))                                                              \
            count++;                                                                               \
        va_end(words);                                                                             \
        char *argv[count + 1];                                                                     \
        argv[0] = (char *)first;                                                                   \
        va_start(words, first);                                                                    \
        for (size_t index = 1; index <= count; index++)                                            \
            argv[index] = va_arg(words, char *);                                                   \
        va_end(words);                                                                             \
        return start(NEXT(with_array), file, argv, environ);                                       \
    }

EXEC_LIST(execl, execve)
EXEC_LIST(execlp, execvpe)
