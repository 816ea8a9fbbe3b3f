/* Filters that no hook sees: one that came through exec, and one that the program will install
 * by an instruction of its own. Until this has run, only calls that the loader made are safe. */
#include "tracer.h"

#include <elf.h>
#include <linux/prctl.h>
#include <string.h>
#include <sys/auxv.h>

enum {
    /* Searching more code than this would cost a short command over 1%, and page it all in. */
    MAX_SEARCHED_BYTES = 128 << 10,
    NEAR_BYTES = 96,
};

/* The filters that memwhy itself runs under, such as a container's, are not the job's own. It
 * names a file after them: see src/memwhy/probes/tracer/seccomp.py. */
static bool is_as_for_memwhy(uint64_t mode, uint64_t count) {
    char path[MAX_PATH_BYTES];
    char *end = append_number(stpcpy(stpcpy(path, table_folder), "/seccomp-"), mode);
    append_number(stpcpy(end, "-"), count);
    int fd = (int)BARE(openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
    if (fd >= 0)
        BARE(close, fd);
    return fd >= 0;
}

bool seccomp_was_inherited(void) {
    struct field fields[] = {{.key = "\nSeccomp:"}, {.key = "\nSeccomp_filters:"}};
    /* Without /proc it cannot be ruled out, and no stack could be named anyway. */
    return !status_read(fields, 2) ||
           (fields[0].value && !is_as_for_memwhy(fields[0].value, fields[1].value));
}

struct code {
    const uint8_t *start, *end;
};

static uint32_t word_at(const uint8_t *at) {
    uint32_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

#ifdef __x86_64__
#include <emmintrin.h>

enum { STEP_BYTES = 1, WIDTH_BYTES = 5 };

/* mov $value, %register */
static bool loads(const uint8_t *at, uint32_t value) {
    return (*at & 0xf8) == 0xb8 && word_at(at + 1) == value;
}

static bool enters_kernel(const uint8_t *at) {
    return at[0] == 0x0f && at[1] == 0x05;
}

static const uint8_t *callee_of(const uint8_t *at) {
    return *at == 0xe8 ? at + WIDTH_BYTES + (int32_t)word_at(at + 1) : NULL;
}

static __m128i equal_bytes(const uint8_t *at, int value) {
    return _mm_cmpeq_epi8(_mm_loadu_si128((const __m128i *)at), _mm_set1_epi8((char)value));
}

/* Whether any of the 16 places from `at` may load the number of either call. */
static bool is_worth_a_look(const uint8_t *at) {
    __m128i seccomp = equal_bytes(at + 1, SYS_seccomp) & equal_bytes(at + 2, SYS_seccomp >> 8);
    __m128i prctl = equal_bytes(at + 1, SYS_prctl) & equal_bytes(at + 2, 0);
    return _mm_movemask_epi8(seccomp | prctl);
}
#else
enum { STEP_BYTES = 4, WIDTH_BYTES = 4 };

/* movz register, #value */
static bool loads(const uint8_t *at, uint32_t value) {
    return (word_at(at) & 0x7fffffe0) == (0x52800000 | value << 5);
}

static bool enters_kernel(const uint8_t *at) {
    return word_at(at) == 0xd4000001;
}

static const uint8_t *callee_of(const uint8_t *at) {
    return word_at(at) >> 26 == 0x25 ? at + ((int32_t)(word_at(at) << 6) >> 4) : NULL;
}

static bool is_worth_a_look(const uint8_t *at) {
    return at;
}
#endif

static struct code around(struct code code, const uint8_t *at, long before_bytes) {
    return (struct code){at - code.start > before_bytes ? at - before_bytes : code.start,
                         code.end - at > NEAR_BYTES ? at + NEAR_BYTES : code.end};
}

#define EACH_PLACE(at, code)                                                                       \
    for (const uint8_t *at = (code).start; at + WIDTH_BYTES <= (code).end; at += STEP_BYTES)

/* At once, or in a small function that it calls. */
static bool soon_enters_kernel(struct code code, const uint8_t *from, bool follows_calls) {
    struct code near = around(code, from, 0);
    EACH_PLACE(at, near) {
        const uint8_t *callee = follows_calls ? callee_of(at) : NULL;
        if (enters_kernel(at) ||
            (callee >= code.start && callee < code.end && soon_enters_kernel(code, callee, false)))
            return true;
    }
    return false;
}

static bool names_the_call(struct code code, const uint8_t *place) {
    if (!loads(place, SYS_prctl))
        return loads(place, SYS_seccomp);
    struct code near = around(code, place, NEAR_BYTES);
    EACH_PLACE(at, near) {
        if (loads(at, PR_SET_SECCOMP))
            return true;
    }
    return false;
}

static bool installs_filter(struct code code) {
    enum { BLOCK_BYTES = 16 };
    for (const uint8_t *block = code.start; block + BLOCK_BYTES + WIDTH_BYTES <= code.end;
         block += BLOCK_BYTES) {
        if (!is_worth_a_look(block))
            continue;
        for (const uint8_t *at = block; at < block + BLOCK_BYTES; at += STEP_BYTES)
            if (names_the_call(code, at) && soon_enters_kernel(code, at, true))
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
    for (const Elf64_Phdr *each = headers; each < headers + count; each++) {
        const uint8_t *start = (void *)(bias + each->p_vaddr);
        if (each->p_type == PT_LOAD && each->p_flags == (PF_R | PF_X) &&
            each->p_filesz <= MAX_SEARCHED_BYTES &&
            installs_filter((struct code){start, start + each->p_filesz}))
            return true;
    }
    return false;
}
