/* The state folder, as a running daemon holds it. */
#pragma once

#include "daemon/supervisor/daemon.h"

/* Locks daemon->state_folder, and opens the stores in it. */
int state_open(struct daemon *daemon, struct error *err);

/* Runs the loop until the last writes have been tried. Accepts a state that did not open. */
void state_close(struct daemon *daemon);
