/* Keeps the tracer out of the LD_PRELOAD that the job sees. Ray, Rails' images and many start-up
 * scripts preload their own allocator only where nothing else is preloaded. exec.c adds the tracer
 * again for each program that the job starts. */
#include "guards/preload.h"
#include "hooks/next.h"

#include <errno.h>
#include <string.h>

char hidden_tracer_path[MAX_TRACER_PATH];
static bool was_only_preload; /* LD_PRELOAD named nothing but the tracer */
static char **environ_copy;   /* kept here, so that a leak checker finds it reachable */

/* Remove `*entry` from `environ`. If that is still `initial_environ`, the entry moves to the front
 * of the array and `environ` starts after it. Go reads the initial array, and starts programs past
 * every hook, so the entry must stay in that array. */
static void hide_entry(char **entry, char **initial_environ) {
    char *hidden = *entry;
    if (environ == initial_environ) {
        for (; entry > environ; entry--)
            entry[0] = entry[-1];
        *environ++ = hidden;
        return;
    }
    do
        entry[0] = entry[1];
    while (*entry++);
}

/* Point `environ` at a copy in which `*entry` preloads only `others`. If malloc fails, nothing
 * changes. */
static NOINLINE void replace_with_other_preloads(char **entry, const char *others) {
    size_t count = 0, entry_index = (size_t)(entry - environ);
    while (environ[count++])
        ;
    int saved_errno = errno;
    environ_copy =
        NEXT(malloc)(count * sizeof *environ_copy + sizeof PRELOAD_PREFIX + strlen(others));
    errno = saved_errno;
    if (!environ_copy)
        return;
    memcpy(environ_copy, environ, count * sizeof *environ_copy);
    environ_copy[entry_index] = (char *)(environ_copy + count);
    strcpy(stpcpy(environ_copy[entry_index], PRELOAD_PREFIX), others);
    environ = environ_copy;
}

void hide_tracer(char **initial_environ) {
    for (char **entry = environ; entry && *entry; entry++) {
        const char *list = skip_prefix(*entry, PRELOAD_PREFIX);
        if (!list)
            continue;
        size_t length = tracer_path_length(list);
        if (!length || length >= sizeof hidden_tracer_path || apptainer_adapt_preload(entry))
            return;
        for (size_t index = 0; index < length; index++)
            STORE(hidden_tracer_path[index], list[index]); /* atomic, or it compiles to memcpy */
        was_only_preload = !list[length];
        if (was_only_preload)
            hide_entry(entry, initial_environ);
        else
            replace_with_other_preloads(entry, other_preloads(list, length));
        return;
    }
}

/* `env -u LD_PRELOAD` asks for a program with nothing preloaded, so the tracer is not passed on. If
 * the job had preloads of its own, only those are meant, and the tracer stays. */
EXPORT int unsetenv(const char *name) {
    const char *volatile given = name; /* declared never NULL, but libc answers that with EINVAL */
    if (was_only_preload && given && !strcmp(name, "LD_PRELOAD") && !getenv(name))
        STORE(hidden_tracer_path[0], 0);
    return NEXT(unsetenv)(name);
}
