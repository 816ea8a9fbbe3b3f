/* Tells Python objects from other blocks, and finds the references in each.
 *
 * Most objects are simply searched for pointers. The containers that keep stale or false
 * pointers beside their real ones are decoded here. The layout of each type comes from
 * ../objects/python/shapes.py. */
#include "scan.h"

#include <string.h>

#define PY (walk->python)
#define AS_NAME(name) #name " "

/* A container with less contents is no leak's holder, so is not read again when they have moved. */
enum { LEAST_MOVED_BYTES = 512 };
enum { HEAD_WORDS = 3 };
/* What a free-threaded build adds to the refcount of an object with deferred counting. */
static const int64_t DEFERRED_REFERENCES = INT64_MAX / 8;
enum { BATCH_WORDS = 1536, MAX_VALUES = 256, MAX_METATYPES = 16, MAX_UNCOUNTED_BYTES = 1 << 30 };

/* Whether an address is a type object: its own type is `type`, or derives from that. */
static bool is_type(struct walk *walk, uint64_t address) {
    uint64_t metatype = word_at(walk, address + PY.object_type);
    for (int depth = 0; metatype != PY.type_type; depth++) {
        if (depth == MAX_METATYPES || !region_of(walk, metatype) ||
            !(word_at(walk, metatype + PY.type_flags) & PY.is_metatype))
            return false;
        metatype = word_at(walk, metatype + PY.type_base);
    }
    return true;
}

/* Adds a type to the table at a free slot, if the address really is one. Python describes it. */
static __attribute__((noinline)) struct type *add_type(struct walk *walk, uint64_t address,
                                                       uint32_t slot) {
    uint64_t *non_type = &walk->non_types[slot_for(address, NON_TYPE_SLOTS)];
    if (*non_type == address || !region_of(walk, address) || !is_type(walk, address)) {
        *non_type = address;
        return NULL;
    }
    /* A program that makes classes without end fills the table. Their instances then count as
     * raw. */
    if (walk->types.count >= TYPE_SLOTS * 3 / 4)
        return NULL;
    PUSH(walk, walk->types, (struct type){.address = address});
    walk->type_slots[slot] = walk->types.count;
    struct type *type = &walk->types.items[walk->types.count - 1];
    if (walk->describe(type) < 0)
        fail(walk, GONE);
    return type;
}

/* Returns the type at an address, or NULL. The result is valid until the next type is added. */
static inline struct type *type_at(struct walk *walk, uint64_t address) {
    if (!PY.type_type || address % 8 || address < 4096 || address >> 47 >> 1)
        return NULL;
    uint32_t slot = slot_for(address, TYPE_SLOTS), known;
    for (; (known = walk->type_slots[slot]); slot = (slot + 1) % TYPE_SLOTS)
        if (walk->types.items[known - 1].address == address)
            return &walk->types.items[known - 1];
    return add_type(walk, address, slot);
}

/* As references_of, given a copy of the object's first words. */
static inline int64_t references_in(const struct walk *walk, const uint64_t *head) {
    if (!PY.is_free_threaded) /* from 3.14 on, the highest 16 bits beside the count are flags */
        return head[0] >> 32 & 0xffff ? -1 : (int64_t)(uint32_t)head[0];
    /* The owning thread has a local count, and the others share one whose low two bits are
     * flags. A deferred count is raised by a constant, and leaves out references from stacks. */
    int64_t local = head[1] >> 32, shared = (int64_t)head[2] >> 2;
    if (shared > DEFERRED_REFERENCES / 2)
        return MAX(1, local + shared - DEFERRED_REFERENCES);
    return shared > INT32_MAX ? -1 : MAX(-1, local + shared);
}

int64_t references_of(struct walk *walk, uint64_t object) {
    uint64_t head[HEAD_WORDS] = {word_at(walk, object)};
    for (int index = 1; index < HEAD_WORDS && PY.is_free_threaded; index++)
        head[index] = word_at(walk, object + 8 * index);
    return references_in(walk, head);
}

struct type *type_of(struct walk *walk, uint64_t object) {
    bool is_alive = references_of(walk, object) > 0;
    return is_alive ? type_at(walk, word_at(walk, object + PY.object_type)) : NULL;
}

