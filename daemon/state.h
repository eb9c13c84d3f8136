/* Opens and closes the state folder: its lock, its stores, the archive and the cache. */
#pragma once

#include "daemon/monitor/monitor.h"

/*
 * Locks monitor->state_folder and loads its stores, without changing them on disk. Gives each store
 * to its user in the monitor or the dispatcher.
 */
int state_open(struct monitor *monitor, struct error *err);

/*
 * Creates or repairs the stores' files, and keeps checking them. Call it once the start cannot fail
 * and the journal has begun, because a repair is an event.
 */
void state_watch(struct monitor *monitor);

/* Runs the loop until the last writes have been tried. Accepts a state that did not open. */
void state_close(struct monitor *monitor);
