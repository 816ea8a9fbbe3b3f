/* Where CPython keeps what the tracer reads, in bytes from the start of each struct. */
#ifndef MEMWHY_LAYOUT_H
#define MEMWHY_LAYOUT_H

#include "tracer.h"

/* These are the same in every supported version. */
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
};

/* False if this build's layout is not known. */
__attribute__((visibility("hidden"))) bool
python_find_layout(const struct module *module, const char *version, struct python_layout *layout);

#endif
