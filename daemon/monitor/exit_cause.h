/* How a client's process has ended, as far as Linux tells a process that is not its parent. */
#pragma once

#include <sys/types.h>

enum exit_cause {
    EXIT_CAUSE_UNKNOWN,
    EXIT_CAUSE_PENDING, /* it may be known once the parent has reaped the process */
    EXIT_CAUSE_ALIVE,
    EXIT_CAUSE_FAULT, /* a signal that faulty code raises, such as SIGSEGV, or an exit in failure */
    EXIT_CAUSE_OTHER, /* any other signal, a clean exit, or an exit in answer to a signal */
};

/* A pidfd of the socket's peer, even if that has gone, or -1. The caller closes it. */
int exit_cause_open(int socket);

/* `pid` is 0 for a process in another PID namespace. */
enum exit_cause exit_cause_of(pid_t pid, int pidfd);
