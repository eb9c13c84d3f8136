#include "daemon/supervisor/exit_cause.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

/* Linux's SO_PEERPIDFD and PIDFD_GET_INFO, which are newer than the headers that ovd builds with.
 */
struct process_info {
    uint64_t mask, cgroup;
    uint32_t ids[11];
    int32_t status;
};

#define PEER_PIDFD 77
#define PROCESS_INFO _IOWR(0xFF, 11, struct process_info)
#define PROCESS_INFO_EXIT 8

/* Fields of /proc/PID/stat, as proc(5) numbers them, and the flag PF_EXITING. */
#define STAT_FLAGS 9
#define STAT_EXIT_CODE 52
#define FLAG_EXITING 4

static enum exit_cause classify(int status)
{
    switch (WIFSIGNALED(status) ? WTERMSIG(status) : 0) {
    case SIGSEGV:
    case SIGBUS:
    case SIGILL:
    case SIGFPE:
    case SIGTRAP:
    case SIGABRT:
    case SIGSYS:
        return EXIT_CAUSE_FAULT;
    default:
        return EXIT_CAUSE_OTHER;
    }
}

/* The second field is the command, which may hold anything. -1 if the line is too short. */
static long long stat_field(const char *line, int number)
{
    const char *at = strrchr(line, ')');

    for (int field = 2; at && field < number; field++)
        at = strchr(at + 1, ' ');
    return at ? strtoll(at, NULL, 10) : -1;
}

/*
 * Works until the process is reaped. To a reader who may not trace it, the exit code shows as 0,
 * and its link `exe` is refused rather than missing.
 */
static enum exit_cause ask_proc(pid_t pid)
{
    char path[32], line[2048] = "", target;

    snprintf(path, sizeof path, "/proc/%d/exe", pid);
    bool may_trace = readlink(path, &target, 1) >= 0 || errno == ENOENT;

    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return EXIT_CAUSE_UNKNOWN;
    (void)!read(fd, line, sizeof line - 1);
    close(fd);

    long long status = stat_field(line, STAT_EXIT_CODE);
    if (status < 0)
        return EXIT_CAUSE_UNKNOWN;
    if (!(stat_field(line, STAT_FLAGS) & FLAG_EXITING))
        return EXIT_CAUSE_ALIVE;
    return may_trace ? classify((int)status) : EXIT_CAUSE_UNKNOWN;
}

int exit_cause_open(int socket)
{
    int pidfd;

    return getsockopt(socket, SOL_SOCKET, PEER_PIDFD, &pidfd, &(socklen_t){sizeof pidfd}) ? -1
                                                                                          : pidfd;
}

/* The pidfd comes second and prevails: by then the pid may have been reaped, or be another's. */
enum exit_cause exit_cause_of(pid_t pid, int pidfd)
{
    enum exit_cause cause = ask_proc(pid);
    struct process_info info = {.mask = PROCESS_INFO_EXIT};

    if (ioctl(pidfd, PROCESS_INFO, &info))
        return cause;
    if (info.mask & PROCESS_INFO_EXIT)
        return classify(info.status);
    return cause == EXIT_CAUSE_UNKNOWN ? EXIT_CAUSE_PENDING : cause;
}