uint8_t classify(struct walk *walk, uint64_t start, uint64_t end) {
    uint64_t words[6] = {0};
    if (!PY.type_type && !walk->vtables.count)
        return RAW;
    if (end - start >= sizeof words)
        fetch(walk, start, words, sizeof words);
    else
        fetch(walk, start, words, end - start);
    /* std::make_shared puts an object behind its counts. */
    for (size_t index = 0; index < walk->vtables.count; index++)
        for (int place = 0; place < 2; place++)
            if (words[2 * place] == walk->vtables.items[index])
                PUSH(walk, walk->lists[INSTANCE_LIST], start + place * GRAIN);
    /* An object may follow a GC header and a managed dict's pointers. With no GIL, there is no
     * GC header. */
    for (int place = 0; place < 3 - (int)PY.is_free_threaded; place++) {
        const uint64_t *head = words + 2 * place, object = start + place * GRAIN;
        int64_t references = references_in(walk, head);
        struct type *type = references < 0 ? NULL : type_at(walk, head[PY.object_type / 8]);
        if (!type || type->prefix_bytes != place * GRAIN)
            continue;
        if (!references)
            return RAW | LEAF; /* on a free list, where its old pointers keep nothing */
        type->count++;
        type->bytes += end - start < LARGE_BYTES ? end - start : resident_bytes(walk, start, end);
        if (type->list == CODE_LIST || type->list == OBJECT_LIST)
            PUSH(walk, walk->lists[type->list], object);
        if (type->length_offset)
            note_container(walk, object, (uint32_t)word_at(walk, object + type->length_offset));
        bool is_ascii = type->form == FORM_TEXT && !place &&
                        !(~word_at(walk, object + PY.text_state) & (PY.is_compact | PY.is_ascii));
        return (OBJECT + place) | (type->form == FORM_LEAF || is_ascii ? LEAF : 0);
    }
    return RAW;
}

/* Follows the pointers in a range. In each group of `stride` words, the one at index `skipped`
 * is a hash, which may happen to equal an address. */
static void scan(struct walk *walk, uint32_t id, uint64_t start, uint64_t end, int stride,
                 int skipped) {
    uint64_t words[BATCH_WORDS];
    bool is_object = kind_of(walk, id) >= OBJECT, is_blank = false;
    uint64_t least = walk->regions.items[0].start, span = (1ULL << 48) - least;
    for (uint64_t at = start, count; at < end && end - at >= 8; at += count * 8) {
        if (is_blank && end - at > LARGE_BYTES) {
            at = next_resident(walk, at, end);
            at -= (at - start) % (8 * stride);
        }
        count = MIN((end - at) / 8, BATCH_WORDS);
        fetch(walk, at, words, count * 8);
        uint64_t any = 0;
        for (size_t index = 0; index < count; index++) {
            any |= words[index];
            if (words[index] - least < span && (skipped < 0 || (int)index % stride != skipped))
                follow(walk, id, words[index], is_object);
        }
        is_blank = !any;
    }
}

static void scan_words(struct walk *walk, uint32_t id, uint64_t start, uint64_t end) {
    scan(walk, id, start, end, 1, -1);
}

/* Claims the block of a container's contents, and returns the end of the range to scan. The
 * contents may have moved since the census, into a block that it does not list. */
static uint64_t contents_end(struct walk *walk, uint32_t id, uint64_t start, uint64_t bytes) {
    claim(walk, id, start);
    struct block block;
    bool is_listed = block_at(walk, start, &block) && block.end - start >= bytes;
    if (bytes >= LEAST_MOVED_BYTES && !(is_listed && kind_of(walk, block.id) == RAW))
        note_changed(walk, id);
    return start + (start && (is_listed || bytes <= MAX_UNCOUNTED_BYTES) ? bytes : 0);
}

static void scan_contents(struct walk *walk, uint32_t id, uint64_t start, uint64_t count) {
    if (!(count >> 40))
        scan_words(walk, id, start, contents_end(walk, id, start, count * 8));
}

/* Follows the values of a split dict, whose `keys` are shared by a class's instances. */
static void scan_values(struct walk *walk, uint32_t id, uint64_t values, uint64_t keys) {
    uint64_t count = MIN(word_at(walk, keys + PY.keys_count), MAX_VALUES);
    if (PY.has_values_header) {
        scan_contents(walk, id, values + 8, MIN(count, word_at(walk, values) & 0xff));
        return;
    }
    uint64_t end = claim(walk, id, values);
    scan_words(walk, id, values, MIN(end ? end : ~0ULL, values + 8 * count));
}

