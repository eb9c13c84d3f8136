/* Puts the socket, its lock and the generation file back if they are removed or replaced. */
#pragma once

#include <uv.h>

#include "base/error.h"

struct daemon;

struct upkeep {
    uv_timer_t timer;
    struct error problem; /* why the socket's path cannot be had back; empty while it is ours */
};

/* For a daemon that listens. */
void upkeep_start(struct daemon *daemon);
void upkeep_stop(struct daemon *daemon);

/* Sees to the generation file now. Fails if there is none to give to a client. */
int upkeep_generation(struct daemon *daemon, struct error *err);
