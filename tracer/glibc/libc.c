/* Inspects the process's libc once the tracer has a table: whether another library replaces its
 * malloc, and where its own clock_gettime is. It also patches libc's symbol table, so that dlsym
 * cannot bypass the hooks on prctl, syscall and mlockall. */
#include "hooks/next.h"

#include <elf.h>
#include <time.h>

static uintptr_t allocator_start, allocator_end; /* the code of a replacement malloc, if any */
static int (*read_clock)(clockid_t, struct timespec *);

/* Point the symbol `name` of `libc` at `hook`, provided that it now points at `real`.
 *
 * ctypes, JNA and their like ask dlsym for libc's own function, past any preloaded one. A seccomp
 * filter that they install that way must not go unseen. */
static void redirect_symbol(const struct module *libc, const char *name, void *real, void *hook) {
    Elf64_Sym *symbol = module_symbol_entry(libc, name);
    if (!symbol || libc->bias + symbol->st_value != (uintptr_t)real)
        return; /* another preload wraps it, and would loop back to the hook */
    uintptr_t page = (uintptr_t)&symbol->st_value & ~((uintptr_t)getpagesize() - 1);
    /* A system may forbid running a page that was written to, so one with code is left alone. */
    if (page >= libc->start || SYSCALL(mprotect, page, 1, PROT_READ | PROT_WRITE))
        return;
    STORE(symbol->st_value, (uintptr_t)hook - libc->bias);
    SYSCALL(mprotect, page, 1, PROT_READ);
}

void libc_examine(void) {
    const struct module *module = module_find((uintptr_t)NEXT(free));
    if (module && !module_symbol(module, "gnu_get_libc_version")) {
        allocator_start = module->start;
        allocator_end = module->end;
        table->header.foreign_malloc = 1;
        module = module_find((uintptr_t)__register_atfork);
    }
    if (!module)
        return;
    PUBLISH(read_clock, module_symbol(module, "clock_gettime")); /* a preload may fake the time */
    redirect_symbol(module, "prctl", next.prctl, prctl);
    redirect_symbol(module, "syscall", next.syscall, syscall);
    redirect_symbol(module, "mlockall", next.mlockall, mlockall);
}

bool is_foreign_malloc_code(uintptr_t pc) {
    return pc >= allocator_start && pc < allocator_end;
}

uint64_t monotonic_ns(void) {
    struct timespec now = {0};
    if (read_clock && self.syscall_depth)
        read_clock(CLOCK_MONOTONIC, &now);
    else
        SYSCALL(clock_gettime, CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}
