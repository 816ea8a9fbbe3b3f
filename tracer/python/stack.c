/* Finds the CPython in the process, and reads the calling thread's Python frames.
 *
 * It neither takes the GIL nor links Python: only this thread can change its own frames, and it is
 * busy here. Fields are read at the offsets in python/layout.h. Offsets that were inferred from
 * _Py_DebugOffsets are on trial at first: every pointer is checked until enough stacks have
 * passed. */
#include "python/layout.h"

#include <string.h>

/* Read a field at an offset in bytes. OBJECT_FIELD is for the fixed offsets in layout.h, which a
 * free-threaded build shifts. */
#define FIELD(type, object, offset) (*(const type *)((object) + (uintptr_t)(offset)))
#define OBJECT_FIELD(type, object, offset)                                                         \
    FIELD(type, object, (offset) + python.offsets.extra_head_bytes)

enum {
    /* A frame whose `owner` is this or higher belongs to the interpreter or the C stack. */
    FIRST_SHIM_OWNER = 3,
    /* This much of the end of a file's name is hashed. */
    FILE_NAME_TAIL_BYTES = 32,
    /* A layout is trusted once this many stacks have passed the trial, and dropped once this many
     * have failed. Even a correct one fails now and then, at a frame that is being cleared. */
    TRIAL_STACKS = 8,
};

/* The process's interpreter. */
static struct {
    uintptr_t start, end;               /* its code */
    const struct python_layout *layout; /* `&offsets`, or NULL if it is unsupported */
    struct python_layout offsets;
    unsigned trials_passed, trials_failed;
    uintptr_t code_type, text_type;
    uintptr_t (*thread_state)(void);
    int (*address_to_line)(uintptr_t code, int offset);
    int (*is_finalizing)(void);
    bool found;
} python;

/* This runs for each library when it is first met, so libpython may arrive at any time. */
void python_inspect_module(const struct module *module) {
    if (python.found && module->start != python.start)
        return;
    const char *(*get_version)(void) = module_symbol(module, "Py_GetVersion");
    if (!get_version)
        return;
    python.found = true;
    python.start = module->start;
    python.end = module->end;
    python.code_type = (uintptr_t)module_symbol(module, "PyCode_Type");
    python.text_type = (uintptr_t)module_symbol(module, "PyUnicode_Type");
    python.thread_state = module_symbol(module, "PyGILState_GetThisThreadState");
    python.address_to_line = module_symbol(module, "PyCode_Addr2Line");
    python.is_finalizing = module_symbol(module, "Py_IsFinalizing");
    if (!python.is_finalizing)
        python.is_finalizing = module_symbol(module, "_Py_IsFinalizing");
    bool complete = python.code_type && python.text_type && python.thread_state &&
                    python.address_to_line && python.is_finalizing;
    const char *version = get_version();
    table->header.python_version = table_intern_string(version, strcspn(version, " "), 0);
    bool is_known = complete && python_find_layout(module, version, &python.offsets);
    const struct python_layout *layout = is_known ? &python.offsets : NULL;
    if (layout) {
        (layout->extra_head_bytes ? python_heaps_init : python_objects_init)(module);
        python_types_init(module, layout);
    }
    is_known &= python.trials_failed < TRIAL_STACKS; /* it may have failed before a fork */
    table->header.python_state = is_known ? PYTHON_STACKS : PYTHON_UNSUPPORTED;
    PUBLISH(python.layout, layout);
}

bool is_python_code(uintptr_t pc) {
    return pc >= python.start && pc < python.end;
}

static bool has_layout(void) {
    return __atomic_load_n(&python.layout, __ATOMIC_ACQUIRE);
}

bool python_is_finalizing(void) {
    return has_layout() && python.is_finalizing();
}

/* Only the interpreter's own frees count. Another caller might be the loader, which has just
 * unmapped the interpreter. */
void python_note_free(uintptr_t caller) {
    if (!is_python_code(caller))
        return;
    bool is_finalizing = python_is_finalizing(); /* an embedded one may be started again */
    if (is_finalizing == (LOAD(table->header.shutdown_ns) != 0) || !tracer_enter(false))
        return;
    STORE(table->header.shutdown_ns, is_finalizing ? monotonic_ns() : 0);
    tracer_leave();
}

