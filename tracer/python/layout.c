/* Finds the offsets of a CPython's fields: from a built-in list up to 3.12, and since then from the
 * interpreter's own _Py_DebugOffsets, which starts _PyRuntime.
 *
 * That struct has no index, and each release inserts entries. But its sections keep their order and
 * their first entries, so each is recognised by its shape. python/stack.c then checks the result
 * against live frames before it relies on it. */
#include "python/layout.h"

#include <string.h>

enum {
    MAX_TABLE_WORDS = 512,   /* how far the search for sections goes */
    MAX_STRUCT_BYTES = 4096, /* a section starts with its struct's size, which is at most this */
    /* Positions in _Py_DebugOffsets, in 64-bit words. Word 0 is the cookie "xdebugpy". */
    VERSION_WORD = 1,
    FREE_THREADED_WORD = 2,
    FIRST_SECTION_WORD = 3
};

/* Free-threaded builds are supported from 3.14 on, and their object header is this much longer. */
enum { MIN_FREE_THREADED_VERSION = 0x030e0000, FREE_THREADED_HEAD_BYTES = 16 };

static unsigned extra_head_bytes;

/* From each version's headers, in the order of struct python_layout. None will change again. */
static const struct python_layout OLDER_LAYOUTS[] = {
    {"3.7.", 24, -1, 24, 32, 104, -1, -1, 1, 96, 104, 36, -1, 48, 72, 0, 0, 0},
    {"3.8.", 24, -1, 24, 32, 104, -1, -1, 1, 104, 112, 40, -1, 48, 72, 0, 0, 0},
    {"3.9.", 24, -1, 24, 32, 104, -1, -1, 1, 104, 112, 40, -1, 48, 72, 0, 0, 0},
    {"3.10.", 24, -1, 24, 32, 96, -1, -1, 2, 104, 112, 40, -1, 48, 72, 0, 0, 0},
    {"3.11.", 56, 8, 48, 32, 56, -1, 68, 1, 112, 120, 72, 184, 48, 72, 0, 0, 0},
    {"3.12.", 56, 0, 8, 0, 56, 70, -1, 1, 112, 120, 68, 192, 40, 56, 0, 0, 0},
};

/* The start of each section, under the names in CPython's pycore_debug_offsets.h. */
union section {
    struct {
        uint64_t size, prev, next, interp, current_frame;
    } thread;
    struct {
        uint64_t size, previous, executable, instr_ptr, localsplus, owner, stackpointer, tlbc_index;
    } frame;
    struct {
        uint64_t size, filename, name, qualname, linetable, firstlineno, argcount, localsplusnames,
            localspluskinds, co_code_adaptive, co_tlbc;
    } code;
    struct {
        uint64_t size, tp_name, tp_repr, tp_flags;
    } type;
    struct {
        uint64_t size, state, length, asciiobject_size;
    } text;
};

/* Return whether `offset` has this `alignment` and lies below `end`. */
static bool is_plausible_offset(uint64_t offset, uint64_t end, unsigned alignment) {
    return offset < end && offset % alignment == 0;
}

static bool is_thread_section(const union section *section) {
    return section->thread.prev == 0 && section->thread.next == 8 && section->thread.interp == 16 &&
           section->thread.current_frame > 16 &&
           is_plausible_offset(section->thread.current_frame, section->thread.size, 8);
}

/* A frame and a code object each end in an array, of which their size includes one word. */
static bool is_frame_section(const union section *section) {
    uint64_t end = section->frame.localsplus;
    return end + 8 == section->frame.size && is_plausible_offset(section->frame.previous, end, 8) &&
           is_plausible_offset(section->frame.executable, end, 8) &&
           is_plausible_offset(section->frame.instr_ptr, end, 8) &&
           section->frame.previous != section->frame.executable &&
           is_plausible_offset(section->frame.owner, end, 1);
}

static bool is_code_section(const union section *section) {
    uint64_t end = section->code.co_code_adaptive;
    return end + 8 == section->code.size && is_plausible_offset(section->code.filename, end, 8) &&
           is_plausible_offset(section->code.name, end, 8) &&
           section->code.qualname == section->code.name + 8 &&
           is_plausible_offset(section->code.firstlineno, end, 4);
}

