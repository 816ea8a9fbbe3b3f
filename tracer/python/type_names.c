/* Names the Python type of the objects that a site (one call stack) allocates, by inspecting its
 * sampled blocks. A block may hold anything, so every pointer in it is checked before it is
 * followed.
 *
 * A class that Python code made may be named after the job's data, which must stay out of a
 * recording. So the table gets the names of its bases too, up to the first that is written in C,
 * each on a line of its own. The recorder keeps the first of them that is in the program's source:
 * see src/memwhy/probes/code/names.py. */
#include "python/layout.h"

#include <string.h>

enum {
    /* Bit numbers in tp_flags. */
    FLAG_IS_HEAP_TYPE = 9,
    FLAG_HAS_GC = 14,
    FLAG_IS_METATYPE = 31,
    MAX_PREFIX_BYTES = 32, /* the GC's links and a managed dict come before an object */
    MAX_NAME_BYTES = 128,
    MAX_BASES = 16,
    TYPE_TRIES = 8,        /* samples to inspect before a site is left unnamed */
    SIZE_SLACK_BYTES = 48, /* a compact str is smaller than its type's basic size */
};

static uintptr_t type_type;
static const struct python_layout *layout;

void python_types_init(const struct module *module, const struct python_layout *found) {
    layout = found;
    type_type = (uintptr_t)module_symbol(module, "PyType_Type");
}

static uintptr_t read_word_or_zero(uintptr_t address) {
    return address % 8 == 0 && is_readable_address(address) ? *(const uintptr_t *)address : 0;
}

/* Return the word of `object` at one of layout.h's fixed offsets, or 0 if it is unreadable. */
static uintptr_t read_field(uintptr_t object, int offset) {
    return read_word_or_zero(object + (uintptr_t)(offset + layout->extra_head_bytes));
}

static bool has_flag(uintptr_t type, int flag) {
    return read_field(type, TYPE_FLAGS) >> flag & 1;
}

/* Return whether `candidate` points to a type: an instance of `type` or of a plain metaclass. */
static bool is_type(uintptr_t candidate) {
    uintptr_t metatype = read_field(candidate, OBJECT_TYPE);
    if (metatype == type_type)
        return true;
    return metatype && has_flag(metatype, FLAG_IS_METATYPE) &&
           read_field(metatype, OBJECT_TYPE) == type_type;
}

/* Return whether `type`, whose `name` has this many `bytes`, was defined in C. An extension gives a
 * heap type a dotted name from a C string, while `type()` takes the name from a str. */
static bool is_written_in_c(uintptr_t type, const char *name, size_t bytes) {
    return !has_flag(type, FLAG_IS_HEAP_TYPE) ||
           (memchr(name, '.', bytes) && !python_may_be_str(name, bytes));
}

/* Store the names of `type` and its bases as one string, and return its offset. Returns 0 if no
 * base that is written in C was reached. */
static uint32_t store_name_and_bases(uintptr_t type) {
    char *text = table->state.scratch, *end = text;
    for (int depth = 0; depth < MAX_BASES; depth++, type = read_field(type, TYPE_BASE)) {
        const char *name = (const char *)read_field(type, TYPE_NAME);
        uintptr_t start = (uintptr_t)name;
        if (!is_readable_address(start))
            return 0;
        size_t max_bytes = is_readable_address(start + MAX_NAME_BYTES)
                               ? MAX_NAME_BYTES
                               : PAGE_BYTES - start % PAGE_BYTES;
        size_t bytes = strnlen(name, max_bytes);
        end = mempcpy(end, name, bytes);
        if (is_written_in_c(type, name, bytes))
            return table_intern_string(text, (size_t)(end - text), 0);
        *end++ = '\n';
    }
    return 0;
}

/* Search the start of the block of `sample` for a live object's header. Returns the offset of the
 * string that names its type, or 0. */
static uint32_t identify_sample_type(const struct sample *sample) {
    size_t head_bytes = 16 + (size_t)layout->extra_head_bytes;
    for (size_t prefix = 0; prefix <= MAX_PREFIX_BYTES && prefix + head_bytes <= sample->size;
         prefix += 8) {
        const uintptr_t *object = (void *)(sample->address + prefix);
        uintptr_t type = object[head_bytes / 8 - 1];
        if (!python_is_alive(layout, (uintptr_t)object) || type < PAGE_BYTES || !is_type(type))
            continue;
        bool fits = prefix + read_field(type, TYPE_BASIC_SIZE) <= sample->size + SIZE_SLACK_BYTES;
        /* A free-threaded build's collector has no links before an object. */
        if (fits && (layout->extra_head_bytes || has_flag(type, FLAG_HAS_GC) == (prefix > 0)))
            return store_name_and_bases(type);
    }
    return 0;
}

/* A new block holds no object yet, so this inspects the site's previous one, if that is still
 * alive. Its free has to wait for the table's lock. Two samples in a row must agree, because a
 * plain buffer can hold the stale bytes of an object that was there before. */
void python_name_type(struct site *site) {
    if (!site->python_depth || !site->last_sample || site->type_tries >= TYPE_TRIES)
        return;
    const struct sample *sample = &table->samples[site->last_sample];
    if (!sample->address || &table->sites[sample->site] != site ||
        !is_readable_address(sample->address))
        return;
    uint32_t name = identify_sample_type(sample);
    site->type_tries++;
    if (name && name == site->type_candidate) {
        site->type_name = name;
        site->type_tries = TYPE_TRIES;
    }
    site->type_candidate = name;
}
