/* Stands in for the host side of CUDA: built as libcuda.so.1, and as libcusparse.so.12 above it. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

void *cuModuleLoad(size_t size);

#ifdef DRIVER
void *cuModuleLoad(size_t size) { return memset(malloc(size), 1, size); }

void *cuMemHostAlloc(size_t size) {
    int flags = MAP_SHARED | MAP_ANONYMOUS;
    return memset(mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0), 1, size);
}
#else
int cusparseCreate(void) { return cuModuleLoad(120 << 20) == NULL; }
#endif
