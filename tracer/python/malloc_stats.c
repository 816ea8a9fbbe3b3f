/* Keeps sys._debugmallocstats() working under the tracer.
 *
 * That function prints pymalloc's arenas only while pymalloc itself is the object allocator, and
 * python/objects.c has wrapped it. So the function is replaced with one that takes the wrapper off
 * for the length of the call. */
#include "tracer.h"

#include <string.h>

enum { METH_NOARGS = 4 };

static const char METHOD_NAME[] = "_debugmallocstats";

/* CPython's PyMethodDef, which is part of its stable ABI. */
struct method_def {
    const char *name;
    void *(*function)(void *module, void *unused);
    uint64_t flags; /* an int, and the padding after it */
    const char *doc;
};

static void *(*print_stats)(void *module, void *unused);

static void *print_stats_unwrapped(void *module, void *unused) {
    bool was_wrapped = python_set_object_wrapper(false);
    void *result = print_stats(module, unused);
    if (was_wrapped)
        python_set_object_wrapper(true);
    return result;
}

/* Return whether `method`, which may be any bytes in the data of `python`, is the entry for
 * _debugmallocstats. The names of Python's own methods are constants, which lie before its writable
 * data. */
static bool is_stats_method(const struct method_def *method, const struct module *python) {
    uintptr_t name = (uintptr_t)method->name;
    if (method->flags != METH_NOARGS || name < python->image || name >= python->data_start)
        return false;
    /* Neighbouring methods' names mostly share a page, which saves a system call for each. */
    static uintptr_t readable_page;
    uintptr_t page = name / PAGE_BYTES, last_page = (name + sizeof METHOD_NAME - 1) / PAGE_BYTES;
    if (page != readable_page && !is_readable_address(name))
        return false;
    readable_page = page;
    return (last_page == page || is_readable_address(name + sizeof METHOD_NAME - 1)) &&
           !memcmp(method->name, METHOD_NAME, sizeof METHOD_NAME);
}

/* The table of sys's methods is not exported, so it is searched for in Python's writable data. */
void python_keep_malloc_stats(const struct module *python) {
    uintptr_t first = (python->data_start + 7) & ~(uintptr_t)7;
    for (uintptr_t address = first; address + sizeof(struct method_def) <= python->data_end;
         address += 8) {
        struct method_def *method = (struct method_def *)address;
        if (is_stats_method(method, python)) {
            print_stats = method->function;
            method->function = print_stats_unwrapped;
            return;
        }
    }
}