static void scan_dict(struct walk *walk, uint32_t id, uint64_t object) {
    uint64_t keys = word_at(walk, object + PY.dict_keys),
             values = word_at(walk, object + PY.dict_values);
    uint64_t sizes = word_at(walk, keys + PY.keys_sizes), entries = keys + PY.keys_index;
    uint64_t count = word_at(walk, keys + PY.keys_count), stride = 3;
    if (PY.has_typed_keys) {
        entries += 1ULL << (sizes >> 8 & 31);
        stride = sizes >> 16 & 0xff ? 2 : 3; /* strings carry their own hashes */
    } else {
        entries += sizes * (sizes <= 0xff ? 1 : sizes <= 0xffff ? 2 : 4);
    }
    if (count >> 32 || entries < keys)
        return;
    uint64_t end = contents_end(walk, id, keys, entries - keys + count * stride * 8);
    scan(walk, id, entries, end, stride, stride == 3 ? 0 : -1);
    /* An instance with inline values has followed them itself. */
    if (values && !PY.has_typed_keys)
        scan_contents(walk, id, values, count);
    else if (values && !(PY.has_values_header && word_at(walk, values) >> 16 & 0xff))
        scan_values(walk, id, values, keys);
}

static void scan_deque(struct walk *walk, uint32_t id, uint64_t object) {
    uint64_t left = word_at(walk, object + PY.object_size),
             part = word_at(walk, object + PY.deque_left);
    uint64_t index = word_at(walk, object + PY.deque_left_index);
    claim(walk, id, part); /* an empty one has a block too */
    for (uint64_t count; part && left && !(left >> 32) && index < PY.deque_block_items; index = 0) {
        count = MIN(left, PY.deque_block_items - index);
        scan_contents(walk, id, part + 8 + 8 * index, count);
        left -= count;
        part = word_at(walk, part + 8 + 8 * PY.deque_block_items);
    }
}

/* Claims an array's data, unless it is a view, whose base keeps the data. Only arrays of objects
 * and of records are searched for pointers. */
static void scan_ndarray(struct walk *walk, uint32_t id, uint64_t object) {
    if (word_at(walk, object + PY.ndarray_base))
        return;
    uint64_t data = word_at(walk, object + PY.ndarray_data), end = claim(walk, id, data);
    char kind = word_at(walk, word_at(walk, object + PY.ndarray_dtype) + PY.dtype_kind);
    if (kind == 'O' || kind == 'V')
        scan_words(walk, id, data, end);
}

/* Follows a container's entries. Returns the offset of the first field that is left to search. */
static uint64_t scan_container(struct walk *walk, uint32_t id, uint64_t object,
                               const struct type *type) {
    switch (type->form) {
    case FORM_LIST:
        scan_contents(walk, id, word_at(walk, object + PY.list_items),
                      word_at(walk, object + PY.object_size));
        return PY.list_bytes;
    case FORM_DICT:
        scan_dict(walk, id, object);
        return PY.dict_bytes;
    case FORM_SET: {
        uint64_t table = word_at(walk, object + PY.set_table);
        uint64_t slots = (uint32_t)word_at(walk, object + PY.set_mask) + 1ULL;
        scan(walk, id, table, contents_end(walk, id, table, slots * 16), 2, 1);
        return PY.set_bytes;
    }
    case FORM_DEQUE:
        scan_deque(walk, id, object);
        return PY.deque_left_index;
    case FORM_WEAK:
        follow(walk, id, word_at(walk, object + PY.weak_callback), true);
        return PY.weak_bytes;
    case FORM_BUFFER:
        claim(walk, id, word_at(walk, object + type->buffer_offset));
        return type->buffer_offset;
    case FORM_NDARRAY:
        scan_ndarray(walk, id, object);
        return PY.ndarray_data + 8;
    default:
        return PY.object_size;
    }
}

