/* Detects, at start-up, the seccomp filters that no hook sees: one inherited through exec, and one
 * that the program will install with a system call instruction of its own. The second is found by
 * scanning the program's machine code.
 *
 * Until these checks have run, only system calls that the loader has made are safe. */
#include "tracer.h"

#include <elf.h>
#include <linux/prctl.h>
#include <string.h>
#include <sys/auxv.h>

enum {
    /* Searching more code than this would cost a short command over 1%, and page it all in. */
    MAX_SEARCHED_BYTES = 128 << 10,
    /* Instructions this close together are taken to belong to one system call. */
    NEAR_BYTES = 96,
};

/* Return whether this seccomp `mode` and `count` of filters are those that memwhy itself runs
 * under. Such filters, a container's for example, are not the job's own. memwhy names a file after
 * them: see src/memwhy/probes/tracer/seccomp.py. */
static bool matches_memwhy_filters(uint64_t mode, uint64_t count) {
    char path[MAX_PATH_BYTES];
    char *end = append_number(stpcpy(stpcpy(path, table_folder), "/seccomp-"), mode);
    append_number(stpcpy(end, "-"), count);
    int fd = (int)RAW_SYSCALL(openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
    if (fd >= 0)
        RAW_SYSCALL(close, fd);
    return fd >= 0;
}

bool seccomp_was_inherited(void) {
    struct status_field fields[] = {{.key = "\nSeccomp:"}, {.key = "\nSeccomp_filters:"}};
    /* Without /proc a filter cannot be ruled out, and no stack could be named anyway. */
    return !status_read(fields, 2) ||
           (fields[0].value && !matches_memwhy_filters(fields[0].value, fields[1].value));
}

struct code_range {
    const uint8_t *start, *end;
};

static uint32_t read_u32(const uint8_t *at) {
    uint32_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

#ifdef __x86_64__
#include <emmintrin.h>

/* The alignment of instructions, and the length of the longest one that is matched. */
enum { STEP_BYTES = 1, INSTRUCTION_BYTES = 5 };

/* Return whether the instruction at `at` is `mov $value, %register`. */
static bool loads_constant(const uint8_t *at, uint32_t value) {
    return (*at & 0xf8) == 0xb8 && read_u32(at + 1) == value;
}

static bool is_syscall_instruction(const uint8_t *at) {
    return at[0] == 0x0f && at[1] == 0x05;
}

/* Return the target of the direct call at `at`, or NULL if that is another instruction. */
static const uint8_t *call_target(const uint8_t *at) {
    return *at == 0xe8 ? at + INSTRUCTION_BYTES + (int32_t)read_u32(at + 1) : NULL;
}

static __m128i equal_bytes(const uint8_t *at, int value) {
    return _mm_cmpeq_epi8(_mm_loadu_si128((const __m128i *)at), _mm_set1_epi8((char)value));
}

/* Return whether any of the 16 positions from `at` may load SYS_seccomp or SYS_prctl. This is a
 * fast prefilter, with false positives. */
static bool may_load_syscall_number(const uint8_t *at) {
    __m128i seccomp = equal_bytes(at + 1, SYS_seccomp) & equal_bytes(at + 2, SYS_seccomp >> 8);
    __m128i prctl = equal_bytes(at + 1, SYS_prctl) & equal_bytes(at + 2, 0);
    return _mm_movemask_epi8(seccomp | prctl);
}
#else
enum { STEP_BYTES = 4, INSTRUCTION_BYTES = 4 };

/* The same for aarch64, where the instructions are `movz register, #value`, `svc 0` and `bl`. */
static bool loads_constant(const uint8_t *at, uint32_t value) {
    return (read_u32(at) & 0x7fffffe0) == (0x52800000 | value << 5);
}

static bool is_syscall_instruction(const uint8_t *at) {
    return read_u32(at) == 0xd4000001;
}

static const uint8_t *call_target(const uint8_t *at) {
    return read_u32(at) >> 26 == 0x25 ? at + ((int32_t)(read_u32(at) << 6) >> 4) : NULL;
}

static bool may_load_syscall_number(const uint8_t *at) {
    return at; /* always true: aarch64 has no prefilter */
}
#endif

/* Return the part of `code` from `before_bytes` before `at` to NEAR_BYTES after it. */
static struct code_range range_around(struct code_range code, const uint8_t *at,
                                      long before_bytes) {
    return (struct code_range){at - code.start > before_bytes ? at - before_bytes : code.start,
                               code.end - at > NEAR_BYTES ? at + NEAR_BYTES : code.end};
}

#define FOR_EACH_POSITION(at, code)                                                                \
    for (const uint8_t *at = (code).start; at + INSTRUCTION_BYTES <= (code).end; at += STEP_BYTES)

/* Return whether a system call instruction comes within NEAR_BYTES after `from`. With
 * `follows_calls`, one near the start of a function that is called from there counts too. */
static bool syscall_follows(struct code_range code, const uint8_t *from, bool follows_calls) {
    struct code_range near = range_around(code, from, 0);
    FOR_EACH_POSITION(at, near) {
        const uint8_t *callee = follows_calls ? call_target(at) : NULL;
        if (is_syscall_instruction(at) ||
            (callee >= code.start && callee < code.end && syscall_follows(code, callee, false)))
            return true;
    }
    return false;
}

/* Return whether the instruction at `position` loads SYS_seccomp, or loads SYS_prctl with a load of
 * PR_SET_SECCOMP nearby. */
static bool loads_seccomp_number(struct code_range code, const uint8_t *position) {
    if (!loads_constant(position, SYS_prctl))
        return loads_constant(position, SYS_seccomp);
    struct code_range near = range_around(code, position, NEAR_BYTES);
    FOR_EACH_POSITION(at, near) {
        if (loads_constant(at, PR_SET_SECCOMP))
            return true;
    }
    return false;
}

/* Return whether `code` appears to make a system call that installs a filter. */
static bool installs_filter(struct code_range code) {
    enum { BLOCK_BYTES = 16 };
    for (const uint8_t *block = code.start; block + BLOCK_BYTES + INSTRUCTION_BYTES <= code.end;
         block += BLOCK_BYTES) {
        if (!may_load_syscall_number(block))
            continue;
        for (const uint8_t *at = block; at < block + BLOCK_BYTES; at += STEP_BYTES)
            if (loads_seccomp_number(code, at) && syscall_follows(code, at, true))
                return true;
    }
    return false;
}

bool seccomp_is_in_program(void) {
    const Elf64_Phdr *headers = (void *)getauxval(AT_PHDR);
    size_t count = getauxval(AT_PHNUM);
    if (!count || headers->p_type != PT_PHDR)
        return false;
    uintptr_t bias = (uintptr_t)headers - headers->p_vaddr;
    for (const Elf64_Phdr *header = headers; header < headers + count; header++) {
        const uint8_t *start = (void *)(bias + header->p_vaddr);
        if (header->p_type == PT_LOAD && header->p_flags == (PF_R | PF_X) &&
            header->p_filesz <= MAX_SEARCHED_BYTES &&
            installs_filter((struct code_range){start, start + header->p_filesz}))
            return true;
    }
    return false;
}
