/* Helpers for finding the tracer in LD_PRELOAD, hiding it from the job, and passing it on.
 *
 * They avoid libc's string functions, since each page of libc that the tracer faults in costs a
 * short command about 1%. */
#ifndef MEMWHY_PRELOAD_H
#define MEMWHY_PRELOAD_H

#include <stdbool.h>
#include <stddef.h>

#define PRELOAD_PREFIX "LD_PRELOAD="

enum { MAX_TRACER_PATH = 256 };

#pragma GCC visibility push(hidden)

/* The path that was taken out of LD_PRELOAD, to be added again for the next program. It is empty if
 * the job still sees the tracer there, or has unset the variable. */
extern char hidden_tracer_path[MAX_TRACER_PATH];

/* Take the tracer out of LD_PRELOAD in `environ`, if it comes first there. `initial_environ` is the
 * array that the kernel put on the process's stack, which keeps its length and all its entries. */
void hide_tracer(char **initial_environ);

/* If this program is Apptainer, rewrite `*entry` for the container and return true. `*entry` is the
 * LD_PRELOAD entry of the environment, and starts with the tracer. */
bool apptainer_adapt_preload(char **entry);

/* Count a new child process at the calling stack, if there is a table. It also resolves `next`. */
void note_spawn(void);

#pragma GCC visibility pop

/* Return what follows `prefix` in `text`, or NULL if `text` does not start with it. */
static inline const char *skip_prefix(const char *text, const char *prefix) {
    while (*prefix && *text == *prefix)
        text++, prefix++;
    return *prefix ? NULL : text;
}

/* Return the length of the first path in the preload `list` if that is a tracer's, and else 0. */
static inline size_t tracer_path_length(const char *list) {
    size_t length = 0;
    bool is_tracer = false;
    for (; list[length] && list[length] != ':' && list[length] != ' '; length++)
        is_tracer |= skip_prefix(list + length, "libmemwhy") != NULL;
    return is_tracer ? length : 0;
}

/* Return the rest of `list` after its first path, of `first_length` bytes, and the separator. */
static inline const char *other_preloads(const char *list, size_t first_length) {
    return list + first_length + !!list[first_length];
}

#endif
