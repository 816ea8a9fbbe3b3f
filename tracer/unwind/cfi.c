/* Reduces the DWARF call frame information (CFI) for one address to a rule of eight bytes.
 *
 * .eh_frame has a frame description entry (FDE) for each function, which refers to a shared common
 * information entry (CIE). Both hold instructions that, run up to an address, say how to find the
 * canonical frame address (CFA) and the saved registers there.
 *
 * At a call, compiled code needs only the stack pointer, the frame pointer and the return address
 * to be unwound. Anything else ends the stack early; it is never guessed at. */
#include "unwind/cfi.h"

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

/* DWARF's numbers for the frame pointer, the stack pointer and the return address. */
#ifdef __x86_64__
enum { REGISTER_FP = 6, REGISTER_SP = 7, REGISTER_RA = 16 };
#elif defined(__aarch64__)
enum { REGISTER_FP = 29, REGISTER_SP = 31, REGISTER_RA = 30 };
#else
#error "memwhy's tracer runs on x86-64 and aarch64"
#endif

enum {
    SORTED_TABLE = 0x3b, /* the index's usual encoding: DW_EH_PE_datarel | DW_EH_PE_sdata4 */
    OP_BREG0 = 0x70,     /* DW_OP_breg0 */
    OP_DEREF = 0x06,     /* DW_OP_deref */
    SAVED_ROWS = 4,      /* the deepest supported nesting of DW_CFA_remember_state */
};

typedef const uint8_t *byte_pointer;

/* How to unwind at one address. The registers' offsets are bytes from the CFA, or 0 if not
 * saved. */
struct cfi_row {
    int32_t cfa_offset, fp_offset, ra_offset;
    enum cfa_base base;
};

/* The state of the interpreter of CFI instructions. */
struct cfi_machine {
    uintptr_t location, target; /* the address that `row` describes, and the one wanted */
    uint64_t code_unit;         /* the CIE's code alignment factor */
    int64_t data_unit;          /* the CIE's data alignment factor */
    struct cfi_row row, initial, saved[SAVED_ROWS]; /* `initial` is the row that the CIE left */
    unsigned saved_count;
};

/* Read a little-endian integer of `size` bytes. Like each reader here, it advances `*at`. */
static uint64_t read_fixed(byte_pointer *at, size_t size) {
    uint64_t value = 0;
    memcpy(&value, *at, size);
    *at += size;
    return value;
}

/* Read a LEB128 integer. */
static int64_t read_leb(byte_pointer *at, bool is_signed) {
    uint64_t value = 0;
    unsigned shift = 0;
    uint8_t byte;
    do {
        byte = *(*at)++;
        value |= (uint64_t)(byte & 0x7f) << (shift & 63);
        shift += 7;
    } while (byte & 0x80);
    if (is_signed && shift < 64 && byte & 0x40)
        value |= ~0ULL << shift;
    return (int64_t)value;
}

/* Read a value in a DW_EH_PE `encoding`. Only lengths and counts are used, so a pointer's base and
 * sign do not matter. */
static uint64_t read_encoded(byte_pointer *at, uint8_t encoding) {
    static const uint8_t sizes[8] = {8, 0, 2, 4, 8};
    size_t size = sizes[encoding & 7];
    return size ? read_fixed(at, size) : (uint64_t)read_leb(at, encoding & 8);
}

static enum cfa_base cfa_base_for_register(int64_t reg) {
    return reg == REGISTER_SP ? CFA_SP : reg == REGISTER_FP ? CFA_FP : CFA_END;
}

/* Note that `reg` is saved `offset` bytes from the CFA, if it is one that unwinding needs. */
static void save_register(struct cfi_row *row, int64_t reg, int64_t offset) {
    if (reg == REGISTER_FP)
        row->fp_offset = (int32_t)offset;
    else if (reg == REGISTER_RA)
        row->ra_offset = (int32_t)offset;
}

static void restore_register(struct cfi_machine *machine, int64_t reg) {
    save_register(&machine->row, reg,
                  reg == REGISTER_FP ? machine->initial.fp_offset : machine->initial.ra_offset);
}

/* Run DW_CFA_def_cfa_expression. The only form supported is "load from the frame pointer plus an
 * offset", which a function that realigns its stack uses. */
static void define_cfa_by_expression(struct cfi_row *row, byte_pointer *at) {
    int64_t length = read_leb(at, false);
    byte_pointer expression = *at;
    *at += length;
    row->base = CFA_END;
    if (*expression++ != OP_BREG0 + REGISTER_FP)
        return;
    row->cfa_offset = (int32_t)read_leb(&expression, true);
    if (expression + 1 == *at && *expression == OP_DEREF)
        row->base = CFA_SAVED;
}

/* Run `op`, a DW_CFA instruction whose operands follow at `*at`. Returns false if it is not
 * supported. */
