/* Where CPython keeps what the tracer reads, in bytes from the start of each struct. */
#ifndef MEMWHY_LAYOUT_H
#define MEMWHY_LAYOUT_H

#include "tracer.h"

/* These are the same in every supported version, after an object's `extra_head_bytes`. */
enum {
    OBJECT_TYPE = 8,
    OBJECT_LENGTH = 16,
    TEXT_STATE = 32,
    TYPE_NAME = 24,
    TYPE_BASIC_SIZE = 32,
    TYPE_FLAGS = 168,
    TYPE_BASE = 256,
};

/* -1 stands for a field that the version lacks. */
struct python_layout {
    char version[8]; /* empty if the interpreter gave the offsets itself */
    int thread_frame, cframe_frame, frame_back, frame_code, frame_instruction, frame_owner;
    int frame_is_entry, instruction_bytes, code_file, code_name, code_first_line, code_bytecode;
    int ascii_data, compact_data;
    /* The rest are 0 unless the build is free-threaded. Each of its threads runs a copy of the
     * bytecode, and a frame has the number of its copy. */
    int extra_head_bytes, code_copies, frame_copy;
};

/* False if this build's layout is not known. */
__attribute__((visibility("hidden"))) bool
python_find_layout(const struct module *module, const char *version, struct python_layout *layout);

__attribute__((visibility("hidden"))) void python_types_init(const struct module *module,
                                                             const struct python_layout *layout);

/* Whether the object at this address, which is readable, has a reference. */
static inline bool python_is_alive(const struct python_layout *layout, uintptr_t object) {
    const uint64_t *head = (const uint64_t *)object;
    return layout->extra_head_bytes ? head[1] >> 32 || head[2] >> 2 : (uint32_t)head[0];
}

#endif
