/* Reads numbers from /proc/self/status.
 *
 * This runs before the tracer knows whether the job has a seccomp filter, so it makes only system
 * calls that the loader has made too: openat, read and close. */
#include "tracer.h"

/* Advance `field` by the file's next character, `c`: first through its key, then through the digits
 * of its value. Working a character at a time lets a line straddle two reads. */
static void match_character(struct status_field *field, char c) {
    if (field->key[field->matched])
        field->matched = c == field->key[field->matched] ? field->matched + 1 : c == '\n';
    else if (c >= '0' && c <= '9')
        field->value = field->value * 10 + (unsigned)(c - '0');
    else if (c != ' ' && c != '\t')
        field->matched = c == '\n';
}

bool status_read(struct status_field *fields, int count) {
    int fd = (int)RAW_SYSCALL(openat, AT_FDCWD, "/proc/self/status", O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    char text[2048];
    long got;
    do { /* the file is longer than the buffer if the user is in many groups */
        got = RAW_SYSCALL(read, fd, text, sizeof text);
        for (struct status_field *field = fields; field < fields + count; field++)
            for (long i = 0; i < got; i++)
                if (field->matched || text[i] == '\n')
                    match_character(field, text[i]);
    } while (got == sizeof text);
    RAW_SYSCALL(close, fd);
    return got >= 0;
}
