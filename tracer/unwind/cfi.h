/* How to get from a frame to its caller's, as .eh_frame describes it. */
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

union rule {
    struct {
        int32_t cfa_offset : 28;
        uint32_t base : 4;
        int16_t fp_slot; /* in words from the CFA; 0 if the frame pointer is not saved */
        int16_t ra_slot;
    };
    uint64_t bits;
};

__attribute__((visibility("hidden"))) union rule cfi_rule(uintptr_t eh_frame_hdr, uintptr_t pc);

#endif
