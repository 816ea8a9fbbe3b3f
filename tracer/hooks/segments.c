/* Notices the files that the job creates in /dev/shm. Once closed they are in no process's RSS,
 * and only this tells them from the files of other jobs. */
#include "hooks/next.h"

#include <stdarg.h>
#include <string.h>
#include <sys/stat.h>

static bool is_in_dev_shm(int fd, off_t *size) {
    static dev_t device;
    struct stat file;
    if (!LOAD(device))
        STORE(device, CALL(newfstatat, AT_FDCWD, "/dev/shm", &file, 0) ? ~(dev_t)0 : file.st_dev);
    if (CALL(fstat, fd, &file))
        return false;
    *size = file.st_size;
    return S_ISREG(file.st_mode) && file.st_dev == LOAD(device);
}

static NOINLINE void send_segment(int fd) {
    char link[40], path[320];
    append_number(stpcpy(link, "/proc/self/fd/"), (uint64_t)fd);
    long length = CALL(readlinkat, AT_FDCWD, link, path, sizeof path - 1);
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

/* An empty file that the job has opened to create, or is about to give a size, is its own. */
static int note_file(int fd) {
    off_t size;
    if (fd < 0 || !traced_pid || !calls_begin())
        return fd;
    if (is_in_dev_shm(fd, &size) && !size)
        send_segment(fd);
    calls_end();
    return fd;
}

#define MODE_AFTER(flags)                                                                          \
    ({                                                                                             \
        va_list arguments;                                                                         \
        va_start(arguments, flags);                                                                \
        bool creates = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE;                        \
        mode_t given = creates ? va_arg(arguments, mode_t) : 0;                                    \
        va_end(arguments);                                                                         \
        given;                                                                                     \
    })

EXPORT int open(const char *path, int flags, ...) {
    int fd = NEXT(open)(path, flags, MODE_AFTER(flags));
    return flags & O_CREAT ? note_file(fd) : fd;
}

EXPORT int openat(int folder, const char *path, int flags, ...) {
    int fd = NEXT(openat)(folder, path, flags, MODE_AFTER(flags));
    return flags & O_CREAT ? note_file(fd) : fd;
}

EXPORT FILE *fopen(const char *path, const char *mode) {
    FILE *file = NEXT(fopen)(path, mode);
    if (file && *mode != 'r')
        note_file(fileno(file));
    return file;
}

/* shm_open and mkstemp open their files inside libc, but their callers then set the size. */
EXPORT int ftruncate(int fd, off_t size) {
    return NEXT(ftruncate)(note_file(fd), size);
}

EXPORT int posix_fallocate(int fd, off_t offset, off_t size) {
    return NEXT(posix_fallocate)(note_file(fd), offset, size);
}

/* The recorder finds these among the descriptors. Only the stack is wanted. */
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