/* A program that embeds Python may dlclose libpython. */
void python_note_unload(void) {
    if (python.found && !is_readable_address(python.start)) {
        PUBLISH(python.layout, NULL);
        python.found = false;
        python.end = 0;
    }
}

static uintptr_t frame_code_object(uintptr_t frame) {
    return FIELD(uintptr_t, frame, python.layout->frame_code) & ~(uintptr_t)3; /* 3.14 tags it */
}

/* Return whether `frame` is a shim, which runs no code. From 3.12 on, each entry into the
 * interpreter from C pushes one. */
static bool is_shim(uintptr_t frame) {
    int owner = python.layout->frame_owner;
    return owner >= 0 && FIELD(uint8_t, frame, owner) >= FIRST_SHIM_OWNER;
}

static uintptr_t skip_shims(uintptr_t frame) {
    while (frame && is_shim(frame))
        frame = FIELD(uintptr_t, frame, python.layout->frame_back);
    return frame;
}

static uintptr_t calling_frame(uintptr_t frame) {
    return skip_shims(FIELD(uintptr_t, frame, python.layout->frame_back));
}

/* Return the address of the bytecode that `frame` runs, which in a free-threaded build may be its
 * thread's own copy. During the trial, returns 0 if the array of copies is unreadable. */
static uintptr_t frame_bytecode(uintptr_t frame) {
    const struct python_layout *layout = python.layout;
    uintptr_t code = frame_code_object(frame);
    uint32_t copy = layout->code_copies ? FIELD(uint32_t, frame, layout->frame_copy) : 0;
    if (!copy)
        return code + (uintptr_t)layout->code_bytecode;
    /* The array of copies begins with its length. */
    uintptr_t entry = FIELD(uintptr_t, code, layout->code_copies) + 8 + 8 * (uintptr_t)copy;
    return LOAD(python.trials_passed) >= TRIAL_STACKS || is_readable_address(entry)
               ? FIELD(uintptr_t, entry, 0)
               : 0;
}

/* Return the offset in bytes of the current instruction of `frame`, as PyCode_Addr2Line takes
 * it. */
static int instruction_offset(uintptr_t frame) {
    const struct python_layout *layout = python.layout;
    if (layout->code_bytecode < 0)
        return FIELD(int, frame, layout->frame_instruction) * layout->instruction_bytes;
    return (int)(FIELD(uintptr_t, frame, layout->frame_instruction) - frame_bytecode(frame));
}

/* Return whether C called `frame`, so that the native stack has an interpreter frame for it. */
static bool is_entry_frame(uintptr_t frame) {
    const struct python_layout *layout = python.layout;
    if (layout->frame_is_entry >= 0)
        return FIELD(bool, frame, layout->frame_is_entry);
    uintptr_t back = FIELD(uintptr_t, frame, layout->frame_back);
    return layout->frame_owner < 0 || !back || is_shim(back);
}

/* Return whether `frame` has a live code object with a source line. */
static bool has_live_code(uintptr_t frame) {
    uintptr_t code = frame_code_object(frame);
    return code && OBJECT_FIELD(uintptr_t, code, OBJECT_TYPE) == python.code_type &&
           python_is_alive(python.layout, code) &&
           FIELD(int, code, python.layout->code_first_line) > 0;
}

/* Return the characters of the object `text`, with their total size in `*bytes` and the width of
 * one in `*char_bytes`. Returns NULL unless the object is exactly a str, and compact. */
static const char *str_characters(uintptr_t text, size_t *bytes, unsigned *char_bytes) {
    if (OBJECT_FIELD(uintptr_t, text, OBJECT_TYPE) != python.text_type)
        return NULL;
    uint32_t state = OBJECT_FIELD(uint32_t, text, TEXT_STATE);
    state >>= python.offsets.extra_head_bytes ? 8 : 2; /* past the bits that say it is interned */
    bool is_compact = state >> 3 & 1, is_ascii = state >> 4 & 1;
    *char_bytes = state & 7;
    *bytes = OBJECT_FIELD(size_t, text, OBJECT_LENGTH) * *char_bytes;
    int data = is_ascii ? python.layout->ascii_data : python.layout->compact_data;
    return is_compact ? &FIELD(char, text, data) : NULL;
}

