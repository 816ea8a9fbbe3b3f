/* Reads the calling thread's Python frames, without the GIL and without linking Python.
 * Only this thread can change its own frames, and it is busy here. */
#include "python/layout.h"

#include <string.h>

#define FIELD(type, object, offset) (*(const type *)((object) + (uintptr_t)(offset)))
#define OWN_FIELD(type, object, offset)                                                            \
    FIELD(type, object, (offset) + python.offsets.extra_head_bytes)

enum {
    FIRST_SHIM_OWNER = 3,
    FILE_NAME_TAIL_BYTES = 32,
    /* A layout is relied on once this many stacks have fitted it, and dropped once this many have
     * not. Even a right one misses now and then, at a frame that is being cleared. */
    TRIAL_STACKS = 8,
};

static struct {
    uintptr_t start, end;
    const struct python_layout *layout; /* NULL, or the next field */
    struct python_layout offsets;
    unsigned fitted, misfitted;
    uintptr_t code_type, text_type;
    uintptr_t (*thread_state)(void);
    int (*address_to_line)(uintptr_t code, int offset);
    int (*is_finalizing)(void);
    bool found;
} python;

/* Called for each library when it is first met, so libpython may arrive at any time. */
void python_consider(const struct module *module) {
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
    table->header.python_version = table_string(version, strcspn(version, " "), 0);
    bool is_known = complete && python_find_layout(module, version, &python.offsets);
    const struct python_layout *layout = is_known ? &python.offsets : NULL;
    if (layout) {
        (layout->extra_head_bytes ? python_heaps_init : python_objects_init)(module);
        python_types_init(module, layout);
    }
    is_known &= python.misfitted < TRIAL_STACKS; /* in the parent of this fork */
    table->header.python_state = is_known ? PYTHON_STACKS : PYTHON_UNSUPPORTED;
    PUBLISH(python.layout, layout);
}

bool python_holds(uintptr_t pc) {
    return pc >= python.start && pc < python.end;
}

static bool is_loaded(void) {
    return __atomic_load_n(&python.layout, __ATOMIC_ACQUIRE);
}

bool python_is_shut_down(void) {
    return is_loaded() && python.is_finalizing();
}

/* Another caller might be the loader, which has just unmapped the interpreter. */
void python_note_free(uintptr_t caller) {
    if (!python_holds(caller))
        return;
    bool is_shut_down = python_is_shut_down(); /* an embedded one may be started again */
    if (is_shut_down == (LOAD(table->header.shutdown_ns) != 0) || !tracer_enter(false))
        return;
    STORE(table->header.shutdown_ns, is_shut_down ? monotonic_ns() : 0);
    tracer_leave();
}

/* An embedding program may close libpython. */
void python_note_unload(void) {
    if (python.found && !readable(python.start)) {
        PUBLISH(python.layout, NULL);
        python.found = false;
        python.end = 0;
    }
}

static uintptr_t code_of(uintptr_t frame) {
    return FIELD(uintptr_t, frame, python.layout->frame_code) & ~(uintptr_t)3; /* 3.14 tags it */
}

/* From 3.12 on, each entry into the interpreter from C pushes a frame that runs no code. */
static bool is_shim(uintptr_t frame) {
    int owner = python.layout->frame_owner;
    return owner >= 0 && FIELD(uint8_t, frame, owner) >= FIRST_SHIM_OWNER;
}

static uintptr_t skip_shims(uintptr_t frame) {
    while (frame && is_shim(frame))
        frame = FIELD(uintptr_t, frame, python.layout->frame_back);
    return frame;
}

static uintptr_t caller_of(uintptr_t frame) {
    return skip_shims(FIELD(uintptr_t, frame, python.layout->frame_back));
}

static uintptr_t bytecode_of(uintptr_t frame) {
    const struct python_layout *layout = python.layout;
    uintptr_t code = code_of(frame);
    uint32_t copy = layout->code_copies ? FIELD(uint32_t, frame, layout->frame_copy) : 0;
    if (!copy)
        return code + (uintptr_t)layout->code_bytecode;
    /* Their array begins with its length. */
    uintptr_t entry = FIELD(uintptr_t, code, layout->code_copies) + 8 + 8 * (uintptr_t)copy;
    return LOAD(python.fitted) >= TRIAL_STACKS || readable(entry) ? FIELD(uintptr_t, entry, 0) : 0;
}

