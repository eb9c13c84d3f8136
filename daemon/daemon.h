/* Starts the supervisor, connects its layers, runs its one event loop, and shuts it down. */
#pragma once

#include "daemon/options.h"

/* Serves until SIGTERM or SIGINT. */
int daemon_run(const struct options *options, struct error *err);
