/* CPython's PyMemAllocatorEx, and the domains that each has one. */
#ifndef MEMWHY_ALLOCATOR_H
#define MEMWHY_ALLOCATOR_H

#include <stddef.h>

enum { DOMAIN_RAW, DOMAIN_MEM, DOMAIN_OBJECT, DOMAINS };

struct allocator {
    void *context;
    void *(*malloc)(void *context, size_t size);
    void *(*calloc)(void *context, size_t count, size_t size);
    void *(*realloc)(void *context, void *block, size_t size);
    void (*free)(void *context, void *block);
};

#endif
