/* Keeps the tracer out of the LD_PRELOAD that the job sees. Ray, Rails' images and many start-up
 * scripts preload their own allocator only where nothing else is preloaded. exec.c adds the tracer
 * again for each program that the job starts. */
#include "guards/preload.h"
#include "hooks/next.h"

#include <errno.h>
#include <string.h>

char own_tracer[MAX_TRACER_PATH];
static bool was_alone;
static char **copy; /* kept, so that a leak checker finds it */

/* Go reads the kernel's own array, and starts programs past every hook. So that array still holds
 * the whole entry, and `environ` no longer does. */
static void hide_entry(char **entry, char **kernels) {
    char *hidden = *entry;
    if (environ == kernels) {
        for (; entry > environ; entry--)
            entry[0] = entry[-1];
        *environ++ = hidden;
        return;
    }
    do
        entry[0] = entry[1];
    while (*entry++);
}

static NOINLINE void show_only(char **entry, const char *others) {
    size_t count = 0, place = (size_t)(entry - environ);
    while (environ[count++])
        ;
    int saved_errno = errno;
    copy = NEXT(malloc)(count * sizeof *copy + sizeof PRELOAD + strlen(others));
    errno = saved_errno;
    if (!copy)
        return;
    memcpy(copy, environ, count * sizeof *copy);
    copy[place] = (char *)(copy + count);
    strcpy(stpcpy(copy[place], PRELOAD), others);
    environ = copy;
}

void hide_tracer(char **kernels_environ) {
    for (char **entry = environ; entry && *entry; entry++) {
        const char *list = after(*entry, PRELOAD);
        if (!list)
            continue;
        size_t length = tracer_length(list);
        if (!length || length >= sizeof own_tracer || apptainer_takes(entry))
            return;
        for (size_t index = 0; index < length; index++)
            STORE(own_tracer[index], list[index]); /* or this would become a call into libc */
        was_alone = !list[length];
        if (was_alone)
            hide_entry(entry, kernels_environ);
        else
            show_only(entry, other_preloads(list, length));
        return;
    }
}

/* `env -u LD_PRELOAD` asks for a program with nothing preloaded. Where the job had preloads of its
 * own, it is those that are meant. */
EXPORT int unsetenv(const char *name) {
    const char *volatile given = name; /* declared never NULL, but libc answers that with EINVAL */
    if (was_alone && given && !strcmp(name, "LD_PRELOAD") && !getenv(name))
        STORE(own_tracer[0], 0);
    return NEXT(unsetenv)(name);
}
