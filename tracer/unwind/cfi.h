/* An unwind rule: how to get from a frame to its caller's, reduced from the DWARF call frame
 * information (CFI) in .eh_frame. */
#ifndef MEMWHY_CFI_H
#define MEMWHY_CFI_H

#include <stdint.h>

/* Where the canonical frame address (CFA), which is the caller's stack pointer, comes from. */
enum cfa_base {
    CFA_END,    /* the outermost frame, or one that cannot be unwound */
    CFA_SIGNAL, /* the kernel's frame beneath a signal handler */
    CFA_SP,
    CFA_FP,
    CFA_SAVED, /* stored next to the frame pointer, by a function that realigns its stack */
};

/* A rule fits in one word, so that it can be cached and read atomically. */
union unwind_rule {
    struct {
        int32_t cfa_offset : 28; /* in bytes from the register that `base` names */
        uint32_t base : 4;       /* an enum cfa_base */
        int16_t fp_slot;         /* in words from the CFA; 0 if the frame pointer is not saved */
        int16_t ra_slot;         /* the return address, in words from the CFA */
    };
    uint64_t bits;
};

/* Return the rule for the instruction at `pc`, given the address of its module's loaded
 * .eh_frame_hdr. The rule's base is CFA_END if there is no CFI for `pc`, or a rule cannot express
 * it. */
__attribute__((visibility("hidden"))) union unwind_rule cfi_rule(uintptr_t eh_frame_hdr,
                                                                 uintptr_t pc);

#endif