static bool run_extended_instruction(struct cfi_machine *machine, uint8_t op, byte_pointer *at) {
    struct cfi_row *row = &machine->row;
    int64_t reg;
    switch (op) {
    case 0x00: /* nop */
    case 0x2d: /* AARCH64_negate_ra_state: return addresses are always stripped */
        return true;
    case 0x02: /* advance_loc1, 2 and 4 */
    case 0x03:
    case 0x04:
        machine->location += read_fixed(at, 1U << (op - 2)) * machine->code_unit;
        return true;
    case 0x05: /* offset_extended, and its signed form */
    case 0x11:
        reg = read_leb(at, false);
        save_register(row, reg, read_leb(at, op == 0x11) * machine->data_unit);
        return true;
    case 0x06: /* restore_extended */
        restore_register(machine, read_leb(at, false));
        return true;
    case 0x07: /* undefined, same_value, register */
    case 0x08:
    case 0x09:
        save_register(row, read_leb(at, false), 0);
        if (op == 0x09)
            read_leb(at, false);
        return true;
    case 0x0a: /* remember_state */
        if (machine->saved_count == SAVED_ROWS)
            return false;
        machine->saved[machine->saved_count++] = *row;
        return true;
    case 0x0b: /* restore_state */
        if (!machine->saved_count)
            return false;
        *row = machine->saved[--machine->saved_count];
        return true;
    case 0x0c: /* def_cfa, def_cfa_register */
    case 0x0d:
        row->base = cfa_base_for_register(read_leb(at, false));
        if (op == 0x0c)
            row->cfa_offset = (int32_t)read_leb(at, false);
        return true;
    case 0x0e: /* def_cfa_offset */
        row->cfa_offset = (int32_t)read_leb(at, false);
        return true;
    case 0x0f: /* def_cfa_expression */
        define_cfa_by_expression(row, at);
        return true;
    case 0x10: /* expression, val_expression */
    case 0x16: {
        save_register(row, read_leb(at, false), 0);
        int64_t length = read_leb(at, false);
        *at += length;
        return true;
    }
    case 0x2e: /* GNU_args_size */
        read_leb(at, false);
        return true;
    default:
        return false;
    }
}

/* Run the instructions from `at` to `end`, or until the target address is passed. Returns false at
 * one that is not supported. */
static bool run_instructions(struct cfi_machine *machine, byte_pointer at, byte_pointer end) {
    while (at < end && machine->location <= machine->target) {
        uint8_t op = *at++, operand = op & 0x3f;
        if (op >> 6 == 1) /* advance_loc */
            machine->location += operand * machine->code_unit;
        else if (op >> 6 == 2) /* offset */
            save_register(&machine->row, operand, read_leb(&at, false) * machine->data_unit);
        else if (op >> 6 == 3) /* restore */
            restore_register(machine, operand);
        else if (!run_extended_instruction(machine, op, &at))
            return false;
    }
    return true;
}

/* Search the .eh_frame_hdr at `header` for the last function that starts at or before `pc`. Returns
 * its FDE and sets `*start` to its address, or returns NULL. The function may end before `pc`. */
static byte_pointer find_fde(byte_pointer header, uintptr_t pc, uintptr_t *start) {
    if (header[0] != 1 || header[3] != SORTED_TABLE)
        return NULL;
    byte_pointer at = header + 4;
    read_encoded(&at, header[1]);
    size_t low = 0, high = read_encoded(&at, header[2]);
    const int32_t (*entries)[2] = (const void *)at;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if ((uintptr_t)(header + entries[middle][0]) <= pc)
            low = middle + 1;
        else
            high = middle;
    }
    if (!low)
        return NULL;
    *start = (uintptr_t)(header + entries[low - 1][0]);
    return header + entries[low - 1][1];
}

/* Read the length that starts a CIE or an FDE, and return the end of that entry. */
static byte_pointer read_entry_end(byte_pointer *at) {
    uint64_t length = read_fixed(at, 4);
    return *at + length;
}

union unwind_rule cfi_rule(uintptr_t eh_frame_hdr, uintptr_t pc) {
    const union unwind_rule unknown = {.base = CFA_END};
    struct cfi_machine machine = {.target = pc};
    byte_pointer fde = find_fde((byte_pointer)eh_frame_hdr, pc, &machine.location);
    if (!fde)
        return unknown;
    byte_pointer fde_end = read_entry_end(&fde), cie = fde;
    cie -= read_fixed(&fde, 4);
    byte_pointer cie_end = read_entry_end(&cie);
    const char *augmentation = (const char *)cie + 5; /* past the CIE's id and version */
    cie = (byte_pointer)augmentation + strlen(augmentation) + 1;
    machine.code_unit = (uint64_t)read_leb(&cie, false);
    machine.data_unit = read_leb(&cie, true);
    read_leb(&cie, false); /* the return address's register */
    /* In the augmentation, z means that data follows, and S marks a signal frame. R gives the
     * encoding of the FDE's addresses, P a personality routine, and L the encoding of the LSDA. */
    uint8_t encoding = 0;
    if (*augmentation == 'z') {
        int64_t length = read_leb(&cie, false);
        byte_pointer data = cie;
        cie += length;
        for (const char *c = augmentation + 1; *c; c++) {
            if (*c == 'S')
                return (union unwind_rule){.base = CFA_SIGNAL};
            uint8_t pointer_encoding = *c == 'R' || *c == 'P' || *c == 'L' ? *data++ : 0;
            if (*c == 'R')
                encoding = pointer_encoding;
            else if (*c == 'P')
                read_encoded(&data, pointer_encoding);
        }
    }
    read_encoded(&fde, encoding); /* the function's start; its length follows */
    if (pc - machine.location >= read_encoded(&fde, encoding))
        return unknown;
    if (*augmentation == 'z') {
        int64_t length = read_leb(&fde, false);
        fde += length;
    }
    if (!run_instructions(&machine, cie, cie_end))
        return unknown;
    machine.initial = machine.row;
    if (!run_instructions(&machine, fde, fde_end) || !machine.row.ra_offset)
        return unknown;
    union unwind_rule rule = {{machine.row.cfa_offset, machine.row.base,
                               (int16_t)(machine.row.fp_offset / 8),
                               (int16_t)(machine.row.ra_offset / 8)}};
    bool fits = rule.cfa_offset == machine.row.cfa_offset &&
                rule.fp_slot * 8 == machine.row.fp_offset &&
                rule.ra_slot * 8 == machine.row.ra_offset;
    return fits ? rule : unknown;
}
