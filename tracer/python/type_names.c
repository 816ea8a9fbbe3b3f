/* Names the type of the objects that a site allocates.
 *
 * A class that Python code made may be named after the job's data. So the table gets the names of
 * its bases too, up to the first that is written in C, each on a line of its own. The recorder
 * keeps the first of them that is in the program's source: see src/memwhy/probes/code/names.py. */
#include "python/layout.h"

#include <string.h>

enum {
    FLAG_IS_HEAP_TYPE = 9,
    FLAG_HAS_GC = 14,
    FLAG_IS_METATYPE = 31,
    MAX_PREFIX_BYTES = 32, /* the collector's links and a managed dict stand before an object */
    MAX_NAME_BYTES = 128,
    MAX_BASES = 16,
    TYPE_TRIES = 8,
};

static uintptr_t type_type;
static const struct python_layout *layout;

void python_types_init(const struct module *module, const struct python_layout *found) {
    layout = found;
    type_type = (uintptr_t)module_symbol(module, "PyType_Type");
}

static uintptr_t word_at(uintptr_t address) {
    return address % 8 == 0 && readable(address) ? *(const uintptr_t *)address : 0;
}

static uintptr_t field_of(uintptr_t object, int offset) {
    return word_at(object + (uintptr_t)(offset + layout->extra_head_bytes));
}

static bool has_flag(uintptr_t type, int flag) {
    return field_of(type, TYPE_FLAGS) >> flag & 1;
}

static bool is_type(uintptr_t candidate) {
    uintptr_t metatype = field_of(candidate, OBJECT_TYPE);
    if (metatype == type_type)
        return true;
    return metatype && has_flag(metatype, FLAG_IS_METATYPE) &&
           field_of(metatype, OBJECT_TYPE) == type_type;
}

/* An extension gives a heap type a dotted name from a C string. `type()` takes it from a str. */
static bool is_written_in_c(uintptr_t type, const char *name, size_t bytes) {
    return !has_flag(type, FLAG_IS_HEAP_TYPE) ||
           (memchr(name, '.', bytes) && !python_may_be_str(name, bytes));
}

/* Returns 0 if no base that is written in C was reached. */
static uint32_t store_names(uintptr_t type) {
    char *text = table->state.scratch, *end = text;
    for (int depth = 0; depth < MAX_BASES; depth++, type = field_of(type, TYPE_BASE)) {
        const char *name = (const char *)field_of(type, TYPE_NAME);
        uintptr_t start = (uintptr_t)name;
        if (!readable(start))
            return 0;
        size_t room =
            readable(start + MAX_NAME_BYTES) ? MAX_NAME_BYTES : PAGE_BYTES - start % PAGE_BYTES;
        size_t bytes = strnlen(name, room);
        end = mempcpy(end, name, bytes);
        if (is_written_in_c(type, name, bytes))
            return table_string(text, (size_t)(end - text), 0);
        *end++ = '\n';
    }
    return 0;
}

static uint32_t store_type_names(const struct sample *sample) {
    size_t head_bytes = 16 + (size_t)layout->extra_head_bytes;
    for (size_t prefix = 0; prefix <= MAX_PREFIX_BYTES && prefix + head_bytes <= sample->size;
         prefix += 8) {
        const uintptr_t *object = (void *)(sample->address + prefix);
        uintptr_t type = object[head_bytes / 8 - 1];
        if (!python_is_alive(layout, (uintptr_t)object) || type < PAGE_BYTES || !is_type(type))
            continue;
        /* A compact str is smaller than its type's basic size. */
        bool fits = prefix + field_of(type, TYPE_BASIC_SIZE) <= sample->size + 48;
        /* A free-threaded build's collector has no links before an object. */
        if (fits && (layout->extra_head_bytes || has_flag(type, FLAG_HAS_GC) == (prefix > 0)))
            return store_names(type);
    }
    return 0;
}

/* A new block holds no object yet, so look at the site's previous one if that is still alive.
 * The table is locked, which holds up its free. Two looks must agree: the bytes of a plain
 * buffer can be those of an object that was there before. */
void python_name_type(struct site *site) {
    if (!site->python_depth || !site->last_sample || site->type_tries >= TYPE_TRIES)
        return;
    const struct sample *sample = &table->samples[site->last_sample];
    if (!sample->address || &table->sites[sample->site] != site || !readable(sample->address))
        return;
    uint32_t name = store_type_names(sample);
    site->type_tries++;
    if (name && name == site->type_seen) {
        site->type_name = name;
        site->type_tries = TYPE_TRIES;
    }
    site->type_seen = name;
}