bool python_may_be_str(const char *text, size_t bytes) {
    for (size_t i = 0; i < bytes; i++)
        if (text[i] & 0x80)
            return true; /* the UTF-8 of such a str lies apart from the object */
    uintptr_t type = (uintptr_t)text - (uintptr_t)python.offsets.ascii_data + OBJECT_TYPE +
                     (uintptr_t)python.offsets.extra_head_bytes;
    return type % 8 == 0 && is_readable_address(type) &&
           FIELD(uintptr_t, type, 0) == python.text_type;
}

/* Return whether `object` is aligned, and readable both at its start and `bytes` further on. */
static bool is_readable_object(uintptr_t object, int bytes) {
    return object % 8 == 0 && is_readable_address(object) &&
           is_readable_address(object + (uintptr_t)bytes);
}

/* Return whether the untrusted pointer `text` plausibly leads to a str. */
static bool is_valid_str(uintptr_t text) {
    size_t bytes;
    unsigned char_bytes;
    if (!is_readable_object(text, python.layout->ascii_data))
        return false;
    const char *data = str_characters(text, &bytes, &char_bytes);
    /* A file's name may be of a subclass of str, or not compact. */
    return !data ? is_readable_object(OBJECT_FIELD(uintptr_t, text, OBJECT_TYPE), TYPE_FLAGS)
                 : char_bytes && is_readable_address((uintptr_t)data + bytes) && !data[bytes];
}

/* Return whether `frame` leads to a code object with a file and a name, and its instruction lies
 * within that code or just before it, as in a frame that has not started. */
static bool is_valid_frame(uintptr_t frame) {
    const struct python_layout *layout = python.layout;
    uintptr_t code = frame_code_object(frame);
    return is_readable_object(code, layout->code_bytecode) &&
           OBJECT_FIELD(uintptr_t, code, OBJECT_TYPE) == python.code_type &&
           instruction_offset(frame) >= -2 &&
           instruction_offset(frame) <= 2 * OBJECT_FIELD(long, code, OBJECT_LENGTH) &&
           is_valid_str(FIELD(uintptr_t, code, layout->code_file)) &&
           is_valid_str(FIELD(uintptr_t, code, layout->code_name));
}

/* Walk the stack from `frame` without trusting any pointer, and count a pass or a failure for the
 * layout. Returns true if the unchecked walks below can safely follow this stack. */
static NOINLINE bool passes_trial(uintptr_t frame) {
    const struct python_layout *layout = python.layout;
    unsigned depth = 0, steps = 0;
    for (; frame && steps++ < 4 * MAX_PYTHON_DEPTH;
         frame = FIELD(uintptr_t, frame, layout->frame_back)) {
        if (!is_readable_object(frame, layout->frame_owner) ||
            !(is_shim(frame) || is_valid_frame(frame)))
            break;
        depth += !is_shim(frame);
    }
    if (!frame || depth > MAX_PYTHON_DEPTH) {
        __atomic_fetch_add(&python.trials_passed, depth > 0, __ATOMIC_RELAXED);
        return true;
    }
    if (__atomic_add_fetch(&python.trials_failed, 1, __ATOMIC_RELAXED) >= TRIAL_STACKS)
        STORE(table->header.python_state, PYTHON_UNSUPPORTED);
    return false;
}

/* Return the calling thread's innermost Python frame, or 0 if it has none that is safe to read. */
static uintptr_t innermost_frame(void) {
    /* Shutdown frees the states of threads that still run. */
    if (!has_layout() || python.is_finalizing())
        return 0;
    uintptr_t frame = python.thread_state();
    if (frame)
        frame = FIELD(uintptr_t, frame, python.layout->thread_frame);
    if (frame && python.layout->cframe_frame >= 0)
        frame = FIELD(uintptr_t, frame, python.layout->cframe_frame);
    bool is_on_trial = !python.layout->version[0] && LOAD(python.trials_passed) < TRIAL_STACKS;
    if (is_on_trial && (LOAD(python.trials_failed) >= TRIAL_STACKS || !passes_trial(frame)))
        return 0;
    frame = skip_shims(frame);
    /* A frame stays linked while it is cleared, and may have let go of its code already. */
    return frame && !is_readable_address(frame_code_object(frame)) ? calling_frame(frame) : frame;
}

