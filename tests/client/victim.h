/* A job that hangs in a leased kernel, and the reports that it leaves. */
#pragma once

#include "tests/client/norm.h"

/* The least time for which libovd lets a kernel run, as a policy's `launch_timeout`. */
#define VICTIM_TIMEOUT "launch_timeout: 1s"
#define VICTIM_TIMEOUT_MS 1000

/*
 * Starts this program again, with the socket and `how` as arguments, since a forked child cannot
 * use CUDA. Returns once that has called victim_lease. SIGCONT lets it go on.
 */
pid_t victim_start(const struct fixture *fixture, const char *how);

/* In the victim: leases the kernel, and stops the process. Exits if it gets no lease. */
void victim_lease(const char *socket, struct norm *norm);

/* Sends the signal, and checks that the victim dies of it. */
void victim_kill(pid_t victim, int signal);

/* How many reports are of a hang, and have these words in their detail. */
size_t victim_count_hangs(const struct fixture *fixture, const char *words);
