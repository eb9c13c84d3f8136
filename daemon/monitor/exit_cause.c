#include "daemon/monitor/exit_cause.h"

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

/* Linux's SO_PEERPIDFD and PIDFD_GET_INFO, declared here because older headers lack them. */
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
#define STAT_BLOCKED 32
#define STAT_CAUGHT 34
#define STAT_EXIT_CODE 52
#define FLAG_EXITING 4

#define BIT(signal) (UINT64_C(1) << ((signal)-1))
#define FAULT_SIGNALS                                                                       \
    (BIT(SIGSEGV) | BIT(SIGBUS) | BIT(SIGILL) | BIT(SIGFPE) | BIT(SIGTRAP) | BIT(SIGABRT) | \
     BIT(SIGSYS))
#define STOP_SIGNALS (BIT(SIGTERM) | BIT(SIGINT) | BIT(SIGHUP) | BIT(SIGQUIT))

/* By custom, a handler that ends its process exits with this plus the signal's number. */
#define SIGNAL_STATUS_BASE 128

struct ending {
    int status;
    /* Signals that are caught, and blocked in the main thread, as one is while its handler runs. */
    uint64_t handling;
};

static enum exit_cause classify_signal(int signal)
{
    return BIT(signal) & FAULT_SIGNALS ? EXIT_CAUSE_FAULT : EXIT_CAUSE_OTHER;
}

/* Linux does not say which thread called exit, so a failing status counts as a fault. */
static enum exit_cause classify(struct ending ending)
{
    int code = WEXITSTATUS(ending.status);
    bool in_fault = ending.handling & FAULT_SIGNALS, in_stop = ending.handling & STOP_SIGNALS;

    if (WIFSIGNALED(ending.status))
        return classify_signal(WTERMSIG(ending.status));
    if (code > SIGNAL_STATUS_BASE && code < SIGNAL_STATUS_BASE + NSIG)
        return classify_signal(code - SIGNAL_STATUS_BASE);
    if (in_fault != in_stop)
        return in_fault ? EXIT_CAUSE_FAULT : EXIT_CAUSE_OTHER;
    return code ? EXIT_CAUSE_FAULT : EXIT_CAUSE_OTHER;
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
 * Reads the exit status from /proc, which works until the process is reaped. A reader who may not
 * trace the process sees a status of 0, and is refused the link `exe`, which is how that is told.
 */
static enum exit_cause ask_proc(pid_t pid, struct ending *ending)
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
    if (!may_trace)
        return EXIT_CAUSE_UNKNOWN;
    *ending = (struct ending){(int)status, (uint64_t)stat_field(line, STAT_BLOCKED) &
                                               (uint64_t)stat_field(line, STAT_CAUGHT)};
    return classify(*ending);
}

int exit_cause_open(int socket)
{
    int pidfd;

    return getsockopt(socket, SOL_SOCKET, PEER_PIDFD, &pidfd, &(socklen_t){sizeof pidfd}) ? -1
                                                                                          : pidfd;
}

/* The pidfd is asked last and overrules /proc, because the pid may belong to another process. */
enum exit_cause exit_cause_of(pid_t pid, int pidfd)
{
    struct ending seen = {0};
    enum exit_cause cause = ask_proc(pid, &seen);
    struct process_info info = {.mask = PROCESS_INFO_EXIT};

    if (ioctl(pidfd, PROCESS_INFO, &info))
        return cause;
    if (info.mask & PROCESS_INFO_EXIT)
        return classify(seen.status == info.status ? seen : (struct ending){info.status});
    return cause == EXIT_CAUSE_UNKNOWN ? EXIT_CAUSE_PENDING : cause;
}
