/* Runs a daemon that outlives the job that needed it first, and serves later jobs as well. */
#pragma once

#include <sys/types.h>

#include "base/error.h"

/*
 * Starts the ovd that lies beside this program, with its output in `log_path`. `state` is NULL for
 * the default folder. It changes the caller's environment and processors, so call it in a child.
 */
int spawn_daemon(const char *log_path, const char *state, pid_t *daemon, struct error *err);