static int instruction_offset(uintptr_t frame) {
    const struct python_layout *layout = python.layout;
    if (layout->code_bytecode < 0)
        return FIELD(int, frame, layout->frame_instruction) * layout->instruction_bytes;
    return (int)(FIELD(uintptr_t, frame, layout->frame_instruction) - bytecode_of(frame));
}

/* Whether C called this frame, so that the native stack has an interpreter frame for it. */
static bool is_entry(uintptr_t frame) {
    const struct python_layout *layout = python.layout;
    if (layout->frame_is_entry >= 0)
        return FIELD(bool, frame, layout->frame_is_entry);
    uintptr_t back = FIELD(uintptr_t, frame, layout->frame_back);
    return layout->frame_owner < 0 || !back || is_shim(back);
}

static bool runs_code(uintptr_t frame) {
    uintptr_t code = code_of(frame);
    return code && OWN_FIELD(uintptr_t, code, OBJECT_TYPE) == python.code_type &&
           python_is_alive(python.layout, code) &&
           FIELD(int, code, python.layout->code_first_line) > 0;
}

static const char *text_of(uintptr_t text, size_t *bytes, unsigned *char_bytes) {
    if (OWN_FIELD(uintptr_t, text, OBJECT_TYPE) != python.text_type)
        return NULL;
    uint32_t state = OWN_FIELD(uint32_t, text, TEXT_STATE);
    state >>= python.offsets.extra_head_bytes ? 8 : 2; /* past the bits that say it is interned */
    bool is_compact = state >> 3 & 1, is_ascii = state >> 4 & 1;
    *char_bytes = state & 7;
    *bytes = OWN_FIELD(size_t, text, OBJECT_LENGTH) * *char_bytes;
    int data = is_ascii ? python.layout->ascii_data : python.layout->compact_data;
    return is_compact ? &FIELD(char, text, data) : NULL;
}

bool python_may_be_str(const char *text, size_t bytes) {
    for (size_t i = 0; i < bytes; i++)
        if (text[i] & 0x80)
            return true; /* the UTF-8 of such a str lies apart from the object */
    uintptr_t type = (uintptr_t)text - (uintptr_t)python.offsets.ascii_data + OBJECT_TYPE +
                     (uintptr_t)python.offsets.extra_head_bytes;
    return type % 8 == 0 && readable(type) && FIELD(uintptr_t, type, 0) == python.text_type;
}

static bool is_readable(uintptr_t object, int bytes) {
    return object % 8 == 0 && readable(object) && readable(object + (uintptr_t)bytes);
}

static bool is_text(uintptr_t text) {
    size_t bytes;
    unsigned char_bytes;
    if (!is_readable(text, python.layout->ascii_data))
        return false;
    const char *data = text_of(text, &bytes, &char_bytes);
    /* A file's name may be of a subclass of str, or not compact. */
    return !data ? is_readable(OWN_FIELD(uintptr_t, text, OBJECT_TYPE), TYPE_FLAGS)
                 : char_bytes && readable((uintptr_t)data + bytes) && !data[bytes];
}

static bool is_sound(uintptr_t frame) {
    const struct python_layout *layout = python.layout;
    uintptr_t code = code_of(frame);
    return is_readable(code, layout->code_bytecode) &&
           OWN_FIELD(uintptr_t, code, OBJECT_TYPE) == python.code_type &&
           instruction_offset(frame) >= -2 &&
           instruction_offset(frame) <= 2 * OWN_FIELD(long, code, OBJECT_LENGTH) &&
           is_text(FIELD(uintptr_t, code, layout->code_file)) &&
           is_text(FIELD(uintptr_t, code, layout->code_name));
}

/* Walks a stack as the others below will, but without trusting any pointer. */
static NOINLINE bool passes_trial(uintptr_t frame) {
    const struct python_layout *layout = python.layout;
    unsigned depth = 0, steps = 0;
    for (; frame && steps++ < 4 * MAX_PYTHON_DEPTH;
         frame = FIELD(uintptr_t, frame, layout->frame_back)) {
        if (!is_readable(frame, layout->frame_owner) || !(is_shim(frame) || is_sound(frame)))
            break;
        depth += !is_shim(frame);
    }
    if (!frame || depth > MAX_PYTHON_DEPTH) {
        __atomic_fetch_add(&python.fitted, depth > 0, __ATOMIC_RELAXED);
        return true;
    }
    if (__atomic_add_fetch(&python.misfitted, 1, __ATOMIC_RELAXED) >= TRIAL_STACKS)
        STORE(table->header.python_state, PYTHON_UNSUPPORTED);
    return false;
}