/* Return a hash of the end of the file name of `code`. A module's top-level code is freed once it
 * has run, and the next module's may get all the same addresses, so those do not identify it. */
static uint64_t file_hash(uintptr_t code) {
    size_t bytes;
    unsigned char_bytes;
    uintptr_t file = FIELD(uintptr_t, code, python.layout->code_file);
    const char *name = file ? str_characters(file, &bytes, &char_bytes) : NULL;
    uint64_t hash = 0;
    for (size_t i = 0; name && i < bytes && i < FILE_NAME_TAIL_BYTES; i++)
        hash = hash * 31 + (unsigned char)name[bytes - 1 - i];
    return hash;
}

/* Return a hash of the code and the instruction of `frame`. A code object's address may be reused,
 * but hardly with the same names and first line. */
static uint64_t frame_key(uintptr_t frame) {
    const struct python_layout *layout = python.layout;
    uintptr_t code = frame_code_object(frame);
    uint64_t place = (uint64_t)FIELD(int, code, layout->code_first_line) << 33 ^
                     (uint64_t)(uint32_t)instruction_offset(frame) << 1 ^ is_entry_frame(frame);
    uint64_t names = FIELD(uintptr_t, code, layout->code_file) * 31 +
                     (FIELD(uintptr_t, code, layout->code_name) << 17);
    if (FIELD(int, code, layout->code_first_line) == 1)
        names ^= file_hash(code);
    return hash_mix(hash_mix(code, names), place);
}

uint64_t python_stack_hash(uint64_t hash) {
    unsigned depth = 0;
    for (uintptr_t frame = innermost_frame(); frame && depth++ < MAX_PYTHON_DEPTH;
         frame = calling_frame(frame))
        if (has_live_code(frame))
            hash = hash_mix(hash, frame_key(frame));
    return hash;
}

/* Copy the str object `text` into the table. Returns its offset, or 0 on failure. Needs the
 * lock. */
static uint32_t intern_str(uintptr_t text) {
    size_t bytes;
    unsigned char_bytes;
    const char *data = is_readable_address(text) ? str_characters(text, &bytes, &char_bytes) : NULL;
    return data ? table_intern_string(data, bytes, char_bytes) : 0;
}

/* Return the table's index for the current line of `frame`, or 0 on failure. Needs the lock. */
static uint16_t intern_python_frame(uintptr_t frame) {
    uint64_t key = frame_key(frame), *cached = &table->state.frame_cache[key % FRAME_CACHE_SLOTS];
    if (*cached >> 16 == key >> 16)
        return (uint16_t)*cached;
    uintptr_t code = frame_code_object(frame);
    int line = python.address_to_line(code, instruction_offset(frame));
    uint64_t first_line = FIELD(uint32_t, code, python.layout->code_first_line);
    uint16_t index = frame_intern(is_entry_frame(frame) ? FRAME_PYTHON_ENTRY : FRAME_PYTHON,
                                  intern_str(FIELD(uintptr_t, code, python.layout->code_file)),
                                  intern_str(FIELD(uintptr_t, code, python.layout->code_name)),
                                  first_line << 32 | (line > 0 ? (uint64_t)line : 0));
    if (!table->state.ran_out_of_space)
        *cached = key >> 16 << 16 | index;
    return index;
}

unsigned python_stack_store(uint16_t *frames) {
    unsigned depth = 0, stored = 0;
    for (uintptr_t frame = innermost_frame(); frame && depth++ < MAX_PYTHON_DEPTH;
         frame = calling_frame(frame))
        if (has_live_code(frame))
            frames[stored++] = intern_python_frame(frame);
    return stored;
}
