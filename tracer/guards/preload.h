/* Finds the tracer in the value of LD_PRELOAD. libc's string functions are avoided: see kernel.h.
 */
#ifndef MEMWHY_PRELOAD_H
#define MEMWHY_PRELOAD_H

#include <stdbool.h>
#include <stddef.h>

#define PRELOAD "LD_PRELOAD="

enum { MAX_TRACER_PATH = 256 };

#pragma GCC visibility push(hidden)

/* The path to add for the next program, or empty if the job sees it in its own LD_PRELOAD. */
extern char own_tracer[MAX_TRACER_PATH];
/* Takes the tracer out of `environ`. `kernels_environ` is the array on the process's first stack,
 * which keeps its length and all its entries. */
void hide_tracer(char **kernels_environ);
/* Whether this program is Apptainer. If so, its LD_PRELOAD entry has been made fit for it. */
bool apptainer_takes(char **entry);
void note_spawn(void);

#pragma GCC visibility pop

/* What follows the prefix, or NULL. */
static inline const char *after(const char *text, const char *prefix) {
    while (*prefix && *text == *prefix)
        text++, prefix++;
    return *prefix ? NULL : text;
}

/* The length of the list's first path if that is a tracer's, and else 0. */
static inline size_t tracer_length(const char *list) {
    size_t length = 0;
    bool is_tracer = false;
    for (; list[length] && list[length] != ':' && list[length] != ' '; length++)
        is_tracer |= after(list + length, "libmemwhy") != NULL;
    return is_tracer ? length : 0;
}

static inline const char *other_preloads(const char *list, size_t first_length) {
    return list + first_length + !!list[first_length];
}

#endif
