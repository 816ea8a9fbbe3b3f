// A server that waits for SIGTERM. With UNUSED_HANDLE it sets up a large handle that it never uses.
#include <cstdlib>
#include <cstring>
#include <unistd.h>

void *handles[2];

__attribute__((noinline)) void *load_model() { return memset(malloc(40 << 20), 1, 40 << 20); }

#ifdef UNUSED_HANDLE
__attribute__((noinline)) void *create_sparse_handle() {
  void *handle = malloc(200'000'000);
  asm volatile("" : : "r"(memset(handle, 1, 200'000'000)) : "memory");
  return handle;
}
#endif

int main() {
  handles[0] = load_model();
#ifdef UNUSED_HANDLE
  handles[1] = create_sparse_handle();
#endif
  pause();
}
