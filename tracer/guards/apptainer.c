/* Apptainer passes LD_PRELOAD into a container that may not show the tracer's file, and starts the
 * job by a raw system call, which guards/exec.c cannot see. But it evaluates each APPTAINERENV_
 * value as a shell word inside the container, so the tracer can be named only if it is there. */
#include "guards/preload.h"
#include "hooks/next.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

enum { MAX_SHELL_BYTES = 128, MAX_COMMAND_BYTES = 16 << 10 };

static const char NEEDS_NO_QUOTES[] =
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/._+-";

static bool has_unsafe_flag(void) {
    char words[MAX_COMMAND_BYTES];
    int fd = open("/proc/self/cmdline", O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return true;
    ssize_t size = read(fd, words, sizeof words);
    close(fd);
    if (size <= 0 || size == sizeof words || words[size - 1])
        return true;
    for (const char *word = words; word < words + size; word += strlen(word) + 1)
        if (after(word, "--no-eval") || after(word, "--compat") || after(word, "--env-file") ||
            strstr(word, PRELOAD) || !strcmp(word, "build"))
            return true;
    return false;
}

/* Whether the value would be taken literally, or would clash with one of the user's. */
static bool is_unsafe(void) {
    for (char **entry = environ; *entry; entry++)
        if ((after(*entry, "APPTAINER") || after(*entry, "SINGULARITY")) &&
            (strstr(*entry, "_NO_EVAL=") || strstr(*entry, "_COMPAT=") ||
             strstr(*entry, "_ENV_FILE=") || strstr(*entry, PRELOAD)))
            return true;
    return has_unsafe_flag();
}

/* Go reads the kernel's own array, and finds the auxiliary vector after its end. So an entry can
 * be replaced, but none can be added or removed. */
static NOINLINE void rewrite(char **entry) {
    char *list = *entry + strlen(PRELOAD);
    size_t length = tracer_length(list);
    if (!*other_preloads(list, length))
        list[length] = 0;
    bool can_pass = !list[length] && !list[strspn(list, NEEDS_NO_QUOTES)] && !is_unsafe();
    char *text = can_pass ? malloc(2 * length + MAX_SHELL_BYTES) : NULL;
    if (!text) {
        const char *others = other_preloads(list, length);
        memmove(list, others, strlen(others) + 1);
        return;
    }
    char *end = stpcpy(stpcpy(text, "APPTAINERENV_LD_PRELOAD=$(test -r "), list);
    strcpy(stpcpy(stpcpy(end, " && echo "), list), ":)${LD_PRELOAD:-}");
    *entry = text;
}

static bool is_named(const char *name) {
    const char *rest = after(program_invocation_short_name, name);
    return rest && !*rest;
}

bool apptainer_takes(char **entry) {
    if (!program_invocation_short_name || !(is_named("apptainer") || is_named("singularity")))
        return false;
    rewrite(entry);
    return true;
}
