/* Rare facts go to the recorder through a FIFO. It is bounded, needs no table, and drops what
 * nobody reads. Opening it for reading too means that a write can never raise SIGPIPE. */
#include "tracer.h"

#include <string.h>
#include <sys/uio.h>

enum { MAX_TEXT_BYTES = 512 };

void event_send(enum event_kind kind, pid_t pid, int64_t value, uint64_t extra, const char *text) {
    if (!traced_pid || !calls_begin())
        return;
    char path[MAX_PATH_BYTES];
    strcpy(stpcpy(path, table_folder), "/events");
    int fd = open_file(path, O_RDWR | O_NONBLOCK);
    if (fd >= 0) {
        struct event event = {kind, pid ? pid : own_pid(), monotonic_ns(), value, extra, 0, 0};
        event.text_bytes = (uint32_t)strnlen(text, MAX_TEXT_BYTES);
        struct iovec parts[] = {{&event, sizeof event}, {(void *)text, event.text_bytes}};
        CALL(writev, fd, parts, 2);
        CALL(close, fd);
    }
    calls_end();
}
