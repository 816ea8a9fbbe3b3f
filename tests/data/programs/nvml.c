/* A stand-in for libnvidia-ml.so.1, built against NVIDIA's own header.
 *
 * $STAND_IN names a folder. Each numbered folder in it is a 32 GiB GPU, in which a process claims
 * memory by writing the bytes to a file named for its pid. A file with the name of a fault turns
 * that fault on. With the `mig` file, folders 1 and 2 are instances of the only GPU. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <dirent.h>
#include <nvml.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const unsigned long long TOTAL = 32ULL << 30, RESERVED = 256 << 20;
static const unsigned NO_MIG = 0xFFFFFFFF;
enum { OTHER_NAMESPACE = 5000000, MOST = 64 };

static int has(const char *name) {
    char path[512];
    snprintf(path, sizeof path, "%s/%s", getenv("STAND_IN"), name);
    return access(path, F_OK) == 0;
}

static int number(nvmlDevice_t device) { return (int)(intptr_t)device - 1; }

/* The kernel module lists only the pids that the caller's pid namespace has: see os_find_ns_pid in
 * open-gpu-kernel-modules. A file `elsewhere-PID` puts a process in another one. */
static int is_elsewhere(int pid) {
    char name[32];
    snprintf(name, sizeof name, "elsewhere-%d", pid);
    return has(name);
}

static unsigned list(nvmlDevice_t device, nvmlProcessInfo_t *found, int only_visible) {
    char path[1024];
    snprintf(path, sizeof path, "%s/%d", getenv("STAND_IN"), number(device));
    DIR *folder = opendir(path);
    unsigned count = 0;
    for (struct dirent *entry; count < MOST && (entry = readdir(folder));) {
        int pid = atoi(entry->d_name);
        if (only_visible && is_elsewhere(pid)) continue;
        snprintf(path, sizeof path, "%s/%d/%s", getenv("STAND_IN"), number(device), entry->d_name);
        FILE *file = pid && kill(pid, 0) == 0 ? fopen(path, "r") : NULL;
        found[count] = (nvmlProcessInfo_t){pid, 0, NO_MIG, NO_MIG};
        count += file && fscanf(file, "%llu", &found[count].usedGpuMemory) == 1;
        if (file) fclose(file);
    }
    closedir(folder);
    return count;
}

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    (void)flags;
    if (has("no-driver")) return NVML_ERROR_DRIVER_NOT_LOADED;
    return has("mismatch") ? NVML_ERROR_LIB_RM_VERSION_MISMATCH : NVML_SUCCESS;
}

nvmlReturn_t nvmlShutdown(void) { return NVML_SUCCESS; }

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    *count = has("1") && !has("mig") ? 2 : 1;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
    while (has("hang")) pause();
    if (has("crash")) raise(SIGSEGV);
    *device = (nvmlDevice_t)(intptr_t)(index + 1);
    return index == 1 && has("lost") ? NVML_ERROR_GPU_IS_LOST : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned length) {
    snprintf(uuid, length, "%s-stand-in-%d", has("mig") ? "MIG" : "GPU", number(device));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned length) {
    (void)device;
    snprintf(name, length, "Stand-in 32GB");
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    nvmlProcessInfo_t found[MOST + 1];
    *memory = (nvmlMemory_t){.total = TOTAL, .used = RESERVED};
    for (unsigned n = list(device, found, 0); n--;) memory->used += found[n].usedGpuMemory;
    memory->free = TOTAL - memory->used;
    return NVML_SUCCESS;
}

static nvmlReturn_t running(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *infos) {
    static unsigned calls;
    if (has("unsupported")) return NVML_ERROR_NOT_SUPPORTED;
    nvmlProcessInfo_t found[MOST + 1];
    unsigned room = *count;
    *count = list(device, found, 1);
    /* As when more processes arrive between the call that counts and the call that fills. */
    if (*count > room || (room && has("small") && ++calls % 2)) return NVML_ERROR_INSUFFICIENT_SIZE;
    /* The nvml.h of drivers 535.43.02 to 535.86.05 adds usedGpuCcProtectedMemory to each entry. */
    size_t size = has("r535") ? sizeof(nvmlProcessDetail_v1_t) : sizeof *infos;
    for (unsigned n = 0; n < *count; n++) {
        nvmlProcessInfo_t *info = memset((char *)infos + n * size, 0, size);
        *info = found[n];
        info->pid += has("namespace") ? OTHER_NAMESPACE : 0;
        if (has("withheld")) info->usedGpuMemory = NVML_VALUE_NOT_AVAILABLE;
    }
    return NVML_SUCCESS;
}

#define LISTING(name, is_on)                                                                       \
    nvmlReturn_t name(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *infos) {            \
        if (is_on) return running(device, count, infos);                                           \
        *count = 0;                                                                                \
        return NVML_SUCCESS;                                                                       \
    }

#ifdef OLD_DRIVER
LISTING(nvmlDeviceGetComputeRunningProcesses_v2, 1)
#else
LISTING(nvmlDeviceGetComputeRunningProcesses_v3, !has("mps"))
LISTING(nvmlDeviceGetGraphicsRunningProcesses_v3, has("graphics"))
LISTING(nvmlDeviceGetMPSComputeRunningProcesses_v3, has("mps"))

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    if (memory->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    nvmlMemory_t old;
    nvmlDeviceGetMemoryInfo(device, &old);
    *memory = (nvmlMemory_v2_t){nvmlMemory_v2, TOTAL, RESERVED, old.free, old.used - RESERVED};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending) {
    (void)device;
    *current = *pending = NVML_DEVICE_MIG_ENABLE;
    return has("mig") ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned *count) {
    (void)device;
    *count = 7;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index,
                                                 nvmlDevice_t *instance) {
    (void)device;
    *instance = (nvmlDevice_t)(intptr_t)(index + 2);
    return index < 2 ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}
#endif
