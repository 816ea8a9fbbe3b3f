/* The offsets of the CPython fields that the tracer reads, in bytes from the start of each struct.
 * The tracer is built without Python's headers, and learns the layout at run time. */
#ifndef MEMWHY_LAYOUT_H
#define MEMWHY_LAYOUT_H

#include "tracer.h"

/* These are the same in every supported version, once `extra_head_bytes` has been added. */
enum {
    OBJECT_TYPE = 8,      /* ob_type */
    OBJECT_LENGTH = 16,   /* ob_size, or a str's length */
    TEXT_STATE = 32,      /* a str's bit field `state` */
    TYPE_NAME = 24,       /* tp_name */
    TYPE_BASIC_SIZE = 32, /* tp_basicsize */
    TYPE_FLAGS = 168,     /* tp_flags */
    TYPE_BASE = 256,      /* tp_base */
};

/* The offsets that differ between versions. -1 stands for a field that the version lacks. */
struct python_layout {
    char version[8];       /* empty if the interpreter gave the offsets itself */
    int thread_frame;      /* the thread state's current frame, or its _PyCFrame */
    int cframe_frame;      /* the current frame in a _PyCFrame, in 3.11 and 3.12 */
    int frame_back;        /* the calling frame */
    int frame_code;        /* the code object */
    int frame_instruction; /* f_lasti up to 3.10, and since then a pointer into the bytecode */
    int frame_owner;       /* tells shim frames from real ones, from 3.12 on */
    int frame_is_entry;    /* whether C called the frame, in 3.11 */
    int instruction_bytes; /* not an offset: the unit of f_lasti */
    int code_file, code_name, code_first_line;
    int code_bytecode;            /* co_code_adaptive, from 3.11 on */
    int ascii_data, compact_data; /* the characters of an ASCII str, and of another compact one */
    /* The rest are 0 unless the build is free-threaded. Its object header is `extra_head_bytes`
     * longer. Each thread runs a copy of the bytecode: a code object has an array of the copies
     * (co_tlbc), and a frame has the index of its own (tlbc_index). */
    int extra_head_bytes, code_copies, frame_copy;
};

/* Fill in `layout` for the interpreter `module`, whose Py_GetVersion returned `version`. Returns
 * false, and leaves `layout` alone, if this build is not supported. */
__attribute__((visibility("hidden"))) bool
python_find_layout(const struct module *module, const char *version, struct python_layout *layout);

/* Prepare type_names.c for the interpreter `module`. It keeps the pointer `layout`. */
__attribute__((visibility("hidden"))) void python_types_init(const struct module *module,
                                                             const struct python_layout *layout);

/* Return whether the refcount of `object`, which must be readable, is not zero. A free-threaded
 * build splits it into a local and a shared count, the second above two flag bits. */
static inline bool python_is_alive(const struct python_layout *layout, uintptr_t object) {
    const uint64_t *head = (const uint64_t *)object;
    return layout->extra_head_bytes ? head[1] >> 32 || head[2] >> 2 : (uint32_t)head[0];
}

#endif
