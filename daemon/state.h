/* The state folder, as a running daemon holds it. */
#pragma once

#include "daemon/daemon.h"

/* Locks daemon->state_folder, and loads the stores in it, which it leaves as they are. */
int state_open(struct daemon *daemon, struct error *err);

/* Once the start is certain and events are kept: see store_watch. */
void state_watch(struct daemon *daemon);

/* Runs the loop until the last writes have been tried. Accepts a state that did not open. */
void state_close(struct daemon *daemon);
