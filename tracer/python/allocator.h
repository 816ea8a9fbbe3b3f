/* Copies of CPython's PyMemAllocatorDomain and PyMemAllocatorEx, for PyMem_GetAllocator and
 * PyMem_SetAllocator. The tracer is built without Python's headers, as one build serves every
 * version. */
#ifndef MEMWHY_ALLOCATOR_H
#define MEMWHY_ALLOCATOR_H

#include <stddef.h>

enum { DOMAIN_RAW, DOMAIN_MEM, DOMAIN_OBJECT, DOMAINS };

struct python_allocator {
    void *context;
    void *(*malloc)(void *context, size_t size);
    void *(*calloc)(void *context, size_t count, size_t size);
    void *(*realloc)(void *context, void *block, size_t size);
    void (*free)(void *context, void *block);
};

#endif
