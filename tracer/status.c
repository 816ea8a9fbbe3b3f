/* Reads numbers from /proc/self/status, with no calls but those that the loader makes too. */
#include "tracer.h"

static void feed(struct field *field, char c) {
    if (field->key[field->matched])
        field->matched = c == field->key[field->matched] ? field->matched + 1 : c == '\n';
    else if (c >= '0' && c <= '9')
        field->value = field->value * 10 + (unsigned)(c - '0');
    else if (c != ' ' && c != '\t')
        field->matched = c == '\n';
}

bool status_read(struct field *fields, int count) {
    int fd = (int)BARE(openat, AT_FDCWD, "/proc/self/status", O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    char text[2048];
    long got;
    do { /* a user with many groups has a long one */
        got = BARE(read, fd, text, sizeof text);
        for (struct field *field = fields; field < fields + count; field++)
            for (long i = 0; i < got; i++)
                if (field->matched || text[i] == '\n')
                    feed(field, text[i]);
    } while (got == sizeof text);
    BARE(close, fd);
    return got >= 0;
}
