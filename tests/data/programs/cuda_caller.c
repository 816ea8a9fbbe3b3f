/* Calls a shared CUDA runtime directly, as a C++ server does. Usage: cuda_caller MODE SECONDS */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define KEEP __attribute__((noipa))
enum { STEP_BYTES = 2 << 20, STEPS_PER_S = 10 };

int cudaMalloc(void **, size_t), cudaFree(void *);
int cudaMallocAsync(void **, size_t, void *), cudaFreeAsync(void *, void *);
int cudaHostAlloc(void **, size_t, unsigned), cudaFreeHost(void *);

static KEEP void use_scratch(void) {
    void *first, *second, *pinned;
    cudaMalloc(&first, 8 * STEP_BYTES);
    cudaMallocAsync(&second, 8 * STEP_BYTES, NULL);
    cudaHostAlloc(&pinned, STEP_BYTES, 0);
    cudaFreeHost(pinned);
    cudaFreeAsync(second, NULL);
    cudaFree(first);
}

static KEEP int load_weights(const char *mode, size_t bytes) {
    void *block;
    int error = !strcmp(mode, "pinned")  ? cudaHostAlloc(&block, bytes, 0)
                : !strcmp(mode, "async") ? cudaMallocAsync(&block, bytes, NULL)
                                         : cudaMalloc(&block, bytes);
    return error != 0;
}

int main(int argc, char **argv) {
    const char *mode = argv[argc - 2];
    for (int step = 0; step < atof(argv[argc - 1]) * STEPS_PER_S; step++) {
        use_scratch();
        if (strcmp(mode, "steady"))
            load_weights(mode, STEP_BYTES);
        usleep(1000000 / STEPS_PER_S);
    }
    return !strcmp(mode, "refused") && load_weights(mode, (size_t)1 << 40);
}
