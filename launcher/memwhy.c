/* The `memwhy` command: what has to be done before Python starts.
 *
 * Python obeys variables that are meant for the job, forgets whether SIGPIPE was ignored, and
 * cannot start under a small `ulimit -v` or with a folder as a standard stream. So this notes what
 * the job is to inherit, and then becomes an isolated Python. record/launch/environment.py reads
 * the notes. */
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

#define SCRIPT ".memwhy-main"

enum {
    CANNOT_RECORD = 125,
    NOT_EXECUTABLE = 126,
    NOT_FOUND = 127,
    MAX_LINKS = 40,
    MAX_OWN_WORDS = 12,
    /* The recorder needs half of this to start, and the tracer would take a quarter from the job.
     */
    LEAST_ADDRESS_BYTES = 64 << 20,
};

static const int MEMORY_LIMITS[] = {RLIMIT_AS, RLIMIT_DATA};

/* Puts `name` in place of the path's last part, or of all of it if `name` is absolute. */
static bool go_to(char path[PATH_MAX], const char *name) {
    const char *slash = strrchr(path, '/');
    size_t kept = slash && *name != '/' ? (size_t)(slash - path) + 1 : 0;
    return (size_t)snprintf(path + kept, PATH_MAX - kept, "%s", name) < PATH_MAX - kept;
}

static bool is_beside(const char *path, const char *name, char found[PATH_MAX]) {
    snprintf(found, PATH_MAX, "%s", path);
    return go_to(found, name) && access(found, R_OK) == 0;
}

/* pipx links to the command from elsewhere, and uv may make the command a link into its cache.
 * So each link on the way is tried. */
static bool find_script(const char *command, char script[PATH_MAX]) {
    char path[PATH_MAX], target[PATH_MAX];
    snprintf(path, sizeof path, "%s", command ? command : "");
    for (int links = 0; links < MAX_LINKS; links++) {
        if (is_beside(path, SCRIPT, script))
            return true;
        ssize_t length = readlink(path, target, sizeof target - 1);
        if (length < 0)
            return false;
        target[length] = 0;
        if (!go_to(path, target))
            return false;
    }
    return false;
}

/* Adds the words that start the installer's Python, and returns their end. pip writes a path with
 * spaces as it is, which the kernel would cut, and uv goes through a shell, which would change the
 * environment and the signal mask. */
static char **add_python(char **words, const char *script) {
    static char line[PATH_MAX + 2], beside[PATH_MAX];
    FILE *file = fopen(script, "re");
    bool is_read = file && fgets(line, sizeof line, file) && !strncmp(line, "#!", 2);
    if (file)
        fclose(file);
    if (!is_read)
        return words;
    char *python = line + 2;
    python[strcspn(python, "\r\n")] = 0;
    if (!strcmp(python, "/bin/sh")) {
        if (is_beside(script, "python3", beside))
            *words++ = beside;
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

static int is_ignored(int number) {
    struct sigaction action;
    return sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN;
}

/* The soft limit is for the job, which gets it back. Returns what it was, or -1 for none. */
static long long lift(int resource, bool is_wanted) {
    struct rlimit limit;
    if (getrlimit(resource, &limit))
        return -1;
    if (is_wanted)
        setrlimit(resource, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    return (long long)limit.rlim_cur;
}

/* Puts /dev/null in the place of a standard stream that is a folder. Returns the descriptor that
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

static void run_alone_if_cramped(char **words) {
    while (*words && strcmp(*words, "--"))
        words++;
    for (int each = 0; each < 2 && words[0] && words[1]; each++) {
        struct rlimit limit;
        if (getrlimit(MEMORY_LIMITS[each], &limit) || limit.rlim_max >= LEAST_ADDRESS_BYTES)
            continue;
        dprintf(STDERR_FILENO,
                "memwhy: `ulimit -%c` is too small for memwhy, so the job runs unrecorded. Set "
                "the limit inside the command instead.\n",
                "vd"[each]);
        execvp(words[1], words + 1);
        int cause = errno;
        dprintf(STDERR_FILENO, "memwhy: cannot run '%s': %s.\n", words[1], strerror(cause));
        exit(cause == ENOENT ? NOT_FOUND : NOT_EXECUTABLE);
    }
}

/* The new name is as long as the old, so the variable keeps its place. */
static void hide_preloads(void) {
    for (char **entry = environ; *entry; entry++)
        if (!strncmp(*entry, "LD_PRELOAD=", strlen("LD_PRELOAD=")))
            memcpy(*entry, "MEMWHY_LDP", strlen("MEMWHY_LDP"));
}

int main(int count, char **given) {
    bool is_run = count > 1 && !strcmp(given[1], "run");
    if (is_run)
        run_alone_if_cramped(given);
    char script[PATH_MAX], notes[128];
    char **words = calloc((size_t)count + MAX_OWN_WORDS, sizeof *words);
    if (!words || !(find_script((const char *)getauxval(AT_EXECFN), script) ||
                    find_script("/proc/self/exe", script))) {
        dprintf(STDERR_FILENO, "memwhy: " SCRIPT " is not beside this command. Link to the "
                               "command instead of copying it, or install memwhy again.\n");
        return CANNOT_RECORD;
    }
    char **end = add_python(words, script);
    bool is_isolated = end > words;
    if (is_isolated) {
        hide_preloads();
        snprintf(notes, sizeof notes, "-Xmemwhy_launcher=%d,%d,%lld,%lld,%d,%d,%d",
                 is_ignored(SIGPIPE), is_ignored(SIGXFSZ), lift(RLIMIT_AS, is_run),
                 lift(RLIMIT_DATA, is_run), set_folder_aside(STDIN_FILENO),
                 set_folder_aside(STDOUT_FILENO), set_folder_aside(STDERR_FILENO));
        /* Not -I, as memwhy may be installed in the user's own site-packages. */
        *end++ = getenv("PYTHONNOUSERSITE") ? "-EPSs" : "-EPS";
        *end++ = notes;
    }
    *end++ = script;
    for (int index = !is_isolated; index < count; index++)
        *end++ = given[index];
    execvp(words[0], words);
    dprintf(STDERR_FILENO, "memwhy: cannot start its Python, %s: %s. Install memwhy again.\n",
            words[0], strerror(errno));
    return CANNOT_RECORD;
}
