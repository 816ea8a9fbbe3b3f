/* Prints all that a process inherits, as far as it can see that in itself. */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

static void show(const char *path, const char *const *starts) {
    char line[512];
    FILE *file = fopen(path, "r");
    while (file && fgets(line, sizeof line, file))
        for (const char *const *start = starts; *start; start++)
            if (!strncmp(line, *start, strlen(*start)))
                printf("%s: %s", path, line);
    if (file)
        fclose(file);
}

int main(int count, char **words) {
    for (int fd = 0; fd < 256; fd++)
        if (fcntl(fd, F_GETFD) >= 0)
            printf("descriptor %d: %d %o\n", fd, fcntl(fd, F_GETFD), fcntl(fd, F_GETFL));
    for (int index = 0; index < count; index++)
        printf("word: %s\n", words[index]);
    for (char **entry = environ; *entry; entry++)
        printf("variable: %s\n", *entry);
    const char *all[] = {"", NULL};
    const char *status[] = {"Name",   "Umask",  "Uid",    "Gid",    "Groups",  "Threads", "SigPnd",
                            "ShdPnd", "SigBlk", "SigIgn", "SigCgt", "Cap",     "NoNewPrivs",
                            "Seccomp", "Cpus_allowed", "THP_enabled", "TracerPid", NULL};
    show("/proc/self/status", status);
    const char *whole[] = {"/proc/self/limits", "/proc/self/oom_score_adj", "/proc/self/cgroup",
                           "/proc/self/coredump_filter", "/proc/self/timerslack_ns", NULL};
    for (const char **path = whole; *path; path++)
        show(*path, all);
    int is_subreaper = 0;
    prctl(PR_GET_CHILD_SUBREAPER, &is_subreaper);
    printf("folder: %s\n", get_current_dir_name());
    printf("nice %d, personality %d, dumpable %d, subreaper %d, alarm %u\n",
           getpriority(PRIO_PROCESS, 0), personality(0xffffffff), prctl(PR_GET_DUMPABLE),
           is_subreaper, alarm(0));
    printf("in the session's first group: %d\n", getpgrp() == getsid(0));
    return 0;
}
