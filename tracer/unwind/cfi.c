/* Reduces the DWARF call frame information for one address to a rule of eight bytes.
 *
 * At a call, compiled code needs only the stack pointer, the frame pointer and the return
 * address to be unwound. Anything else ends the stack early; it is never guessed at. */
#include "unwind/cfi.h"

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

#ifdef __x86_64__
enum { REGISTER_FP = 6, REGISTER_SP = 7, REGISTER_RA = 16 };
#elif defined(__aarch64__)
enum { REGISTER_FP = 29, REGISTER_SP = 31, REGISTER_RA = 30 };
#else
#error "memwhy's tracer runs on x86-64 and aarch64"
#endif

enum { SORTED_TABLE = 0x3b, OP_BREG0 = 0x70, OP_DEREF = 0x06, SAVED_ROWS = 4 };

typedef const uint8_t *bytes;

struct row {
    int32_t cfa_offset, fp_offset, ra_offset;
    enum cfa_base base;
};

struct program {
    uintptr_t location, target;
    uint64_t code_unit;
    int64_t data_unit;
    struct row row, initial, saved[SAVED_ROWS];
    unsigned saved_count;
};

static uint64_t read_fixed(bytes *at, size_t size) {
    uint64_t value = 0;
    memcpy(&value, *at, size);
    *at += size;
    return value;
}

static int64_t read_leb(bytes *at, bool is_signed) {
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

/* Only lengths are used, so a pointer's base and sign do not matter. */
static uint64_t read_encoded(bytes *at, uint8_t encoding) {
    static const uint8_t sizes[8] = {8, 0, 2, 4, 8};
    size_t size = sizes[encoding & 7];
    return size ? read_fixed(at, size) : (uint64_t)read_leb(at, encoding & 8);
}

static enum cfa_base base_of(int64_t reg) {
    return reg == REGISTER_SP ? CFA_SP : reg == REGISTER_FP ? CFA_FP : CFA_END;
}

static void save_register(struct row *row, int64_t reg, int64_t offset) {
    if (reg == REGISTER_FP)
        row->fp_offset = (int32_t)offset;
    else if (reg == REGISTER_RA)
        row->ra_offset = (int32_t)offset;
}

static void restore_register(struct program *p, int64_t reg) {
    save_register(&p->row, reg, reg == REGISTER_FP ? p->initial.fp_offset : p->initial.ra_offset);
}

static void define_cfa_by_expression(struct row *row, bytes *at) {
    int64_t length = read_leb(at, false);
    bytes expression = *at;
    *at += length;
    row->base = CFA_END;
    if (*expression++ != OP_BREG0 + REGISTER_FP)
        return;
    row->cfa_offset = (int32_t)read_leb(&expression, true);
    if (expression + 1 == *at && *expression == OP_DEREF)
        row->base = CFA_SAVED;
}

static bool run_extended(struct program *p, uint8_t op, bytes *at) {
    struct row *row = &p->row;
    int64_t reg;
    switch (op) {
    case 0x00: /* nop */
    case 0x2d: /* AARCH64_negate_ra_state: return addresses are always stripped */
        return true;
    case 0x02: /* advance_loc1, 2 and 4 */
    case 0x03:
    case 0x04:
        p->location += read_fixed(at, 1U << (op - 2)) * p->code_unit;
        return true;
    case 0x05: /* offset_extended, and its signed form */
    case 0x11:
        reg = read_leb(at, false);
        save_register(row, reg, read_leb(at, op == 0x11) * p->data_unit);
        return true;
    case 0x06: /* restore_extended */
        restore_register(p, read_leb(at, false));
        return true;
    case 0x07: /* undefined, same_value, register */
    case 0x08:
    case 0x09:
        save_register(row, read_leb(at, false), 0);
        if (op == 0x09)
            read_leb(at, false);
        return true;
    case 0x0a: /* remember_state */
        if (p->saved_count == SAVED_ROWS)
            return false;
        p->saved[p->saved_count++] = *row;
        return true;
    case 0x0b: /* restore_state */
        if (!p->saved_count)
            return false;
        *row = p->saved[--p->saved_count];
        return true;
    case 0x0c: /* def_cfa, def_cfa_register */
    case 0x0d:
        row->base = base_of(read_leb(at, false));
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

static bool run(struct program *p, bytes at, bytes end) {
    while (at < end && p->location <= p->target) {
        uint8_t op = *at++, operand = op & 0x3f;
        if (op >> 6 == 1)
            p->location += operand * p->code_unit;
        else if (op >> 6 == 2)
            save_register(&p->row, operand, read_leb(&at, false) * p->data_unit);
        else if (op >> 6 == 3)
            restore_register(p, operand);
        else if (!run_extended(p, op, &at))
            return false;
    }
    return true;
}

static bytes find_description(bytes header, uintptr_t pc, uintptr_t *start) {
    if (header[0] != 1 || header[3] != SORTED_TABLE)
        return NULL;
    bytes at = header + 4;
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

static bytes entry_end(bytes *at) {
    uint64_t length = read_fixed(at, 4);
    return *at + length;
}

union rule cfi_rule(uintptr_t eh_frame_hdr, uintptr_t pc) {
    const union rule unknown = {.base = CFA_END};
    struct program p = {.target = pc};
    bytes fde = find_description((bytes)eh_frame_hdr, pc, &p.location);
    if (!fde)
        return unknown;
    bytes fde_end = entry_end(&fde), cie = fde;
    cie -= read_fixed(&fde, 4);
    bytes cie_end = entry_end(&cie);
    const char *augmentation = (const char *)cie + 5;
    cie = (bytes)augmentation + strlen(augmentation) + 1;
    p.code_unit = (uint64_t)read_leb(&cie, false);
    p.data_unit = read_leb(&cie, true);
    read_leb(&cie, false);
    uint8_t encoding = 0;
    if (*augmentation == 'z') {
        int64_t length = read_leb(&cie, false);
        bytes data = cie;
        cie += length;
        for (const char *c = augmentation + 1; *c; c++) {
            if (*c == 'S')
                return (union rule){.base = CFA_SIGNAL};
            uint8_t given = *c == 'R' || *c == 'P' || *c == 'L' ? *data++ : 0;
            if (*c == 'R')
                encoding = given;
            else if (*c == 'P')
                read_encoded(&data, given);
        }
    }
    read_encoded(&fde, encoding);
    if (pc - p.location >= read_encoded(&fde, encoding))
        return unknown;
    if (*augmentation == 'z') {
        int64_t length = read_leb(&fde, false);
        fde += length;
    }
    if (!run(&p, cie, cie_end))
        return unknown;
    p.initial = p.row;
    if (!run(&p, fde, fde_end) || !p.row.ra_offset)
        return unknown;
    union rule rule = {{p.row.cfa_offset, p.row.base, (int16_t)(p.row.fp_offset / 8),
                        (int16_t)(p.row.ra_offset / 8)}};
    bool fits = rule.cfa_offset == p.row.cfa_offset && rule.fp_slot * 8 == p.row.fp_offset &&
                rule.ra_slot * 8 == p.row.ra_offset;
    return fits ? rule : unknown;
}
