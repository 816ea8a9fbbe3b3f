/* A stand-in libcudart.so.13, enough for PyTorch's real libc10_cuda.so. No kernel ever runs.
 *
 * "Device" memory is a file on disk, mapped by raw system calls and dropped from RSS every 20 ms, so
 * that the processor can compute in it and it still does not look like host memory. The process's
 * use goes to $GPU_USERS/PID, where the stand-in NVML finds it. $GPU_MIB is the card's size. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { OUT_OF_MEMORY = 2, MOST_BLOCKS = 1 << 16 };
static const size_t CONTEXT_BYTES = 300ul << 20, SPAN_BYTES = 64ul << 30;
static size_t used, next;
static char *span;
static __thread int device, last;
static struct { void *at; size_t bytes; } live[MOST_BLOCKS];

static size_t total(void) { return (size_t)atol(getenv("GPU_MIB")) << 20; }
static void publish(void) {
    char draft[4096], path[4096];
    snprintf(draft, sizeof draft, "%s/.new%d", getenv("GPU_USERS"), getpid());
    snprintf(path, sizeof path, "%s/%d", getenv("GPU_USERS"), getpid());
    FILE *file = fopen(draft, "w");
    fprintf(file, "%zu\n", used >> 20);
    fclose(file);
    rename(draft, path);
}
static void *keep_out_of_rss(void *unused) {
    for (;; usleep(20000)) syscall(SYS_madvise, span, SPAN_BYTES, MADV_DONTNEED);
}
static void open_device(void) {
    pthread_t thread;
    int file = open("/var/tmp", O_TMPFILE | O_RDWR, 0600);
    if (file < 0 || ftruncate(file, SPAN_BYTES)) abort();
    span = (char *)syscall(SYS_mmap, 0, SPAN_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    used = CONTEXT_BYTES;
    pthread_create(&thread, NULL, keep_out_of_rss, NULL);
}
int cudaMalloc(void **out, size_t bytes) {
    if (!span) open_device();
    if (used + bytes > total() || next + bytes > SPAN_BYTES) return last = OUT_OF_MEMORY;
    int slot = 0;
    while (live[slot].at) slot++;
    *out = live[slot].at = span + next;
    live[slot].bytes = bytes, used += bytes, next += (bytes + 4095) & ~4095ul;
    publish();
    return 0;
}
int cudaFree(void *at) {
    for (int slot = 0; at && slot < MOST_BLOCKS; slot++)
        if (live[slot].at == at) {
            syscall(SYS_madvise, at, live[slot].bytes, MADV_REMOVE);
            used -= live[slot].bytes, live[slot].at = NULL;
            publish();
            break;
        }
    return 0;
}
int cudaHostAlloc(void **out, size_t bytes, unsigned flags) {
    char *at = (char *)syscall(SYS_mmap, 0, bytes + 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    *(size_t *)at = bytes + 4096;
    *out = at + 4096;
    return 0;
}
int cudaFreeHost(char *at) { return (int)syscall(SYS_munmap, at - 4096, *(size_t *)(at - 4096)); }

/* The driver's virtual memory management, which expandable segments use. A handle is its size. */
static int cuMemAddressReserve(char **out, size_t bytes) {
    if (!span) open_device();
    if (next + bytes > SPAN_BYTES) return OUT_OF_MEMORY;
    *out = span + next, next += bytes;
    return 0;
}
static int cuMemCreate(uint64_t *handle, size_t bytes) {
    if (used + bytes > total()) return OUT_OF_MEMORY;
    used += *handle = bytes;
    publish();
    return 0;
}
static int cuMemRelease(uint64_t handle) {
    used -= handle;
    publish();
    return 0;
}
static int cuMemUnmap(void *at, size_t bytes) { return syscall(SYS_madvise, at, bytes, MADV_REMOVE), 0; }
static int cuMemGetAllocationGranularity(size_t *bytes) { return *bytes = 2 << 20, 0; }
static int cuDeviceGetAttribute(int *value) { return *value = 0; }

int cudaMallocAsync(void **p, size_t n, void *s) { return cudaMalloc(p, n); }
int cudaFreeAsync(void *p, void *s) { return cudaFree(p); }
int cudaMemGetInfo(size_t *f, size_t *t) { *t = total(), *f = *t - used; return 0; }
int cudaGetDevice(int *d) { *d = device; return 0; }
int cudaSetDevice(int d) { device = d; return 0; }
int cudaGetDeviceCount(int *n) { *n = 1; return 0; }
int cudaDriverGetVersion(int *v) { *v = 13000; return 0; }
int cudaGetLastError(void) { int e = last; last = 0; return e; }
const char *cudaGetErrorString(int e) { return "stand-in error"; }
const char *cudaGetErrorName(int e) { return "standIn"; }
int cudaGetDeviceProperties(char *p, int d) { memset(p, 0, 1008); strcpy(p, "Stand-in"); *(size_t *)(p + 288) = total(); return 0; }
int cudaDeviceGetStreamPriorityRange(int *a, int *b) { *a = 0, *b = -1; return 0; }
int cudaStreamIsCapturing(void *s, int *status) { *status = 0; return 0; }
int cudaStreamGetCaptureInfo(void *s, int *status) { *status = 0; return 0; }
int cudaStreamCreateWithPriority(void **s) { *s = malloc(16); return 0; }
int cudaEventCreateWithFlags(void **e) { *e = (void *)16; return 0; }
int cudaMemPoolGetAttribute(void *p, int a, uint64_t *v) { *v = used; return 0; }
#define OK(name) int name(void) { return 0; }
OK(cudaDeviceCanAccessPeer) OK(cudaDeviceEnablePeerAccess) OK(cudaDeviceGetDefaultMemPool)
OK(cudaDeviceGetGraphMemAttribute) OK(cudaDeviceSetGraphMemAttribute) OK(cudaDeviceSynchronize)
OK(cudaEventDestroy) OK(cudaEventElapsedTime) OK(cudaEventQuery) OK(cudaEventRecord) OK(cudaEventSynchronize)
OK(cudaGraphNodeGetDependencies) OK(cudaIpcCloseMemHandle) OK(cudaIpcGetMemHandle) OK(cudaIpcOpenMemHandle)
OK(cudaMemPoolSetAccess) OK(cudaMemPoolSetAttribute) OK(cudaMemPoolTrimTo) OK(cudaMemcpy) OK(cudaMemcpyAsync)
OK(cudaMemcpyPeerAsync) OK(cudaStreamQuery) OK(cudaStreamSynchronize) OK(cudaStreamWaitEvent)
OK(cudaThreadExchangeStreamCaptureMode) OK(fake_ok)
int cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version, unsigned long long flags, int *result) {
    *out = (void *)fake_ok;
#define OFFER(function) if (!strcmp(name, #function)) *out = (void *)function;
    OFFER(cuMemAddressReserve) OFFER(cuMemCreate) OFFER(cuMemRelease) OFFER(cuMemUnmap)
    OFFER(cuMemGetAllocationGranularity) OFFER(cuDeviceGetAttribute)
    if (result) *result = 0;
    return 0;
}