static uintptr_t innermost_frame(void) {
    /* Shutdown frees the states of threads that still run. */
    if (!is_loaded() || python.is_finalizing())
        return 0;
    uintptr_t frame = python.thread_state();
    if (frame)
        frame = FIELD(uintptr_t, frame, python.layout->thread_frame);
    if (frame && python.layout->cframe_frame >= 0)
        frame = FIELD(uintptr_t, frame, python.layout->cframe_frame);
    bool is_on_trial = !python.layout->version[0] && LOAD(python.fitted) < TRIAL_STACKS;
    if (is_on_trial && (LOAD(python.misfitted) >= TRIAL_STACKS || !passes_trial(frame)))
        return 0;
    frame = skip_shims(frame);
    /* A frame stays linked while it is cleared, and may have let go of its code already. */
    return frame && !readable(code_of(frame)) ? caller_of(frame) : frame;
}

/* A module's own code is freed once it has run, and the next one may get all its addresses. */
static uint64_t file_hash(uintptr_t code) {
    size_t bytes;
    unsigned char_bytes;
    uintptr_t file = FIELD(uintptr_t, code, python.layout->code_file);
    const char *name = file ? text_of(file, &bytes, &char_bytes) : NULL;
    uint64_t hash = 0;
    for (size_t i = 0; name && i < bytes && i < FILE_NAME_TAIL_BYTES; i++)
        hash = hash * 31 + (unsigned char)name[bytes - 1 - i];
    return hash;
}

/* A function's address may be used again, but hardly with the same names and first line. */
static uint64_t frame_key(uintptr_t frame) {
    const struct python_layout *layout = python.layout;
    uintptr_t code = code_of(frame);
    uint64_t place = (uint64_t)FIELD(int, code, layout->code_first_line) << 33 ^
                     (uint64_t)(uint32_t)instruction_offset(frame) << 1 ^ is_entry(frame);
    uint64_t names = FIELD(uintptr_t, code, layout->code_file) * 31 +
                     (FIELD(uintptr_t, code, layout->code_name) << 17);
    if (FIELD(int, code, layout->code_first_line) == 1)
        names ^= file_hash(code);
    return hash_mix(hash_mix(code, names), place);
}

uint64_t python_stack_hash(uint64_t hash) {
    unsigned depth = 0;
    for (uintptr_t frame = innermost_frame(); frame && depth++ < MAX_PYTHON_DEPTH;
         frame = caller_of(frame))
        if (runs_code(frame))
            hash = hash_mix(hash, frame_key(frame));
    return hash;
}

static uint32_t store_text(uintptr_t text) {
    size_t bytes;
    unsigned char_bytes;
    const char *data = readable(text) ? text_of(text, &bytes, &char_bytes) : NULL;
    return data ? table_string(data, bytes, char_bytes) : 0;
}

static uint16_t store_frame(uintptr_t frame) {
    uint64_t key = frame_key(frame), *memo = &table->state.frame_memo[key % MEMO_SLOTS];
    if (*memo >> 16 == key >> 16)
        return (uint16_t)*memo;
    uintptr_t code = code_of(frame);
    int line = python.address_to_line(code, instruction_offset(frame));
    uint64_t first_line = FIELD(uint32_t, code, python.layout->code_first_line);
    uint16_t index = frame_intern(is_entry(frame) ? FRAME_PYTHON_ENTRY : FRAME_PYTHON,
                                  store_text(FIELD(uintptr_t, code, python.layout->code_file)),
                                  store_text(FIELD(uintptr_t, code, python.layout->code_name)),
                                  first_line << 32 | (line > 0 ? (uint64_t)line : 0));
    if (!table->state.lacked_room)
        *memo = key >> 16 << 16 | index;
    return index;
}

unsigned python_stack_store(uint16_t *frames) {
    unsigned depth = 0, stored = 0;
    for (uintptr_t frame = innermost_frame(); frame && depth++ < MAX_PYTHON_DEPTH;
         frame = caller_of(frame))
        if (runs_code(frame))
            frames[stored++] = store_frame(frame);
    return stored;
}
