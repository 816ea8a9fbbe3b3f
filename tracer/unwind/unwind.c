/* Walks the native stack with cached rules: a few nanoseconds a frame, and no lock.
 *
 * libgcc parses the DWARF again for every frame, and before glibc 2.35 takes the loader's lock
 * to do so. libunwind keeps descriptors open and can deadlock after fork. */
#include "tracer.h"
#include "unwind/cfi.h"

enum { MAX_FRAME_BYTES = 16 << 20, NEARBY_BYTES = 256 << 10 };

static const uintptr_t PAGE_MASK = ~(uintptr_t)(PAGE_BYTES - 1);

static uintptr_t strip_signature(uintptr_t pc) {
#ifdef __aarch64__
    pc &= (1ULL << 48) - 1;
#endif
    return pc;
}

NOINLINE void unwind_begin(struct cursor *cursor) {
    const uintptr_t *frame = __builtin_frame_address(0);
    *cursor =
        (struct cursor){strip_signature(frame[1]), (uintptr_t)__builtin_dwarf_cfa(), frame[0], 0};
    /* Since the last walk the job has pushed the rules out of the cache. Each step would wait for
     * one in turn, but most will be the same as then, and can be fetched together. */
    for (int i = 0; i < RECENT_RULES; i++)
        __builtin_prefetch(&table->state.rules[self.recent_rules[i]]);
    uintptr_t page = cursor->sp & PAGE_MASK;
    if (page < self.stack_low && self.stack_low - page <= NEARBY_BYTES)
        while (self.stack_low > page && readable(self.stack_low - PAGE_BYTES))
            self.stack_low -= PAGE_BYTES;
    /* Coroutines and signal handlers run on stacks of their own. */
    if (page < self.stack_low || page >= self.stack_high) {
        self.stack_low = page;
        self.stack_high = page + PAGE_BYTES;
    }
}

static NOINLINE bool extend_stack(uintptr_t address) {
    if (address < self.stack_low || address - self.stack_high > MAX_FRAME_BYTES)
        return false;
    while (self.stack_high <= address && readable(self.stack_high))
        self.stack_high += PAGE_BYTES;
    return self.stack_high > address;
}

/* Wrong unwind tables give a wrong stack, but never a fault. */
static __attribute__((no_sanitize("address"))) bool read_word(uintptr_t address, uintptr_t *word) {
    address &= ~(uintptr_t)7;
    if (unlikely(address < self.stack_low || address >= self.stack_high) && !extend_stack(address))
        return false;
    *word = *(const uintptr_t *)address;
    return true;
}

static NOINLINE union rule learn_rule(uintptr_t pc, struct cached_rule *pair) {
    union rule rule = {.base = CFA_END};
    if (!table_lock())
        return rule;
    const struct module *module = module_find(pc - 1);
    if (module && module->eh_frame_hdr)
        rule = cfi_rule(module->eh_frame_hdr, pc - 1);
    STORE(pair[1].rule, pair[0].rule);
    STORE(pair[1].check, pair[0].check);
    STORE(pair[0].rule, rule.bits);
    STORE(pair[0].check, pc ^ rule.bits);
    table_unlock();
    return rule;
}

static union rule rule_for(uintptr_t pc, unsigned step) {
    uint16_t slot = (pc ^ pc >> 11) % (RULE_SLOTS / 2) * 2;
    struct cached_rule *pair = &table->state.rules[slot];
    self.recent_rules[step % RECENT_RULES] = slot;
    for (int way = 0; way < 2; way++) {
        uint64_t bits = LOAD(pair[way].rule);
        if ((LOAD(pair[way].check) ^ bits) == pc)
            return (union rule){.bits = bits};
    }
    return learn_rule(pc, pair);
}

bool unwind_step(struct cursor *cursor) {
    union rule rule = rule_for(cursor->pc, cursor->steps++);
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
