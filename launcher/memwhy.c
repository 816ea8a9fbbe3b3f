/* The `memwhy` command: a small program that does what must be done before Python starts.
 *
 * Python obeys environment variables that are meant for the job (the command that memwhy records),
 * forgets whether SIGPIPE was ignored, and cannot start under a small `ulimit -v` or with a folder
 * as a standard stream. So this program notes what the job is to inherit, and then execs an
 * isolated Python on main.py. The notes travel in the option -Xmemwhy_launcher, which
 * src/memwhy/record/launch/environment.py reads. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

/* main.py is installed under this name, beside the command. */
#define SCRIPT ".memwhy-main"

enum {
    /* Exit statuses, as env and timeout use them. */
    CANNOT_RECORD = 125,
    NOT_EXECUTABLE = 126,
    NOT_FOUND = 127,
    /* The kernel's own limit on a chain of symbolic links. */
    MAX_LINKS = 40,
    /* Room for the arguments that come before the user's, and the final NULL. */
    MAX_OWN_WORDS = 12,
    /* Under a lower hard limit the job runs unrecorded. The recorder needs half of this to start,
     * and the tracer would take a quarter of it from the job. */
    MIN_ADDRESS_BYTES = 64 << 20,
};

static const int MEMORY_LIMITS[] = {RLIMIT_AS, RLIMIT_DATA};

/* Replace the last component of `path` with `name`, or all of it if `name` is absolute. Returns
 * false if the result does not fit. */
static bool replace_last_component(char path[PATH_MAX], const char *name) {
    const char *slash = strrchr(path, '/');
    size_t kept = slash && *name != '/' ? (size_t)(slash - path) + 1 : 0;
    return (size_t)snprintf(path + kept, PATH_MAX - kept, "%s", name) < PATH_MAX - kept;
}

/* Write to `found` the path of `name` in the same folder as `path`. Returns whether it is
 * readable. */
static bool find_sibling(const char *path, const char *name, char found[PATH_MAX]) {
    snprintf(found, PATH_MAX, "%s", path);
    return replace_last_component(found, name) && access(found, R_OK) == 0;
}

/* Find SCRIPT beside `command`, which may be NULL, and write its path to `script`. Returns false if
 * it is not there. pipx links to the command from elsewhere, and uv may make the command a link
 * into its cache, so each link on the way is tried. */
static bool find_script(const char *command, char script[PATH_MAX]) {
    char path[PATH_MAX], target[PATH_MAX];
    snprintf(path, sizeof path, "%s", command ? command : "");
    for (int links = 0; links < MAX_LINKS; links++) {
        if (find_sibling(path, SCRIPT, script))
            return true;
        ssize_t length = readlink(path, target, sizeof target - 1);
        if (length < 0)
            return false;
        target[length] = 0;
        if (!replace_last_component(path, target))
            return false;
    }
    return false;
}

/* Write to `words` the command that starts the Python named in the #! line of `script`. Returns the
 * end of those words, which is `words` itself if no Python was found.
 *
 * The script is not simply executed. pip writes a path with spaces as it is, which the kernel would
 * cut, and uv goes through a shell, which would change the environment and the signal mask. */
static char **add_python_words(char **words, const char *script) {
    static char line[PATH_MAX + 2], sibling[PATH_MAX];
    FILE *file = fopen(script, "re");
    bool is_read = file && fgets(line, sizeof line, file) && !strncmp(line, "#!", 2);
    if (file)
        fclose(file);
    if (!is_read)
        return words;
    char *python = line + 2;
    python[strcspn(python, "\r\n")] = 0;
    if (!strcmp(python, "/bin/sh")) {
        if (find_sibling(script, "python3", sibling))
            *words++ = sibling;
        return words;
    }
    *words++ = python;
    char *space = strchr(python, ' ');
    if (space && access(python, X_OK)) {
        *space = 0;
        *words++ = space + 1;
    }
    return words;
}

static int is_ignored(int signal_number) {
    struct sigaction action;
    return sigaction(signal_number, NULL, &action) == 0 && action.sa_handler == SIG_IGN;
}

/* Return the soft limit on `resource`, or -1 for none, and raise it to the hard limit if
 * `should_lift`. The soft limit is meant for the job, which gets it back. */
