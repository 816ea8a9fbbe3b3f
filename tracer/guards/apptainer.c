/* Carries the tracer safely into an Apptainer (or Singularity) container.
 *
 * Apptainer passes LD_PRELOAD into a container in which the tracer's file may not exist, and the
 * loader would complain there. It starts the job by a raw system call, which guards/exec.c cannot
 * intercept. But it evaluates each APPTAINERENV_ value as a shell word inside the container, so
 * that value can name the tracer only if the file is there. */
#include "guards/preload.h"
#include "hooks/next.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

/* Room for the shell code around the tracer's path, and the longest command line that is
 * checked. */
enum { MAX_SHELL_BYTES = 128, MAX_COMMAND_BYTES = 16 << 10 };

static const char NEEDS_NO_QUOTES[] =
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/._+-";

/* Return whether Apptainer's command line rules the rewrite out, or cannot be read in full. */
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
        if (skip_prefix(word, "--no-eval") || skip_prefix(word, "--compat") ||
            skip_prefix(word, "--env-file") || strstr(word, PRELOAD_PREFIX) ||
            !strcmp(word, "build"))
            return true;
    return false;
}

/* Return whether Apptainer might take the shell code literally, or it might clash with the user's
 * own LD_PRELOAD for the container. */
static bool is_rewrite_unsafe(void) {
    for (char **entry = environ; *entry; entry++)
        if ((skip_prefix(*entry, "APPTAINER") || skip_prefix(*entry, "SINGULARITY")) &&
            (strstr(*entry, "_NO_EVAL=") || strstr(*entry, "_COMPAT=") ||
             strstr(*entry, "_ENV_FILE=") || strstr(*entry, PRELOAD_PREFIX)))
            return true;
    return has_unsafe_flag();
}

/* Replace `*entry`, an LD_PRELOAD entry that starts with the tracer, with one that tests for the
 * file in the container. If that is unsafe, or there are other preloads, just remove the tracer.
 *
 * Apptainer is written in Go, which reads the environment array on the initial stack and finds the
 * auxiliary vector after its end. So an entry can be replaced, but none can be added or removed. */
static NOINLINE void rewrite_preload(char **entry) {
    char *list = *entry + strlen(PRELOAD_PREFIX);
    size_t length = tracer_path_length(list);
    if (!*other_preloads(list, length))
        list[length] = 0;
    bool can_pass = !list[length] && !list[strspn(list, NEEDS_NO_QUOTES)] && !is_rewrite_unsafe();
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

static bool is_program_named(const char *name) {
    const char *rest = skip_prefix(program_invocation_short_name, name);
    return rest && !*rest;
}

bool apptainer_adapt_preload(char **entry) {
    if (!program_invocation_short_name ||
        !(is_program_named("apptainer") || is_program_named("singularity")))
        return false;
    rewrite_preload(entry);
    return true;
}
