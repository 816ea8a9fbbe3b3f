/* What the tracer needs to know of the process's libc, once it has a table. */
#include "hooks/next.h"

#include <elf.h>
#include <time.h>

static uintptr_t allocator_start, allocator_end;
static int (*read_clock)(clockid_t, struct timespec *);

/* ctypes, JNA and their like ask dlsym for libc's own function, past any preloaded one. A filter
 * that they install must not go unseen, so libc's entry for it is pointed at the hook. */
static void redirect(const struct module *libc, const char *name, void *real, void *hook) {
    Elf64_Sym *symbol = module_symbol_entry(libc, name);
    if (!symbol || libc->bias + symbol->st_value != (uintptr_t)real)
        return; /* another preload stands between, and would find the hook behind itself */
    uintptr_t page = (uintptr_t)&symbol->st_value & ~((uintptr_t)getpagesize() - 1);
    /* A system may forbid running a page that was written to, so one with code is left alone. */
    if (page >= libc->start || CALL(mprotect, page, 1, PROT_READ | PROT_WRITE))
        return;
    STORE(symbol->st_value, (uintptr_t)hook - libc->bias);
    CALL(mprotect, page, 1, PROT_READ);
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
    redirect(module, "prctl", next.prctl, prctl);
    redirect(module, "syscall", next.syscall, syscall);
    redirect(module, "mlockall", next.mlockall, mlockall);
}

bool malloc_holds(uintptr_t pc) {
    return pc >= allocator_start && pc < allocator_end;
}

uint64_t monotonic_ns(void) {
    struct timespec now = {0};
    if (read_clock && self.call_depth)
        read_clock(CLOCK_MONOTONIC, &now);
    else
        CALL(clock_gettime, CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}