static long long lift_soft_limit(int resource, bool should_lift) {
    struct rlimit limit;
    if (getrlimit(resource, &limit))
        return -1;
    if (should_lift)
        setrlimit(resource, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    return (long long)limit.rlim_cur;
}

/* If the standard `stream` is a folder, put /dev/null in its place. Returns the descriptor that
 * keeps the folder for the job, or -1 if the stream was left alone. */
static int set_folder_aside(int stream) {
    struct stat status;
    if (fstat(stream, &status) || !S_ISDIR(status.st_mode))
        return -1;
    int kept = fcntl(stream, F_DUPFD, STDERR_FILENO + 1), null = open("/dev/null", O_RDWR);
    dup2(null, stream);
    close(null);
    return kept;
}

/* If a hard memory limit is too low for memwhy, say so and exec the job, which follows "--" in
 * `words`. Returns only if the limits suffice or there is no such job. */
static void exec_job_if_limit_too_low(char **words) {
    while (*words && strcmp(*words, "--"))
        words++;
    for (int index = 0; index < 2 && words[0] && words[1]; index++) {
        struct rlimit limit;
        if (getrlimit(MEMORY_LIMITS[index], &limit) || limit.rlim_max >= MIN_ADDRESS_BYTES)
            continue;
        dprintf(STDERR_FILENO,
                "memwhy: `ulimit -%c` is too small for memwhy, so the job runs unrecorded. Set "
                "the limit inside the command instead.\n",
                "vd"[index]);
        execvp(words[1], words + 1);
        int exec_errno = errno;
        dprintf(STDERR_FILENO, "memwhy: cannot run '%s': %s.\n", words[1], strerror(exec_errno));
        exit(exec_errno == ENOENT ? NOT_FOUND : NOT_EXECUTABLE);
    }
}

/* Rename LD_PRELOAD to MEMWHY_LDP, so that memwhy's own Python does not load the job's libraries.
 * The new name is as long as the old, so the variable keeps its place in the environment. */
static void hide_preloads(void) {
    for (char **entry = environ; *entry; entry++)
        if (!strncmp(*entry, "LD_PRELOAD=", strlen("LD_PRELOAD=")))
            memcpy(*entry, "MEMWHY_LDP", strlen("MEMWHY_LDP"));
}

int main(int argc, char **argv) {
    bool is_run = argc > 1 && !strcmp(argv[1], "run");
    if (is_run)
        exec_job_if_limit_too_low(argv);
    char script[PATH_MAX], notes[128];
    char **words = calloc((size_t)argc + MAX_OWN_WORDS, sizeof *words);
    if (!words || !(find_script((const char *)getauxval(AT_EXECFN), script) ||
                    find_script("/proc/self/exe", script))) {
        dprintf(STDERR_FILENO, "memwhy: " SCRIPT " is not beside this command. Link to the "
                               "command instead of copying it, or install memwhy again.\n");
        return CANNOT_RECORD;
    }
    char **end = add_python_words(words, script);
    bool is_isolated = end > words;
    if (is_isolated) {
        hide_preloads();
        snprintf(notes, sizeof notes, "-Xmemwhy_launcher=%d,%d,%lld,%lld,%d,%d,%d",
                 is_ignored(SIGPIPE), is_ignored(SIGXFSZ), lift_soft_limit(RLIMIT_AS, is_run),
                 lift_soft_limit(RLIMIT_DATA, is_run), set_folder_aside(STDIN_FILENO),
                 set_folder_aside(STDOUT_FILENO), set_folder_aside(STDERR_FILENO));
        /* Not -I, as memwhy may be installed in the user's own site-packages. */
        *end++ = getenv("PYTHONNOUSERSITE") ? "-EPSs" : "-EPS";
        *end++ = notes;
    }
    *end++ = script;
    for (int index = !is_isolated; index < argc; index++)
        *end++ = argv[index];
    execvp(words[0], words);
    dprintf(STDERR_FILENO, "memwhy: cannot start its Python, %s: %s. Install memwhy again.\n",
            words[0], strerror(errno));
    return CANNOT_RECORD;
}
