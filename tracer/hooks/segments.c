/* Reports the shared-memory files that the job creates in /dev/shm, with the stack that created
 * each. Once closed, such a file is in no process's RSS, and only this report tells it from the
 * files of other jobs. */
#include "hooks/next.h"

#include <stdarg.h>
#include <string.h>
#include <sys/stat.h>

/* Return whether `fd` is a regular file on the file system of /dev/shm. If so, `*size` is set. */
static bool is_in_dev_shm(int fd, off_t *size) {
    static dev_t device;
    struct stat file;
    if (!LOAD(device))
        STORE(device,
              SYSCALL(newfstatat, AT_FDCWD, "/dev/shm", &file, 0) ? ~(dev_t)0 : file.st_dev);
    if (SYSCALL(fstat, fd, &file))
        return false;
    *size = file.st_size;
    return S_ISREG(file.st_mode) && file.st_dev == LOAD(device);
}

/* Send the recorder the path of `fd` and the calling stack's hash, if the path is in /dev/shm. */
static NOINLINE void send_segment(int fd) {
    char link[40], path[320];
    append_number(stpcpy(link, "/proc/self/fd/"), (uint64_t)fd);
    long length = SYSCALL(readlinkat, AT_FDCWD, link, path, sizeof path - 1);
    if (length <= 0)
        return;
    path[length] = 0;
    if (strncmp(path, "/dev/shm/", strlen("/dev/shm/")))
        return;
    uint64_t site = 0;
    if (tracer_enter(true)) {
        uint16_t index = site_count_current(SITE_SEGMENT);
        site = index ? table->sites[index].hash : 0;
        tracer_leave();
    }
    event_send(EVENT_SEGMENT, 0, 0, site, path);
}

/* Report `fd` if it is an empty file in /dev/shm, and return it. An empty file that the job has
 * opened for creation, or is about to give a size, is taken to be the job's own. */
static int note_if_new_segment(int fd) {
    off_t size;
    if (fd < 0 || !traced_pid || !syscalls_begin())
        return fd;
    if (is_in_dev_shm(fd, &size) && !size)
        send_segment(fd);
    syscalls_end();
    return fd;
}

/* The optional `mode` argument of open or openat, or 0 if `flags` calls for none. */
#define MODE_ARGUMENT(flags)                                                                       \
    ({                                                                                             \
        va_list arguments;                                                                         \
        va_start(arguments, flags);                                                                \
        bool creates = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE;                        \
        mode_t given = creates ? va_arg(arguments, mode_t) : 0;                                    \
        va_end(arguments);                                                                         \
        given;                                                                                     \
    })

EXPORT int open(const char *path, int flags, ...) {
    int fd = NEXT(open)(path, flags, MODE_ARGUMENT(flags));
    return flags & O_CREAT ? note_if_new_segment(fd) : fd;
}

EXPORT int openat(int folder, const char *path, int flags, ...) {
    int fd = NEXT(openat)(folder, path, flags, MODE_ARGUMENT(flags));
    return flags & O_CREAT ? note_if_new_segment(fd) : fd;
}

EXPORT FILE *fopen(const char *path, const char *mode) {
    FILE *file = NEXT(fopen)(path, mode);
    if (file && *mode != 'r')
        note_if_new_segment(fileno(file));
    return file;
}

/* shm_open and mkstemp open their files inside libc, past the hooks, but their callers then set the
 * size. */
EXPORT int ftruncate(int fd, off_t size) {
    return NEXT(ftruncate)(note_if_new_segment(fd), size);
}

EXPORT int posix_fallocate(int fd, off_t offset, off_t size) {
    return NEXT(posix_fallocate)(note_if_new_segment(fd), offset, size);
}

/* The recorder finds a memfd among the process's descriptors, so only its stack is recorded. */
EXPORT int memfd_create(const char *name, unsigned flags) {
    if (tracer_enter(true)) {
        site_count_current(SITE_SEGMENT);
        tracer_leave();
    }
    return NEXT(memfd_create)(name, flags);
}

LARGE_FILE_ALIAS(open);
LARGE_FILE_ALIAS(openat);
LARGE_FILE_ALIAS(fopen);
LARGE_FILE_ALIAS(ftruncate);
LARGE_FILE_ALIAS(posix_fallocate);