/* Follows an instance's `__dict__`, or the values that stand in for it. */
static void scan_attributes(struct walk *walk, uint32_t id, uint64_t object,
                            const struct type *type) {
    uint64_t dict = type->dict_offset ? word_at(walk, object + type->dict_offset) : 0;
    uint64_t values = type->values_offset ? word_at(walk, object + type->values_offset) : 0;
    if (type->dict_offset == (int64_t)PY.managed_dict_offset && dict & 1)
        values = dict + 1, dict = 0; /* 3.12 keeps either in one word */
    if (type->inline_offset && word_at(walk, object + type->inline_offset) >> 24 & 0xff)
        values = object + type->inline_offset;
    if (values)
        scan_values(walk, id, values, type->shared_keys);
    if (dict)
        follow_at_once(walk, id, dict);
}

static void expand_object(struct walk *walk, struct block block) {
    uint64_t object = object_in(walk, block), words[HEAD_WORDS + 2];
    fetch(walk, object, words, PY.object_size + 8);
    uint64_t type_address = words[PY.object_type / 8], items = words[PY.object_size / 8];
    const struct type *known = references_in(walk, words) > 0 ? type_at(walk, type_address) : NULL;
    if (!known)
        note_changed(walk, block.id);
    if (!known || known->form == FORM_LEAF)
        return;
    const struct type type = *known; /* the table may move */
    uint64_t bytes = type.basic_bytes + type.item_bytes * MIN(items, 1ULL << 32);
    if (type.form == FORM_CLASS && !(word_at(walk, object + PY.type_flags) & PY.is_heap_type))
        bytes = PY.static_type_bytes;
    if (type.is_open_ended && block.id < walk->first_late)
        bytes = block.end - object;
    scan_attributes(walk, block.id, object, &type);
    follow(walk, block.id, type_address, true);
    uint64_t start = object + scan_container(walk, block.id, object, &type);
    uint64_t end = object + MIN(bytes, block.end - object);
    /* Skip two fields: the list of weak references keeps nothing alive, and the dict was
     * followed above. */
    uint64_t holes[] = {MIN(type.weak_offset, type.dict_offset) + object,
                        MAX(type.weak_offset, type.dict_offset) + object};
    for (int index = 0; index < 2; index++)
        if (holes[index] >= start && holes[index] < end) {
            scan_words(walk, block.id, start, holes[index]);
            start = holes[index] + 8;
        }
    scan_words(walk, block.id, start, end);
}

void expand(struct walk *walk, uint32_t id) {
    if (walk->states.items[id] & (LEAF | NO_POINTERS) ||
        (walk->phase == SPREADING && is_deferred(walk, id)))
        return;
    struct block block = block_by_id(walk, id);
    if (kind_of(walk, id) >= OBJECT) {
        expand_object(walk, block);
        return;
    }
    if (block.end - block.start >= LARGE_BYTES && block.start % LEAST_PAGE_BYTES == GRAIN &&
        !live_block_end(walk, block.start))
        note_changed(walk, id); /* its mapping has moved since its owner was read */
    uint64_t before = walk->pointers_met;
    scan_words(walk, id, block.start, block.end);
    /* Each page read takes the job's mmap lock, so large plain data is read only once. */
    if (walk->pointers_met == before && block.end - block.start >= LARGE_BYTES)
        walk->states.items[id] |= NO_POINTERS;
}

EXPORT const char python_field_names[] = PYTHON_FIELDS(AS_NAME);

/* Sets CPython's layout, before the census. `describe` fills in each type that is met. */
EXPORT int64_t walk_set_python(struct walk *walk, const struct python *python,
                               int64_t (*describe)(struct type *)) {
    walk->python = *python;
    walk->describe = describe;
    return 0;
}

/* Has the census list each C++ object that begins with this vtable pointer. */
EXPORT int64_t walk_list_instances(struct walk *walk, uint64_t vtable) {
    GUARD(walk);
    PUSH(walk, walk->vtables, vtable);
    return 0;
}

/* Points `types` at the table of types, and returns its length. */
EXPORT int64_t walk_types(const struct walk *walk, const struct type **types) {
    *types = walk->types.items;
    return walk->types.count;
}

/* Points `objects` at one of the census's lists, and returns its length. */
EXPORT int64_t walk_listed(const struct walk *walk, uint64_t list, const uint64_t **objects) {
    *objects = walk->lists[list].items;
    return walk->lists[list].count;
}
