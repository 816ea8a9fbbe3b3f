/* Sends rare events, such as an exit or a failed allocation, to memwhy's recorder.
 *
 * They go through a FIFO in the tables' folder, which is bounded, needs no table, and drops what
 * nobody reads. Opening it for reading too means that a write can never raise SIGPIPE. */
#include "tracer.h"

#include <string.h>
#include <sys/uio.h>

/* With this limit an event stays below PIPE_BUF, so writes from several processes never mix. */
enum { MAX_TEXT_BYTES = 512 };

void event_send(enum event_kind kind, pid_t pid, int64_t value, uint64_t extra, const char *text) {
    if (!traced_pid || !syscalls_begin())
        return;
    char path[MAX_PATH_BYTES];
    strcpy(stpcpy(path, table_folder), "/events");
    int fd = open_file(path, O_RDWR | O_NONBLOCK);
    if (fd >= 0) {
        struct event event = {kind, pid ? pid : own_pid(), monotonic_ns(), value, extra, 0, 0};
        event.text_bytes = (uint32_t)strnlen(text, MAX_TEXT_BYTES);
        struct iovec parts[] = {{&event, sizeof event}, {(void *)text, event.text_bytes}};
        SYSCALL(writev, fd, parts, 2);
        SYSCALL(close, fd);
    }
    syscalls_end();
}
