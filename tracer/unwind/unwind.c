/* Walks the native stack. The DWARF rule for each return address is worked out once (see cfi.c) and
 * cached in the table, so a frame costs a few nanoseconds and takes no lock.
 *
 * libgcc parses the DWARF again for every frame, and before glibc 2.35 takes the loader's lock to
 * do so. libunwind keeps descriptors open and can deadlock after fork. */
#include "tracer.h"
#include "unwind/cfi.h"

enum {
    /* An address further than this above the known stack is taken to be corrupt. */
    MAX_FRAME_BYTES = 16 << 20,
    /* A stack pointer this near below the known stack is probably on the same stack. */
    NEARBY_BYTES = 256 << 10,
};

static const uintptr_t PAGE_MASK = ~(uintptr_t)(PAGE_BYTES - 1);

/* Return `pc` without aarch64's pointer authentication bits. */
static uintptr_t strip_signature(uintptr_t pc) {
#ifdef __aarch64__
    pc &= (1ULL << 48) - 1;
#endif
    return pc;
}

NOINLINE void unwind_begin(struct unwind_cursor *cursor) {
    const uintptr_t *frame = __builtin_frame_address(0);
    *cursor = (struct unwind_cursor){strip_signature(frame[1]), (uintptr_t)__builtin_dwarf_cfa(),
                                     frame[0], 0};
    /* Since the last walk, the job has evicted the rules from the CPU's cache. Each step would miss
     * in turn, but most rules will be the same as then, and can be prefetched together. */
    for (int i = 0; i < RECENT_RULES; i++)
        __builtin_prefetch(&table->state.rules[self.recent_rules[i]]);
    uintptr_t page = cursor->sp & PAGE_MASK;
    if (page < self.stack_low && self.stack_low - page <= NEARBY_BYTES)
        while (self.stack_low > page && is_readable_address(self.stack_low - PAGE_BYTES))
            self.stack_low -= PAGE_BYTES;
    /* Coroutines and signal handlers run on stacks of their own. */
    if (page < self.stack_low || page >= self.stack_high) {
        self.stack_low = page;
        self.stack_high = page + PAGE_BYTES;
    }
}

/* Probe pages upward until the stack's known range includes `address`. Returns whether it does. */
static NOINLINE bool extend_readable_stack(uintptr_t address) {
    if (address < self.stack_low || address - self.stack_high > MAX_FRAME_BYTES)
        return false;
    while (self.stack_high <= address && is_readable_address(self.stack_high))
        self.stack_high += PAGE_BYTES;
    return self.stack_high > address;
}

/* Read the stack's word at `address` into `*word`. Returns false if it is not on the readable
 * stack, so wrong unwind tables give a wrong stack, but never a fault. */
static __attribute__((no_sanitize("address"))) bool read_word(uintptr_t address, uintptr_t *word) {
    address &= ~(uintptr_t)7;
    if (unlikely(address < self.stack_low || address >= self.stack_high) &&
        !extend_readable_stack(address))
        return false;
    *word = *(const uintptr_t *)address;
    return true;
}

/* Return the rule for the return address `pc`, and put it first in the two-way `cache_set`. The
 * rule is CFA_END if there is none, or if the table's lock cannot be taken. */
static NOINLINE union unwind_rule compute_and_cache_rule(uintptr_t pc,
                                                         struct cached_rule *cache_set) {
    union unwind_rule rule = {.base = CFA_END};
    if (!table_lock())
        return rule;
    const struct module *module = module_find(pc - 1);
    if (module && module->eh_frame_hdr)
        rule = cfi_rule(module->eh_frame_hdr, pc - 1);
    STORE(cache_set[1].rule, cache_set[0].rule);
    STORE(cache_set[1].check, cache_set[0].check);
    STORE(cache_set[0].rule, rule.bits);
    STORE(cache_set[0].check, pc ^ rule.bits);
    table_unlock();
    return rule;
}

/* Return the rule for the return address `pc`. `step` is the frame's depth, under which the cache
 * slot is remembered for the next walk's prefetch. */
static union unwind_rule find_rule(uintptr_t pc, unsigned step) {
    uint16_t slot = (pc ^ pc >> 11) % (RULE_SLOTS / 2) * 2;
    struct cached_rule *cache_set = &table->state.rules[slot];
    self.recent_rules[step % RECENT_RULES] = slot;
    for (int way = 0; way < 2; way++) {
        uint64_t bits = LOAD(cache_set[way].rule);
        if ((LOAD(cache_set[way].check) ^ bits) == pc)
            return (union unwind_rule){.bits = bits};
    }
    return compute_and_cache_rule(pc, cache_set);
}

bool unwind_step(struct unwind_cursor *cursor) {
    union unwind_rule rule = find_rule(cursor->pc, cursor->steps++);
    if (unlikely(rule.base < CFA_SP))
        return false;
    uintptr_t cfa = (rule.base == CFA_SP ? cursor->sp : cursor->fp) + (uintptr_t)rule.cfa_offset;
    if (unlikely(rule.base == CFA_SAVED) &&
        !(read_word(cfa, &cfa) && read_word(cursor->fp, &cursor->fp)))
        return false;
    if (cfa <= cursor->sp || !read_word(cfa + (uintptr_t)(8 * rule.ra_slot), &cursor->pc))
        return false;
    if (rule.fp_slot && !read_word(cfa + (uintptr_t)(8 * rule.fp_slot), &cursor->fp))
        return false;
    cursor->sp = cfa;
    cursor->pc = strip_signature(cursor->pc);
    return cursor->pc >= PAGE_BYTES;
}
