/* The real functions behind the tracer's hooks: the next definition in the loader's search order
 * (RTLD_NEXT), which is libc's or another preloaded library's. A hook calls one as
 * NEXT(name)(...). */
#ifndef MEMWHY_NEXT_H
#define MEMWHY_NEXT_H

#include "tracer.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <malloc.h>
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

/* musl lacks these, and its loader would refuse to start a program for want of one. Under musl
 * the tracer only passes calls on, so none is reached. */
int __register_atfork(void (*prepare)(void), void (*parent)(void), void (*child)(void), void *);
#pragma weak __register_atfork
#pragma weak on_exit
#pragma weak dlvsym
#pragma weak __pthread_register_cancel
#pragma weak __pthread_unregister_cancel

/* glibc 2.34 gave the functions below a new symbol version when it moved them into libc. Asking for
 * their first version lets a tracer that was built on any system load on an old one. */
#ifdef __x86_64__
#define FIRST_VERSION(name, version) __asm__(".symver " #name "," #name "@GLIBC_" version)
#else
#define FIRST_VERSION(name, version) __asm__(".symver " #name "," #name "@GLIBC_2.17")
#endif
FIRST_VERSION(dlsym, "2.2.5");
FIRST_VERSION(dlvsym, "2.2.5");
FIRST_VERSION(dlopen, "2.2.5");
FIRST_VERSION(dladdr, "2.2.5");
FIRST_VERSION(dlerror, "2.2.5");
FIRST_VERSION(dlinfo, "2.3.3");
FIRST_VERSION(__pthread_register_cancel, "2.3.3");
FIRST_VERSION(__pthread_unregister_cancel, "2.3.3");
FIRST_VERSION(__pthread_unwind_next, "2.3.3");

/* Apply X to each function in `next`. All are looked up at start-up, because a later dlsym would
 * clear the message that dlerror holds for the job. */
/* clang-format off */
#define NEXT_FUNCTIONS(X) \
    X(malloc) X(calloc) X(realloc) X(free) X(memalign) X(aligned_alloc) X(posix_memalign) \
    X(valloc) X(mmap) X(munmap) X(mremap) X(dlclose) X(_exit) X(vfork) X(posix_spawn) \
    X(posix_spawnp) X(waitpid) X(wait4) X(waitid) X(open) X(openat) X(fopen) X(ftruncate) \
    X(posix_fallocate) X(pthread_create) X(memfd_create) X(execve) X(execvpe) \
    X(madvise) X(mlockall) X(prctl) X(syscall) X(dl_iterate_phdr) X(unsetenv) X(fexecve) \
    X(system) X(popen)
/* clang-format on */

struct next_functions {
#define MEMBER(name) __typeof__(name) *name;
    NEXT_FUNCTIONS(MEMBER)
#undef MEMBER
    bool resolving, resolved; /* while `resolving`, dlsym itself may call a hook */
};

#pragma GCC visibility push(hidden)

extern struct next_functions next;

/* Fill in `next`, unless that is done or under way. */
void next_resolve(void);

/* Look up the real C++ operators. It is NULL except in the build that has hooks/new.c. */
__attribute__((weak)) void operators_resolve(void);

#pragma GCC visibility pop

/* The real function `name`, resolved first if need be: other libraries' constructors may call a
 * hook before the tracer's own has run. */
#define NEXT(name) (unlikely(!next.resolved) ? next_resolve() : (void)0, next.name)

/* Export the hook `name` as name64 too. On 64-bit systems the two are the same function. */
#define LARGE_FILE_ALIAS(name) EXPORT __typeof__(name##64) name##64 __attribute__((alias(#name)))

#endif
