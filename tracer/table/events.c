/* Rare facts go to the recorder through a FIFO. It is bounded, needs no table, and drops what
 * nobody reads. Opening it for reading too means that a write can never raise SIGPIPE. */
#include "tracer.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { MAX_TEXT_BYTES = 512 };

void event_send(enum event_kind kind, pid_t pid, int64_t value, uint64_t extra, const char *text) {
    if (!traced_pid)
        return;
    int saved_errno = errno;
    char path[400];
    strcpy(stpcpy(path, table_folder), "/events");
    int fd = (int)syscall(SYS_openat, AT_FDCWD, path, O_RDWR | O_NONBLOCK | O_CLOEXEC);
    if (fd >= 0) {
        struct event event = {kind, pid, monotonic_ns(), value, extra, 0, 0};
        event.text_bytes = (uint32_t)strnlen(text, MAX_TEXT_BYTES);
        struct iovec parts[] = {{&event, sizeof event}, {(void *)text, event.text_bytes}};
        syscall(SYS_writev, fd, parts, 2);
        syscall(SYS_close, fd);
    }
    errno = saved_errno;
}