static bool is_type_section(const union section *section) {
    return section->type.tp_name == TYPE_NAME + extra_head_bytes &&
           section->type.tp_flags == TYPE_FLAGS + extra_head_bytes;
}

static bool is_text_section(const union section *section) {
    return section->text.state == TEXT_STATE + extra_head_bytes &&
           section->text.length == OBJECT_LENGTH + extra_head_bytes &&
           section->text.asciiobject_size > TEXT_STATE &&
           section->text.asciiobject_size < section->text.size;
}

/* Return the first section from `*word` to `end` that `fits` accepts, and leave `*word` just past
 * its first word. If there is none, return NULL with `*word` at `end`. */
static const union section *next_section(const uint64_t **word, const uint64_t *end,
                                         bool (*fits)(const union section *)) {
    while (*word < end) {
        const uint64_t *start = (*word)++;
        if (*start && *start <= MAX_STRUCT_BYTES && fits((const void *)start))
            return (const void *)start;
    }
    return NULL;
}

/* Fill in `layout` from the _Py_DebugOffsets at `words`, which may be NULL. Returns false, and
 * leaves `layout` alone, if the build is not supported or a section is not recognised. */
static bool read_debug_offsets(const uint64_t *words, struct python_layout *layout) {
    if (!words || memcmp(words, "xdebugpy", 8) ||
        (words[FREE_THREADED_WORD] && words[VERSION_WORD] < MIN_FREE_THREADED_VERSION))
        return false;
    extra_head_bytes = words[FREE_THREADED_WORD] ? FREE_THREADED_HEAD_BYTES : 0;
    const uint64_t *word = words + FIRST_SECTION_WORD, *end = words + MAX_TABLE_WORDS;
    const union section *thread = next_section(&word, end, is_thread_section);
    const union section *frame = next_section(&word, end, is_frame_section);
    const union section *code = next_section(&word, end, is_code_section);
    next_section(&word, end, is_type_section);
    const union section *text = next_section(&word, end, is_text_section);
    if (!text) /* also NULL if any earlier section was missing */
        return false;
    struct python_layout found = {
        .thread_frame = (int)thread->thread.current_frame,
        .cframe_frame = -1,
        .frame_back = (int)frame->frame.previous,
        .frame_code = (int)frame->frame.executable,
        .frame_instruction = (int)frame->frame.instr_ptr,
        .frame_owner = (int)frame->frame.owner,
        .frame_is_entry = -1,
        .code_file = (int)code->code.filename,
        .code_name = (int)code->code.name,
        .code_first_line = (int)code->code.firstlineno,
        .code_bytecode = (int)code->code.co_code_adaptive,
        .ascii_data = (int)text->text.asciiobject_size,
        .compact_data = (int)text->text.size - 8, /* a whole str ends in a pointer to its data */
    };
    if (extra_head_bytes) {
        if (!is_plausible_offset(code->code.co_tlbc, code->code.size, 8) ||
            !is_plausible_offset(frame->frame.tlbc_index, frame->frame.size, 4))
            return false;
        found.extra_head_bytes = (int)extra_head_bytes;
        found.code_copies = (int)code->code.co_tlbc;
        found.frame_copy = (int)frame->frame.tlbc_index;
    }
    /* Other threads may be reading the same values from `layout`, so it is never cleared first. */
    memcpy(layout, &found, sizeof found);
    return true;
}

bool python_find_layout(const struct module *module, const char *version,
                        struct python_layout *layout) {
    /* A debug build lays its objects out differently. */
    if (module_symbol(module, "_Py_NegativeRefcount"))
        return false;
    for (size_t i = 0; i < sizeof OLDER_LAYOUTS / sizeof *OLDER_LAYOUTS; i++) {
        if (!strncmp(version, OLDER_LAYOUTS[i].version, strlen(OLDER_LAYOUTS[i].version))) {
            *layout = OLDER_LAYOUTS[i];
            return true;
        }
    }
    return read_debug_offsets(module_symbol(module, "_PyRuntime"), layout);
}
